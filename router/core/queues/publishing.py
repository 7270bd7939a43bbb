"""Publish and Requeue: putting messages into subscriptions."""

import logging
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, cast

from router.core.connections.connection import Connection
from router.core.counters import Counters, Incident
from router.core.large_memory import keep
from router.core.queues.admission import Admission
from router.core.queues.memory.paged import PagedSubscription
from router.core.queues.memory.plain import Plain
from router.core.queues.messages import Messages
from router.core.queues.registry import Queues
from router.core.queues.stored.batch import StoredBatch
from router.core.queues.stored.group import Group
from router.core.queues.stored.leases import Lease
from router.core.queues.subscribing import Subscribing
from router.core.queues.subscription import Claim, Subscription
from router.core.scheduler import Scheduler
from router.store.records import DeadLetterMetadata, Envelope, Found, Query, ReceiptRow
from router.wire import frames
from router.wire.batches import Batch
from router.wire.errors import Code, Refusal
from router.wire.frames import Resend, Status
from router.wire.limits import (
    MAX_DELAY,
    MAX_NUMBER,
    MAX_PAYLOAD,
    MAX_PRIORITY,
    check_count,
    check_range,
)
from router.wire.names import check_queue

_GROUP = attrgetter("group")

LOG_EVERY = 100_000


