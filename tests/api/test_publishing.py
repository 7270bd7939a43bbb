"""Publishing, looking up and calling a service over HTTP."""

import base64
import gzip
import time
from datetime import UTC, datetime

import pytest

from tests.support.processes import until

AWKWARD = b"a=1&b=%zz\r\n\r\n\xff\x00--x--\r\n"


@pytest.mark.parametrize(
    "type",
    ["application/x-www-form-urlencoded", "multipart/form-data; boundary=x", "text/plain", ""],
)
@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_payload_is_the_body(web, client, type, is_chunked):
    payloads = [b"", AWKWARD, AWKWARD * 20_000]
    ids = []
    for payload in payloads:
        body = iter([payload[:7], payload[7:]]) if is_chunked else payload
        answer = web.post("queues/q", body, headers={"Content-Type": type})
        assert (answer.status, answer.body["duplicate"]) == (202, False)
        ids.append(answer.body["id"])
    jobs = client.subscribe("q", group="g", window=3)
    taken = [jobs.receive(30) for _ in payloads]
    assert [(job.id, job.payload) for job in taken] == list(zip(ids, payloads, strict=True))


def test_the_options_reach_the_job(web, client):
    options = {"priority": 3, "key": "é/1", "partition": "ada", "header": ["a=b=c", "ü="]}
    id = web.post("queues/q", b"x", **options).body["id"]
    job = client.subscribe("q", group="g").receive(30)
    assert (job.id, job.key, job.partition) == (id, "é/1", "ada")
    assert (job.headers, client.job(id).priority) == ({"a": "b=c", "ü": ""}, 3)


@pytest.mark.parametrize("delay", ["600", "10min", " 10 MIN", "{}+00:00", "{} 00:00", "{}z"])
def test_a_delay_is_a_duration_or_a_time(web, delay):
    due = time.time() + 600
    delay = delay.format(datetime.fromtimestamp(due, UTC).replace(tzinfo=None).isoformat())
    job = web("GET", f"jobs/{web.post('queues/q', b'', delay=delay).body['id']}").body
    assert (job["state"], job["due_at"]) == ("delayed", pytest.approx(due, abs=60))


def test_a_key_makes_one_job_whichever_way_it_is_given(web, client):
    id = client.publish("q", "first", key="k")
    for way in ({"key": "k"}, {"headers": {"Idempotency-Key": '"k"'}}):
        assert web.post("queues/q", b"again", **way)[:2] == (202, {"id": id, "duplicate": True})
    assert not web.post("queues/q", b"new", key="k", replace="True").body["duplicate"]
    assert [job["payload"] for job in web.take(count=9)] == ["new"]


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ({"dealy": 5}, "'dealy' is unknown"),
        ({"delay": [1, 2]}, "'delay' is given twice"),
        ({"delay": ""}, "time"),
        ({"delay": "nan"}, "nan"),
        ({"delay": "2031-01-01T09:00"}, "no time zone"),
        ({"priority": 10}, "priority"),
        ({"priority": "true"}, "priority"),
        ({"replace": "true"}, "key"),
        ({"key": ""}, "key"),
        ({"key": b"\xff"}, "UTF-8"),
        ({"key": "a", "headers": {"Idempotency-Key": "b"}}, "differ"),
        ({"header": "trace"}, "NAME=VALUE"),
    ],
)
def test_a_bad_parameter_is_named_and_publishes_nothing(web, query, said):
    answer = web.post("queues/q", b"x", **query)
    assert (answer.error, said in answer.body["error"]) == ((400, "bad_value"), True), answer.body
    assert web.counts()["waiting"] + web.counts()["delayed"] == 0


def test_a_batch_keeps_its_order_across_many_commits(web, client):
    large = {"payload_base64": base64.b64encode(AWKWARD * 4_000).decode()}
    jobs = [*(f"{n:0200}" for n in range(1_000)), large, *[{"payload": "k", "key": "k"}] * 2]
    answer = web.post("batches/q", jobs, header="from=web")
    assert (answer.status, answer.body["accepted"]) == (202, 1_003)
    *ids, duplicate = answer.body["ids"]
    taken = client.subscribe("q", group="g", window=1_024)
    got = [taken.receive(30) for _ in ids]
    assert ([job.id for job in got], duplicate) == (ids, ids[-1])
    assert (got[1_000].payload, got[0].headers) == (AWKWARD * 4_000, {"from": "web"})


def test_one_bad_job_refuses_its_whole_batch_and_is_named_by_its_place(embed, call):
    web = call(embed(max_payload=70_000))
    for bad, status, said in (
        ({"payload": "", "dealy": 1}, 400, "'dealy' is unknown"),
        ({"payload": "", "priority": 10}, 400, "priority"),
        ({"payload": "", "replace": True}, 400, "key"),
        ({"payload": "", "headers": {"": "no name"}}, 400, "header"),
        ({"payload_base64": "?"}, 400, "base64"),
        ({"payload": None}, 400, "either payload or"),
        (None, 400, "JSON object"),
        ("x" * 70_001, 413, "70,001 bytes"),
    ):
        answer = web.post("batches/q", ["fine", "fine", bad, "fine"])
        place, _, why = answer.body["error"].partition(": ")
        assert (answer.status, answer.body["index"], place) == (status, 2, "the job at index 2")
        assert said in why
    assert web.post("batches/q", b"[nope").error == (400, "bad_value")
    assert web.counts()["waiting"] == 0


def test_null_is_the_same_as_leaving_a_field_out(web):
    nulls = dict.fromkeys(("payload_base64", "delay", "priority", "key", "replace", "partition"))
    job = nulls | {"payload": "x", "headers": None}
    assert web.post("batches/q", [job], priority=3, header="a=b").status == 202
    (job,) = web.take(count=None, wait=None)
    wanted = {"payload": "x", "priority": 3, "key": None, "partition": None, "headers": {"a": "b"}}
    assert {name: job[name] for name in wanted} == wanted
    assert web.post("batches/q", [wanted]).status == 202


