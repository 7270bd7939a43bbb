"""Whether there is room for a publish: in every subscription that it goes to, or in none."""

from collections.abc import Sequence
from typing import Any

from router.core.connections.connection import Connection
from router.core.counters import Counters
from router.core.queues.stored.journal import Journal
from router.core.queues.subscription import Claim, Subscription
from router.core.wait_queue import WaitQueue
from router.store.records import ROW_BYTES
from router.wire import frames
from router.wire.batches import fitting
from router.wire.errors import Code, Refusal
from router.wire.frames import Status
from router.wire.limits import MAX_PAYLOAD, MAX_TEXT
from router.wire.units import plural

FAN_OUT_BYTES = 2**20  # one frame copies no more than this in all, or else just one message


class Admission:
    def __init__(self, journal: Journal, counters: Counters) -> None:
        self._journal, self._counters = journal, counters
        self._is_draining = self._is_closed = False

    def drain(self) -> None:
        """Take only what the store will keep, and only from clients that can resend.

        So a slow drain of other messages does not lengthen the outage that those publishers see.
        """
        self._is_draining = True

    def close(self) -> None:
        self._is_draining = self._is_closed = True

    def admit(
        self,
        source: Connection,
        tag: int,
        queue: bytes,
        lengths: Sequence[int],
        targets: list[Subscription[Any]],
        waits_for_commit: bool,
        without_targets: bytes,
        needs_room: bool = True,
    ) -> int:
        """How many of the first messages all `targets` have room for. With none, answer `source`.

        A publisher that got Busy waits at one subscription at a time. It keeps each grant until it
        has them all, or it would lose the first while it waited for the second.
        """
        grants = source.grants(tag)
        source.stop_waiting(tag)
        if self._is_draining and source.client_id:
            if self._is_closed or not waits_for_commit or any(t.kind == "plain" for t in targets):
                return self._busy(source, tag, "the server is shutting down")
        elif self._is_draining or not targets:
            self._counters.unavailable += 1
            why = b"the server is shutting down" if self._is_draining else without_targets
            source.answer(tag, Status.UNAVAILABLE, 0, why)
            return 0
        groups, size = len([target for target in targets if target.group]), lengths[0]
        if groups and size > (most := self._largest(groups)):
            limit = f"--store-size leaves {most:,} bytes for a message to {plural(groups, 'group')}"
            raise Refusal(Code.TOO_LARGE, f"the message is {size:,} bytes, and {limit}")
        if waits_for_commit and self._journal.is_behind():
            source.wait(tag, self._journal.publishers, 0, lambda: False, grants)
            return self._busy(source, tag, "the store is writing as fast as its disk allows")

        claim = Claim(groups, len(targets) - groups, waits_for_commit, size * (size > MAX_PAYLOAD))
        need, least = size + 2, FAN_OUT_BYTES // len(targets)
        for target in targets if needs_room else ():
            if target.publishers in grants:
                room = target.room(claim._replace(granted=True))
            else:
                room = 0 if target.publishers else target.room(claim)
            if room < need:
                return self._wait_at(target, source, tag, queue, need, claim, grants)
            least = min(least, room)
        return fitting(lengths, least) or 1

    def disk_was_full(self, source: Connection, tag: int) -> None:
        """Answer a publish whose commit was rolled back."""
        self._counters.busy += 1
        source.answer_owed(tag, Status.BUSY, 0, b"the store's disk is full")
        # Room promises nothing. Sent again, it waits in the usual way for the disk to have room.
        source.output.answer(frames.ROOM.pack(tag))

    def _largest(self, groups: int) -> int:
        """What an empty store would have room for. Each group keeps a copy, and none over half."""
        limit = self._journal.limit
        return max(0, min(limit // 2, limit // groups - ROW_BYTES - MAX_TEXT - 2))

    def _wait_at(
        self,
        target: Subscription[Any],
        source: Connection,
        tag: int,
        queue: bytes,
        need: int,
        claim: Claim,
        grants: frozenset[WaitQueue],
    ) -> int:
        source.wait(tag, target.publishers, need, lambda: target.room(claim) >= need, grants)
        return self._busy(source, tag, target.note_busy(queue, need))

    def _busy(self, source: Connection, tag: int, why: str) -> int:
        self._counters.busy += 1
        source.answer(tag, Status.BUSY, 0, why.encode())
        return 0
