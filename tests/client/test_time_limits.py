"""`work` with a timeout or a grace, and a cancel that reaches a running handler."""

import pytest

from tests.support.processes import python, until

BLOCKING = """
import sys, time, router

def handle(job):
    print("started", flush=True)
    try:
        while job.payload != b"quick":
            try:
                time.sleep(float(sys.argv[3]))
            except Exception:
                pass
    except router.JobTimedOut:
        if job.payload != b"tidy":
            raise
        time.sleep(0.5)  # it is not thrown in again

with router.connect(sys.argv[1]) as client:
    jobs = client.subscribe("q", group="g", retry_timeout=0.2, max_hold=0.1)
    jobs.work(handle, **eval(sys.argv[2]))
"""
ASYNC = """
import asyncio, sys, router.aio

async def handle(job):
    print("started", flush=True)
    try:
        await asyncio.sleep(0 if job.payload == b"quick" else 600)
    except asyncio.CancelledError:
        if job.payload != b"tidy":
            raise
        await asyncio.sleep(0.5)

async def main():
    async with router.aio.connect(sys.argv[1]) as client:
        jobs = await client.subscribe("q", group="g", retry_timeout=0.2, max_hold=0.1)
        await jobs.work(handle, **eval(sys.argv[2]))

asyncio.run(main())
"""
KINDS = {  # the program, its concurrency, and for how long it sleeps at a time
    "main thread": (BLOCKING, 1, 600),
    "threads": (BLOCKING, 3, 0.01),
    "gevent": ("import gevent.monkey; gevent.monkey.patch_all()" + BLOCKING, 3, 600),
    "asyncio": (ASYNC, 3, 0),
}


@pytest.fixture
def client(server, connect):
    (client := connect(server)).declare_group("q", "g", retries=0)
    return client


@pytest.fixture
def hire(server, spawn):
    def start(kind, **limits):
        source, limits["concurrency"], nap = KINDS[kind]
        return spawn(python(source, server.addr, repr(limits), nap))

    return start


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_that_runs_too_long_fails_unless_its_handler_returns(client, hire, kind):
    ids, worker = (
        [client.publish("q", each) for each in ("hangs", "tidy", "quick")],
        hire(kind, timeout=1),
    )
    until(lambda: all(client.job(id).finished_at for id in ids))
    assert [client.job(id).state for id in ids] == ["dead", "done", "done"]
    (failure,) = client.job(ids[0]).failures
    assert (failure.reason, "in handle" in failure.traceback) == ("timed out", True)
    worker.terminate()
    code, _, errors = worker.finish()
    assert (code, errors.count("failed")) == (0, 1), errors


@pytest.mark.parametrize("kind", KINDS)
def test_after_the_grace_a_running_job_goes_back_at_no_cost(client, hire, kind):
    id, worker = client.publish("q", "hangs"), hire(kind, timeout=600, grace=0.2)
    assert worker.line() == "started"
    worker.terminate()
    assert worker.finish() == (0, b"", "")
    job = client.job(id)
    assert (job.state, job.attempt, job.failures) == ("waiting", 1, [])


def test_a_cancel_cancels_an_async_handler_and_its_worker_goes_on(client, hire):
    id, worker = client.publish("q", "hangs"), hire("asyncio", timeout=600)
    assert (worker.line(), client.cancel(id, running=True)) == ("started", True)
    until(lambda: client.job(id).state == "cancelled")
    assert client.result(client.publish("q", "quick")) == b""
    worker.terminate()
    assert worker.finish()[::2] == (0, "")
