"""Putting together the frames that clients send in parts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from router.core.connections.connection import Connection
from router.core.counters import Counters, RefusalCause
from router.core.large_memory import Drop, LargeMemory
from router.core.scheduler import Scheduler
from router.core.wait_queue import WaitQueue
from router.wire.errors import Code, Malformed, Refusal
from router.wire.frames import Assembly
from router.wire.limits import MAX_OVERHEAD, MAX_WAITS
from router.wire.vocabulary import Status


class _Arrival(NamedTuple):
    assembly: Assembly
    drop: Drop


class Inbound:
    """A handler for each frame, named after it. A connection sends one large frame at a time."""

    def __init__(
        self,
        max_payload: int,
        memory: LargeMemory,
        scheduler: Scheduler,
        counters: Counters,
        handle: Callable[[Connection, memoryview], None],
        recall: Callable[[Connection, memoryview], bool],
    ) -> None:
        """`handle` is given each whole body, and may keep views of it.

        `recall` is given its start first, and says whether it has answered from that alone.
        """
        self._recall = recall
        self._max_payload, self._memory, self._handle = max_payload, memory, handle
        self._scheduler, self._counters = scheduler, counters
        self._arriving: dict[Connection, _Arrival] = {}
        self._waiters = WaitQueue(scheduler)

    def large(self, source: Connection, tag: int, size: int, start: memoryview) -> None:
        if source in self._arriving:
            raise Malformed("a large frame begins before the last has ended")
        if self._recall(source, start):
            return
        if size > self._max_payload + MAX_OVERHEAD:
            raise Refusal(
                Code.TOO_LARGE,
                f"the frame is {size:,} bytes; a payload's limit is {self._max_payload:,}",
            )
        drop = partial(self._drop, source, tag)
        if self._memory.begin_transfer(drop, size):
            self._arriving[source] = _Arrival(Assembly(size), drop)
            self.part(source, start)
            source.end_owed()  # the question inside it is answered in its place
        else:
            self._busy(source, tag)

    def part(self, source: Connection, data: memoryview) -> None:
        arrival = self._arriving.get(source)
        if arrival is None:  # it has been answered already
            return
        self._memory.note_progress(arrival.drop)
        if arrival.assembly.add(data):
            self.disconnect(source)
            self._handle(source, arrival.assembly.body)

    def tick(self) -> None:
        """All try again, not just the first: those who wait may be the very ones who stalled."""
        if self._waiters:
            self._waiters.wake_all()

    def disconnect(self, connection: Connection) -> None:
        if arrival := self._arriving.pop(connection, None):
            self._memory.end_transfer(arrival.drop)

    def _drop(self, source: Connection, tag: int) -> None:
        self.disconnect(source)
        source.answers_owed += 1
        self._busy(source, tag)

    def _busy(self, source: Connection, tag: int) -> None:
        source.stop_waiting(tag)
        if len(source.waiters) < MAX_WAITS:
            source.wait(tag, self._waiters, 0, lambda: False)
        self._counters.busy += 1
        self._counters.note_refusal(RefusalCause.LARGE_MEMORY, self._scheduler.now)
        source.answer(tag, Status.BUSY, 0, b"the memory for large messages is in use")
