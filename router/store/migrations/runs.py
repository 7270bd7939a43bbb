"""What formats 1 and 2 have in common: runs of jobs that share a body."""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from router.store.records import (
    BEHIND,
    DEAD,
    HISTORY,
    LENT,
    NEW,
    PLAIN_LETTERS,
    Body,
    GroupRow,
    Job,
    Loan,
    Origin,
    State,
    charge,
)
from router.store.schema import Table
from router.wire.policy import Changes, Policy, merge, pack_changes, unpack_changes


def old_table(name: str, columns: str) -> Table:
    """For reading, only the columns that hold times need their type."""
    times = "due", "published_at", "delayed_after", "open_until", "last_at", "since"
    types = dict.fromkeys(times, "{time}")
    return Table(name, ", ".join(f"{each} {types.get(each, 'ANY')}" for each in columns.split()))


def group_row(id: int, pattern: bytes, name: bytes, policy: bytes, *rest: Any) -> GroupRow:
    given = _read_policy(policy)
    keep = float(Policy(0).changed(given).keep)
    return GroupRow(id, pattern, name, pack_changes(given), keep, *rest)


def _read_policy(packed: bytes) -> Changes:
    """Format 1 has a row of u32, which format 2 kept until the policy was next changed."""
    if not packed or packed[0] >> 4 == 8:
        return unpack_changes(packed)
    retries, expires, *steps = struct.unpack(f">{len(packed) // 4}I", packed)
    given = {"backoff": tuple(ms / 1000 for ms in steps) or None, "expires": expires / 1000 or None}
    return merge({} if retries == 2**32 - 1 else {"retries": retries}, given)


class OldRun(NamedTuple):
    """Jobs with consecutive ids and numbers, and the same state."""

    unsettled: int  # a bit for each that is still here, lowest first
    id: int  # of its row
    group: int
    state: State
    due: float  # or for history, when they ended
    first: int  # the first one's number
    envelope: Sequence[Any]  # their queue, first id, time, priority, and whether they have headers
    lengths: Sequence[int]
    body: Sequence[int]  # its id, size and digest
    offset: int
    attempt: int
    failed_by: int  # or the secret of a loan
    death: Sequence[Any] | None  # its subscription, time, pattern, group and reason
    keys: Sequence[bytes] = ()
    partition: bytes = b""
    reason: bytes = b""
    worker: bytes = b""
    has_lost_result: bool = False
    lent_at: float = 0.0

    def jobs(self, turns: Iterator[int]) -> Iterator[Job]:
        """Each points into the old body, so no payload is copied."""
        queue, first_id, published_at, priority, has_headers = self.envelope
        starts = accumulate(self.lengths, initial=self.offset)
        for index, (length, start) in enumerate(zip(self.lengths, starts, strict=False)):
            if self.unsettled >> index & 1:
                number, key = self.first + index, self.keys[index] if self.keys else b""
                turn = number if self.state in (NEW, BEHIND, *HISTORY) else next(turns)
                size = charge(length, queue, key, self.partition)
                id = (first_id + index).to_bytes(16)
                job = Job(self.group, id, number, turn, self.state, queue, published_at, size, b"")
                job.has_headers, job.priority = bool(has_headers), priority
                job.key, job.partition = key, self.partition
                job.body = Body(self.body[0], self.body[2], length, start) if length else None
                job.attempt, job.worker, job.reason = self.attempt, self.worker, self.reason
                self._add_state(job)
                yield job

    def _add_state(self, job: Job) -> None:
        if self.state in HISTORY:
            job.ended_at, job.has_lost_result, job.size = self.due, self.has_lost_result, 0
        elif self.death:
            subscription, job.ended_at, pattern, group, job.reason = self.death
            job.origin = Origin(
                subscription, pattern, group, job.id * (self.group == PLAIN_LETTERS)
            )
            job.turn = self.id if self.state == DEAD else job.turn  # which was its letter's number
            job.id = self.id.to_bytes(16) if self.group == PLAIN_LETTERS else job.id
        elif self.state == LENT:
            job.due, job.loan = self.due, Loan(self.failed_by, self.lent_at)
        else:
            job.due, job.failed_by = self.due, self.failed_by
