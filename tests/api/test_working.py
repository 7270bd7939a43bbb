"""Taking and settling jobs over HTTP."""

import errno
import socket
import types

import pytest

import router
from tests.support.processes import Restartable, free_port, until
from tests.support.slow_disk import SlowDisk
from tests.support.web import a_take


def test_a_job_is_taken_and_acked_with_a_result(web, client):
    id = client.publish("q", b"\xff", key="k", headers={"a": "b"})
    (job,) = web.take(count=5)
    wanted = {"id": id, "payload_base64": "/w==", "key": "k", "headers": {"a": "b"}, "attempt": 1}
    assert job | wanted == job
    assert (web.take(), web.counts()["in_flight"], client.cancel(id)) == ([], 1, False)
    assert web.settle(job, "hold", progress="half") == 204
    assert (client.job(id).state, client.job(id).progress) == ("in_flight", "half")
    assert [web.settle(job, "ack", result) for result in (b"first", b"again")] == [204, 204]
    assert (client.result(id), web.counts()["in_flight"]) == (b"first", 0)
    assert {web.settle(job, how) for how in ("nack", "release", "reject", "hold")} == {409}


def test_a_nack_costs_an_attempt_a_release_none_and_a_reject_all(web, client):
    id, attempts = client.publish("q", ""), []
    for how, query in (("release", {}), ("nack", {"delay": 0.05}), ("reject", {"reason": "no"})):
        (job,) = web.take(wait=30)
        attempts.append(job["attempt"])
        assert web.settle(job, how, {"delay": 600}) == 400
        assert [web.settle(job, how, **query) for _ in range(2)] == [204, 409]
    assert (attempts, client.job(id).state, client.job(id).reason) == ([1, 1, 2], "dead", "no")


def test_a_lease_that_runs_out_is_another_workers_and_a_late_ack_still_counts(web, client):
    id = client.publish("q", "")
    (late,) = web.take(retry_timeout=0.1)
    (second,) = web.take(wait=30)
    assert (second["attempt"], client.job(id).reason) == (2, "timed out")
    assert [web.settle(late, how) for how in ("hold", "ack")] == [409, 204]
    assert (client.job(id).state, web.settle(second, "nack")) == ("done", 409)


@pytest.mark.parametrize(
    ("how", "query", "state"),
    [
        ("reject", {}, "dead"),
        ("nack", {"delay": 600, "reason": "timed out"}, "delayed"),
        ("release", {}, "waiting"),
    ],
)
def test_only_a_leases_first_verdict_counts(web, client, how, query, state):
    id = client.publish("q", "")
    (job,) = web.take()
    assert [web.settle(job, how, **query), web.settle(job, "ack")] == [204, 409]
    assert client.job(id).state == state
    if state == "waiting":  # nor does it end the next worker's attempt
        (second,) = web.take()
        assert [web.settle(job, "ack"), web.settle(second, "hold")] == [409, 204]


def test_a_failure_that_is_told_too_late_is_still_the_first_verdict(web, client):
    id = client.publish("q", "")
    (job,) = web.take(retry_timeout=0.1)
    until(lambda: client.job(id).state == "waiting")
    assert [web.settle(job, how) for how in ("nack", "ack")] == [409, 409]
    assert client.job(id).state == "waiting"


def test_a_late_ack_counts_after_a_restart(embed, call, connect, tmp_path):
    with embed(store=tmp_path) as server, connect(server) as client:
        id = client.publish("q", "late")
        (job,) = call(server).take(retry_timeout=0.1)
        until(lambda: client.job(id).state == "waiting")
    server = embed(store=tmp_path)
    assert (call(server).settle(job, "ack"), connect(server).job(id).state) == (204, "done")


def test_a_take_makes_no_group_and_ends_with_its_group(web, server, call, client, background):
    terms = {"pattern": "q", "group": "h", "retry_timeout": 1}
    assert web.post("take", terms).error == (404, "no_group")
    assert (
        "retry_timeout is missing" in web.post("take", {"pattern": "q", "group": "g"})[1]["error"]
    )
    client.declare_group("q", "h")
    waiting = background(call(server).take, "q", "h", wait=60)
    until(lambda: web.counts("q", "h")["members"])
    client.delete_group("q", "h")
    assert waiting.result(30) == []


