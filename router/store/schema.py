"""Format 1 of the store: its tables, and how a batch becomes a row of them."""

import secrets
import struct
from collections.abc import Sequence
from typing import Any

import msgpack
from xxhash import xxh3_64_intdigest

from router.store.database import StoreError
from router.store.records import BatchRow, DeadLetterMetadata, Envelope, Found
from router.wire.frames import Layout
from router.wire.limits import MAX_BATCH, MAX_NUMBER

FORMAT = 1

# `{key}` and `{bytes}` stand for the engine's own types. Payloads come last, so that the other
# columns can be read without them.
_BATCH = """
    id {key},
    group_id BIGINT NOT NULL,
    lane INTEGER NOT NULL,
    due DOUBLE PRECISION NOT NULL,
    first BIGINT NOT NULL,
    attempt INTEGER NOT NULL,
    failed_by BIGINT NOT NULL,
    published_at DOUBLE PRECISION NOT NULL,
    priority INTEGER NOT NULL,
    has_headers INTEGER NOT NULL,
    count INTEGER NOT NULL,
    size INTEGER NOT NULL,
    origin BIGINT,
    origin_number BIGINT,
    checksum BIGINT NOT NULL,
    message_id {bytes} NOT NULL,
    queue {bytes} NOT NULL,
    death {bytes},
    lengths {bytes} NOT NULL,
    payloads {bytes} NOT NULL
"""
TABLES = (
    "CREATE TABLE store (format INTEGER NOT NULL, id BIGINT NOT NULL, beats BIGINT NOT NULL)",
    """CREATE TABLE groups (
    id {key},
    pattern {bytes} NOT NULL,
    name {bytes} NOT NULL,
    next_number BIGINT NOT NULL,
    messages BIGINT NOT NULL,
    size BIGINT NOT NULL,
    dead BIGINT NOT NULL,
    dead_size BIGINT NOT NULL,
    delayed BIGINT NOT NULL,
    delayed_after DOUBLE PRECISION NOT NULL,
    policy {bytes} NOT NULL,
    paused INTEGER NOT NULL,
    checksum BIGINT NOT NULL
)""",
    "CREATE TABLE deleted_groups (id {key})",  # whose batches have yet to be deleted
    f"CREATE TABLE batches ({_BATCH})",
    "CREATE INDEX batches_in_order ON batches (group_id, lane, due, id)",
    "CREATE INDEX batches_by_number ON batches (group_id, first, count)",
    "CREATE INDEX batches_by_due ON batches (group_id, due) WHERE due > 0",
    "CREATE INDEX dead_letters ON batches (origin, origin_number) WHERE origin IS NOT NULL",
    # Only a batch that is partly settled has a row here. Changing its own would rewrite it whole.
    """CREATE TABLE progress (
    id {key} REFERENCES batches ON DELETE CASCADE,
    remaining INTEGER NOT NULL,
    unsettled {bytes} NOT NULL,
    checksum BIGINT NOT NULL
)""",
    """CREATE TABLE receipts (
    id {key},
    client {bytes} NOT NULL,
    stream BIGINT NOT NULL,
    serial BIGINT NOT NULL,
    accepted INTEGER NOT NULL,
    made_at BIGINT NOT NULL,
    horizon BIGINT NOT NULL,
    checksum BIGINT NOT NULL
)""",
    f"CREATE TABLE damaged ({_BATCH})",
    # Both are in MessagePack: `batches` is a list of those rows, which have checksums of their own,
    # and `changes` is such lists for receipts, progress and groups, without. See staging.py.
    """CREATE TABLE staged (
    id {key},
    checksum BIGINT NOT NULL,
    changes {bytes} NOT NULL,
    batches {bytes} NOT NULL
)""",
)
BATCH_COLUMNS = tuple(line.split()[0] for line in _BATCH.strip().splitlines())

_NUMBERS = struct.Struct(">qqidqiqdii")  # the first ten columns
_DEATH = Layout(0, "QQd", texts=3)


def create_statements(**types: str) -> list[str]:
    """Those that make an empty store, given the engine's `key` and `bytes`."""
    first_row = f"INSERT INTO store VALUES ({FORMAT}, {secrets.randbits(63)}, 0)"
    return [*(table.format(**types) for table in TABLES), first_row]


def check_format(found: object) -> None:
    if found != FORMAT:
        raise StoreError(
            f"it has format {found}, and this version reads only format {FORMAT}; "
            "a newer Slot Router has written it"
        )


