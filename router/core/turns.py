"""Taking turns for room, so that nobody spins and a large message gets past small ones."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from router.core.agenda import Agenda
from router.core.trim import trim

TURN_SECONDS = 0.5  # a waiter that is called and does not come back loses its place


@dataclass(slots=True, eq=False)
class Waiter:
    line: "Line"
    need: int  # bytes, or pages
    fits: Callable[[], bool]
    call: Callable[[], None]
    called_at: float | None = None
    claim: "Waiter | None" = None  # its place in a second line, which it leaves with the first

    def is_first(self) -> bool:
        return self.line.first() is self

    def leave(self) -> None:
        self.line.remove(self)
        if self.claim:
            self.claim.leave()


class Line:
    """Those who wait for room in one place. The room that the first needs is kept for it."""

    __slots__ = ("_agenda", "_waiters", "reserved")

    def __init__(self, agenda: Agenda) -> None:
        self._agenda = agenda
        self._waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.reserved = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def first(self) -> Waiter | None:
        return next(iter(self._waiters), None)

    def join(self, need: int, fits: Callable[[], bool], call: Callable[[], None]) -> Waiter:
        """Have `call` run once, when this waiter is first and `fits()`."""
        waiter = Waiter(self, need, fits, call)
        self._waiters[waiter] = None
        if len(self._waiters) == 1:
            self._moved()
        return waiter

    def remove(self, waiter: Waiter) -> None:
        if waiter in self._waiters:
            del self._waiters[waiter]
            trim(self._waiters)
            self._moved()

    def nudge(self) -> None:
        """There may be room now."""
        if self._waiters:
            self._agenda.defer(self._call_first)

    def dismiss(self) -> None:
        """The place is gone. Call everyone, so that they try again and hear of it."""
        waiters, self._waiters = self._waiters, OrderedDict()
        self._moved()
        for waiter in waiters:
            if waiter.called_at is None:
                waiter.called_at = self._agenda.now
                waiter.call()

    def _moved(self) -> None:
        if self._waiters:
            self.reserved = next(iter(self._waiters)).need
            self._agenda.lines[self] = None
            self.nudge()
        else:
            self.reserved = 0
            self._agenda.lines.pop(self, None)

    def _call_first(self) -> None:
        first = self.first()
        if first is None:
            return
        if first.called_at is not None:
            if self._agenda.now - first.called_at > TURN_SECONDS:
                first.leave()
        elif first.fits():
            first.called_at = self._agenda.now
            first.call()