def test_a_header_that_cannot_be_honoured_is_refused(web, server, connect):
    connect(server, name="echo")
    web.post("queues/q", b"x", headers={"Content-Encoding": "Identity"})
    (job,), key = web.take(), {"Idempotency-Key": "k"}
    ack, take = f"leases/{job['lease']}/ack", {"pattern": "q", "group": "g", "retry_timeout": 9}
    for path in ("queues/q", "batches/q", "requests/echo", ack):
        answer = web.post(path, gzip.compress(b"[]"), headers={"Content-Encoding": "gzip"})
        assert (answer.error, answer.headers["Accept-Encoding"]) == (
            (415, "bad_encoding"),
            "identity",
        )
    for path, body in (("requests/echo", b""), ("batches/q", [""]), ("take", take)):
        answer = web.post(path, body, headers=key)
        assert (answer.status, "Idempotency-Key cannot" in answer.body["error"]) == (400, True)
    for headers in ({"Idempotency-Key": ""}, {"Content-Range": "bytes 0-0/2"}):
        assert web.post("queues/q", b"x", headers=headers).error == (400, "bad_value")
    only_if_new = web(
        "PUT", "group", {"retries": 0}, {"If-None-Match": "*"}, pattern="q", group="g"
    )
    assert only_if_new.body["error"] == "the header If-None-Match cannot be honoured"
    assert [web.counts()[name] for name in ("waiting", "in_flight", "retries")] == [0, 1, 3]
    assert web.post(ack, headers=key).status == 204  # which is safe to repeat as it is


def test_busy_is_only_for_a_call_that_did_nothing_and_passes(embed, call):
    web, jobs = call(embed(store_size=2**20)), ["x" * 20_000] * 45
    answer = web.post("batches/q", jobs)
    assert (answer.error, answer.body["cause"]) == ((422, "partly_accepted"), "busy")
    assert "Retry-After" not in answer.headers
    assert 0 < answer.body["accepted"] == len(answer.body["ids"]) == web.counts()["waiting"]
    answer = web.post("batches/q", jobs)
    assert (answer.error, answer.headers["Retry-After"]) == ((429, "busy"), "1")
    assert (answer.body["accepted"], answer.body["ids"]) == (0, [])
    assert web.post("queues/q", bytes(20_000)).error == (429, "busy")
    for job in web.take(count=45):
        web.settle(job, "ack")
    assert web.post("queues/q", bytes(20_000)).status == 202


def test_what_is_not_there_is_a_404_that_says_which(web):
    assert web.post("queues/other", b"").error == (404, "unavailable")
    assert web("GET", f"jobs/{'0' * 31}1").error == (404, "unknown_job")
    assert web("GET", "group", pattern="q", group="other").error == (404, "no_group")
    assert web.post("requests/nobody", b"").error == (404, "unavailable")
    assert web.post("queue/q").error == (404, "not_found")
    assert web("GET", "queues/q").error == (405, "not_allowed")


def test_a_lookup_can_wait_for_the_result_and_a_waiting_job_can_be_cancelled(
    web, server, call, client, background
):
    first, second = (web.post("queues/q", b"x").body["id"] for _ in range(2))
    waiting = background(call(server), "GET", f"jobs/{first}", wait=60)
    job = client.subscribe("q", group="g", window=1).receive(30)
    assert [web("DELETE", f"jobs/{id}").body["cancelled"] for id in (first, second)] == [
        False,
        True,
    ]
    job.ack(b"\xff")
    done = waiting.result(30).body
    assert (done["state"], done["result_base64"]) == ("done", "/w==")
    assert web("GET", f"jobs/{second}").body["state"] == "cancelled"


def test_a_job_is_found_and_cancelled_by_its_key(web):
    id, named = web.post("queues/q", b"x", key="é 1").body["id"], {"queue": "q", "key": "é 1"}
    assert web("GET", "job", **named).body["id"] == id
    assert web("DELETE", "job", **named).body == {"cancelled": True}
    assert web("GET", "job", queue="q", key="other").error == (404, "unknown_job")
    assert web("DELETE", "job", key="é 1").error == (400, "bad_value")


def test_a_group_is_declared_and_counted(web, client):
    def declare(policy):
        return web("PUT", "group", policy, pattern="a.*", group="h")

    made = declare({"rate": "600/min", "retries": 7, "backoff": [1, "2min"]}).body
    assert (made["rate"], made["retries"], made["backoff"]) == (10, 7, [1, 120])
    client.publish_many("a.b", ["", ""], partition="p")
    until(lambda: web.counts("a.*", "h")["waiting"])
    changed = declare({"rate": None}).body
    assert (changed["rate"], changed["retries"], changed["held_back"]) == (None, 7, 0)
    for policy in ({"rate": "fast"}, {"rate": True}, {"rate": []}, {"retry": 1}):
        assert declare(policy).error == (400, "bad_value")


def test_a_service_is_called(web, server, connect, background):
    service, large = connect(server, name="echo"), AWKWARD * 10_000
    asked = background(web.post, "requests/echo", large, header="a=b")
    request = service.receive(30)
    request.reply(request.payload + request.headers["a"].encode())
    assert asked.result(30)[:2] == (200, large + b"b")
    asked = background(web.post, "requests/echo", b"")
    service.receive(30).fail("no such user")
    assert asked.result(30)[:2] == (424, {"code": "remote_error", "error": "no such user"})
    assert web.post("requests/echo", b"", timeout=0.05).error == (424, "timed_out")
    assert server.snapshot()["slots"]["used"] == 1