def digest(data: bytes | memoryview, seed: int = 0) -> int:
    """A checksum of 63 bits, to fit a BIGINT. XXH3 is several times as fast as CRC-32."""
    return xxh3_64_intdigest(data, seed) >> 1


def seal(row: Sequence[Any]) -> tuple[Any, ...]:
    """A row of groups, progress or receipts, with its checksum at the end."""
    return *row, digest(msgpack.packb(tuple(row)))


def is_sealed(row: tuple[Any, ...]) -> bool:
    return seal(row[:-1]) == row


def damage(table: str, id: object) -> StoreError:
    return StoreError(f"row {id} of its table `{table}` is damaged; restore a backup")


def encode_batch(row: BatchRow, payloads: bytes | memoryview | None) -> tuple[Any, ...]:
    """The values of BATCH_COLUMNS. Without payloads, it makes a row that fails its checksum."""
    queue, id, published_at, priority, has_headers = row.envelope
    numbers, count = (*row[:7], published_at, priority, int(has_headers)), len(row.lengths)
    death = _DEATH.pack(*row.death)[4:] if row.death else None
    lengths = struct.pack(f">{count}I", *row.lengths)
    blobs = id.to_bytes(16), queue, death, lengths, payloads or bytes(sum(row.lengths))
    checksum = -1 if payloads is None else _checksum(numbers, blobs)
    origin = row.death[:2] if row.death else (None, None)
    return *numbers, count, row.size, *origin, checksum, *blobs


def decode_batch(values: tuple[Any, ...]) -> Found:
    """Read BATCH_COLUMNS, and then the row of its progress, which may be all None."""
    numbers, checksum, blobs, progress = values[:10], values[14], values[15:20], values[20:]
    id, queue, death, lengths, payloads = blobs
    try:
        is_sound = checksum == _checksum(numbers, blobs)
    except (TypeError, struct.error):  # the damage has changed a column's type
        is_sound = False
    if is_sound:
        envelope = Envelope(queue, int.from_bytes(id), *numbers[7:])
        sizes = struct.unpack(f">{len(lengths) // 4}I", lengths)
        row = BatchRow._make((*numbers[:7], envelope, sizes, death and _decode_death(death)))
    else:
        row, payloads = _salvage(values), None
    everything = (1 << len(row.lengths)) - 1
    if progress[0] is None:
        return Found(row, payloads, everything)
    if is_sealed((progress[0], *_counted(progress[2]), progress[3])):
        return Found(row, payloads, everything & int.from_bytes(progress[2]))
    return Found(row, None, everything & (1 << _clamp(progress[1], 1, MAX_BATCH)) - 1)


def encode_progress(batch_id: int, unsettled: int) -> tuple[int, int, bytes]:
    return batch_id, unsettled.bit_count(), unsettled.to_bytes((unsettled.bit_length() + 7) // 8)


def _checksum(numbers: tuple[Any, ...], blobs: tuple[Any, ...]) -> int:
    id, queue, death, lengths, payloads = blobs
    head = b"".join((_NUMBERS.pack(*numbers), id, queue, death or b"", lengths))
    return digest(payloads, seed=digest(head))


def _counted(marks: object) -> tuple[int, object]:
    """So that damage to the count alone, which only the status uses, costs no message."""
    return int.from_bytes(marks).bit_count() if isinstance(marks, bytes) else 0, marks


def _clamp(value: object, low: int, high: int) -> int:
    return max(low, min(value, high)) if isinstance(value, int) else low


def _decode_death(packed: bytes) -> DeadLetterMetadata:
    return DeadLetterMetadata(*_DEATH.unpack(memoryview(packed)))


def _salvage(values: tuple[Any, ...]) -> BatchRow:
    """Enough of a damaged row to take it off its group's totals."""
    (id, group_id, lane, due, first), (count, size, origin) = values[:5], values[10:13]
    first, count = _clamp(first, 0, MAX_NUMBER), _clamp(count, 1, MAX_BATCH)
    death = DeadLetterMetadata(origin, 0, 0, b"", b"", b"") if origin else None
    row = BatchRow(id, group_id, lane, due, first, 1, 0, Envelope(b"", 0, 0), (0,) * count, death)
    rest = size - row.size if isinstance(size, int) else 0
    return row._replace(lengths=(rest, *row.lengths[1:]))
