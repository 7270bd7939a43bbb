"""A publish on its way down, and its result on the way back."""

from collections.abc import Callable, Container, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from msgspec import Struct

from router.core.wait_queue import WaitQueue
from router.store.records import ScheduleRow
from router.wire.errors import Refusal
from router.wire.options import JobOptions
from router.wire.vocabulary import Status

Grants = frozenset[WaitQueue]  # where a publisher that was told Busy has since been granted room
Stream = tuple[bytes, int]  # a client's id, and a stream that has one publish outstanding at a time


class Publish(Struct):
    queue: bytes
    lengths: tuple[int, ...]
    payloads: memoryview  # end to end. The engine copies them if it needs them for longer
    options: Sequence[JobOptions] = ()  # of each message, or none at all
    is_optional: bool = False  # it is no trouble if nobody takes it
    is_follow_up: bool = False  # a job cannot finish without it, so it may pass a full group
    grants: Grants = frozenset()
    # What its client calls it, so that it can ask about it after a break.
    stream: Stream | None = None
    serial: int = 0
    schedule: ScheduleRow | None = None  # to be stored in the same commit
    # The engine's own, until it is answered.
    thens: Sequence["Then"] = ()  # its caller's, and those of its resends
    keys: Sequence[tuple[bytes, bytes]] = ()  # that it takes, each with its queue
    replaced: list[Any] | None = None  # the copies of jobs


class Wait(NamedTuple):
    """Where a publisher that is told Busy can stand in line."""

    queue: WaitQueue
    need: int  # bytes
    fits: Callable[[], bool]


class Result(Struct):
    status: Status
    count: int = 0  # of the first messages; or the code of a refusal
    why: str = ""
    wait: Wait | None = None
    ids: bytes = b""  # packed `Ids`

    @classmethod
    def refused(cls, refusal: Refusal) -> "Result":
        return cls(Status.REFUSED, refusal.code, str(refusal))


Then = Callable[[Result], object]


class Envelope(NamedTuple):
    """What consecutive messages share, outside the store."""

    queue: bytes
    id: int  # of the first message. Each of the others has the next
    published_at: float
    has_headers: bool = False

    def from_index(self, index: int) -> "Envelope":
        """That of a later message."""
        return Envelope(self.queue, self.id + index, *self[2:]) if index else self


class Messages(NamedTuple):
    envelope: Envelope
    lengths: tuple[int, ...]
    payloads: bytes | memoryview


def cut_into_parts(
    whole: Messages, options: Sequence[JobOptions], left_out: Container[int]
) -> list[Messages]:
    """For subscriptions that are not stored, which get no message that is for later."""

    def has_headers(index: int) -> bool | None:
        is_left_out = index in left_out or options[index].is_deferred
        return None if is_left_out else options[index].has_headers

    (queue, first_id, now, _), lengths, payloads = whole
    parts, start, at = [], 0, 0
    for kind, run in groupby(map(has_headers, range(len(lengths)))):
        stop = start + len(list(run))
        size = sum(lengths[start:stop])
        if kind is not None:
            envelope = Envelope(queue, first_id + start, now, kind)
            parts.append(Messages(envelope, lengths[start:stop], payloads[at : at + size]))
        start, at = stop, at + size
    return parts
