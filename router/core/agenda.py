"""The core's time, and the work that it has put off."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from router.core.output import Output
    from router.core.turns import Line

PASS_EFFORT = 1_500  # roughly the microseconds after which a pass lets others run
LONGEST_SCAN_INTERVAL = 0.1
SHORTEST_SCAN_INTERVAL = 0.01


def scan_interval(retry_timeout: float) -> float:
    return max(SHORTEST_SCAN_INTERVAL, min(LONGEST_SCAN_INTERVAL, retry_timeout / 8))


class Agenda:
    def __init__(self) -> None:
        self.now = 0.0  # seconds for which the server has been running and not paused
        self.scan_interval = LONGEST_SCAN_INTERVAL
        self.effort = 0  # spent in this pass; whoever does work adds an estimate
        self.dirty: dict[Output, None] = {}  # have something to write
        self.tasks: OrderedDict[Callable[[], None], None] = OrderedDict()
        self.lines: dict[Line, None] = {}  # have someone waiting
        self._seen: float | None = None

    def set_time(self, now: float) -> None:
        """Follow the caller's clock, but not across a pause: the peers were not heard in it."""
        if self._seen is not None:
            self.now += min(now - self._seen, 2 * self.scan_interval)
        self._seen = now

    def defer(self, task: Callable[[], None]) -> None:
        """Have `task` run soon, and once however often it is asked for."""
        self.tasks[task] = None

    def run(self) -> None:
        """Do the oldest tasks, up to one pass's effort."""
        self.effort = 0
        while self.tasks and self.effort < PASS_EFFORT:
            self.effort += 2
            self.tasks.popitem(last=False)[0]()
