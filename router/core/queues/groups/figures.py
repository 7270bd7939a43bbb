"""What the store and each group's jobs have been through, for the status and for the log."""

import logging
import math
from collections import deque
from statistics import median

from router.core.counters import Counters, Histogram
from router.core.scheduler import Scheduler

COMMIT_BOUNDS = 0.001, 0.005, 0.025, 0.1, 0.5, 2.5
SLOW_SECONDS = 1.0  # for the last four commits together
RECENT_SECONDS = 10  # for which they count
BLOCKED_SECONDS = 2  # for which a commit that failed is still named
JOB_BOUNDS = 0.01, 0.1, 1.0, 10.0, 60.0, 600.0, 3600.0
MAX_REASONS, REASON_BYTES = 8, 128


class Figures:
    __slots__ = ("_reasons", "runs", "waits")

    def __init__(self) -> None:
        self.waits, self.runs = Histogram(JOB_BOUNDS), Histogram(JOB_BOUNDS)
        self._reasons: dict[bytes, tuple[int, int]] = {}  # a rank, and the times that it was seen

    def note_failure(self, reason: bytes) -> None:
        """When there is no room, a new reason takes the lowest rank from the one that had it.

        So one that has become common pushes out those that once were.
        """
        reasons, reason = self._reasons, reason[:REASON_BYTES]
        if reason not in reasons and len(reasons) == MAX_REASONS:
            reasons[reason] = reasons.pop(min(reasons, key=reasons.__getitem__))[0], 0
        rank, seen = reasons.get(reason, (0, 0))
        reasons[reason] = rank + 1, seen + 1

    def reasons(self) -> dict[bytes, int]:
        return {reason: seen for reason, (_, seen) in self._reasons.items()}


class StoreHealth:
    def __init__(self, scheduler: Scheduler, counters: Counters) -> None:
        self._scheduler, self._log = scheduler, counters.log
        self.commits = Histogram(COMMIT_BOUNDS)
        self._recent: deque[float] = deque(maxlen=100)
        self._began_at, self._synced_at, self._blocked_at = math.inf, -math.inf, -math.inf
        self._error = self._logged = ""

    def begin(self) -> None:
        self._began_at = self._scheduler.now

    def end(self, commit_seconds: float | None, error: str) -> None:
        self._began_at = math.inf
        if error:
            self._error, self._blocked_at = error, self._scheduler.now
        if commit_seconds is not None:
            self.commits.add(commit_seconds)
            self._recent.append(commit_seconds)
            self._synced_at = self._scheduler.now

    def running_for(self) -> float:
        return max(0.0, self._scheduler.now - self._began_at)

    def slowness(self) -> float:
        """If commits are slow, the longest of late. One that has not ended counts too."""
        is_recent = self._scheduler.now - self._synced_at < RECENT_SECONDS
        times = [self.running_for(), *list(self._recent)[-4:] * is_recent]
        return max(times) if sum(times) >= SLOW_SECONDS else 0.0

    def commit_seconds(self) -> float | None:
        """What a publish should expect to wait."""
        return self.slowness() or (median(self._recent) if self._recent else None)

    def error(self) -> str:
        """Why a commit has just failed, if one has."""
        return self._error if self._scheduler.now - self._blocked_at < BLOCKED_SECONDS else ""

    def tick(self) -> None:
        problem = self.error() or ("the store's disk is slow or hangs" * bool(self.slowness()))
        if problem and problem != self._logged:
            self._log(logging.WARNING, f"{problem}, which holds up publishes to groups")
        elif self._logged and not problem:
            self._log(logging.INFO, "the store commits as usual again")
        self._logged = problem
