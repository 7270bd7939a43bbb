"""Keeping worker processes running. It never imports the app, so that a reload gets new code."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from router.tasks.pulse import PATIENCE, Phase, Pulse

POLL_SECONDS = 0.05
SHORT_LIFE, FIRST_PAUSE, LONGEST_PAUSE = 10.0, 0.1, 10.0  # before one that died young is replaced

_MAIN = "from router.tasks.worker import main; main()"


class _Process:
    """It has a process group of its own, so that Ctrl-C is only the supervisor's."""

    def __init__(self, terms: dict[str, Any]) -> None:
        reading, self._lifeline = os.pipe()
        with tempfile.TemporaryFile() as shared:
            self.pulse, terms = Pulse(shared.fileno()), terms | {"pulse": shared.fileno()}
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _MAIN, json.dumps(terms)],
                stdin=subprocess.DEVNULL,
                pass_fds=(reading, shared.fileno()),
                process_group=0,
            )
        # However the supervisor ends, its end of the pipe closes, and the kernel then signals.
        fcntl.fcntl(reading, fcntl.F_SETOWN, -self._child.pid)
        if sys.platform == "linux":
            fcntl.fcntl(reading, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
        os.close(reading)
        self.id, self.began_at, self.is_leaving = self._child.pid, time.monotonic(), False

    def tell(self, number: int) -> None:
        self.is_leaving = True
        self._child.send_signal(number)

    def reap(self) -> int | None:
        """Its exit code, once it has one. Whatever it has started goes with it."""
        if (code := self._child.poll()) is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, signal.SIGKILL)
            os.close(self._lifeline)
        return code


class Supervisor:
    """A start or a reload begins with one process, and goes on only once that is at work."""

    def __init__(self, terms: dict[str, Any], count: int, say: Callable[[str], object]) -> None:
        """`terms` are for `worker.main`."""
        self._terms, self._count, self._say = terms, count, say
        self._processes: list[_Process] = []
        self._first: _Process | None = None
        self._wants_reload, self._has_worked, self._stops = True, False, 0
        self._pause = self._starts_at = 0.0

    def run(self) -> bool:
        """Until SIGTERM or Ctrl-C. Return False if the app could not be started."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        while not self._stops:
            self._reap()
            if not (self._has_worked or self._first or self._wants_reload):
                return False
            self._reload()
            self._fill()
            time.sleep(POLL_SECONDS)
        self._stop()
        return True

    def _on_signal(self, number: int, _: object) -> None:
        self._wants_reload |= number == signal.SIGHUP
        self._stops += number != signal.SIGHUP

    def _reload(self) -> None:
        if self._wants_reload and not self._first:
            self._wants_reload, self._first = False, self._start(deploys=True)
        if self._wants_reload and self._first and not self._first.is_leaving:
            self._first.tell(signal.SIGTERM)  # its code is out of date, and may even hang
        if self._first and self._first.pulse.phase and not self._first.is_leaving:
            for old in self._processes:
                if old is not self._first and not old.is_leaving:
                    old.tell(signal.SIGHUP)
            self._say(
                "reloaded; the old processes finish their jobs" if self._has_worked else "at work"
            )
            self._first, self._has_worked, self._pause, self._starts_at = None, True, 0, 0

    def _fill(self) -> None:
        staying = [
            each
            for each in self._processes
            if not (each.is_leaving or each is self._first or each.pulse.phase is Phase.RETIRING)
        ]
        if self._has_worked and len(staying) < self._count and time.monotonic() >= self._starts_at:
            self._start(deploys=False)

    def _start(self, deploys: bool) -> _Process:
        self._processes.append(process := _Process(self._terms | {"deploys": deploys}))
        return process

    def _reap(self) -> None:
        for process in list(self._processes):
            if (code := process.reap()) is not None:
                self._processes.remove(process)
                self._note_end(process, code)
            elif process.pulse.is_frozen():
                self._say(f"process {process.id} is frozen past a task's timeout, and is killed")
                process.tell(signal.SIGKILL)

    def _note_end(self, process: _Process, code: int) -> None:
        if process is self._first:
            self._first = None
            if self._has_worked and not process.is_leaving:
                self._say("the reload has failed, so the old processes go on")
        elif not process.is_leaving:
            now = time.monotonic()
            is_young = now - process.began_at < SHORT_LIFE
            self._pause = min(LONGEST_PAUSE, 2 * self._pause or FIRST_PAUSE) * is_young
            self._starts_at = now + self._pause
            how = f"by {signal.strsignal(-code)}" if code < 0 else f"with the code {code}"
            self._say(f"process {process.id} has ended {how}, and is replaced")

    def _stop(self) -> None:
        self._say("stopping once the running tasks have ended; a second signal stops at once")
        self._wait(signal.SIGTERM, self._terms["grace"] + 5 * PATIENCE, lambda: self._stops > 1)
        self._wait(signal.SIGQUIT, PATIENCE, lambda: False)
        self._wait(signal.SIGKILL, PATIENCE, lambda: False)

    def _wait(self, number: int, seconds: float, is_hurried: Callable[[], bool]) -> None:
        until = time.monotonic() + seconds
        for process in self._processes:
            process.tell(number)
        while self._processes and time.monotonic() < until and not is_hurried():
            time.sleep(POLL_SECONDS)
            self._reap()


def supervise(
    target: str,
    queues: str,
    concurrency: int,
    processes: int,
    grace: float,
    say: Callable[[str], object],
    connection: dict[str, Any] | None = None,
) -> bool:
    """Run the workers of the app `MODULE:NAME` until they are stopped, or return False at once."""
    terms: dict[str, Any] = {"target": target, "concurrency": concurrency, "grace": grace}
    terms["path"] = [os.getcwd(), *sys.path]
    terms |= {"queues": queues.replace(",", " ").split(), "connection": connection or {}}
    return Supervisor(terms, processes, say).run()
