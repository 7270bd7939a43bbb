"""Waiting for room in order, so that nobody spins and a large message gets past small ones."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from router.core.scheduler import Scheduler
from router.core.trim import trim

GRANT_SECONDS = 0.5  # a waiter that is granted room and does not come for it loses its place


@dataclass(slots=True, eq=False)
class Waiter:
    queue: "WaitQueue"
    need: int  # bytes
    fits: Callable[[], bool]
    on_grant: Callable[[], None]
    earlier_grants: "frozenset[WaitQueue]"  # from the queues that it waited in before this one
    granted_at: float | None = None

    def grant(self, now: float) -> None:
        if self.granted_at is None:
            self.granted_at = now
            self.on_grant()

    def leave(self) -> None:
        self.queue.remove(self)


class WaitQueue:
    """Those who wait for room in one place. The room that the first needs is reserved for it."""

    __slots__ = ("_scheduler", "_waiters", "reserved")

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.reserved = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def first(self) -> Waiter | None:
        return next(iter(self._waiters), None)

    def join(
        self,
        need: int,
        fits: Callable[[], bool],
        on_grant: Callable[[], None],
        earlier_grants: "frozenset[WaitQueue]" = frozenset(),
    ) -> Waiter:
        """Have `on_grant` run once, when this waiter is first and `fits()`."""
        waiter = Waiter(self, need, fits, on_grant, earlier_grants)
        self._waiters[waiter] = None
        if len(self._waiters) == 1:
            self._first_changed()
        return waiter

    def remove(self, waiter: Waiter) -> None:
        if waiter in self._waiters:
            del self._waiters[waiter]
            trim(self._waiters)
            self._first_changed()

    def wake(self) -> None:
        """There may be room now. Each tick looks as well, for room that came from elsewhere."""
        if self._waiters:
            self._scheduler.defer(self._grant_first)

    def wake_all(self) -> None:
        """Grant everyone, so that they all try again."""
        waiters, self._waiters = self._waiters, OrderedDict()
        self._first_changed()
        for waiter in waiters:
            waiter.grant(self._scheduler.now)

    def _first_changed(self) -> None:
        if first := self.first():
            self.reserved = first.need
            self._scheduler.repeat(self._grant_first)
            self.wake()
        else:
            self.reserved = 0
            self._scheduler.stop_repeating(self._grant_first)

    def _grant_first(self) -> None:
        first, now = self.first(), self._scheduler.now
        if first is None:
            return
        if first.granted_at is None:
            if first.fits():
                first.grant(now)
        elif now - first.granted_at > GRANT_SECONDS:
            first.leave()
