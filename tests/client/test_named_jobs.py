"""Ids, keys, results and schedules, in both clients."""

import asyncio
import itertools
import pickle
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest

import router
import router.aio
from router import NewJob
from router.client.connection import channel
from router.core.protocol import named_commands
from tests.support.processes import free_port, until
from tests.support.proxy import Proxy


@pytest.fixture
def client(server, connect):
    (client := connect(server, name="ann")).declare_group("q", "g")
    return client


def test_a_job_is_followed_from_its_publish_to_its_result(client, background):
    id = client.publish("q", "a", key="é 1", partition="p", headers={"h": "v"}, priority=2)
    assert (type(id), id.duplicate, pickle.loads(pickle.dumps(id))) == (router.JobId, False, id)
    with pytest.raises(TimeoutError, match=r"still waiting after 0\.05 s"):
        client.result(id, timeout=timedelta(milliseconds=50))
    result = background(client.result, queue="q", key="é 1")
    jobs = client.subscribe("q", group="g")
    job = jobs.receive(30)
    assert (job.id, job.key, job.partition) == (id, "é 1", "p")
    job.progress("40%")
    info = client.job(id)
    assert (info.state, info.progress, info.worker, info.headers) == (
        "in_flight",
        "40%",
        "ann",
        {"h": "v"},
    )
    with pytest.raises(ValueError, match="the result is 61,441 bytes"):
        job.ack(bytes(61_441))
    job.ack(result=bytes(61_440))
    assert result.result(30) == bytes(61_440)
    again = client.publish("q", "b", key="é 1")
    assert (again, again.duplicate) == (id, True)
    assert [each.id for each in client.find_jobs("q", "g")] == [id]


def test_waits_past_a_connections_share_queue_in_the_client(client, background, monkeypatch):
    monkeypatch.setattr(channel, "MAX_JOB_WAITS", 2)
    monkeypatch.setattr(named_commands, "MAX_JOB_WAITS", 2)
    client.declare_group("q", "g")
    ids = [client.publish("q", str(n)) for n in range(5)]
    results = [background(client.result, id) for id in ids]
    time.sleep(0.2)
    with pytest.raises(TimeoutError):
        client.result(ids[0], timeout=0.1)
    with client.subscribe("q", group="g") as jobs:
        for _ in ids:
            job = jobs.receive(30)
            job.ack(result=job.payload)
    assert [each.result(30) for each in results] == [b"%d" % n for n in range(5)]


def test_result_raises_for_a_job_that_is_dead_cancelled_or_unknown(client):
    jobs = client.subscribe("q", group="g", window=2)
    done, dead, cancelled = (client.publish("q", "x") for _ in range(3))
    assert (client.cancel(done), client.cancel(cancelled)) == (False, True)
    jobs.receive(30).ack(), jobs.receive(30).reject("bad")
    assert client.result(done, timeout=30) == b""
    for id, why in ((dead, "is dead: bad$"), (cancelled, "is cancelled$")):
        with pytest.raises(router.JobFailed, match=why) as failure:
            client.result(id, timeout=30)
        assert failure.value.job.id == id
    with pytest.raises(router.UnknownJob):
        client.result("0" * 32)


