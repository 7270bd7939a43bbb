"""The built-in group of dead letters."""

import logging
from collections.abc import Callable
from typing import Any

from router.core.connections.connection import Connection
from router.core.connections.downloads import Download
from router.core.counters import Discard
from router.core.queues.member import Member
from router.core.queues.messages import Messages
from router.core.queues.stored.backlog import Storage, StoredBacklog
from router.core.queues.stored.batch import StoredBatch, dead_letter_frame
from router.core.queues.stored.group import Group
from router.core.queues.stored.lane import LaneKind
from router.core.queues.stored.leases import Lease
from router.core.queues.subscription import Context, Subscription
from router.store.records import BatchRow, DeadLetterMetadata, Found, GroupRow, Query, Unread
from router.wire import frames
from router.wire.frames import Status
from router.wire.limits import MAX_SERVER_BODY
from router.wire.names import DEAD_LETTERS

EMPTY = GroupRow(0, DEAD_LETTERS, DEAD_LETTERS)
PLAIN_SHARE = 64  # the dead letters of plain subscriptions may take one part in this many
LISTING_BYTES = 8_192


class DeadLetters(Group):
    """Its messages never die again: to reject one deletes it, and to nack one costs nothing.

    A letter counts as the room of the group that it died in. One from a plain subscription has no
    such group, and counts as this one's.
    """

    def __init__(
        self,
        context: Context,
        storage: Storage,
        row: GroupRow,
        lanes: dict[int, Unread],
        find_group: Callable[[int], Group | None],
    ) -> None:
        super().__init__(context, storage, row, lanes, self.add_from_group)
        self._find_group = find_group
        self.plain_limit = storage.journal.limit // PLAIN_SHARE
        self._unlogged, self._logged_at = 0, -1.0

    def add_from_group(self, origin: Group, lease: Lease, number: int, reason: bytes) -> None:
        message = lease.batch.messages(range(number, number + 1))
        row = self._new_letter(origin, number, lease.attempt, message, reason)
        self.backlog.copy(row, lease.batch, number)
        self._charge(row, 1)

    def add_from_plain(
        self, origin: Subscription[Any], number: int, attempt: int, message: Messages, reason: bytes
    ) -> None:
        def finish(committed: bool) -> None:
            on_commit(committed)
            if not committed:
                self._charge(row, -1)
                self._overflow()

        row = self._new_letter(origin, number, attempt, message, reason)
        if row.size > min(self.plain_limit - self.backlog.dead_size, self._journal.free()):
            return self._overflow()
        on_commit = self.backlog.insert(row, bytes(message.payloads), cache=False)
        self._charge(row, 1)
        return self._journal.after_publish(finish)

    def list_from(self, source: Connection, tag: int, first: int) -> None:
        """Answer with the frames of a few letters, from number `first` on."""

        def read() -> tuple[Query, Callable[[list[Found]], None]]:
            return lambda store: store.read_from(self.id, first, LISTING_BYTES), answer

        def answer(letters: list[Found]) -> None:
            nonlocal first
            listing = b"".join(
                part
                for row, body, _ in letters
                if body is not None and source.can_take(memoryview(body), row.envelope.has_headers)
                for part in dead_letter_frame(source, 0, row, memoryview(body))
            )
            if (
                letters and not listing
            ):  # they are all damaged or too large for it, and there may be more
                first = letters[-1].row.first + 1
                self._journal.read(read)
            else:
                _answer(source, tag, listing)

        first = min(first, 2**63 - 1)
        source.owe_answer()
        self._journal.read(read)

    def reject(self, member: Member, number: int, reason: bytes) -> None:
        self.ack(member, range(number, number + 1))

    def delete_located(self, letters: list[StoredBatch]) -> None:
        for letter in letters:
            self.ack_located(range(letter.row.first, letter.row.first + 1), [letter])

    def log_overflow(self) -> None:
        """To be called on each tick."""
        if self._unlogged and self._scheduler.now - self._logged_at >= 1:
            line = f"the dead letters of plain subscriptions are full; discarded {self._unlogged:,}"
            self._counters.log(logging.WARNING, line)
            self._unlogged, self._logged_at = 0, self._scheduler.now

    def _fail(self, member: Member, number: int, delay: float, reason: bytes, kind: int) -> None:
        for lease, run in self._held(member, range(number, number + 1)):
            self._move(lease, run, kind, delay, lease.attempt)

    def _move(
        self, lease: Lease, run: range, kind: int, delay: float, attempt: int, failed_by: int = 0
    ) -> None:
        self._charge(lease.batch.row, 1)  # for the new row, since the old one is about to go
        kind = LaneKind.RETURNED if kind == LaneKind.SUSPECT else kind
        super()._move(lease, run, kind, delay, attempt)

    def _is_last_attempt(self, number: int) -> bool:
        return False

    def _dies_if_too_large(self) -> bool:
        return False

    def _count_acks(self, count: int) -> None:
        self.acked += count  # the server's counters have each of these as dead already

    def _row_gone(self, row: BatchRow) -> None:
        self._charge(row, -1)

    def _new_letter(
        self, origin: Subscription[Any], number: int, attempt: int, message: Messages, reason: bytes
    ) -> BatchRow:
        now = self._scheduler.wall
        death = DeadLetterMetadata(origin.id, number, now, origin.pattern, origin.group, reason)
        return self.backlog.new_row(message, attempt, death)

    def _charge(self, row: BatchRow, sign: int) -> None:
        if row.death and (payer := self._payer(row.death)):
            payer.count_dead(sign, sign * row.size)

    def _payer(self, death: DeadLetterMetadata) -> StoredBacklog | None:
        if group := self._find_group(death.origin):
            return group.backlog
        return None if death.group else self.backlog  # a deleted group's letters are nobody's

    def _overflow(self) -> None:
        self._counters.discards[Discard.DEAD_LETTERS_FULL] += 1
        self._unlogged += 1


def _answer(source: Connection, tag: int, listing: bytes) -> None:
    def on_end(is_written: bool) -> None:
        if not is_written:
            source.answer(tag, Status.BUSY, 0, b"the memory for large messages is in use")
        source.end_owed()

    head = frames.ANSWER.head(len(listing), tag, Status.ACCEPTED, 0)
    if len(head) + len(listing) <= MAX_SERVER_BODY:
        source.answer_owed(tag, detail=listing)
    elif not source.output.download(Download(None, head, listing, on_end), may_drop=True):
        on_end(False)
