"""One connection's place in one subscription."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from itertools import islice, takewhile

from router.core.connections.connection import Connection
from router.core.trim import trim
from router.core.wait_queue import Waiter


class Ending(Enum):
    """How a member leaves."""

    CLEAN = auto()
    BROKEN = auto()  # its connection ended without an Unsubscribe
    REPLACED = auto()  # its client has connected again, and may reclaim what it held


class Member:
    """Its window starts at 0, so that no job can overtake the answer to its Subscribe."""

    __slots__ = ("_waiter", "connection", "id", "retry_timeout", "tag", "unacked", "window")

    def __init__(self, id: int, connection: Connection, tag: int, retry_timeout: float) -> None:
        self.id, self.connection, self.tag = id, connection, tag
        self.retry_timeout = retry_timeout
        self.window = 0
        self.unacked: dict[int, float] = {}  # the deadline of each number, earliest first
        self._waiter: Waiter | None = None

    def resize(self, window: int) -> None:
        self.window = window

    def add(self, numbers: Iterable[int], now: float) -> None:
        self.unacked.update(dict.fromkeys(numbers, now + self.retry_timeout))

    def remove(self, numbers: Iterable[int]) -> list[int]:
        """Return those of `numbers` that it had."""
        pop = self.unacked.pop
        had = [number for number in numbers if pop(number, None) is not None]
        trim(self.unacked)
        return had

    def hold(self, numbers: range, now: float) -> None:
        self.add(self.remove(numbers), now)

    def overdue(self, now: float, most: int) -> list[int]:
        late = takewhile(lambda entry: entry[1] <= now, self.unacked.items())
        return [number for number, _ in islice(late, most)]

    def awaits_buffer(self) -> bool:
        return self._waiter is not None

    def wait_for_buffer(self, need: int, on_grant: Callable[[], None]) -> None:
        """Wait until its connection's send buffer has room for `need` bytes."""
        output = self.connection.output
        self._waiter = output.buffer_waiters.join(
            need, lambda: output.buffer_room(True) >= need, on_grant
        )

    def stop_waiting(self) -> None:
        if self._waiter:
            self._waiter.leave()
            self._waiter = None
