"""The engine's side of the store: the transaction that is running, and the next one.

There is one at a time. Whatever happens while it runs is collected for the next, so the slower the
disk, the more each commit carries.

A commit is started, and synced, only for someone who waits for it. Nobody waits for an Ack, since
its client repeats it after a crash, so that goes with the next commit or at the next tick.

A query sees every commit so far, and its verb goes on before another begins. So what it has found
is stale only for a job that has changed since, and `current` has that job as it is now.
"""

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from operator import methodcaller
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from router.core.counters import Counters, Discard
from router.core.queues.groups.figures import StoreHealth
from router.core.queues.groups.room import Room
from router.core.scheduler import Alarm, Resume, Scheduler, Verb
from router.core.wait_queue import WaitQueue
from router.store.reads import Page, Reads, Scan
from router.store.records import (
    Body,
    Changes,
    Contents,
    Job,
    Kept,
    Outcome,
    Transaction,
    digest,
    position,
)
from router.store.rows import encode

MAX_UNCOMMITTED = 8 * 2**20  # bytes in the next transaction, beyond which publishers wait
CHANGE_BYTES = 1_024  # what a job that has changed counts for, beside its message
MAX_QUERIES = 64  # in one transaction
MAX_TOGETHER = 1_024  # things that one query asks about
TIDY_SECONDS = 1.0  # the store folds, tidies and measures its disk at least this often

T = TypeVar("T")
K = TypeVar("K")


class Changing(Protocol):
    """A backlog."""

    changed: dict[bytes, Job]

    def begin_commit(self, changes: Changes) -> None: ...

    def end_commit(self, kept: Kept, bodies: dict[int, bytes]) -> bool:
        """Return whether it has more to commit."""


class _Query(Struct):
    run: Callable[[Reads], Any]
    needs_fold: bool = False
    waiters: list[Resume] = []


class _Commit(Struct):
    """A transaction, and all that waits for it."""

    changes: Changes
    bodies: dict[int, bytes] = {}
    operations: list[Callable[[bool], None]] = []  # each is told whether it was committed
    waiters: list[tuple[Kept, Resume]] = []  # each for as many tries as it takes
    queries: list[_Query] = []
    size: int = 0  # bytes
    sync: bool = False
    tidy: bool = False