def test_bulk_jobs_have_options_of_their_own_over_the_calls(client):
    plain, large = client.subscribe("q", window=4_096), bytes(65_520)
    jobs = [
        NewJob(str(n), key=str(n // 2), headers={"n": str(n)} if n % 3 else None)
        for n in range(3_000)
    ]
    later = NewJob("later", delay=datetime.now(UTC) + timedelta(hours=1))
    assert (
        client.publish_many("q", [*jobs, later, NewJob(large, key="l"), "end"], priority=1) == 3_003
    )
    wanted = [(str(n).encode(), {"n": str(n)} if n % 3 else {}) for n in range(0, 3_000, 2)]
    for source in (plain, client.subscribe("q", group="g", window=4_096)):
        got = [source.receive(30) for _ in range(1_502)]
        assert [(job.payload, job.headers) for job in got] == [*wanted, (large, {}), (b"end", {})]
    (found,) = client.find_jobs("q", "g", state="delayed")
    assert (found.priority, found.due_at) == (1, pytest.approx(later.delay.timestamp(), abs=0.002))


@pytest.mark.parametrize(
    ("call", "error", "why"),
    [
        (lambda c: c.publish("q", "", key=""), ValueError, "must be 1 to 255"),
        (lambda c: c.publish("q", "", key=17), TypeError, "the key must be a str"),
        (lambda c: c.publish("q", "", key="a\n"), ValueError, "has a control character"),
        (lambda c: c.publish("q", "", replace=True), ValueError, "replace needs a key"),
        (lambda c: c.publish("q", "", batch="b", after="b"), ValueError, "cannot be in it too"),
        (lambda c: c.publish("q", "", batch="a b"), ValueError, "the batch name"),
        (lambda c: c.publish("q", "", expires=0), ValueError, "could never run"),
        (lambda c: c.cancel("0" * 32, batch="b"), ValueError, "not both"),
        (lambda c: c.publish("q", "", delay=datetime(2030, 1, 1)), ValueError, "no time zone"),
        (lambda c: c.publish("other", "", key="k"), router.Unavailable, "no group takes it"),
        (lambda c: c.job("17"), ValueError, "32 hexadecimal digits"),
        (lambda c: c.cancel(key="k"), ValueError, "both its queue and its key"),
        (lambda c: c.find_jobs("q", "gg"), router.Refused, "did you mean g on q"),
        (lambda c: c.declare_group("q", "g", rate="fast"), ValueError, "is not a rate"),
        (lambda c: c.subscribe("q", group="g", retrys=1), TypeError, "retrys"),
        (lambda c: c.schedule("q", "", name="n", cron="* * *"), ValueError, "number of fields"),
        (lambda c: c.publish("q", "", key="k", replace="yes"), ValueError, "32 hexadecimal digits"),
        (
            lambda c: c.schedule("q", bytes(61_440), name="n", every=9, headers={"h": "v" * 8_000}),
            ValueError,
            "the limit is 65,728",
        ),
    ],
)
def test_bad_arguments_name_their_cause(client, call, error, why):
    with pytest.raises(error, match=why):
        call(client)


def test_every_value_of_a_policy_is_set_and_put_back_and_joining_sets_no_expiry(client):
    (defaults,) = client.groups()
    values = {
        "retries": 1,
        "backoff": [2],
        "expires": 60,
        "keep": 5,
        "concurrency": 3,
        "per_partition": 2,
    }
    client.declare_group("q", "g", **values | {"keep": timedelta(seconds=5)}, rate="600/min")
    assert client.groups() == [defaults._replace(**values, rate=10)]
    client.declare_group("q", "g", **dict.fromkeys([*values, "rate"], router.DEFAULT))
    client.subscribe("q", group="g", expires=5).close()
    assert client.groups() == [defaults]


def test_all_of_it_goes_on_through_a_restart(embed, connect, store, background):
    server = embed(port := free_port(), store=store)
    client = connect(server)
    jobs = client.subscribe("q", group="g")
    running, waiting = client.publish("q", "a", key="a"), client.publish("q", "b", delay=600)
    client.schedule("ticks", "t", name="n", every=timedelta(hours=1))
    job, result = jobs.receive(30), background(client.result, running)
    server.shutdown()
    cancel = background(client.cancel, waiting)
    job.ack("done")
    embed(port, store=store)
    assert (result.result(30), cancel.result(30)) == (b"done", True)
    assert client.publish("q", "again", key="a") == running
    assert [each[:4] for each in client.schedules()] == [("ticks", "n", None, 3_600)]


def test_a_release_with_a_delay_outlasts_a_break(server, connect):
    with Proxy(server.port) as proxy:
        client = connect(proxy)
        jobs, id = client.subscribe("q", group="g"), client.publish("q", "a")
        job = jobs.receive(30)
        proxy.swallow_next()
        job.release(delay=timedelta(hours=1))
        proxy.cut(keep_server_side=True)
        until(lambda: client.job(id).state == "delayed")
        assert client.job(id).attempt == 1


def test_concurrent_publishes_share_batches_keep_their_order_and_fail_alone(server):
    async def main():
        async with router.aio.connect(server.port) as client:
            plain = await client.subscribe("q")
            options = [{}, {"headers": {"a": "b"}}, {"optional": True}, {"delay": 1}] * 5
            calls = (client.publish("q", str(n), **each) for n, each in enumerate(options))
            ids = await asyncio.gather(*calls, return_exceptions=True)
            assert [type(id) for id in ids] == ([router.JobId] * 3 + [router.Unavailable]) * 5
            got = [await plain.receive(30) for _ in range(15)]
            assert [(job.id, int(job.payload)) for job in got] == [
                (id, n) for n, id in enumerate(ids) if n % 4 < 3
            ]

            await client.declare_group("later", "g")
            await asyncio.gather(*(client.publish("later", "", delay=60 + n) for n in range(1_000)))
            same = await asyncio.gather(*(client.publish("later", "", key="k") for _ in range(50)))
            assert (len(set(same)), [id.duplicate for id in same]) == (1, [False] + [True] * 49)
            assert (await client.stats())["store"]["commits"] < 50

    asyncio.run(main())


@pytest.mark.parametrize("is_async", [False, True])
def test_work_runs_jobs_side_by_side_logs_failures_and_finishes_them_when_stopped(
    server, caplog, is_async
):
    with router.connect(server.port) as client:
        client.declare_group("q", "g", backoff=60)
        ids = [client.publish("q", text) for text in ("fails", "a", "b", "c", "left")]
        ran, together = [], threading.Barrier(3, timeout=30)

        def handle(jobs, job):
            assert job.payload != b"fails", "it failed"
            together.wait()
            jobs.stop()
            time.sleep(0.2)
            ran.append(job.payload)

        async def main():
            async with router.aio.connect(server.port) as worker:
                jobs = await worker.subscribe("q", group="g")
                await jobs.work(lambda job: asyncio.to_thread(handle, jobs, job), concurrency=3)

        if is_async:
            asyncio.run(main())
        else:
            jobs = client.subscribe("q", group="g")
            with pytest.raises(TypeError, match="the handler is async"):
                jobs.work(main)
            jobs.work(lambda job: handle(jobs, job), concurrency=3)
        assert sorted(ran) == [b"a", b"b", b"c"]
        assert [client.job(id).state for id in ids] == [
            "delayed",
            "done",
            "done",
            "done",
            "waiting",
        ]
        assert f"attempt 1 of job {ids[0]} on q failed" in caplog.text


def test_more_publishes_than_may_wait_for_room_all_get_it_in_the_end(embed):
    async def main(port):
        async with router.aio.connect(port, timeout=30) as client:
            with pytest.raises(router.Busy):
                await client.publish_many("full", itertools.repeat(bytes(1_000)), timeout=0)
            calls = asyncio.gather(*(client.publish(f"q{n}", bytes(1_000)) for n in range(300)))
            while not (await client.stats())["messages"]["busy"] > 300:
                await asyncio.sleep(0.01)
            await client.purge("*", "g")
            assert len(set(await calls)) == 300

    asyncio.run(main(embed(groups=["*=g"], store_size=2**20).port))


def test_a_job_goes_back_with_a_new_payload_from_its_holder_or_by_its_handle(server, connect):
    client, other, large = connect(server), connect(server), bytes(300_000)
    jobs = client.subscribe("q", group="g")
    id = client.publish("q", "first", partition="p", headers={"a": "b"})
    client.publish("q", "behind", partition="p")
    jobs.receive(30).release(payload=large)
    job = jobs.receive(30)
    assert (job.id, job.attempt, job.payload == large, job.headers) == (id, 1, True, {"a": "b"})
    other.release(job.handle, "", delay=0.05, headers={"c": "d"})
    job.ack()
    job = jobs.receive(30)
    assert (job.id, job.payload, job.headers) == (id, b"", {"c": "d"})
    job.release(headers={})
    (job := jobs.receive(30)).ack()
    assert (job.id, job.headers, jobs.receive(30).payload) == (id, {}, b"behind")
    with pytest.raises(ValueError, match="not a job's handle"):
        other.release(id, "x")


@pytest.mark.parametrize("options", [{}, {"headers": {"a": "b"}}, {"delay": 0.01}])
def test_a_job_of_the_largest_size_can_go_back_with_a_new_payload(embed, connect, options):
    client, largest = connect(embed(max_payload=100_000)), b"x" * 100_000
    jobs = client.subscribe("q", group="g")
    client.publish("q", "small")
    job = jobs.receive(30)
    with pytest.raises(ValueError, match="100,001 bytes; the limit is 100,000"):
        job.release(payload=largest + b"x", **options)
    job.release(payload=largest, **options)
    assert jobs.receive(30).payload == largest
