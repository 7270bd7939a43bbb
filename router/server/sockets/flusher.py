"""Driving the core in passes: a bounded amount of work, and then the writes that it caused."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any

import gevent

from router.core.broker import MORE, READ, Broker, Step
from router.core.connections.connection import Connection
from router.core.connections.output import Output
from router.store.records import Outcome, Transaction

# The core does one small thing a call. This budget alone decides how many go into a pass, and so
# how long the other connections wait.
PASS_SECONDS = 0.0015
UNHURRIED_SECONDS = 0.005


class Flusher:
    """Nothing here yields, so any greenlet or callback may call it."""

    def __init__(
        self,
        broker: Broker,
        commit: Callable[[Transaction], None],
        may_write: Callable[[], bool] | None,
    ) -> None:
        """`commit` starts a transaction, whose outcome is to be given to `committed`.

        Once `may_write` says no, nothing more leaves.
        """
        self._may_write = may_write
        self.broker, self._journal, self._commit = broker, broker.engine.journal, commit
        self._writers: dict[Output, Callable[[], None]] = {}
        self._tasks = broker.scheduler.tasks
        self._dirty, self._unhurried = broker.dirty, broker.unhurried
        self._next_turn = gevent.get_hub().loop.timer(0)
        self._soon: Any = gevent.get_hub().loop.timer(0, UNHURRIED_SECONDS)
        self._alarm, self._alarm_at = gevent.get_hub().loop.timer(0), math.inf
        self._end_of_turn = gevent.get_hub().loop.prepare(ref=False, priority=1)
        self._end_of_turn.start(self._end_turn)
        self.at_end_of_turn: list[Callable[[], None]] = []
        self._flush_by = math.inf
        self._behind = False  # tasks are left over, and get one pass in each turn of the loop

    def add(self, output: Output, write: Callable[[], None]) -> None:
        self._writers[output] = write

    def remove(self, output: Output) -> None:
        del self._writers[output]

    def advance(self, connection: Connection) -> Step:
        """Handle a pass of the connection's input. If that was all of it, the caller flushes."""
        advance, now = self.broker.advance, monotonic()
        deadline = now + PASS_SECONDS
        while (step := advance(connection)) is MORE and (now := monotonic()) < deadline:
            pass
        if step is not READ or now > self._flush_by:
            self.flush()
        return step

    def _end_turn(self) -> None:
        """All the sockets that are ready have been read.

        One commit, and one write to each socket, now serves for them all. And a run of system
        calls followed by a run of Python is much kinder to the processor's caches than a mix.
        """
        if waiting := self.at_end_of_turn:
            self.broker.scheduler.set_time(now := monotonic())
            self.at_end_of_turn, self._flush_by = [], now + PASS_SECONDS
            for go_on in waiting:
                go_on()
            self.flush()

    def flush(self) -> None:
        """Do a pass of deferred tasks, and write once to each socket that has something new."""
        self._flush_by = monotonic() + PASS_SECONDS
        if self._tasks and not self._behind:
            self._run_tasks()
        if not self._commit_and_write():
            return
        if self._tasks or self._dirty or self._journal.ready:
            self._next_turn.start(self._go_on)
        if self._unhurried and not self._soon.active:
            self._soon.again(self._write_unhurried, update=True)
        if self.broker.scheduler.next_timer < self._alarm_at:
            self._set_alarm()

    def committed(self, outcome: Outcome) -> None:
        """Its callers are answered first, and the disk goes on while the jobs are handed out."""
        self._journal.finish(outcome)
        self._commit_and_write()
        self.flush()

    def close(self) -> None:
        self._end_of_turn.close()
        self._next_turn.close()
        self._soon.close()
        self._alarm.close()

    def _run_tasks(self) -> None:
        tasks, scheduler, now = self._tasks, self.broker.scheduler, monotonic()
        scheduler.set_time(now)
        while tasks:
            scheduler.run_next()
            if monotonic() > now + PASS_SECONDS:
                break
        self._behind = bool(tasks)

    def _commit_and_write(self) -> bool:
        if self._may_write and not self._may_write():
            return False
        if self._journal.ready:  # first, so that the disk works while the sockets are written
            self._commit(self._journal.begin())
        dirty = self._dirty
        while dirty:
            # Newest first, so that a message leaves before the Accepted for its sender does.
            output = dirty.popitem()[0]
            if not output.stalled:
                self._writers[output]()
        return True

    def _set_alarm(self) -> None:
        scheduler = self.broker.scheduler
        self._alarm.close()
        self._alarm_at = scheduler.next_timer
        self._alarm = gevent.get_hub().loop.timer(max(0, self._alarm_at - scheduler.now))
        self._alarm.start(self._ring, update=True)

    def _ring(self) -> None:
        self._alarm_at = math.inf
        self.broker.scheduler.set_time(monotonic())
        self.broker.scheduler.fire_timers()
        self.flush()

    def _go_on(self) -> None:
        self._next_turn.stop()
        self._behind = False
        self.flush()

    def _write_unhurried(self) -> None:
        self._soon.stop()
        self._dirty.update(self._unhurried)
        self._unhurried.clear()
        self.flush()
