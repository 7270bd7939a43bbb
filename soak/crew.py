"""Publishers and workers that stay alive through a trial, and the record of what they ran."""

import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import router
from soak import team
from soak.errands import Errands
from tests.support.processes import Process, python, until

PAUSE = 0.003  # seconds between the quickest publisher's jobs
FLOOD = 6_000  # jobs that are acked one by one while the store stalls

# Each goes on until its standard input ends, and then prints how many jobs it published.
PUBLISHERS = {
    "one": """
        with router.connect(port, timeout=30) as client:
            while is_wanted():
                client.publish("short", f"{name} {next(numbers)}")
                time.sleep(pause)
    """,
    "bulk": """
        with router.connect(port, timeout=30) as client:
            while is_wanted():
                client.publish_many("short", [f"{name} {next(numbers)}" for _ in range(20)])
                time.sleep(10 * pause)
    """,
    "tasks": """
        async def task(client):
            while is_wanted():
                await client.publish("short", f"{name} {next(numbers)}")
                await asyncio.sleep(7 * pause)
        async def main():
            async with router.aio.connect(port, timeout=30) as client:
                await asyncio.gather(*(task(client) for _ in range(8)))
        asyncio.run(main())
    """,
}
# Over HTTP, a publish that may not have been stored is sent again, with its key.
WEB_PUBLISHER = """
        from tests.support.web import Web
        web = Web(port, os.environ["ROUTER_TOKEN"], timeout=3)
        while is_wanted():
            payload = f"{name} {next(numbers)}"
            assert web.insist("queues/web", payload, key=payload).status == 202
            time.sleep(2 * pause)
"""
NAMED_PUBLISHER = f"""
        with router.connect(port, timeout=30) as client:
            while is_wanted():
                payload = f"named {{(n := next(numbers))}}"
                terms = dict(key=payload, partition=str(n % {team.PARTITIONS}))
                first, second = (client.publish("named", payload, **terms) for _ in range(2))
                assert (first, first.duplicate, second.duplicate) == (second, False, True)
                assert n % 9 or client.cancel(client.publish("named", "cancelled", delay=60))
                time.sleep(7 * pause)
"""
PUBLISHER = """
        import asyncio, itertools, os, select, sys, time, router, router.aio
        port, name, pause, numbers = *sys.argv[1:3], float(sys.argv[3]), itertools.count()
        def is_wanted(): return not select.select([0], [], [], 0)[0]
        {}
        print(next(numbers))
"""
LONG_JOBS = """
    import sys, router
    with router.connect(sys.argv[1], timeout=30) as client:
        client.publish_many("long", [f"long {n}" for n in range(6)])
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
WEB_WORKER = """
    import os, sys, time
    from tests.support.web import Web
    web = Web(sys.argv[1], os.environ["ROUTER_TOKEN"], timeout=3)
    log = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
    terms = dict(pattern="web", group="g", retry_timeout=float(sys.argv[3]), count=4, wait=1)
    print(flush=True)
    while True:
        for job in web.insist("take", terms).body["jobs"]:
            os.write(log, f"{job['payload']} {job['attempt']}\\n".encode()); time.sleep(0.001)
            assert web.insist(f"leases/{job['lease']}/ack").status == 204
