"""Reading format 1, which release 0.2.0 wrote.

A row of `batches` had its own payloads, and `progress` said which of its jobs were left. Dead
letters were the batches of a group with the id 0. The latest commits could still be in `staged`.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count

from msgspec import MsgspecError, msgpack

from router.store.migrations.dump import Dump, Source
from router.store.migrations.runs import OldRun, group_row, old_table
from router.store.records import (
    DEAD,
    DELAYED,
    NEW,
    PLAIN_LETTERS,
    RETURNED,
    SUSPECT,
    GroupRow,
    Job,
    ReceiptRow,
    digest,
)
from router.store.rows import Row, is_sealed
from router.wire.frames import Layout

GROUPS = old_table(
    "groups",
    "id pattern name next_number messages size dead dead_size delayed delayed_after policy paused "
    "checksum",
)
BATCHES = old_table(
    "batches",
    "id group_id lane due first attempt failed_by published_at priority has_headers count size "
    "origin origin_number checksum message_id queue death lengths payloads",
)
RECEIPTS = old_table("receipts", "id client stream serial accepted made_at horizon checksum")
DELETED_GROUPS = old_table("deleted_groups", "id")
PROGRESS = old_table("progress", "id remaining unsettled checksum")
STAGED = old_table("staged", "id checksum changes batches")
TABLE_NAMES = "groups", "deleted_groups", "batches", "progress", "receipts", "damaged", "staged"

_NUMBERS = struct.Struct(">qqidqiqdii")  # the first ten columns of a batch
_DEATH = Layout(0, "QQd", texts=3)
# By the last three bits of a lane. The fifth was for jobs that were too large for some member.
_STATES = NEW, DELAYED, RETURNED, SUSPECT, RETURNED


def read_dump(source: Source) -> Dump:
    rows = list(source.rows(GROUPS))
    groups = {row[0]: row[:-1] for row in rows if is_sealed(row)}
    receipts = {row[0]: row[:-1] for row in source.rows(RECEIPTS) if is_sealed(row)}
    unsettled = {row[0]: row[2] for row in source.rows(PROGRESS) if is_sealed(row)}
    deleted = {id for (id,) in source.rows(DELETED_GROUPS)}
    staged, faults = dict[int, Row](), list[str]()  # the batches that are only there
    commits = [row for row in source.rows(STAGED) if isinstance(row[-1], bytes)]
    for id, checksum, changes, batches in sorted(commits, key=lambda row: row[0]):
        faults.append(f"row {id} of its table `staged` cannot be read")
        with suppress(MsgspecError, ValueError, TypeError):
            if checksum == digest(changes):
                its_receipts, progress, its_groups = msgpack.decode(changes)
                receipts |= {row[0]: row for row in its_receipts}
                unsettled |= {row[0]: row[2] for row in progress}
                groups |= {row[0]: row for row in its_groups}
                staged |= {row[0]: row for row in msgpack.decode(batches) if _is_sound(row)}
                faults.pop()

    def read_jobs() -> Iterator[Job]:
        turns = count(1)
        for batch in chain(source.rows(BATCHES), staged.values()):
            marks = unsettled.get(batch[0])
            if marks != b"" and batch[1] not in deleted and _is_sound(batch):
                yield from _run(batch, int.from_bytes(marks) if marks else -1).jobs(turns)

    return Dump(
        {id: GroupRow(id, b"", b"", deleted=1) for id in deleted}
        | {
            id: group_row(*row[:3], *row[10:12])
            for id, row in groups.items()
            if id != PLAIN_LETTERS
        },
        [row for row in rows if row[0] not in groups],
        sum(row[4] for row in groups.values()),  # group 0 counted the dead letters as its messages
        max((row[3] for row in groups.values()), default=0),
        0,
        [ReceiptRow(*row) for row in receipts.values()],
        faults=faults,
        bodies=[(id, row[-1]) for id, row in staged.items()],
        jobs=read_jobs(),
    )


def _is_sound(batch: Row) -> bool:
    try:
        checksum, message_id, queue, death, lengths, payloads = batch[14:]
        head = b"".join((_NUMBERS.pack(*batch[:10]), message_id, queue, death or b"", lengths))
        return bool(checksum == digest(payloads, seed=digest(head)))
    except (ValueError, TypeError, LookupError, struct.error):  # a column has lost its type
        return False


def _run(batch: Row, unsettled: int) -> OldRun:
    id, group, lane, due, first, attempt, failed_by, published_at, priority, headers = batch[:10]
    message_id, queue, packed_death, packed_lengths, payloads = batch[15:]
    state, death = DELAYED if due else _STATES[lane & 7], None
    if packed_death:
        origin, first, died_at, pattern, name, reason = _DEATH.unpack(memoryview(packed_death))
        state, due, death = DEAD, 0.0, (origin, died_at, pattern, name, reason)
        group = origin if name else PLAIN_LETTERS
    envelope = queue, int.from_bytes(message_id), published_at, priority, headers
    lengths = struct.unpack(f">{len(packed_lengths) // 4}I", packed_lengths)
    contents = lengths, (id, len(payloads), digest(payloads)), 0
    return OldRun(
        unsettled, id, group, state, due, first, envelope, *contents, attempt, failed_by, death
    )
