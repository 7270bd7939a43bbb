"""A group: it outlives its members, and gives each of its jobs to one of them at a time."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from router.core.counters import Discard
from router.core.queues.consumer import Absent
from router.core.queues.member import Ending, Member
from router.core.queues.messages import Messages
from router.core.queues.stored.batch import StoredBatch
from router.core.queues.stored.dead_letters import DeadLetters
from router.core.queues.stored.deadlines import Deadlines
from router.core.queues.stored.dispatch import Dispatcher
from router.core.queues.stored.history import Forgetting, History
from router.core.queues.stored.leases import Lease
from router.core.queues.stored.storage import Located, Storage
from router.core.queues.subscription import Claim, Context
from router.store.records import NO_BODY, ROW_BYTES, Body, Death, GroupRow, JobRow, State
from router.wire.limits import MAX_RETRIES, MAX_TEXT
from router.wire.policy import Policy

TAKER_SECONDS = 3  # after a take, for which the group counts as having a worker


class Group(Dispatcher):
    """docs/reference/queues.md states its rules."""

    def __init__(
        self,
        context: Context,
        storage: Storage,
        row: GroupRow,
        letters: DeadLetters,
        forgetting: Forgetting,
    ) -> None:
        super().__init__(context, storage, row)
        self.name, self._letters, self._ledger = row.name, letters, storage.ledger
        self.history = History(storage, self.backlog, forgetting)
        self._deadlines = Deadlines(storage, row, self._spares_loans, self._time_out)
        self._taken_at = -math.inf  # when a take last ended
        self._prepared: deque[JobRow] = deque()  # await their commits, which come in this order
        self._used_at = self._scheduler.now  # when it was last declared, or left

    def __str__(self) -> str:
        return f"group {self.name.decode()} on {self.pattern.decode()}"

    @property
    def policy(self) -> Policy:
        return self.backlog.policy

    def room(self, claim: Claim) -> int:
        """It may take more while it holds less than is still free, so a stuck one stops at half.

        Many stuck ones could halve the rest to nothing, so the last part is for empty groups.

        A follow-up may go a little past both limits. Only finished jobs make room, and none would
        finish if every worker waited to publish to its own full group.
        """
        free = self._transactions.free()
        is_last_part = self._transactions.is_nearly_full() and self.totals.messages
        may_grow = (self.size() < free or claim.granted) and not is_last_part
        if claim.is_follow_up and not may_grow:
            whole = self._transactions.used + free
            may_grow = self.size() < whole * 9 // 16 and free > whole // 32
        return free // claim.groups - ROW_BYTES - MAX_TEXT if may_grow else 0

    def note_busy(self, queue: bytes, need: int) -> str:
        why = ": the store's disk is nearly full" if self._transactions.is_short_of_disk() else ""
        return super().note_busy(queue, need) + why

    def prepare(self, parts: list[Messages]) -> None:
        self._prepared += map(self.backlog.insert, parts)

    def commit(self, parts: list[Messages]) -> None:
        for part in parts:
            self._counters.copies += len(part.lengths)
            self.figures.published += len(part.lengths)
            if self.closed:
                self._counters.discards[Discard.GROUP_DELETED] += len(part.lengths)
            if batch := self.backlog.commit(self._prepared.popleft(), bool(self.members)):
                self._take_new(batch, part.payloads)

    def roll_back(self, parts: list[Messages]) -> None:
        for _ in parts:
            self.backlog.roll_back(self._prepared.popleft())

    def resize(self, member: Member, window: int) -> None:
        if member in self.members:  # it may have left while its Resize waited for the store
            self.departures.succeed(member)
        if not (window or member.window):  # its client says that it is busy with other work
            self.note_take()
        super().resize(member, window)

    def leave(self, member: Member, ending: Ending) -> None:
        super().leave(member, ending)
        self.note_use()
        if not self._stopped:
            # A dead letter cannot be reclaimed. So if the break would use up a job's last attempt,
            # its client is first given time to come back.
            waits = ending is Ending.BROKEN and any(
                map(self._is_last_attempt, self._to_blame(member))
            )
            self.departures.add(member, Ending.REPLACED if waits else ending)
        if not self.members:  # the next take may come in a moment
            self._scheduler.after_tick(self._drop_unwanted_heads)

    def stop(self) -> None:
        """For a shutdown: hand out nothing more, and charge no attempt for what is cut short."""
        self._stopped = True
        self.departures.clear()

    def close(self, reason: Discard) -> None:
        super().close(reason)
        self.stop()
        self.leases.clear()
        self.backlog.delete()

    def ack(self, member: Member, numbers: range) -> None:
        for lease, run in self._held(member, numbers):
            self._ack(lease, run, member.client.label)
        self._transactions.commit()  # since this kind of Ack is not repeated after a crash

    def ack_in_flight(self, numbers: range, worker: bytes, result: bytes) -> int:
        """Settle them whoever holds them, and return how many were in flight."""
        count = 0
        for lease, run in self.leases.find(numbers):
            self._ack(lease, run, worker, result)
            count += len(run)
        return count

    def ack_located(
        self, numbers: range, worker: bytes, result: bytes, batches: Iterable[StoredBatch]
    ) -> None:
        """A job is done even if a break has cost it its last attempt, or let it be cancelled."""
        self.ack_in_flight(numbers, worker, result)  # they may have been reclaimed meanwhile
        for batch in batches:
            if batch.row.state in (State.DONE, State.DAMAGED):
                continue
            for run in (
                [batch.numbers] * batch.unsettled if batch.is_dead else batch.unsent_among(numbers)
            ):
                self.history.remember(batch, run, State.DONE, batch.row.attempt, worker, result)
                if batch.is_dead:
                    self._letters.delete(batch)
                else:
                    self.backlog.remove(batch, batch.bits(run))
                    self._count_acks(len(run) * batch.is_alive)
                    self.leases.forget_progress(run)
                    if batch.row.state == State.LENT:
                        self.figures.runs.add(self.lent_for(batch.row))
                    self._failures.clear()

    def cancel(
        self, batch: StoredBatch, numbers: range, is_needed: bool = False
    ) -> StoredBatch | None:
        """Return the row that says so. If that `is_needed`, `uncancel` may follow."""
        row = batch.row
        how = State.CANCELLED, row.attempt, row.worker
        cancelled = self.history.remember(batch, numbers, *how, is_needed=is_needed)
        self.backlog.remove(batch, batch.bits(numbers))
        self._counters.discards[Discard.CANCELLED] += 1
        self._wake()
        return cancelled

    def cancel_held(self, member: Member, number: int, reason: bytes) -> None:
        for lease, run in self._held(member, range(number, number + 1)):
            how = State.CANCELLED, lease.attempt, member.client.label
            self.history.remember(lease.batch, run, *how, reason=reason)
            self.leases.settle(lease, run)
            self._counters.discards[Discard.CANCELLED] += 1
        self.offer(member)

    def uncancel(self, batch: StoredBatch, numbers: range, cancelled: StoredBatch) -> None:
        """For a cancel that was to be part of a commit which has failed."""
        if cancelled.unsettled and not self.closed:  # or else an Ack has come for it meanwhile
            self.backlog.remove(cancelled, cancelled.unsettled)
            self.backlog.restore(batch, batch.bits(numbers))
            self._counters.discards[Discard.CANCELLED] -= 1

    def reclaim(
        self, member: Member, numbers: range, attempt: int, batches: Iterable[StoredBatch]
    ) -> None:
        """Lease to `member` those that its client last had as `attempt`, and nobody has had since.

        A suspect may have been charged for the break. That attempt is refunded.
        """
        now = self._scheduler.now
        for lease, run in self.leases.find(numbers):
            if lease.is_held_by(member.client, attempt):
                self.leases.transfer(lease, run, member, now)
        for batch in batches:
            if batch.is_waiting and batch.row.attempt <= attempt + (
                batch.row.state == State.SUSPECT
            ):
                refunded = max(1, min(attempt, MAX_RETRIES + 1))
                for run in batch.unsent_among(numbers):
                    lease = Lease(member, batch, refunded, now, reclaimed=True)
                    self.leases.add(lease, run, sum(batch.lengths(run)))

    def nack(self, member: Member, number: int, delay: float, reason: bytes) -> None:
        self._fail(member, number, delay, reason, State.DELAYED if delay else State.RETURNED)
        self.offer(member)

    def release(self, member: Member, number: int, delay: float = 0.0) -> None:
        self._give_back(member, range(number, number + 1), False, delay)
        self.offer(member)

    def rewrite(self, number: int, new: Messages) -> None:
        """If the job is in flight, release it with the payload, headers and due time of `new`."""
        for lease, run in self.leases.find(range(number, number + 1)):
            row, payload = self._moved(lease, run, State.RETURNED, 0), bytes(new.payloads)
            row = row._replace(
                state=State.DELAYED if new.due else State.RETURNED,
                due=new.due,
                first=self.totals.take_numbers(1),
                envelope=row.envelope._replace(has_headers=new.envelope.has_headers),
                lengths=new.lengths,
                body=Body.of(row.id, payload) if payload else NO_BODY,
                offset=0,
            )
            self.figures.runs.add(self._scheduler.now - lease.since)
            self.backlog.branch(lease.batch, row, payload)
            self.leases.settle(lease, run)
            self.offer(lease.member)

    def report_progress(self, member: Member, number: int, text: bytes) -> None:
        if number in member.unacked:
            self.leases.set_progress(number, text)

    def reject(self, member: Member, number: int, reason: bytes) -> None:
        for lease, run in self._held(member, range(number, number + 1)):
            self._note_failure(lease, reason)
            self._die(lease, run, reason)
        self.offer(member)

    def lend(
        self, member: Member, number: int, seconds: float, progress: bytes | None = None
    ) -> None:
        """The job stays in flight for that long without its member, whose id then stands for it."""
        for lease, run in self._held(member, range(number, number + 1)):
            progress = self.leases.progress.get(number) if progress is None else progress
            since = self._scheduler.wall - (self._scheduler.now - lease.since)
            self._move(lease, run, State.LENT, seconds, failed_by=member.id, lent_at=since)
            self._deadlines.note(self._scheduler.wall + seconds)
            if progress:
                self.leases.set_progress(number, progress)

    def call_in(self, member: Member, number: int, batches: Iterable[StoredBatch]) -> bool:
        """Have `member` hold the job that was lent to its id, if that is among these."""
        for batch in batches:
            if batch.row.state == State.LENT and batch.row.failed_by == member.id and batch.unsent:
                since = self._scheduler.now - self.lent_for(batch.row)
                lease = Lease(member, batch, batch.row.attempt, since, reclaimed=True)
                self.leases.add(lease, range(number, number + 1), 0)
                return True
        return False

    def lent_for(self, row: JobRow) -> float:
        return max(0, self._scheduler.wall - row.lent_at)

    def requeue(self, letter: StoredBatch) -> None:
        """Make a dead letter a new job, at the back of the line. It has yet to be deleted."""
        row = letter.row._replace(
            id=self._ledger.new_id(),
            group_id=self.id,
            state=State.BEHIND if letter.row.partition else State.NEW,
            first=self.totals.take_numbers(1),
            attempt=1,
            death=None,
            reason=letter.row.death.reason if letter.row.death else b"",
        )
        self.backlog.branch(letter, row)
        self._counters.copies += 1
        self.figures.published += 1

    def size(self) -> int:
        return self.totals.size + self.totals.dead_size

    def note_use(self) -> None:
        self._used_at = self._scheduler.now

    def note_take(self) -> None:
        self._used_at = self._taken_at = self._scheduler.now

    def is_attended(self) -> bool:
        has_takers = self.totals.lent or self._scheduler.now - self._taken_at < TAKER_SECONDS
        return bool(has_takers) or super().is_attended()

    def has_expired(self) -> bool:
        expires = self.backlog.policy.expires
        if expires is None or self.members or self.totals.lent or self._stopped:
            return False
        return self.unused_for() >= expires

    def unused_for(self) -> float:
        return self._scheduler.now - self._used_at

    def hung_members(self) -> list[Member]:
        now, has_work = self._scheduler.now, self.waiting() and not self.totals.paused
        return [each for each in self.members if each.hung_for(now) and (each.unacked or has_work)]

    def oldest_age(self) -> float | None:
        """A delayed job's age counts from when it fell due."""
        now, lanes = self._scheduler.wall, self.backlog.lanes
        rows = [lane.head[0].row for lane in lanes if lane.head] + [self.leases.oldest_row()]
        since = [max(row.due, row.envelope.published_at) for row in rows if row]
        since += [max(lane.unread) for lane in lanes if lane.unread]
        return max((now - time for time in since if time <= now), default=None)

    def _drop_unwanted_heads(self) -> None:
        if not self.members:
            self.backlog.drop_heads()

    def _spares_loans(self) -> bool:
        """A worker could not be heard while the server was down."""
        return self._stopped or self._scheduler.now < self._opens_at

    def _time_out(self, located: Located) -> None:
        for batch, payloads in located.items():
            row = batch.row
            member = Member.stand_in(row.failed_by, Absent(row.worker))
            if payloads is None:
                self.backlog.set_aside(batch)
            elif self.lookups.sought_in(row) & 1:  # its worker is being heard just now
                self._deadlines.note(row.due)
            elif self.call_in(member, row.first, [batch]):
                self.nack(member, row.first, 0, b"timed out")

    def _held(self, member: Member, numbers: range) -> Iterator[tuple[Lease, range]]:
        return ((lease, run) for lease, run in self.leases.find(numbers) if lease.member is member)

    def _ack(self, lease: Lease, run: range, worker: bytes, result: bytes = b"") -> None:
        self.history.remember(lease.batch, run, State.DONE, lease.attempt, worker, result)
        self.leases.settle(lease, run)
        self._count_acks(len(run))
        self.figures.runs.add(self._scheduler.now - lease.since, len(run))
        self._failures.clear()
        self.offer(lease.member)

    def _fail(self, member: Member, number: int, delay: float, reason: bytes, state: State) -> None:
        for lease, run in self._held(member, range(number, number + 1)):
            self._note_failure(lease, reason)
            if not self.is_failing():
                self._failures.add(lease.batch.row.partition or object())
            if self._is_last_attempt(number):
                self._die(lease, run, reason)
            else:
                self._count_retry()
                blame = {"attempt": lease.attempt + 1, "failed_by": member.id, "reason": reason}
                self._move(lease, run, state, delay, **blame)

    def _note_failure(self, lease: Lease, reason: bytes) -> None:
        self.figures.runs.add(self._scheduler.now - lease.since)
        self.figures.note_failure(reason)

    def _give_back(self, member: Member, numbers: range, broken: bool, delay: float = 0.0) -> None:
        for lease, run in self._held(member, numbers):
            state = State.SUSPECT if broken or lease.is_suspect else State.RETURNED
            self._move(lease, run, State.DELAYED if delay else state, delay)

    def _die(self, lease: Lease, run: range, reason: bytes) -> None:
        death = Death(self.id, self._scheduler.wall, self.pattern, self.name, reason)
        self._move(lease, run, State.DEAD, 0, death=death, reason=b"")
        self._count_death()
        self._letters.note_death()

    def _move(self, lease: Lease, run: range, state: State, delay: float, **changes: Any) -> None:
        """Give jobs in flight another state. Their payloads stay where they are."""
        self.backlog.branch(lease.batch, self._moved(lease, run, state, delay)._replace(**changes))
        self.leases.settle(lease, run)

    def _moved(self, lease: Lease, run: range, state: State, delay: float) -> JobRow:
        return lease.batch.part(run)._replace(
            id=self._ledger.new_id(),
            state=state,
            due=self._scheduler.wall + delay if delay else 0.0,
            attempt=lease.attempt,
            failed_by=0,
            worker=lease.member.client.label,
        )

    def _to_blame(self, member: Member) -> list[int]:
        """A broken connection costs an attempt only to its suspect, or to its only job."""
        held = member.unacked
        return list(held) if len(held) == 1 else self.leases.suspect_of(member)

    def _is_last_attempt(self, number: int) -> bool:
        return self.leases.by_number[number].attempt > self.policy.retries

    def _blame(self, member: Member) -> None:
        for number in self._to_blame(member):
            self._fail(member, number, 0, b"connection lost", State.SUSPECT)
