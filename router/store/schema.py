"""Today's format of the store: its tables and indexes."""

import secrets
from dataclasses import dataclass
from functools import cached_property

from router.store.database import POSTGRES, Damaged, Dialect, StoreError
from router.store.records import BEHIND, DAMAGED, DEAD, HISTORY, lane_of

FORMAT = 3


@dataclass(frozen=True)
class Table:
    name: str
    lines: str  # its columns, where `{key}` and `{bytes}` stand for the engine's own types
    key: str = "id"

    @cached_property
    def types(self) -> dict[str, str]:
        return dict(column.split() for column in self.lines.split(","))

    @cached_property
    def columns(self) -> str:
        return ", ".join(self.types)

    def create(self, dialect: Dialect) -> str:
        types = {"key": dialect.key, "bytes": dialect.bytes, "time": "DOUBLE PRECISION"}
        columns = [f"{name} {type.format(**types)} NOT NULL" for name, type in self.types.items()]
        if self.key == "id":
            return f"CREATE TABLE {self.name} ({', '.join(columns)})"
        columns.append(f"PRIMARY KEY ({self.key})")
        return f"CREATE TABLE {self.name} ({', '.join(columns)}) {dialect.without_rowid}"


# The rescue of a damaged file knows a table by its number of columns, and by whether its key is
# `id`. So no two have the same.
STORE = Table("store", "format INTEGER, id BIGINT, beats BIGINT")

# A row for each commit since the last fold. The first has what that fold left over.
LOG = Table("log", "id {key}, is_first INTEGER, changes {bytes}, checksum BIGINT")

GROUPS = Table(
    "groups",
    """id {key}, pattern {bytes}, name {bytes}, policy {bytes}, keep {time}, paused INTEGER,
    deleted INTEGER, age_rank BIGINT, open_until {time}, checksum BIGINT""",
)
TOTALS = Table("totals", "id {key}, lanes {bytes}, keys BIGINT, oldest {time}, checksum BIGINT")

# `rows.JobRow` says what these mean.
JOBS = Table(
    "jobs",
    """id {key}, group_id BIGINT, lane INTEGER, due {time}, turn BIGINT, part {bytes},
    block {bytes}, low INTEGER, high INTEGER, number BIGINT, count INTEGER, size BIGINT,
    body BIGINT, published_at {time}, expires BIGINT, batch {bytes}, is_extra INTEGER,
    serial BIGINT, awaits {bytes}, packed {bytes}, checksum BIGINT""",
)

# A body never changes, and goes with the last job that points to it.
BODIES = Table("bodies", "id {key}, payloads {bytes}")

KEYS = Table(
    "keys",
    "name {bytes}, group_id BIGINT, job {bytes}, state INTEGER, ended_at {time}, checksum BIGINT",
    key="name, group_id",
)
# A batch is known by a hash of its name.
TALLIES = Table(
    "tallies",
    """name {bytes}, total BIGINT, unfinished BIGINT, done BIGINT, dead BIGINT, first BIGINT,
    changed_at {time}, checksum BIGINT""",
    key="name",
)
RECEIPTS = Table(
    "receipts",
    """id {key}, client {bytes}, stream BIGINT, serial BIGINT, accepted INTEGER, made_at BIGINT,
    horizon BIGINT, ids {bytes}, checksum BIGINT""",
)
SCHEDULES = Table(
    "schedules",
    """id {key}, queue {bytes}, name {bytes}, definition {bytes}, last_at {time}, since {time},
    job {bytes}, checksum BIGINT""",
)
TABLES = STORE, LOG, GROUPS, TOTALS, JOBS, BODIES, KEYS, TALLIES, RECEIPTS, SCHEDULES

BEHIND_LANE, DEAD_LANE, DAMAGED_LANE = map(lane_of, (BEHIND, DEAD, DAMAGED))
HISTORY_LANES = DONE_LANE, _, FAILURE_LANE = tuple(map(lane_of, HISTORY))
IS_DEAD, IS_SOUND = f"lane = {DEAD_LANE}", f"lane <> {DAMAGED_LANE}"
IS_IN_PARTITION = "length(part) > 0"
MAY_BE_ACKED = f"lane <> {DONE_LANE} AND lane <> {FAILURE_LANE}"
EXPIRES, IS_IN_BATCH, IS_STEP = "expires > 0", "length(batch) > 0", "length(awaits) > 0"
IS_OWED = f"{IS_IN_BATCH} AND lane < {DEAD_LANE}"
HAS_ENDED = "unfinished = 0 AND dead = 0"
INDEXES = (
    "CREATE INDEX jobs_in_order ON jobs (group_id, lane, due, turn)",
    "CREATE INDEX jobs_by_id ON jobs (block, group_id, high, low)",
    f"CREATE INDEX jobs_by_number ON jobs (group_id, number) WHERE {MAY_BE_ACKED}",
    "CREATE INDEX jobs_by_body ON jobs (body) WHERE body > 0",
    f"CREATE INDEX partitions ON jobs (group_id, part, lane, turn) WHERE {IS_IN_PARTITION}",
    f"CREATE INDEX dead_jobs ON jobs (turn) WHERE {IS_DEAD}",
    f"CREATE INDEX expiring_jobs ON jobs (expires, id) WHERE {EXPIRES}",
    f"CREATE INDEX jobs_by_batch ON jobs (batch, is_extra, serial) WHERE {IS_IN_BATCH}",
    f"CREATE INDEX owed_jobs ON jobs (batch, is_extra, id) WHERE {IS_OWED}",
    f"CREATE INDEX steps ON jobs (awaits, batch, id) WHERE {IS_STEP}",
    "CREATE INDEX keys_by_age ON keys (group_id, ended_at)",
    f"CREATE INDEX tallies_by_age ON tallies (changed_at) WHERE {HAS_ENDED}",
)
_NO_TRUNCATING = "vacuum_truncate = off, toast.vacuum_truncate = off"  # that would block commits
POSTGRES_SETTINGS = (
    *(f"ALTER TABLE {table.name} SET ({_NO_TRUNCATING})" for table in TABLES),
    # Compressing these would take longer than writing them.
    "ALTER TABLE bodies ALTER payloads SET STORAGE EXTERNAL",
    "ALTER TABLE jobs ALTER packed SET STORAGE EXTERNAL",
    "ALTER TABLE log ALTER changes SET STORAGE EXTERNAL",
    # A row's next version then fits in its own page, even when the disk is full.
    "ALTER TABLE groups SET (fillfactor = 50)",
    "ALTER TABLE totals SET (fillfactor = 50)",
    # A publication forbids updates to a table that has no key, unless the whole row identifies it.
    # Adding a key instead would stop a subscriber whose copy of the table has none.
    "ALTER TABLE store REPLICA IDENTITY FULL",
)


def create_statements(dialect: Dialect) -> list[str]:
    """Those that make an empty store."""
    return [
        *(table.create(dialect) for table in TABLES),
        *INDEXES,
        *(POSTGRES_SETTINGS if dialect is POSTGRES else ()),
        f"INSERT INTO store VALUES ({FORMAT}, {secrets.randbits(63)}, 0)",
    ]


def check_format(found: object) -> int:
    if not isinstance(found, int) or found < 1:
        raise Damaged("it has no format number")
    if found > FORMAT:
        raise StoreError(
            f"it has format {found}, and this version reads formats up to {FORMAT}; "
            "a newer Slot Router has written it"
        )
    return found