class Journal:
    def __init__(
        self,
        scheduler: Scheduler,
        counters: Counters,
        room: Room,
        contents: Contents,
        read_limit: int,
        on_outcome: Callable[[Outcome], None],
    ) -> None:
        """`read_limit` bounds what one transaction reads, in bytes."""
        self.scheduler, self.counters, self.room = scheduler, counters, room
        self._read_limit, self._on_outcome = read_limit, on_outcome
        # Workers may hold numbers that the store knows nothing of, if commits were lost or a backup
        # was restored. So numbers go on from the time in microseconds.
        self.next_number = max(contents.next_number, int(scheduler.wall * 1e6))
        self.first_number, self.started_at = self.next_number, scheduler.wall
        self.has_crashed = not contents.is_clean
        self.next = _Commit(Changes())
        self.dirty: dict[int, Changing] = {}  # by id, until all their changes are committed
        self.publishers = WaitQueue(scheduler)  # wait for the next transaction to begin
        self.health = StoreHealth(scheduler, counters)
        self.error = ""  # why the last transaction could not be committed whole, if so
        self.ready = False  # a transaction is wanted, and none is running
        self.begun = self.ended = 0  # transactions
        self.held = 0  # bytes that wait for a query before they are written
        self._running: _Commit | None = None
        self._queries: deque[_Query] = deque()
        self._joinable: dict[object, tuple[_Query, list[Any]]] = {}
        self._is_wanted = self._is_untidy = False
        self._is_synced = True
        self._tidied_at = 0.0

    def take_numbers(self, count: int = 1) -> int:
        """Return the first. Ids, turns and bodies are numbered from the same count."""
        self.next_number += count
        return self.next_number - count

    def is_behind(self) -> bool:
        """Whether the next transaction is as large as one may be."""
        return self.next.size + self.held >= MAX_UNCOMMITTED

    def await_room(self) -> Verb[None]:
        """For long work that changes jobs, which would pile up in memory on a full disk."""
        while self.error or self.is_behind():
            yield from Alarm(self.scheduler).sleep(0.05)

    def is_idle(self) -> bool:
        """Whether every change has been synced."""
        return self._is_synced and not (self._running or self._is_wanted or self._has_changes())

    def has_unsaved(self, group: int) -> bool:
        """Whether its row has changes that are not yet committed."""
        return any(it and group in it.changes.groups for it in (self._running, self.next))

    # Writing.

    def add_body(self, id: int, message: bytes) -> Body:
        self.next.bodies[id] = message
        return Body(id, digest(message), len(message))

    def add_operation(self, finish: Callable[[bool], None]) -> None:
        """For what has been put into `next` that a caller waits for. It is tried only once."""
        self.next.operations.append(finish)
        self.next.sync = self._is_wanted = True
        self.ready = not self._running

    def tried(self) -> Verb[bool]:
        """As an operation. Return whether the next commit was made."""
        is_committed: bool = yield self.add_operation
        return is_committed

    def want(self) -> None:
        """Have all the changes so far committed, which is enough for a crash of the server."""
        self._is_wanted, self.ready = True, not self._running

    def stored(self, least: Kept = Kept.ALL) -> Verb[None]:
        """Wait until the changes so far would outlast a power cut, or at least that part."""
        self.next.sync = True
        self.want()
        yield lambda resume: self.next.waiters.append((least, resume))

    # Reading.

    def ask(self, run: Callable[[Reads], T], needs_fold: bool = False) -> Verb[T]:
        """A query that does not look at the log `needs_fold`. It gets one, if there is room."""
        self._queries.append(query := _Query(run, needs_fold))
        self.want()
        result: T = yield query.waiters.append
        return result

    def ask_together(self, method: Callable[[Reads, list[K]], T], wanted: Iterable[K]) -> Verb[T]:
        """Those who ask at about the same time share one query, and each gets its whole result."""
        query, items = self._joinable.get(method) or (None, [])
        if query is None or len(items) >= MAX_TOGETHER:
            items = []
            self._queries.append(query := _Query(lambda reads: method(reads, items)))
            self._joinable[method] = query, items
        items += wanted
        self.want()
        result: T = yield query.waiters.append
        return result

    def scan(self, scan: Scan, with_bodies: bool = True) -> Verb[Page]:
        return self.bring_up_to_date(
            scan, (yield from self.ask(methodcaller("scan", scan, with_bodies)))
        )

    def current(self, found: Job) -> Job:
        backlog = self.dirty.get(found.group)
        return backlog.changed.get(found.id, found) if backlog else found

    def bring_up_to_date(
        self, scan: Scan, page: Page, changed: Iterable[Job] | None = None
    ) -> Page:
        """Put the jobs that have changed in place of those that were found."""
        if changed is None:
            backlogs = (it for id, it in self.dirty.items() if scan.group in (id, None))
            changed = (job for backlog in backlogs for job in backlog.changed.values())
        end = page.end if page.unread and page.unread.due <= scan.now else (scan.now, 2**63)
        newer = [job for job in scan.select(changed) if position(job) <= end]
        jobs = [job for job in page.jobs if self.current(job) is job] if self.dirty else page.jobs
        if not newer:
            return Page(jobs, page.end, page.unread)
        jobs = sorted(jobs + newer, key=position)
        return Page(jobs, max(page.end, position(jobs[-1])), page.unread)

    # The server runs these.

    def sync(self) -> None:
        """Have all the changes so far synced."""
        if not self._is_synced or self._has_changes():
            self.next.sync = True
            self.want()

    def tick(self) -> None:
        self.health.tick()
        self.sync()
        if self._is_untidy or self.error or self.scheduler.now - self._tidied_at >= TIDY_SECONDS:
            self.next.tidy, self._tidied_at = True, self.scheduler.now
            self.want()

    def begin(self) -> Transaction:
        """Hand over the next transaction, which must be `ready`. Its outcome goes to `finish`."""
        has_changes = self._has_changes()
        commit, self.next = self.next, _Commit(Changes())
        self._running, self.ready, self.begun = commit, False, self.begun + 1
        self.health.begin()
        transaction = Transaction(sync=commit.sync, tidy=commit.tidy, now=self.scheduler.wall)
        transaction.history_limit = self.room.history_limit()
        if has_changes:
            changes = commit.changes
            changes.next_number, changes.bodies = self.next_number, set(commit.bodies)
            changes.groups = {id: copy(row) for id, row in changes.groups.items()}
            for backlog in self.dirty.values():
                backlog.begin_commit(changes)
            transaction.changes, transaction.packed = changes, encode(changes)
            transaction.bodies = list(commit.bodies.items())
        self._is_synced = commit.sync or (self._is_synced and not has_changes)
        self._joinable.clear()
        while self._queries and len(commit.queries) < MAX_QUERIES:
            commit.queries.append(query := self._queries.popleft())
            transaction.queries.append(query.run)
            transaction.tidy |= query.needs_fold
        transaction.read_limit, self._is_wanted = self._read_limit, bool(self._queries)
        if not self.error and self.publishers:
            self.publishers.wake_all()
        return transaction

    def finish(self, outcome: Outcome) -> None:
        """Let all go on that waited for the transaction. The next cannot begin before they have."""
        commit, self.error, self.ended = self._running, outcome.error, self.begun
        assert commit is not None
        self.health.end(outcome.commit_seconds, outcome.error)
        for id, backlog in list(self.dirty.items()):
            if not backlog.end_commit(outcome.kept, commit.bodies):
                del self.dirty[id]
        if outcome.error:
            self._try_again(commit, outcome.kept)
        self.room.disk_free, self.room.history = outcome.disk_free, outcome.history
        self._is_untidy = outcome.is_untidy or (self._is_untidy and not commit.tidy)
        self.counters.history_dropped += outcome.history_dropped
        self.counters.results_dropped += outcome.results_dropped
        self.counters.discards[Discard.STORE_DAMAGED] += outcome.lost
        if outcome.totals or outcome.damage or outcome.batches:
            self._on_outcome(outcome)
        for finish in commit.operations:
            finish(not outcome.error)
        defer = self.scheduler.defer
        for least, resume in commit.waiters:
            if least <= outcome.kept:
                defer(resume)
        for query, result in zip(commit.queries, outcome.results, strict=False):
            for resume in query.waiters:
                defer(partial(resume, result))
        if unanswered := commit.queries[len(outcome.results) :]:
            self._queries.extendleft(reversed(unanswered))
            self._is_wanted = True
        if commit.waiters or commit.queries:
            defer(self._end_transaction)
        else:
            self._end_transaction()

    def _try_again(self, failed: _Commit, kept: Kept) -> None:
        """All but its operations go into the next transaction, ahead of what is newer."""
        next, changes = self.next, failed.changes
        next.sync |= failed.sync
        next.waiters[:0] = [each for each in failed.waiters if each[0] > kept]
        if kept < Kept.SETTINGS:
            next.changes.groups = changes.groups | next.changes.groups
            next.changes.unscheduled |= changes.unscheduled
            next.changes.paces = changes.paces | next.changes.paces
        jobs = [job for backlog in self.dirty.values() for job in backlog.changed.values()]
        needed = {job.body.id for job in jobs if job.body}
        next.bodies |= {id: body for id, body in failed.bodies.items() if id in needed}
        next.size = sum(CHANGE_BYTES + len(job.message) + len(job.result) for job in jobs)
        next.size += sum(map(len, next.bodies.values()))

    def _has_changes(self) -> bool:
        changes = self.next.changes
        return bool(
            self.dirty
            or changes.groups
            or changes.schedules
            or changes.unscheduled
            or changes.paces
            or changes.is_clean
        )

    def _end_transaction(self) -> None:
        self._running, self.ready = None, self._is_wanted
