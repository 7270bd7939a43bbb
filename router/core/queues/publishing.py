"""Putting messages in backlogs: in every one that matches, or in none."""

import logging
from bisect import bisect_left
from itertools import accumulate

from router.core.connections.connection import Connection
from router.core.counters import Counters
from router.core.queues.backlog import record_size
from router.core.queues.kinds import DeadLetterMetadata, Lossy
from router.core.queues.registry import Queues
from router.core.queues.subscription import Subscription
from router.core.scheduler import Scheduler
from router.core.wait_queue import Waiter
from router.wire import frames
from router.wire.batches import Batch, fitting
from router.wire.errors import Refusal
from router.wire.frames import Status
from router.wire.names import check_queue

FAN_OUT_BYTES = 2**20  # one frame copies no more than this in all, or else just one message
LOG_EVERY = 100_000


class Publishing:
    """A handler for each frame, named after it."""

    def __init__(self, queues: Queues, scheduler: Scheduler, counters: Counters) -> None:
        self._queues, self._pool, self._scheduler, self._counters = (
            queues,
            queues.pool,
            scheduler,
            counters,
        )
        self.open = True
        self._logged = 0
        self._logged_at = -1.0

    def publish(self, source: Connection, tag: int, queue: bytes, data: memoryview) -> None:
        batch = Batch(data)
        batch.check()
        targets = self._queues.index.match(check_queue(queue))
        self._store(source, tag, queue, targets, batch.lengths, batch.payloads)

    def requeue(self, source: Connection, tag: int, subscriber: int, number: int) -> None:
        letters, member = self._queues.dead_letters, self._queues.member(source, subscriber)
        if member is None or member.subscription is not letters or number not in member.in_flight:
            raise Refusal(f"this connection does not hold dead letter {number}")
        run = letters.unacked[number]
        metadata = DeadLetterMetadata.of(run)
        home = self._queues.groups.get((metadata.pattern, metadata.group))
        home = home or self._queues.subscriptions.get(metadata.origin)
        targets = [home] if home else []
        if self._store(source, tag, metadata.queue, targets, run.lengths, run.payloads):
            letters.ack(member, range(number, number + 1))

    def close(self) -> None:
        self.open = False

    def tick(self) -> None:
        published = self._counters.published
        due = published // LOG_EVERY > self._logged // LOG_EVERY
        if due and self._scheduler.now - self._logged_at >= 1:
            self._logged, self._logged_at = published, self._scheduler.now
            self._counters.log(logging.INFO, f"published {published:,} messages so far")

    def _store(
        self,
        source: Connection,
        tag: int,
        queue: bytes,
        targets: list[Subscription],
        lengths: tuple[int, ...],
        payloads: memoryview,
    ) -> int:
        """Store the longest prefix that all `targets` have room for, answer, and give its count."""
        for target in targets:
            target.repack_for(record_size(frames.pack_texts(queue), 1, lengths[0]))
        free = self._free_for(source.waiters.get(tag))
        granted = source.stop_waiting(tag)
        if not (targets and self.open):
            self._counters.unavailable += 1
            why = b"no subscription takes it" if self.open else b"the server is shutting down"
            source.answer(tag, Status.UNAVAILABLE, 0, why)
            return 0

        envelope = frames.pack_texts(queue)
        count = len(lengths)
        if len(targets) * (len(payloads) + 2 * count) > FAN_OUT_BYTES:
            count = fitting(lengths, FAN_OUT_BYTES // len(targets)) or 1
        if free <= len(targets):  # room is scarce
            need = record_size(envelope, 1, lengths[0])
            full = self._full(targets, need, free)
            ahead = None if granted else next((s for s in targets if s.publishers), None)
            if blocker := full or ahead:
                self._refuse(source, tag, queue, targets, blocker, need)
                return 0
            count = self._longest_prefix(targets, envelope, lengths[:count], free)
            # A lossy subscription may use only the pages that the others leave.
            targets.sort(key=lambda target: isinstance(target, Lossy))
        if count < len(lengths):
            lengths = lengths[:count]
            payloads = payloads[: sum(lengths)]

        for target in targets:
            target.store(envelope, lengths, payloads)
        self._counters.accepted += count
        self._counters.published += count
        source.answer(tag, Status.ACCEPTED, count)
        return count

    def _free_for(self, waiter: Waiter | None) -> int:
        """The shared pages that a publisher may take."""
        has_reservation = waiter and waiter.reservation and waiter.reservation.is_first()
        return self._pool.shared_free if has_reservation else self._pool.unreserved

    def _full(self, targets: list[Subscription], size: int, free: int) -> Subscription | None:
        """The one to blame if not all of `targets` can store a record of `size` bytes."""
        needy = [target for target in targets if not target.has_room(size)]
        if len(needy) <= free:
            return None
        return max(needy, key=lambda target: len(target.backlog.pages))

    def _longest_prefix(
        self, targets: list[Subscription], envelope: bytes, lengths: tuple[int, ...], free: int
    ) -> int:
        if not self._full(targets, record_size(envelope, len(lengths), sum(lengths)), free):
            return len(lengths)
        sizes = [record_size(envelope, n, size) for n, size in enumerate(accumulate(lengths), 1)]
        return bisect_left(sizes, True, key=lambda size: bool(self._full(targets, size, free)))

    def _refuse(
        self,
        source: Connection,
        tag: int,
        queue: bytes,
        targets: list[Subscription],
        blocker: Subscription,
        need: int,
    ) -> None:
        def fits() -> bool:
            blocker.repack_for(need)
            matching = [blocker] if alone else self._queues.index.match(queue)
            # If this one has room and another has none, the publisher must move to that one's line.
            return blocker.has_room(need) or not self._full(matching, need, self._free_for(waiter))

        alone = len(targets) == 1
        waiter = source.wait(tag, blocker.publishers, need, fits)
        if (pages := sum(not target.has_room(need) for target in targets)) > 1:
            waiter.reserve(self._pool.reservations, pages)
        blocker.last_refusal = (self._scheduler.now, queue, need)
        self._counters.busy += 1
        source.answer(tag, Status.BUSY, 0, f"{blocker} is full".encode())
