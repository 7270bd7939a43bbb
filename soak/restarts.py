"""Publishers and workers through restarts that none of them may notice."""

import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import router
from tests.support.processes import Process, Restartable, free_port, python, until
from tests.support.slow_disk import SlowDisk

# Each goes on until its standard input ends, and then prints how many jobs it published.
PUBLISHERS = {
    "one": """
        with router.connect(port, timeout=30) as client:
            while is_wanted():
                client.publish("short", f"{name} {next(numbers)}")
    """,
    "bulk": """
        with router.connect(port, timeout=30) as client:
            while is_wanted():
                client.publish_many("short", [f"{name} {next(numbers)}" for _ in range(20)])
                time.sleep(0.03)
    """,
    "tasks": """
        async def task(client):
            while is_wanted():
                await client.publish("short", f"{name} {next(numbers)}")
                await asyncio.sleep(0.02)
        async def main():
            async with router.aio.connect(port, timeout=30) as client:
                await asyncio.gather(*(task(client) for _ in range(8)))
        asyncio.run(main())
    """,
}
PUBLISHER = """
        import asyncio, itertools, select, sys, time, router, router.aio
        port, name, numbers = sys.argv[1], sys.argv[2], itertools.count()
        def is_wanted(): return not select.select([0], [], [], 0)[0]
        {}
        print(next(numbers))
"""
# A job is written down as it starts.
WORKER = """
    import asyncio, os, sys, time, router, router.aio
    port, queue, window, seconds, log, shell = sys.argv[1:]
    log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    terms = {"group": "g", "window": int(window)}
    def note(job): os.write(log, b"%s %d\\n" % (job.payload, job.attempt))
    async def main():
        client = await router.aio.connect(port, timeout=30)
        jobs = await client.subscribe(queue, **terms); print(flush=True)
        async for job in jobs:
            async with job:
                note(job); await asyncio.sleep(float(seconds))
    if shell == "asyncio":
        asyncio.run(main())
    jobs = router.connect(port, timeout=30).subscribe(queue, **terms); print(flush=True)
    for job in jobs:
        with job:
            note(job); time.sleep(float(seconds))
"""


@contextmanager
def crew(address, long_job, figures):
    """Publishers and workers. At the end, each job must have run once, as its first attempt."""
    with ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "started"

        def start(*command):
            process = Process(python(*command))
            stack.callback(process.end)
            return process

        workers = [
            start(WORKER, address, queue, window, seconds, log, shell)
            for queue, seconds in (("short", 0.001), ("long", long_job))
            for window, shell in ((1, "blocking"), (128, "asyncio"), (128, "blocking"))
        ]
        for worker in workers:
            worker.line()
        judge = stack.enter_context(router.connect(address, timeout=30))
        long_jobs = judge.publish_many("long", (f"long {n}" for n in range(6)))
        publishers = {
            name: start(PUBLISHER.format(body), address, name) for name, body in PUBLISHERS.items()
        }
        until(lambda: log.exists() and all(name in log.read_text() for name in publishers))
        yield judge

        wanted = Counter(f"long {n} 1" for n in range(long_jobs))
        for name, publisher in publishers.items():
            code, output, errors = publisher.finish()
            assert (code, errors) == (0, ""), f"a publish raised: {errors}"
            wanted.update(f"{name} {n} 1" for n in range(int(output)))
        until(lambda: _is_worked_off(judge), patience=60 + 6 * long_job)
        ran = Counter(log.read_text().splitlines())
        assert not wanted - ran, f"never ran as attempt 1: {list(wanted - ran)[:9]}"
        assert not ran - wanted, f"ran again: {list(ran - wanted)[:9]}"
        assert [worker.poll() for worker in workers] == [None] * len(workers)
        figures["jobs that each ran once"] = ran.total()


def restarts(count, long_job=60.0, seed=1):
    rng, figures = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as name:
        disk, store = SlowDisk(Path(name), seconds=0.02), Path(name, "store")
        with (
            Restartable(free_port(), "--store", store, env=disk.env) as server,
            crew(server.port, long_job, figures),
        ):
            for n in range(count):
                # Some land while workers are reclaiming, and most while jobs flow again.
                time.sleep(rng.uniform(0, 1) if rng.random() < 0.3 else rng.uniform(2, 3))
                number = (signal.SIGKILL, signal.SIGTERM)[n % 2]
                server.restart(number)
                figures[number.name] += 1
    return dict(figures)


def _is_worked_off(judge):
    return not any(g.waiting + g.in_flight for g in judge.groups() if g.group == "g")
