"""How records become rows of the tables, each with a checksum at its end, and back."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import MsgspecError, msgpack

from router.store.records import (
    BEHIND,
    DEAD,
    DONE,
    EARLY,
    FAILURE,
    GONE,
    HISTORY,
    STEP,
    Job,
    digest,
    lane_of,
    serial_of,
)

BLOCK = 256  # the jobs of a row have ids that differ only in their last byte
MAX_PACKED = 64 * 1024  # bytes in a row of several jobs
ROW_BYTES = 160  # about what a row and its index entries take, beside its jobs

Row = Sequence[Any]  # a value for each column of its table

encode = msgpack.Encoder().encode
_decode_jobs = msgpack.Decoder(list[Job]).decode
_UNORDERED = DONE, FAILURE  # nothing finds these by their numbers or their turns
_ZLIB = b"\x78"  # how compressed bytes begin, and no list does
_ID, _SIZE, _ENDED_AT = map(attrgetter, ("id", "size", "ended_at"))
_MESSAGE, _RESULT = map(attrgetter, ("message", "result"))


def seal(row: Row) -> Row:
    return *row, digest(encode(row))


def is_sealed(row: Row) -> bool:
    return bool(digest(encode(row[:-1])) == row[-1])


class JobRow(NamedTuple):
    """Jobs of one group that are alike, and near in id. All else follows from `packed`."""

    id: int
    group_id: int
    lane: int
    due: float  # in a row of history, when its last job ended
    turn: int  # of its first job, as are `number` and `published_at`
    part: bytes  # their partition, while they count for it
    block: bytes  # all but the last byte of their ids
    low: int  # that last byte, in the first job
    high: int  # and in the last one
    number: int
    count: int  # type: ignore[assignment]
    size: int  # what they are charged, or for history what it takes
    body: int
    published_at: float
    expires: int  # the second in which they do, while they are unfinished
    batch: bytes
    is_extra: int
    serial: int  # of its first job, if they are in a batch
    awaits: bytes  # the batch that they wait for
    packed: bytes
    checksum: int


def pack(jobs: Iterable[Job], ids: Iterator[int]) -> Iterator[JobRow]:
    """Put one group's jobs into as few rows as will do.

    Within a row, ids, numbers and turns rise together. So by any of the three, a job is less than
    BLOCK after the first of its row.
    """
    alike: dict[tuple[object, ...], list[Job]] = defaultdict(list)
    for job in jobs:
        id, state = job.id, job.state
        if state in _UNORDERED:
            alike[id[:15], job.body, job.batch, job.is_extra].append(job)
        elif state != GONE:
            place = state, job.priority, job.due, job.partition
            offsets = job.number - id[15], job.turn - id[15]
            links = math.ceil(job.expires_at), job.batch, job.is_extra, job.after
            alike[id[:15], job.body and job.body.id, place, offsets, links].append(job)
    for some in alike.values():
        yield from _split(sorted(some, key=_ID), ids)


def unpack(row: JobRow) -> list[Job]:
    packed = row.packed
    return _decode_jobs(zlib.decompress(packed) if packed.startswith(_ZLIB) else packed)


def mend(row: JobRow) -> JobRow | None:
    """The row as it was written, unless its jobs themselves are damaged."""
    if is_sealed(row):
        return row
    with suppress(MsgspecError, zlib.error, ValueError, AttributeError, IndexError):
        if (mended := _row(row.id, unpack(row), row.packed)).checksum == row.checksum:
            return mended
    return None


def _split(jobs: list[Job], ids: Iterator[int]) -> Iterator[JobRow]:
    packed = encode(jobs)
    if len(jobs) > 8 and not (any(map(_RESULT, jobs)) or any(map(_MESSAGE, jobs))):
        packed = zlib.compress(packed, 1)  # to a twentieth, since they differ so little
    if len(packed) <= MAX_PACKED or len(jobs) == 1:
        yield _row(next(ids), jobs, packed)
        return
    step = max(1, len(jobs) * MAX_PACKED // len(packed))
    for start in range(0, len(jobs), step):
        yield from _split(jobs[start : start + step], ids)


def _row(id: int, jobs: list[Job], packed: bytes) -> JobRow:
    first, body = jobs[0], jobs[0].body
    if first.state in HISTORY:
        due = max(map(_ENDED_AT, jobs))
        size = ROW_BYTES + len(packed) + (body.length if body else 0)
    else:
        due, size = first.due, sum(map(_SIZE, jobs))
    lane, part = lane_of(first.state, first.priority), first.partition * (first.state <= BEHIND)
    place = id, first.group, lane, float(due), first.turn, part
    names = first.id[:15], first.id[15], jobs[-1].id[15], first.number
    contents = len(jobs), size, body.id if body else 0, float(first.published_at)
    expires = math.ceil(first.expires_at) if first.state < DEAD else 0
    batch = first.batch, int(first.is_extra), serial_of(first) if first.batch else 0
    awaits = first.after if first.state in (EARLY, STEP) else b""
    return JobRow._make(seal((*place, *names, *contents, expires, *batch, awaits, packed)))