def test_limits_and_partitions_hold_between_http_and_python_workers(web, client):
    client.declare_group("q", "g", concurrency=2)
    client.publish_many("q", [router.NewJob(f"{p}{n}", partition=p) for p in "abc" for n in (1, 2)])
    until(lambda: web.counts()["held_back"] == 4)
    first, second = web.take(count=9, wait=30)
    jobs = client.subscribe("q", group="g")
    assert ([first["payload"], second["payload"]], web.take()) == (["a1", "b1"], [])
    assert web.counts()["in_flight"] == 2
    web.settle(first, "ack")
    rest = []
    for _ in range(3):
        with jobs.receive(30) as job:
            rest.append(job.payload)
    assert (rest[0], sorted(rest), web.take()) == (b"c1", [b"a2", b"c1", b"c2"], [])


def test_a_caller_that_has_gone_costs_no_attempt(server, web, client, write):
    gone = write(server, a_take(wait=60))
    until(lambda: web.counts()["members"])
    gone.close()
    until(lambda: not web.counts()["members"])
    client.publish("q", "")
    with write(server, b"") as sock:
        sock.send(a_take(), socket.MSG_MORE)  # so that it arrives with the end of the stream
    (job,) = web.take(wait=30)
    assert job["attempt"] == 1


@pytest.fixture
def restartable(cleanup, call):
    """Give a server in a process of its own, and a caller of it."""

    def start(store, env=None):
        address = f"127.0.0.1:{free_port()}"
        options = "--store", store, "--http", address, "--group", "q=g"
        server = cleanup.enter_context(Restartable(free_port(), *options, env=env))
        return server, call(types.SimpleNamespace(http_addr=address))

    return start


def test_a_lease_outlasts_a_crash_and_so_does_its_deadline(store, restartable):
    server, web = restartable(store)
    web.post("batches/q", ["kept", "acked", "rejected", "abandoned"])
    (kept, acked, rejected), (abandoned,) = web.take(count=3), web.take(retry_timeout=0.5)
    assert [web.settle(acked, "ack"), web.settle(rejected, "reject")] == [204, 204]
    server.restart()
    assert web.insist(f"leases/{kept['lease']}/hold").status == 204
    (again,) = web.take(count=9, wait=30)
    assert (again["id"], again["attempt"]) == (abandoned["id"], 2)
    assert [web.settle(job, "ack") for job in (kept, again, acked, rejected)] == [
        204,
        204,
        204,
        409,
    ]
    assert [web.counts()[name] for name in ("waiting", "in_flight", "dead")] == [0, 0, 1]


def test_nothing_is_promised_on_a_full_disk_and_work_goes_on_after_it(restartable, tmp_path):
    disk = SlowDisk(tmp_path)
    _, web = restartable(tmp_path / "store", disk.env | {"DISK_WRITES": "1"})
    id = web.post("queues/q", b"before").body["id"]
    disk.set(write_errno=errno.ENOSPC)
    terms = {"pattern": "q", "group": "g", "retry_timeout": 600, "count": 9, "wait": 30}
    assert [web.post("take", terms).error, web.post("queues/q", b"x").error] == [(429, "busy")] * 2
    disk.set()
    (job,) = web.insist("take", terms).body["jobs"]
    assert (job["id"], job["attempt"], web.settle(job, "ack")) == (id, 1, 204)


def test_a_standby_answers_503_and_then_honours_the_leaders_lease(postgres, restartable):
    url = postgres.new_url()
    leader, web = restartable(url)
    _, standby = restartable(url)
    web.post("queues/q", b"x")
    (job,) = web.take()
    answer = standby.post("queues/q", b"x")
    assert (answer.error, answer.headers["Retry-After"]) == ((503, "standby"), "1")
    assert [each.probe("readyz") for each in (web, standby)] == [
        (200, b"ready\n"),
        (503, b"standby\n"),
    ]
    assert [standby.probe("readyz", "OPTIONS")[0], standby.probe("healthz")[0]] == [503, 200]
    leader.stop()
    assert standby.insist(f"leases/{job['lease']}/release").status == 204
    assert [each["attempt"] for each in standby.take(count=9, wait=30)] == [1]
