"""A group: it outlives its members, and gives each of its jobs to one of them at a time."""

from collections.abc import Callable, Iterator

from router.core.counters import Discard
from router.core.queues.member import Ending, Member
from router.core.queues.messages import Messages
from router.core.queues.stored.backlog import Storage, StoredBacklog
from router.core.queues.stored.batch import BatchRun, StoredBatch
from router.core.queues.stored.departures import RECLAIM_SECONDS, Departures
from router.core.queues.stored.lane import LaneKind
from router.core.queues.stored.leases import Lease, Leases
from router.core.queues.subscription import Claim, Context, Subscription
from router.core.settings import MAX_RETRIES
from router.store.records import ROW_BYTES, BatchRow, GroupRow, Unread
from router.wire.limits import MAX_TEXT

KEPT_FOR_OTHERS = 1.0  # seconds for which a retry does not go to the member that failed it
MAX_FAILURES = 128  # in a row, after which the group is slowed
SLOWED_INTERVAL = 1.0  # seconds between the jobs of a group that is slowed


class Group(Subscription[BatchRun]):
    """docs/queues.md states its rules."""

    kind = "group"

    def __init__(
        self,
        context: Context,
        storage: Storage,
        row: GroupRow,
        lanes: dict[int, Unread],
        dead_letter: Callable[["Group", Lease, int, bytes], None],
    ) -> None:
        """`dead_letter` copies one of its jobs to the dead letters, with a reason."""
        super().__init__(context, row.id, row.pattern, row.name)
        self._journal, self._dead_letter = storage.journal, dead_letter
        self.backlog = StoredBacklog(storage, row, lanes, self._wake, self._row_gone)
        self.leases = Leases(context.counters, self.backlog)
        self.departures = Departures(
            self._scheduler, self._journal, self._blame, self._give_back, self._wake
        )
        # After a restart, workers may still be on its jobs, and need time to come and say so.
        self._opens_at = self._scheduler.now + RECLAIM_SECONDS if row.messages and row.id else 0.0
        self._failures = 0  # in a row, with no Ack
        self._slowed_until = 0.0
        self._stopped = False

    def __len__(self) -> int:
        return self.backlog.messages - self.backlog.incoming

    def __str__(self) -> str:
        return f"group {self.group.decode()} on {self.pattern.decode()}"

    def room(self, claim: Claim) -> int:
        """It may take more while it holds less than is still free, so a stuck one stops at half.

        Many stuck ones could halve the rest to nothing, so the last part is for empty groups.
        """
        free = self._journal.free()
        if self._journal.is_nearly_full() and self.backlog.messages:
            return 0
        if self.size() < free or claim.granted:
            return free // claim.sharers - ROW_BYTES - MAX_TEXT
        return 0

    def note_busy(self, queue: bytes, need: int) -> str:
        why = ": the store's disk is nearly full" if self._journal.is_short_of_disk() else ""
        return super().note_busy(queue, need) + why

    def prepare(self, messages: Messages) -> Callable[[bool], None]:
        def finish(committed: bool) -> None:
            if committed:
                self._counters.copies += len(row.lengths)
                self._counters.discards[Discard.GROUP_DELETED] += len(row.lengths) * self.closed
            on_commit(committed)

        row = self.backlog.new_row(messages)
        on_commit = self.backlog.insert(row, bytes(messages.payloads), cache=bool(self.members))
        return finish

    def resize(self, member: Member, window: int) -> None:
        self.departures.succeed(member)
        super().resize(member, window)

    def leave(self, member: Member, ending: Ending) -> None:
        super().leave(member, ending)
        if not self._stopped:
            self.departures.add(member, ending)
        if not self.members:
            self.backlog.drop_heads()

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
            self._ack(lease, run)

    def ack_in_flight(self, numbers: range) -> int:
        """Settle them whoever holds them, and return how many were in flight."""
        found = self.leases.find(numbers)
        for lease, run in found:
            self._ack(lease, run)
        return sum(len(run) for _, run in found)

    def ack_located(self, numbers: range, batches: list[StoredBatch]) -> None:
        self.ack_in_flight(numbers)  # they may have been reclaimed while the store was asked
        for batch in batches:
            for run in batch.unsent_among(numbers):
                self.backlog.settle(batch, batch.bits(run))
                self._count_acks(len(run))

    def reclaim(
        self, member: Member, numbers: range, attempt: int, batches: list[StoredBatch]
    ) -> None:
        """Lease to `member` those that its client last had as `attempt`, and nobody has had since.

        A suspect may have been charged for the break. That attempt is refunded.
        """
        now = self._scheduler.now
        for lease, run in self.leases.find(numbers):
            if lease.is_held_by(member.connection, attempt):
                self.leases.transfer(lease, run, member, now)
        for batch in batches:
            if batch.row.attempt <= attempt + (batch.row.lane == LaneKind.SUSPECT):
                refunded = max(1, min(attempt, MAX_RETRIES + 1))
                for run in batch.unsent_among(numbers):
                    self.leases.add(Lease(member, batch, refunded, reclaimed=True), run, now)

    def nack(self, member: Member, number: int, delay: float, reason: bytes) -> None:
        self._fail(member, number, delay, reason, LaneKind.DELAYED if delay else LaneKind.RETURNED)
        self._offer(member)

    def release(self, member: Member, number: int) -> None:
        self._give_back(member, range(number, number + 1), broken=False)
        self._offer(member)

    def reject(self, member: Member, number: int, reason: bytes) -> None:
        for lease, run in self._held(member, range(number, number + 1)):
            self._die(lease, run, reason)
        self._offer(member)

    def size(self) -> int:
        return self.backlog.size + self.backlog.dead_size

    def in_flight(self) -> int:
        return len(self.leases)

    def delayed(self) -> int:
        return self.backlog.delayed.count

    def is_failing(self) -> bool:
        return self._failures >= MAX_FAILURES

    def oldest_age(self) -> float | None:
        """A delayed job's age counts from when it fell due."""
        firsts = [lane.head[0].row if lane.head else lane.unread for lane in self.backlog.lanes]
        now = self._scheduler.wall
        since = [max(r.due, r.published_at) for r in (*firsts, self.leases.oldest_row()) if r]
        return max((now - time for time in since if time <= now), default=None)

    def _tick(self) -> None:
        if not self._stopped:
            super()._tick()

    def _wake(self) -> None:
        super()._wake()
        if self.members and not self._stopped:
            self.backlog.read_ahead()

    def _may_have_more(self) -> bool:
        if self._stopped or self._scheduler.now < self._opens_at:
            return False
        if self.departures.leavers:  # what is going back goes ahead of newer jobs
            return False
        if self.backlog.lookups:  # the next job may be one that is being acked or reclaimed
            return False
        return any(lane.head for lane in self.backlog.lanes)

    def _peek(self, member: Member, most: int, room: int) -> BatchRun | None:
        if not self._may_have_more():
            return None
        if self.is_failing():
            if self._scheduler.now < self._slowed_until:
                return None
            most = 1
        for lane in self.backlog.lanes:
            is_suspect = lane.id == LaneKind.SUSPECT
            if is_suspect and self.leases.suspect_of(member):
                continue
            if lane.head:
                if not self._is_kept_from(member, lane.head[0]):
                    return lane.head[0].peek(1 if is_suspect else most, room)
            elif lane.has_unread(self._scheduler.wall):
                self.backlog.read_ahead()
                return None
        return None

    def _is_kept_from(self, member: Member, batch: StoredBatch) -> bool:
        if batch.row.failed_by != member.id or len(self.members) == 1:
            return False
        return self._scheduler.now < batch.loaded_at + KEPT_FOR_OTHERS

    def _hand_out(self, member: Member, run: BatchRun) -> None:
        now = self._scheduler.now
        self.leases.add(Lease(member, run.batch, run.batch.row.attempt), run.numbers, now)
        self._slowed_until = now + SLOWED_INTERVAL
        self.backlog.read_ahead()

    def _held(self, member: Member, numbers: range) -> Iterator[tuple[Lease, range]]:
        return ((lease, run) for lease, run in self.leases.find(numbers) if lease.member is member)

    def _ack(self, lease: Lease, run: range) -> None:
        self.leases.settle(lease, run)
        self._count_acks(len(run))
        self._failures = 0
        self._offer(lease.member)

    def _fail(self, member: Member, number: int, delay: float, reason: bytes, lane: int) -> None:
        for lease, run in self._held(member, range(number, number + 1)):
            self._failures += 1
            if lease.attempt > self._max_retries:
                self._die(lease, run, reason)
            else:
                self._count_retry()
                self._move(lease, run, lane, delay, lease.attempt + 1, failed_by=member.id)

    def _give_back(self, member: Member, numbers: range, broken: bool) -> None:
        for lease, run in self._held(member, numbers):
            lane = LaneKind.SUSPECT if broken or lease.is_suspect() else LaneKind.RETURNED
            self._move(lease, run, lane, 0, lease.attempt)

    def _move(
        self, lease: Lease, run: range, lane: int, delay: float, attempt: int, failed_by: int = 0
    ) -> None:
        row = lease.batch.row._replace(
            lane=lane,
            due=delay and self._scheduler.wall + delay,
            first=run.start,
            attempt=attempt,
            failed_by=failed_by,
            lengths=lease.batch.lengths(run),
        )
        self.backlog.copy(row, lease.batch, run.start)
        self.leases.settle(lease, run)

    def _die(self, lease: Lease, run: range, reason: bytes) -> None:
        self._count_death()
        self._dead_letter(self, lease, run.start, reason)
        self.leases.settle(lease, run)

    def _blame(self, member: Member) -> None:
        """A broken connection costs an attempt only to its suspect, or to its only job."""
        held = member.unacked
        for number in list(held) if len(held) == 1 else self.leases.suspect_of(member):
            self._fail(member, number, 0, b"connection lost", LaneKind.SUSPECT)

    def _row_gone(self, row: BatchRow) -> None:
        self.publishers.wake()
