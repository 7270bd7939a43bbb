"""A group's rate and its concurrency."""

import math
from collections.abc import Callable

from router.core.queues.groups.journal import Journal
from router.core.scheduler import Verb, run
from router.store.records import GroupRow, Kept
from router.wire.policy import Policy

# A timer is never exactly on time. Lateness up to this long is made up for by the next jobs, and
# the gaps are longer by as much a second, so that no second has more than its share.
SLACK = 0.02
OPEN_SECONDS = 1.0


class Limits:
    """A group with a rate hands out only up to a time that the store has been told.

    It moves that on a second at a time, and a restart counts from there, so it gives no extra job.
    """

    def __init__(self, journal: Journal, row: GroupRow, wake: Callable[[], None]) -> None:
        self._journal = journal
        self._scheduler = journal.scheduler
        self._row = row
        self._wake = wake
        ago = max(0, self._scheduler.wall - row.open_until)
        self._last = self._scheduler.now - ago  # when its last job was due to go
        self._open_until = -math.inf  # a time of day, as the store has it
        self._open_for = OPEN_SECONDS  # longer on a slow disk
        self.is_extending = False

    def allow_one(self, policy: Policy, in_flight: int) -> bool:
        """If it is too early, `wake` is called when the time has come."""
        if in_flight >= (policy.concurrency or math.inf):
            return False
        if not policy.rate:
            return True
        if self._scheduler.now < (due := self._last + (1 + SLACK) / policy.rate):
            self._scheduler.call_at(due, self._wake)
            return False
        if not self.is_extending and self._open_until - self._scheduler.wall < self._open_for / 2:
            run(self._extend())
        return self._scheduler.wall <= self._open_until

    def note_handed_out(self, policy: Policy) -> None:
        if policy.rate:
            now, due = self._scheduler.now, self._last + (1 + SLACK) / policy.rate
            self._last = due if now - due <= SLACK else now

    def _extend(self) -> Verb[None]:
        row, began, self.is_extending = self._row, self._scheduler.now, True
        row.open_until = self._scheduler.wall + self._open_for
        self._journal.next.changes.groups[row.id] = row
        yield from self._journal.stored(Kept.SETTINGS)
        self._open_until, self.is_extending = row.open_until, False
        self._open_for = max(OPEN_SECONDS, 4 * (self._scheduler.now - began))
        self._wake()
