"""One generation of one slot."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from router.core.ledger import Cause
from router.core.output import Output
from router.core.region import INPUT_BYTES, Region
from router.core.turns import Line, Waiter
from router.wire import frames
from router.wire.frames import Status
from router.wire.ids import RouterId
from router.wire.limits import MAX_WAITS

if TYPE_CHECKING:
    from router.core.subscription import Member


class Connection:
    """All that the core knows of a client. Once closed it is inert: nothing can reach it."""

    __slots__ = (
        "_base",
        "_region",
        "admitted",
        "at_eof",
        "bytes_in",
        "callers",
        "calls",
        "cause",
        "detail",
        "end",
        "extended",
        "id",
        "members",
        "name",
        "opened_at",
        "output",
        "packed_id",
        "peer",
        "search_text",
        "shared",
        "stamp",
        "start",
        "waiters",
    )

    def __init__(self, id: RouterId, peer: str, region: Region, output: Output, now: float) -> None:
        self.id, self.peer, self.output, self.opened_at = id, peer, output, now
        self.packed_id = id.pack()
        self.stamp = bytes([frames.DELIVER.type]) + self.packed_id  # turns its Sends into Delivers
        self._region = region
        # Offsets in the region: the input from `start` to `end` has yet to be handled.
        self._base = self.start = self.end = region.slot_start(id.slot)
        self.at_eof = False
        self.bytes_in = 0

        self.admitted = False  # owes no token
        self.extended = False  # its Hello was accepted
        self.name = b""
        self.shared = False
        self.search_text = f"{id} {peer}"  # what the status page's filter looks in
        self.cause: Cause | None = None  # set from the moment that it is closing
        self.detail = ""

        self.waiters: dict[int, Waiter] = {}  # its refused batches, by tag
        self.calls: dict[int, Connection] = {}  # who owes it a reply, by tag
        self.callers: dict[tuple[bytes, int], Connection] = {}  # whom it owes one, by id and tag
        self.members: dict[int, Member] = {}  # its subscribers, by tag

    def recv_buffer(self) -> memoryview:
        """Where to receive. The view is good until `received`."""
        if self.start > self._base:
            left = self.end - self.start
            if left:
                self._region.memory.move(self._base, self.start, left)
            self.start, self.end = self._base, self._base + left
        return self._region.view[self.end : self._base + INPUT_BYTES]

    def received(self, count: int) -> None:
        """Note that `count` bytes were put in `recv_buffer()`. Zero is the end of the stream."""
        self.end += count
        self.bytes_in += count
        self.at_eof = not count

    def answer(
        self, tag: int, status: Status = Status.ACCEPTED, count: int = 0, detail: bytes = b""
    ) -> None:
        self.output.answer(frames.ANSWER.head(len(detail), tag, status, count) + detail)

    def wait(self, tag: int, line: Line, need: int, fits: Callable[[], bool]) -> Waiter:
        """Have a Room frame sent for `tag` when its turn has come."""
        if len(self.waiters) >= MAX_WAITS:
            raise ValueError(f"{MAX_WAITS} batches wait for room, which is the limit")
        room = partial(self.output.answer, frames.ROOM.pack(tag))
        waiter = self.waiters[tag] = line.join(need, fits, room)
        return waiter

    def stop_waiting(self, tag: int) -> bool:
        """Give up the place of `tag` in its line. Return whether its turn had come."""
        waiter = self.waiters.pop(tag, None)
        if waiter is None:
            return False
        waiter.leave()
        return waiter.called_at is not None

    def __str__(self) -> str:
        return f"{self.name.decode()} ({self.id})" if self.name else str(self.id)
