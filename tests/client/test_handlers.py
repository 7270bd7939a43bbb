"""Which handlers `work` takes, and results that cannot be kept, in both clients."""

import asyncio
import functools

import gevent
import pytest

import router


def plain(job):
    pass


async def coroutine(job):
    pass


def generator(job):
    yield


async def async_generator(job):
    yield


class Generates:
    def __call__(self, job):
        yield


class Awaits:
    async def __call__(self, job):
        pass


@pytest.fixture
def client(server, connect):
    return connect(server)


@pytest.fixture
def is_async(client):
    return not isinstance(client, router.Client)


def test_a_handler_of_the_wrong_kind_is_refused_before_any_job_is_taken(client, is_async):
    jobs = client.subscribe("q", group="g")
    id = client.publish("q", "x")
    others = [plain, functools.partial(plain), print] if is_async else [coroutine, Awaits()]
    for handlers, why in [
        ([generator, async_generator, functools.partial(generator), Generates()], "a generator"),
        (others, "is a plain function" if is_async else "is async"),
        ([None], "must be a function, not NoneType"),
    ]:
        for handler in handlers:
            with pytest.raises(TypeError, match=why):
                jobs.work(handler)
    assert ((job := jobs.receive(30)).id, job.attempt) == (id, 1)


@pytest.mark.parametrize("inner", [generator, async_generator, plain])
def test_a_wrong_kind_inside_a_lambda_ends_the_worker_at_its_first_job(client, is_async, inner):
    inner = coroutine if inner is plain and not is_async else inner
    jobs = client.subscribe("q", group="g", backoff=60)
    ids = [client.publish("q", "x") for _ in range(2)]
    with pytest.raises(TypeError, match="the handler returned"):
        jobs.work(lambda job: inner(job))
    jobs.close()
    assert [client.job(id).state for id in ids] == ["delayed", "waiting"]


def test_asyncio_takes_whatever_stands_for_an_async_function(server):
    async def main():
        async def handle(job):
            jobs.stop()

        class Handler:
            async def __call__(self, job):
                jobs.stop()

        @functools.wraps(handle)
        def decorated(job):
            return handle(job)

        async with router.aio.connect(server.addr) as client:
            for handler in (
                Handler(),
                decorated,
                functools.partial(decorated),
                lambda j: handle(j),
            ):
                jobs = await client.subscribe("q", group="g")
                id = await client.publish("q", "x")
                await jobs.work(handler)
                assert (await client.job(id)).state == "done"

    asyncio.run(main())


def test_cancelling_work_waits_for_its_jobs_to_clean_up(server):
    async def main():
        started, cleaned = asyncio.Barrier(3), []

        async def handle(job):
            try:
                await started.wait()
                await asyncio.sleep(60)
            finally:
                await asyncio.sleep(float(job.payload))
                cleaned.append(job.payload)

        async with router.aio.connect(server.addr) as client:
            jobs = await client.subscribe("q", group="g")
            await client.publish_many("q", ["0", "0.02", "0"])
            working = asyncio.create_task(jobs.work(handle, concurrency=2))
            await started.wait()
            working.cancel()
            await asyncio.wait([working])
            assert (working.cancelled(), cleaned) == (True, [b"0", b"0.02"])

    asyncio.run(main())


def test_gevents_timeout_fails_a_job_and_killing_the_greenlet_ends_the_worker(server):
    def handle(job):
        raise gevent.Timeout(3) if job.payload == b"slow" else gevent.GreenletExit

    with router.connect(server.addr) as client:
        jobs = client.subscribe("q", group="g", retries=0)
        client.publish_many("q", ["slow", "killed"])
        with pytest.raises(gevent.GreenletExit):
            jobs.work(handle)
        reasons = [letter.reason for letter in client.list_dead_letters()]
    assert reasons == ["Timeout: 3 seconds", "GreenletExit"]


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (bytes(61_441), "ValueError: the result is 61,441 bytes; the limit is 61,440"),
        ({}, "TypeError: a result must be bytes or str, not dict"),
    ],
    ids=["too large", "no bytes"],
)
def test_a_result_that_cannot_be_kept_makes_a_dead_letter_at_once(client, result, reason):
    jobs = client.subscribe("q", group="g", backoff=0)
    client.publish_many("q", ["under work", "in no block"])
    stop = getattr(jobs, "_inner", jobs).stop  # the handler is already on asyncio's loop
    jobs.work(lambda job: stop() or job.ack(result=result))
    with pytest.raises((ValueError, TypeError)), client.subscribe("q", group="g") as jobs:
        jobs.receive(30).ack(result=result)
    letters = [(letter.attempt, letter.reason) for letter in client.list_dead_letters()]
    assert letters == [(1, reason)] * 2
