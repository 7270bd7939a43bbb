"""What the store and each group's jobs have been through, for the status and for the log."""

import logging
import math
import re
from collections import deque
from statistics import median

from msgspec import Struct

from router.core.counters import Counters, Histogram
from router.core.scheduler import Scheduler
from router.store.records import Job

COMMIT_BOUNDS = 0.001, 0.005, 0.025, 0.1, 0.5, 2.5
SLOW_SECONDS = 1.0  # for one commit that has not ended, or the last four together
RECENT_SECONDS = 10  # for which each counts
BLOCKED_SECONDS = 2  # for which a commit that failed is still named
JOB_BOUNDS = 0.01, 0.1, 1.0, 10.0, 60.0, 600.0, 3600.0
MAX_CAUSES, CAUSE_BYTES = 12, 128
MAX_QUEUES, MAX_QUEUES_IN_ALL = 200, 4_096  # with figures of their own: in a group, and in all
OTHER_QUEUES = b""

_EXCEPTION = re.compile(rb"(\w+\.)*[A-Z]\w*(?=: |$)")
_NUMBER = re.compile(rb"\b[a-f]*\d[\da-f-]*\b")  # or an id


def cause_of(reason: bytes) -> bytes:
    """What alike failures share: the class of their exception, or else all but their numbers."""
    kind = _EXCEPTION.match(reason := reason[:CAUSE_BYTES])
    return kind[0] if kind else _NUMBER.sub(b"N", reason)


class QueueFigures(Struct, gc=False):
    done: int = 0
    failed: int = 0  # attempts
    died: int = 0
    seconds: float = 0.0  # that all its attempts ran for
    longest: float = 0.0


class Figures:
    __slots__ = ("_causes", "_counters", "_has_queues", "queues", "runs", "waits")

    def __init__(self, counters: Counters, has_queues: bool = True) -> None:
        """A group that takes only one queue needs no figures for each."""
        self._has_queues = has_queues
        self.waits, self.runs = Histogram(JOB_BOUNDS), Histogram(JOB_BOUNDS)
        self.queues: dict[bytes, QueueFigures] = {}
        self._causes: dict[bytes, tuple[int, int]] = {}  # a rank, and the times that it was seen
        self._counters = counters

    def of_queue(self, queue: bytes) -> QueueFigures:
        if not self._has_queues:
            return QueueFigures()
        if queue not in self.queues:
            is_full = self._counters.measured_queues >= MAX_QUEUES_IN_ALL
            queue = OTHER_QUEUES if is_full or len(self.queues) >= MAX_QUEUES else queue
            self._counters.measured_queues += queue not in self.queues
        return self.queues.setdefault(queue, QueueFigures())

    def note_runs(self, jobs: list[Job], times: list[float], are_done: bool) -> None:
        self.runs.add(*times)
        for job, seconds in zip(jobs, times, strict=True) if self._has_queues else ():
            its = self.queues.get(job.queue) or self.of_queue(job.queue)
            its.done += are_done
            its.seconds += seconds
            if seconds > its.longest:
                its.longest = seconds

    def note_failure(self, queue: bytes, reason: bytes) -> None:
        """When there is no room, a new cause takes the lowest rank from the one that had it.

        So one that has become common pushes out those that once were.
        """
        self.of_queue(queue).failed += 1
        causes, cause = self._causes, cause_of(reason)
        if cause not in causes and len(causes) == MAX_CAUSES:
            causes[cause] = causes.pop(min(causes, key=causes.__getitem__))[0], 0
        rank, seen = causes.get(cause, (0, 0))
        causes[cause] = rank + 1, seen + 1

    def causes(self) -> dict[bytes, int]:
        return {cause: seen for cause, (_, seen) in self._causes.items()}

    def close(self) -> None:
        self._counters.measured_queues -= len(self.queues)
        self.queues = {}


class StoreHealth:
    def __init__(self, scheduler: Scheduler, counters: Counters) -> None:
        self._scheduler, self._log = scheduler, counters.log
        self.commits = Histogram(COMMIT_BOUNDS)
        self._last: deque[tuple[float, float]] = deque(maxlen=4)  # when each ended, and its time
        self._began_at, self._blocked_at = math.inf, -math.inf
        self._is_slow = False
        self._error = self._logged = ""

    def begin(self) -> None:
        self._began_at = self._scheduler.now

    def end(self, commit_seconds: float | None, error: str) -> None:
        self._began_at = math.inf
        if error:
            self._error, self._blocked_at = error, self._scheduler.now
        if commit_seconds is not None:
            self.commits.add(commit_seconds)
            self._last.append((self._scheduler.now, commit_seconds))

    def running_for(self) -> float:
        return max(0.0, self._scheduler.now - self._began_at)

    def slowness(self) -> float:
        """If commits are slow, the longest of late. They must get much quicker to end that."""
        recent, running = self._recent(), self.running_for()
        is_slow = running >= SLOW_SECONDS or sum(recent) >= SLOW_SECONDS / (1 + self._is_slow)
        return max([running, *recent]) * is_slow

    def commit_seconds(self) -> float | None:
        """What a publish should expect to wait."""
        times = self._recent() or [seconds for _, seconds in list(self._last)[-1:]]
        return self.slowness() or (median(times) if times else None)

    def _recent(self) -> list[float]:
        since = self._scheduler.now - RECENT_SECONDS
        return [seconds for ended_at, seconds in self._last if ended_at > since]

    def error(self) -> str:
        """Why a commit has just failed, if one has."""
        return self._error if self._scheduler.now - self._blocked_at < BLOCKED_SECONDS else ""

    def tick(self) -> None:
        self._is_slow = bool(self.slowness())
        problem = self.error() or ("the store's disk is slow or hangs" * self._is_slow)
        if problem and problem != self._logged:
            self._log(logging.WARNING, f"{problem}, which holds up publishes to groups")
        elif self._logged and not problem:
            self._log(logging.INFO, "the store commits as usual again")
        self._logged = problem