class Publishing:
    """A handler for each frame, named after it."""

    def __init__(
        self,
        max_payload: int,
        queues: Queues,
        subscribing: Subscribing,
        scheduler: Scheduler,
        counters: Counters,
    ) -> None:
        self._queues, self._subscribing, self._journal = queues, subscribing, queues.journal
        self._scheduler, self._counters = scheduler, counters
        self._admission = Admission(queues.journal, counters)
        self._max_payload = max_payload
        self._next_id = queues.new_id() << 64  # so that no two runs or servers give the same ids
        self._logged = 0
        self._logged_at = -1.0

    def publish(self, source: Connection, tag: int, queue: bytes, data: memoryview) -> None:
        self._publish(source, tag, queue, data, None)

    def publish_with(
        self,
        source: Connection,
        tag: int,
        stream: int,
        serial: int,
        resend: int,
        sent_after: int,
        delay_ms: int,
        priority: int,
        flags: int,
        queue: bytes,
        data: memoryview,
    ) -> None:
        if not source.client_id or serial > MAX_NUMBER:
            raise Refusal(
                Code.BAD_VALUE, "a receipt needs a client id in the Hello, and a serial up to 2^62"
            )
        if delay_ms or priority:
            check_range("the delay", delay_ms / 1000, 0, MAX_DELAY, " s")
            check_count("the priority", priority, 0, MAX_PRIORITY)
        key, receipts = (source.client_id, stream), self._queues.receipts
        if resend and (receipt := receipts.find(key, serial)):
            source.owe_answer()
            receipts.when_committed(receipt, partial(self._answer, source, tag, receipt.accepted))
        elif resend and sent_after <= receipts.horizon:
            source.answer(tag, Status.UNKNOWN, 0, b"its receipt may have expired")
        elif resend == Resend.AFTER_RESTART and not _is_stored(self._queues.index.match(queue)):
            why = b"the server has restarted, and keeps no record of a queue that has no group"
            source.answer(tag, Status.UNKNOWN, 0, why)
        else:
            self._publish(
                source,
                tag,
                queue,
                data,
                partial(receipts.add, key, serial),
                delay_ms / 1000,
                priority,
                bool(flags & frames.HAS_HEADERS),
                bool(flags & frames.IS_OPTIONAL),
            )

    def requeue(self, source: Connection, tag: int, subscriber: int, number: int) -> None:
        letters, found = self._queues.dead_letters, self._subscribing.find(source, subscriber)
        lease = letters.leases.by_number.get(number)
        if found is None or lease is None or lease.member is not found.member:
            raise Refusal(Code.NOT_HELD, f"this connection does not hold dead letter {number}")
        row = lease.batch.row
        assert row.death is not None
        home = self._queues.home_of(row.death)
        targets, queue = [home] if home else [], row.envelope.queue
        needs_room = _needs_room(row.death, home)
        if self._admission.admit(
            source, tag, queue, row.lengths, targets, bool(home), b"it is gone", needs_room
        ):
            source.owe_answer()
            if isinstance(home, Group):
                self._copy_to_group(home, lease.batch)
                letters.ack(lease.member, range(number, number + 1))
                self._journal.after_sync(partial(source.answer_owed, tag, count=1))
            else:
                self._requeue_to_plain(cast(Plain, home), lease, source, tag)

    def requeue_located(self, letter: StoredBatch, body: bytes | memoryview | None) -> Status:
        """Requeue a dead letter that nobody holds, if its home is there and has room now."""
        row, (size,) = letter.row, letter.row.lengths[:1]
        home = row.death and self._queues.home_of(row.death)
        if not (row.death and home) or body is None:
            return Status.UNAVAILABLE
        claim = Claim(1, 1, False, size if size > MAX_PAYLOAD else 0)
        if _needs_room(row.death, home) and home.room(claim) < size + 2:
            return Status.BUSY
        if isinstance(home, Group):
            self._copy_to_group(home, letter)
        else:
            cast(Plain, home).append(Messages(row.envelope, row.lengths, body))
            self._count(1)
        self._queues.dead_letters.delete_located([letter])
        return Status.ACCEPTED

    def drain(self) -> None:
        self._admission.drain()

    def close(self) -> None:
        self._admission.close()

    def tick(self) -> None:
        published = self._counters.published
        due = published // LOG_EVERY > self._logged // LOG_EVERY
        if due and self._scheduler.now - self._logged_at >= 1:
            self._logged, self._logged_at = published, self._scheduler.now
            self._counters.log(logging.INFO, f"published {published:,} messages so far")

    def _publish(
        self,
        source: Connection,
        tag: int,
        queue: bytes,
        data: memoryview,
        make_receipt: Callable[[int, float], ReceiptRow] | None,
        delay: float = 0.0,
        priority: int = 0,
        has_headers: bool = False,
        is_optional: bool = False,
    ) -> None:
        batch = Batch(data)
        batch.check(has_headers, source.payload_limit(self._max_payload))
        targets = self._queues.index.match(check_queue(queue))
        if delay:
            targets = [target for target in targets if target.group]
        if is_large := len(batch.payloads) > MAX_PAYLOAD:
            for target in targets:
                target.check_large(batch.payloads, has_headers)
        if not (targets or is_optional):
            self._counters.last_unavailable = Incident(self._scheduler.now, queue.decode())
        is_stored = _is_stored(targets)
        nobody = b"a delayed message needs a group" if delay else b"no subscription takes it"
        count = self._admission.admit(source, tag, queue, batch.lengths, targets, is_stored, nobody)
        if not count:
            return
        if self._queues.tap_count and not delay:
            targets += self._queues.taps.match(queue)
        lengths = batch.lengths[:count]
        payloads = batch.payloads[: sum(lengths)]
        if is_stored or is_large:
            payloads = keep(payloads)
        envelope = Envelope(queue, self._next_id, self._scheduler.wall, priority, has_headers)
        messages = Messages(envelope, lengths, payloads, delay)
        self._next_id += count
        receipt = make_receipt(count, self._scheduler.wall) if make_receipt else None
        if not is_stored:
            for target in cast(list[PagedSubscription], targets):
                target.append(messages)
            self._count(count)
            source.answer(tag, Status.ACCEPTED, count)
            return

        def finish(committed: bool) -> None:
            for then in prepared:
                then(committed)
            self._count(count if committed else 0)
            self._answer(source, tag, count, committed)

        # The other subscriptions wait for the commit too, since it may yet be answered Busy.
        prepared = [target.prepare(messages) for target in targets]
        if receipt:
            self._journal.insert_receipt(receipt)
            self._queues.receipts.await_commit(receipt)
            prepared.append(partial(self._queues.receipts.finish, receipt))
        source.owe_answer()
        self._journal.after_publish(finish)

    def _answer(self, source: Connection, tag: int, count: int, committed: bool) -> None:
        if committed:
            source.answer_owed(tag, Status.ACCEPTED, count)
        else:
            self._admission.disk_was_full(source, tag)

    def _copy_to_group(self, home: Group, letter: StoredBatch) -> None:
        row = letter.row
        job = home.backlog.new_row(Messages(row.envelope, row.lengths, b""))
        home.backlog.copy(job, letter, row.first)
        self._counters.copies += 1
        self._count(1)

    def _requeue_to_plain(self, home: Plain, letter: Lease, source: Connection, tag: int) -> None:
        """Its payload has to be read first."""
        row, letters = letter.batch.row, self._queues.dead_letters

        def read() -> tuple[Query, Callable[[list[Found]], None]]:
            return lambda store: store.read_from(letters.id, row.first, 0), deliver

        def deliver(found: list[Found]) -> None:
            home.backlog.release_page()
            if letters.leases.by_number.get(row.first) is letter and found[0].payloads is not None:
                home.append(Messages(row.envelope, row.lengths, found[0].payloads))
                letters.ack(letter.member, range(row.first, row.first + 1))
                self._count(1)
                source.answer(tag, count=1)
            else:
                why = "the dead letter is no longer held, or is damaged"
                source.refuse(tag, Refusal(Code.NOT_HELD, why))
            source.end_owed()

        home.backlog.reserve_page()
        self._journal.read(read)

    def _count(self, count: int) -> None:
        self._counters.accepted += count
        self._counters.published += count
        self._counters.last_published_at = self._scheduler.now


def _is_stored(targets: list[Subscription[Any]]) -> bool:
    return any(map(_GROUP, targets))


def _needs_room(death: DeadLetterMetadata, home: Subscription[Any] | None) -> bool:
    """A letter counts as its own group's already, and one full of them must get them back."""
    return not (isinstance(home, Group) and home.id == death.origin)