"""


class Crew:
    def __init__(self, stack, address, long_job, figures, cwd, http):
        self._stack, self._figures, self._cwd = stack, figures, cwd
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "started"
        log.touch()
        self._log, self._unfinished_line = stack.enter_context(log.open()), ""
        self._ran, self._wanted = Counter(), Counter()
        self._workers = [
            self._start(WORKER, address, queue, window, seconds, log, shell)
            for queue, seconds in (("short", 0.001), ("long", long_job))
            for window, shell in ((1, "blocking"), (128, "asyncio"), (128, "blocking"))
        ]
        # With such windows each Ack is a frame of its own, and the two workers' jobs alternate.
        self._flooded = [
            self._start(WORKER, address, "flood", 4, 0, log, shell)
            for shell in ("blocking", "asyncio")
        ]
        self.judge = stack.enter_context(
            router.connect(address, timeout=30, token=team.TOKEN, lazy=True)
        )
        if http:
            team.begin(self.judge)
            self._errands = Errands(stack, address, log.parent)
            lease = 30 if "," in http else 10  # which must outlast a takeover
            self._workers += [self._start(WEB_WORKER, http, log, lease) for _ in range(2)]
            self._workers += [
                self._start(WORKER, address, "named", 2, 0.005, log, shell)
                for shell in ("blocking", "asyncio")
            ]
            self._workers.append(self._start(WORKER, address, "web", 1, 0.05, log, "blocking"))
        for worker in self._workers + self._flooded:
            worker.line()
        assert self._start(LONG_JOBS, address).finish() == (0, b"", "")
        self._wanted.update(f"long {n} 1" for n in range(6))
        self._publishers = {
            name: self._start(PUBLISHER.format(body), address, name, PAUSE)
            for name, body in PUBLISHERS.items()
        }
        if http:
            self._publishers["web"] = self._start(
                PUBLISHER.format(WEB_PUBLISHER), http, "web", PAUSE
            )
            self._publishers["named"] = self._start(
                PUBLISHER.format(NAMED_PUBLISHER), address, "", PAUSE
            )
        until(lambda: self._have_run(f"{name} 0 1" for name in self._publishers))

    @contextmanager
    def owing_acks(self, stalled_store):
        """Inside the block the store stalls, and has thousands of Acks that it has not stored."""
        for worker in self._flooded:
            worker.send_signal(signal.SIGSTOP)
        jobs = self._publish("flood", FLOOD)
        with stalled_store:
            for worker in self._flooded:
                worker.send_signal(signal.SIGCONT)
            until(lambda: self._have_run([jobs[FLOOD // 2]]))
            yield

    def await_flow(self, started_at):
        """Wait for an urgent job to run in each busy group, and note how long after the start."""
        jobs = [job for queue in ("short", "flood") for job in self._publish(queue, 1, priority=9)]
        until(lambda: self._have_run(jobs))
        assert all(each.in_flight <= (each.concurrency or 2**20) for each in self.judge.groups())
        key, taken = "ms at most until jobs flowed", time.monotonic() - started_at()
        self._figures[key] = max(self._figures[key], round(taken * 1000))

    def finish(self, patience):
        for name, publisher in self._publishers.items():
            code, output, errors = publisher.finish()
            assert (code, errors) == (0, ""), f"a publish raised: {errors}"
            self._wanted.update(f"{name} {n} 1" for n in range(int(output)))
        until(self._is_worked_off, patience)
        self._read_log()
        if "named" in self._publishers:
            team.check_order([int(line.split()[1]) for line in self._ran if "named" in line])
            self._figures["scheduled jobs"] = team.check_schedule(self.judge)
            self._figures.update(self._errands.finish(may_repeat=False))
        ran, wanted = self._ran, self._wanted
        assert not wanted - ran, f"never ran as attempt 1: {list(wanted - ran)[:9]}"
        assert not ran - wanted, f"ran again: {list(ran - wanted)[:9]}"
        assert all(worker.poll() is None for worker in self._workers + self._flooded)
        self._figures["jobs that each ran once"] = ran.total()

    def _start(self, *command):
        process = Process(python(*command), cwd=self._cwd, env={"ROUTER_TOKEN": team.TOKEN})
        self._stack.callback(process.end)
        return process

    def _publish(self, queue, count, priority=0):
        """Return the lines that the jobs are to leave in the log."""
        payloads = [f"{queue} {len(self._wanted) + n}" for n in range(count)]
        self.judge.publish_many(queue, payloads, priority=priority)
        self._wanted.update(lines := [f"{payload} 1" for payload in payloads])
        return lines

    def _read_log(self):
        *lines, self._unfinished_line = (self._unfinished_line + self._log.read()).split("\n")
        for payload, _, attempt in (line.rpartition(" ") for line in lines):
            if payload.startswith("web") and attempt != "1":  # a crash cut off the take's answer
                self._figures["attempts lost with a take"] += 1
                attempt = "1"
            self._ran[f"{payload} {attempt}"] += 1

    def _have_run(self, lines):
        self._read_log()
        return all(line in self._ran for line in lines)

    def _is_worked_off(self):
        busy = (g for g in self.judge.groups() if g.group == "g" and g.pattern != "ticks")
        return not any(g.waiting + g.held_back + g.delayed + g.in_flight for g in busy)


@contextmanager
def at_work(address, long_job, figures, cwd=None, http=None):
    """Give a Crew. At the end, each job must have run once, as its first attempt.

    Its publishers and workers import the package `router` that is in `cwd`, if there is one.
    With `http`, more of them use the API at those addresses, and keys, limits and tasks.
    """
    with ExitStack() as stack:
        yield (crew := Crew(stack, address, long_job, figures, cwd, http))
        crew.finish(patience=60 + 6 * long_job)


def check_flow(figures):
    """For the long trials only, since a loaded machine can miss any deadline."""
    assert figures["ms at most until jobs flowed"] <= 5_000, figures
    return figures
