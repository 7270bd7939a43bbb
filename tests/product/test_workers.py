"""What a handler may do to the process that runs `work`, in both clients."""

import signal
import textwrap

import pytest

from tests.support.processes import python

# Written for asyncio. Without the words `async` and `await`, it is for the blocking client.
WORKER = """
import asyncio, multiprocessing, os, signal, subprocess, sys, threading, time
import router, router.aio

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

async def pause():
    await {sleep}(0.005)

{source}

async def main():
    async with {module}.connect(timeout=30) as client:
        global jobs
        jobs = await client.subscribe("q", group="g")
        await jobs.work(handle, concurrency={concurrency})
    say("returned")
{start}
"""

each_client = pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "asyncio"])


@pytest.fixture
def client(server, connect):
    (client := connect(server)).declare_group("q", "g", retries=0)
    return client


@pytest.fixture
def worker(spawn, server, client):
    def start(is_async, source, concurrency=1):
        text = WORKER.format(
            source=textwrap.dedent(source),
            concurrency=concurrency,
            sleep="asyncio.sleep" if is_async else "time.sleep",
            module="router.aio" if is_async else "router",
            start="asyncio.run(main())" if is_async else "main()",
        )
        text = text if is_async else text.replace("async ", "").replace("await ", "")
        quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # at a fork among threads
        return spawn(python(text), env={"ROUTER_SERVER": server.addr} | quiet)

    return start


def ends(client, ids):
    """The state, the attempt and the reason of each job."""
    return [(job.state, job.attempt, job.reason or None) for job in map(client.job, ids)]


DONE, UNTOUCHED = ("done", 1, None), ("waiting", 1, None)


@each_client
def test_a_child_has_the_signal_handling_that_it_would_have_had(worker, client, is_async):
    source = """
        def own(*_): pass
        signal.signal(signal.SIGUSR1, own)
        forks, one_at_a_time = multiprocessing.get_context("fork"), threading.Lock()

        def handling(_):
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1), blocked

        def children():
            with forks.Pool(2) as pool:
                assert pool.map(handling, [0]) == [(signal.SIG_DFL, own, set())]
            for _ in range(3):
                (child := forks.Process(target=time.sleep, args=[60])).start()
                child.terminate(), child.join()
                yield child.exitcode
            (child := forks.Process(target=int)).start(), child.join()
            yield child.exitcode
            (child := subprocess.Popen(["sleep", "60"])).terminate()
            yield child.wait()
            for leave in (lambda: sys.exit(7), int):
                if not (pid := os.fork()):
                    return leave()
                yield os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        both = []
        async def handle(job):
            both.append(job)
            while len(both) < 2:
                await pause()
            with one_at_a_time:
                codes = list(children())
            if os.getpid() == parent:
                await job.ack(result=str(codes))
        parent = os.getpid()
    """
    process, ids = worker(is_async, source, 2), [client.publish("q", "x") for _ in range(2)]
    assert [client.result(id, timeout=30) for id in ids] == [b"[-15, -15, -15, 0, -15, 7, 0]"] * 2
    process.terminate()
    assert process.finish() == (0, b"returned\n", "")


RAISED = {
    "sys.exit(0)": "SystemExit: 0",
    "sys.exit()": "SystemExit",
    "sys.exit('no input')": "SystemExit: no input",
    "raise KeyboardInterrupt": "KeyboardInterrupt",
    "raise asyncio.CancelledError": "CancelledError",
    "raise BaseException('odd')": "BaseException: odd",
    "signal.raise_signal(signal.SIGALRM)": "TimeoutError",
}
RAISED_UNDER_ASYNCIO = {
    "(child := asyncio.create_task(pause())).cancel(); await child": "CancelledError",
    "asyncio.current_task().cancel(); await pause()": "CancelledError",
    "await asyncio.to_thread(sys.exit, 0)": "SystemExit: 0",
}


@each_client
def test_whatever_a_handler_raises_fails_only_its_own_job(worker, client, is_async):
    cases = RAISED | RAISED_UNDER_ASYNCIO if is_async else RAISED
    branches = "; ".join(f"exec({f'async def case{n}(): {c}'!r})" for n, c in enumerate(cases))
    source = f"""
        {branches}
        def on_alarm(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, on_alarm)
        async def handle(job):
            if not job.payload:
                return jobs.stop()
            await globals()["case" + job.payload.decode()]()
    """
    ids = [client.publish("q", str(n)) for n in range(len(cases))] + [client.publish("q", "")]
    code, output, log = worker(is_async, source).finish()
    assert (code, output, log.count("attempt 1 of job")) == (0, b"returned\n", len(cases))
    assert ends(client, ids) == [*(("dead", 1, reason) for reason in cases.values()), DONE]


@each_client
@pytest.mark.parametrize("is_told", [False, True], ids=["by itself", "told to stop"])
def test_an_exit_lets_the_job_beside_it_finish(worker, client, is_async, is_told):
    source = f"""
        left = []
        async def handle(job):
            if job.payload == b"beside":
                while not left:
                    await pause()
                await pause(); await pause()
                return jobs.stop()
            {"jobs.stop()" * is_told}
            left.append(job)
            sys.exit(0)
    """
    ids = [client.publish("q", text) for text in ("beside", "exits")]
    assert worker(is_async, source, 2).finish()[:2] == (0, b"" if is_told else b"returned\n")
    assert ends(client, ids) == [DONE, UNTOUCHED if is_told else ("dead", 1, "SystemExit: 0")]


@pytest.mark.parametrize(
    ("is_async", "number", "code", "end"),
    [
        (False, signal.SIGINT, -2, UNTOUCHED),
        (False, signal.SIGTERM, 0, UNTOUCHED),
        (False, signal.SIGHUP, 0, UNTOUCHED),
        (True, signal.SIGINT, -2, ("dead", 1, "CancelledError")),
        (True, signal.SIGHUP, 0, UNTOUCHED),
    ],
)
def test_ctrl_c_or_a_signal_handler_that_exits_ends_the_worker(
    worker, client, is_async, number, code, end
):
    source = f"""
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: sys.exit(0))
        async def handle(job):
            signal.raise_signal({number})
            while True:
                await pause()
    """
    ids = [client.publish("q", "x") for _ in range(2)]
    assert worker(is_async, source).finish()[:2] == (code, b"")
    assert ends(client, ids) == [end, UNTOUCHED]


def test_a_job_that_takes_over_sigterm_cannot_keep_its_worker_from_ending(worker, client):
    source = """
        def handle(job):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            signal.raise_signal(signal.SIGTERM)
    """
    ids = [client.publish("q", "x") for _ in range(2)]
    assert worker(False, source).finish() == (0, b"", "")
    assert [client.job(id).state for id in ids] == ["dead", "waiting"]
