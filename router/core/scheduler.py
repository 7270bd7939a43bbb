"""The core's time, and the work that it has put off.

Whatever has to wait, as for the store, is a verb: a generator that is read from top to bottom.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from functools import partial
from itertools import count
from typing import Any, TypeAlias, TypeVar, cast

T = TypeVar("T")
Task = Callable[[], object]
Resume = Callable[..., None]  # takes what the verb has waited for, if anything
# To wait, it yields a function that is given its Resume, and has that called later.
Verb: TypeAlias = Generator[Callable[[Resume], object], Any, T]

LONGEST_TICK = 0.1
SHORTEST_TICK = 0.01


def tick_interval(retry_timeout: float) -> float:
    """How often to look for overdue messages, so that none is late by more than an eighth."""
    return max(SHORTEST_TICK, min(LONGEST_TICK, retry_timeout / 8))


class Scheduler:
    """A queue of small tasks. A long job does one part, and then defers itself again.

    The server runs tasks until its time budget is spent, so the core need not guess their cost.
    """

    def __init__(self) -> None:
        self.now = 0.0  # seconds for which the server has been running and not paused
        self.wall = 0.0  # the time of day, which due times are in
        self.tick_interval = LONGEST_TICK
        self.tasks: OrderedDict[Task, None] = OrderedDict()
        self._repeating: dict[Task, None] = {}
        self._once: dict[Task, None] = {}
        self._timers: dict[Task, float] = {}
        self._by_time: list[tuple[float, int, Task]] = []  # a heap, with some that were cancelled
        self._ties = count()
        self.next_timer = math.inf  # when `fire_timers` is next to be called
        self._wall_offset = 0.0
        self._seen: float | None = None

    def set_time(self, now: float) -> None:
        """Follow the caller's clock, but skip a pause of the whole server.

        No client could be heard during the pause, so it must not count towards their timeouts.
        """
        if self._seen is not None:
            step, longest = now - self._seen, 2 * self.tick_interval
            self.now += step if step < longest else longest
        self._seen, self.wall = now, now + self._wall_offset

    def set_clocks(self, now: float, wall: float) -> None:
        self._wall_offset = wall - now
        self.set_time(now)

    def set_tick_interval(self, seconds: float) -> None:
        self.tick_interval = seconds

    def defer(self, task: Task) -> None:
        """Have `task` run soon, and once however often it is asked for."""
        self.tasks[task] = None

    def defer_each(self, tasks: Iterable[Task]) -> None:
        self.tasks.update(dict.fromkeys(tasks))

    def repeat(self, task: Task) -> None:
        """Have `task` run after every tick, until `stop_repeating`."""
        self._repeating[task] = None

    def stop_repeating(self, task: Task) -> None:
        self._repeating.pop(task, None)

    def after_tick(self, task: Task) -> None:
        self._once[task] = None

    def call_at(self, time: float, task: Task) -> None:
        """Have `task` run once `now` has reached that, in place of any time that it had."""
        if self._timers.get(task) != time:
            self._timers[task], self.next_timer = time, min(time, self.next_timer)
            heapq.heappush(self._by_time, (time, next(self._ties), task))
            if len(self._by_time) > 2 * len(self._timers) + 64:
                self._by_time = sorted(
                    (at, next(self._ties), it) for it, at in self._timers.items()
                )

    def cancel(self, task: Task) -> None:
        self._timers.pop(task, None)
        self.tasks.pop(task, None)

    def fire_timers(self) -> None:
        while self._by_time and self._by_time[0][0] <= self.now:
            time, _, task = heapq.heappop(self._by_time)
            if self._timers.get(task) == time:
                del self._timers[task]
                self.tasks[task] = None
        self.next_timer = self._by_time[0][0] if self._by_time else math.inf

    def tick(self) -> None:
        self.fire_timers()
        self.tasks.update(self._repeating | self._once)
        self._once = {}

    def run_next(self) -> None:
        """Do the oldest task, such as handing out jobs or granting room."""
        self.tasks.popitem(last=False)[0]()


def run(verb: Verb[object], value: object = None) -> None:
    """Take a verb as far as it can go now. What it waits for then calls this again."""
    try:
        wait = verb.send(value)
    except StopIteration:
        return
    wait(partial(run, verb))


def reporting(verb: Verb[T], then: Callable[[T], object]) -> Verb[None]:
    """For a caller that is no verb itself."""
    then((yield from verb))


class Alarm:
    """What a verb sleeps on, until its time is up or someone rings."""

    __slots__ = ("_resume", "_scheduler", "has_rung")

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self.has_rung = scheduler, False
        self._resume: Resume | None = None

    def ring(self) -> None:
        self.has_rung = True
        if self._resume:
            self._scheduler.defer(self._resume)

    def sleep(self, seconds: float) -> Verb[None]:
        if not self.has_rung:
            yield partial(self._set, seconds)
            self._scheduler.cancel(cast(Resume, self._resume))
            self._resume = None

    def _set(self, seconds: float, resume: Resume) -> None:
        self._resume = resume
        self._scheduler.call_at(self._scheduler.now + seconds, resume)
