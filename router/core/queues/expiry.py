"""Cancelling the jobs that have expired, whether or not any worker asks for them."""

import math
from collections.abc import Mapping
from functools import partial

from router.core.queues.groups.group import Group
from router.core.queues.groups.journal import Journal
from router.core.scheduler import Verb, run
from router.store import scans
from router.store.records import DEAD, Job


class Expiry:
    """It passes over a job that is held, since that one is cancelled if it comes back."""

    def __init__(self, journal: Journal, groups: Mapping[int, Group], next_at: float) -> None:
        self._journal, self._scheduler, self._groups = journal, journal.scheduler, groups
        self._next_at, self._is_sweeping = next_at, False

    def note(self, time: float) -> None:
        """The store has a job that expires then."""
        self._next_at = min(self._next_at, math.ceil(time))

    def tick(self) -> None:
        if self._next_at <= self._scheduler.wall and not self._is_sweeping:
            run(self._sweep())

    def _sweep(self) -> Verb[None]:
        first, now, ask = int(self._next_at), self._scheduler.wall, self._journal.ask
        self._next_at, self._is_sweeping = math.inf, True
        cursor: scans.Cursor | None = first, 0
        while cursor:
            jobs, cursor = yield from ask(partial(scans.expired, cursor=cursor, now=now))
            if not self._cancel(jobs):
                self.note(first)
                break
        if (later := (yield from ask(partial(scans.next_expiry, after=now)))) < math.inf:
            self.note(later)
        self._is_sweeping = False

    def _cancel(self, found: list[Job]) -> bool:
        """Return False if the fate of one is not yet known."""
        expired, is_known = dict[Group, list[Job]](), True
        for job in map(self._journal.current, found):
            group = self._groups.get(job.group)
            if not group or job.state >= DEAD or job.number in group.backlog.holders:
                continue
            if group.awaits_reclaims() or job.number in group.backlog.sought:
                is_known = False
            elif group.is_overdue(job):
                group.backlog.pull(job)
                expired.setdefault(group, []).append(job)
        for group, jobs in expired.items():
            group.backlog.cancel(jobs)
            group.wake()
        return is_known
