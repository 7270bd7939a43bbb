"""Tasks for the trials with real processes: batches with steps, cancels, and jobs that expire."""

import itertools
import os
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from router.tasks import App, current_job
from soak import team
from tests.support.processes import ROOT, Process, until

PARTS = 3


def note(*words):
    with open(os.environ["TRIAL_LOG"], "a") as log:
        log.write(" ".join(map(str, words)) + "\n")


async def part(round: int, number: int) -> None:
    note("part", round, number)


def step(round: int) -> None:
    note("step", round)


def endless(round: int) -> None:
    note("endless", round)
    while True:
        current_job().progress("going")
        time.sleep(0.02)


def expired(round: int) -> None:
    note("expired", round)


def make_app(**connection):
    made = App("trial", **connection)
    for function in (part, step, endless, expired):
        made.task(function, retries=1_000, backoff=0)
    return made


app = make_app()


class Errands:
    """It enqueues rounds of them until `finish`."""

    def __init__(self, stack, address, folder):
        self._stack, self._log, self._stop = stack, folder / "errands", threading.Event()
        self._env = {"ROUTER_SERVER": str(address), "ROUTER_TOKEN": team.TOKEN}
        self._env["TRIAL_LOG"] = str(self._log)
        self._app = make_app(addr=address, token=team.TOKEN, timeout=60)
        self._log.touch()
        self._hire()
        until(lambda: any(it.group == "trial" and it.members for it in self._app.client.groups()))
        stack.callback(self._app.client.close)
        self._rounds = stack.enter_context(ThreadPoolExecutor()).submit(self._enqueue)
        stack.callback(self._stop.set)

    def kill_worker(self):
        self._worker.end()
        self._hire()

    def finish(self, may_repeat):
        self._stop.set()
        rounds = self._rounds.result()
        for last, *doomed in rounds:
            last.result(timeout=60)
            until(lambda them=doomed: all(it.info().state == "cancelled" for it in them), 60)
        ran = Counter(self._log.read_text().splitlines())
        place = {line: index for index, line in enumerate(ran)}
        for n in range(len(rounds)):
            assert all(place[f"part {n} {i}"] < place[f"step {n}"] for i in range(PARTS))
            assert f"expired {n}" not in ran, "a job ran after it had expired"
        assert may_repeat or ran.total() == len(ran), f"ran again: {ran.most_common(3)}"
        return {"batches": len(rounds), "stopped": sum("endless" in line for line in ran)}

    def _hire(self):
        command = "routerctl", "worker", __name__
        self._worker = Process(command, self._env, cwd=ROOT, stderr=subprocess.DEVNULL)
        self._stack.callback(self._worker.end)

    def _enqueue(self):
        tasks, rounds = self._app.tasks, []
        for n in itertools.count():
            running = tasks["endless"].enqueue(n)
            calls = ({"round": n, "number": i} for i in range(PARTS))
            tasks["part"].using(batch=f"trial.{n}", partition="p").enqueue_many(calls)
            last = tasks["step"].using(after=f"trial.{n}").enqueue(n)
            late = tasks["expired"].using(delay=0.5, expires=0.1).enqueue(n)
            is_last = self._stop.wait(0.2)
            assert running.cancel(running=True)
            rounds.append((last, running, late))
            if is_last:
                return rounds
