"""The bound on messages that are too large for a slot's buffers or a page."""

from collections import OrderedDict
from collections.abc import Callable

from router.core.scheduler import Scheduler

STALLED_SECONDS = 0.25  # without a part, after which a transfer may have to give way

Drop = Callable[[], None]  # abandons a transfer, and calls `end_transfer`


class LargeMemory:
    """Such a message is either in transfer, or held.

    A transfer can be dropped without loss: it is a message that is not yet Accepted, a job that
    is still in the store, or a reply whose caller is then told.
    A held message was Accepted and exists nowhere else. Those may take only
    half, so that receivers who stall cannot stop the transfers.
    """

    def __init__(self, limit: int, scheduler: Scheduler) -> None:
        self.limit, self._scheduler = limit, scheduler
        self.in_transfer = self.held = 0
        self._transfers: OrderedDict[Drop, tuple[int, float]] = OrderedDict()  # size, last moved
        self._holders: dict[int, int] = {}  # of each payload, by its id

    def begin_transfer(self, drop: Drop, size: int) -> bool:
        """Return whether there is room, once those that have stalled longest are dropped."""
        while self._transfers and self.in_transfer + self.held + size > self.limit:
            oldest, (_, moved_at) = next(iter(self._transfers.items()))
            if self._scheduler.now - moved_at < STALLED_SECONDS:
                return False
            oldest()
        self._transfers[drop] = size, self._scheduler.now
        self.in_transfer += size
        return True

    def note_progress(self, drop: Drop) -> None:
        self._transfers[drop] = self._transfers.pop(drop)[0], self._scheduler.now

    def end_transfer(self, drop: Drop) -> None:
        self.in_transfer -= self._transfers.pop(drop)[0]

    def may_hold(self, size: int, holds: int) -> bool:
        """A receiver may take more while what it `holds` is less than is free."""
        free = self.limit // 2 - self.held
        return size <= free and holds < free

    def hold(self, payload: bytes | memoryview) -> None:
        """However many hold one payload, it counts once."""
        holders = self._holders.get(id(payload), 0)
        self._holders[id(payload)] = holders + 1
        self.held += 0 if holders else len(payload)

    def release(self, payload: bytes | memoryview) -> None:
        if holders := self._holders.pop(id(payload)) - 1:
            self._holders[id(payload)] = holders
        else:
            self.held -= len(payload)


def keep(payload: memoryview) -> memoryview:
    """A view that outlives its frame. A frame that came in parts has memory of its own already."""
    return payload if isinstance(payload.obj, bytearray) else memoryview(bytes(payload))
