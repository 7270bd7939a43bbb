"""Reading format 2, which release 0.3.0 wrote.

A row of `jobs` was a run of jobs with the same state and the same body, with a bit for each that
was still in it. The latest commits could still be in `staged`.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

from msgspec import msgpack

from router.store.migrations.dump import Dump, Source, read_schedules
from router.store.migrations.runs import OldRun, group_row, old_table
from router.store.records import ORPHANS, Job, ReceiptRow, State, digest
from router.store.rows import Row, is_sealed
from router.store.schema import RECEIPTS

GROUPS = old_table(
    "groups",
    "id pattern name policy paused deleted next_number age_rank open_until messages size history "
    "behind lent dead dead_size delayed delayed_after checksum",
)
JOBS = old_table(
    "jobs",
    "id group_id state lane due turn first count remaining size body body_size body_digest "
    "body_offset published_at first_id end_id queue keys part details unsettled lengths checksum",
)
KEYS = old_table("keys", "id name checksum")
STAGED = old_table("staged", "id checksum changes payloads")
SCHEDULES = old_table("schedules", "id queue name definition last_at since checksum")
TABLE_NAMES = "groups", "jobs", "bodies", "receipts", "keys", "schedules", "staged"

_STATES = dict(enumerate(list(State)[:7], 1))
_STATES |= {8: State.DAMAGED, 9: State.DONE, 10: State.CANCELLED, 15: State.DEAD}


def read_dump(source: Source) -> Dump:
    rows = list(source.rows(GROUPS))
    groups = {row[0]: row[:-1] for row in rows if is_sealed(row)}
    receipts = {row[0]: row[:-1] for row in source.rows(RECEIPTS) if is_sealed(row)}
    runs: dict[int, OldRun | None] = {}  # that the staged commits have changed
    faults, bodies, keys = list[str](), list[tuple[int, bytes]](), dict[bytes, int]()
    commits = sorted(source.rows(STAGED), key=lambda row: row[0])
    for expected, (id, checksum, packed, payloads) in enumerate(commits):
        is_sound = isinstance(packed, bytes) and checksum == digest(packed, id)
        if not faults and not (is_sound and id == expected):
            faults.append(f"row {expected} of its table `staged` is missing or fails its checksum")
        if is_sound:
            changes, sizes, its_groups, its_receipts, its_keys = msgpack.decode(packed)
            runs |= dict(map(_staged_run, changes))
            groups |= {row[0]: row for row in its_groups}
            receipts |= {row[0]: row for row in its_receipts}
            keys |= its_keys
            at, payloads = 0, payloads if isinstance(payloads, bytes) else b""
            bodies += [(id, payloads[at : (at := at + size)]) for id, size in sizes.items()]
    # The low halves of the ids that have their keys. Other jobs with keys have been replaced.
    stored = (id for id, name, _ in source.rows(KEYS) if name not in keys)
    named = array("q", sorted(chain(stored, keys.values())))

    def has_its_key(job: Job) -> bool:
        low = int.from_bytes(job.id[8:])
        return low in named[(at := bisect_left(named, low)) : at + 1]

    def read_jobs() -> Iterator[Job]:
        stored = (_run(row) for row in source.rows(JOBS) if row[0] not in runs and is_sealed(row))
        turns = count(1)
        for run in chain(stored, (runs[id] for id in sorted(runs))):
            yield from run.jobs(turns) if run else ()

    next_number = max((row[6] for row in groups.values()), default=0)
    return Dump(
        {id: group_row(*row[:6], *row[7:9]) for id, row in groups.items() if id > ORPHANS},
        [row for row in rows if row[0] not in groups],
        sum(row[9] + row[14] for row in groups.values()),  # its messages and its dead letters
        next_number,
        groups[0][6] if 0 in groups else next_number,  # which its mark had
        [ReceiptRow(*row) for row in receipts.values()],
        list(read_schedules(source, SCHEDULES, faults).values()),
        faults,
        bodies,
        jobs=read_jobs(),
        has_its_key=has_its_key,
    )


def _run(row: Row) -> OldRun:
    id, group, state, _, due, _, first, count = row[:8]
    offset, published_at, low, _, queue, keys, partition, details, unsettled = row[13:22]
    high, priority, has_headers, attempt, failed_by, death, *notes = msgpack.decode(details)
    envelope = queue, high << 64 | low, published_at, priority, has_headers
    contents = struct.unpack(f">{count}I", row[22]), row[10:13], offset
    names = keys.split(b"\n") if keys else (), partition
    place = id, group, _STATES[state], due, first
    return OldRun(
        int.from_bytes(unsettled),
        *place,
        envelope,
        *contents,
        attempt,
        failed_by,
        death,
        *names,
        *notes,
    )


def _staged_run(change: Any) -> tuple[int, OldRun | None]:
    """A row that had been emptied was only an id. A number over 64 bits was bytes."""
    if isinstance(change, int):
        return change, None
    (id, group, state, due, first, envelope, *rest), _, _, unsettled, _ = change
    envelope[1] = _number(envelope[1])
    return id, OldRun(_number(unsettled), id, group, _STATES[state], due, first, envelope, *rest)


def _number(value: int | bytes) -> int:
    return int.from_bytes(value) if isinstance(value, bytes) else value
