"""Today's format of the store: its tables and indexes."""

import secrets
from dataclasses import dataclass
from functools import cached_property

from router.store.database import POSTGRES, Damaged, Dialect, StoreError
from router.store.records import State

FORMAT = 2


@dataclass(frozen=True)
class Table:
    name: str
    lines: str  # a column on each, where `{key}` and `{bytes}` stand for the engine's own types

    @cached_property
    def types(self) -> dict[str, str]:
        return dict(line.split()[:2] for line in self.lines.strip().splitlines())

    @cached_property
    def columns(self) -> str:
        return ", ".join(self.types)

    def create(self, dialect: Dialect) -> str:
        return f"CREATE TABLE {self.name} ({self.lines.format(**dialect._asdict())})"


STORE = Table(
    "store",
    """
    format INTEGER NOT NULL,
    id BIGINT NOT NULL,
    beats BIGINT NOT NULL
""",
)
GROUPS = Table(
    "groups",
    """
    id {key},
    pattern {bytes} NOT NULL,
    name {bytes} NOT NULL,
    policy {bytes} NOT NULL,
    paused INTEGER NOT NULL,
    deleted INTEGER NOT NULL,
    next_number BIGINT NOT NULL,
    age_rank BIGINT NOT NULL,
    open_until DOUBLE PRECISION NOT NULL,
    messages BIGINT NOT NULL,
    size BIGINT NOT NULL,
    history BIGINT NOT NULL,
    behind BIGINT NOT NULL,
    lent BIGINT NOT NULL,
    dead BIGINT NOT NULL,
    dead_size BIGINT NOT NULL,
    delayed BIGINT NOT NULL,
    delayed_after DOUBLE PRECISION NOT NULL,
    checksum BIGINT NOT NULL
""",
)
# `turn` is the id again, because SQLite cannot seek in an index by a pair that has the table's key.
# `first_id` and `end_id` are the low halves of its jobs' ids, and `part` is their partition.
JOBS = Table(
    "jobs",
    """
    id {key},
    group_id BIGINT NOT NULL,
    state INTEGER NOT NULL,
    lane INTEGER NOT NULL,
    due DOUBLE PRECISION NOT NULL,
    turn BIGINT NOT NULL,
    first BIGINT NOT NULL,
    count INTEGER NOT NULL,
    remaining INTEGER NOT NULL,
    size INTEGER NOT NULL,
    body BIGINT NOT NULL,
    body_size INTEGER NOT NULL,
    body_digest BIGINT NOT NULL,
    body_offset INTEGER NOT NULL,
    published_at DOUBLE PRECISION NOT NULL,
    first_id BIGINT NOT NULL,
    end_id BIGINT NOT NULL,
    queue {bytes} NOT NULL,
    keys {bytes} NOT NULL,
    part {bytes} NOT NULL,
    details {bytes} NOT NULL,
    unsettled {bytes} NOT NULL,
    lengths {bytes} NOT NULL,
    checksum BIGINT NOT NULL
""",
)
# A body never changes, and goes with the last row of `jobs` that points to it.
BODIES = Table(
    "bodies",
    """
    id {key},
    payloads {bytes} NOT NULL
""",
)
RECEIPTS = Table(
    "receipts",
    """
    id {key},
    client {bytes} NOT NULL,
    stream BIGINT NOT NULL,
    serial BIGINT NOT NULL,
    accepted INTEGER NOT NULL,
    made_at BIGINT NOT NULL,
    horizon BIGINT NOT NULL,
    ids {bytes} NOT NULL,
    checksum BIGINT NOT NULL
""",
)
# The newest job that was published with each key, by the low half of its id. Whether the key is
# taken depends on that job's state. An entry is deleted once no keyed row spans its job.
KEYS = Table(
    "keys",
    """
    id {key},
    name {bytes} NOT NULL,
    checksum BIGINT NOT NULL
""",
)
SCHEDULES = Table(
    "schedules",
    """
    id {key},
    queue {bytes} NOT NULL,
    name {bytes} NOT NULL,
    definition {bytes} NOT NULL,
    last_at DOUBLE PRECISION NOT NULL,
    since DOUBLE PRECISION NOT NULL,
    checksum BIGINT NOT NULL
""",
)
# The latest commits, which the other tables do not have yet. `staging` says what is in them.
STAGED = Table(
    "staged",
    """
    id {key},
    checksum BIGINT NOT NULL,
    changes {bytes} NOT NULL,
    payloads {bytes} NOT NULL
""",
)
TABLES = STORE, GROUPS, JOBS, BODIES, RECEIPTS, KEYS, SCHEDULES, STAGED

IS_DEAD = f"state = {State.DEAD}"
IS_SMALL_PART = "size < body_size / 4"  # of its body
IS_DELAYED = f"state = {State.DELAYED}"
# Without `+ 0`, SQLite would scan this range of states, rather than seek one state and partition.
IS_IN_PARTITION = f"length(part) > 0 AND state + 0 < {State.DAMAGED}"
MAY_BE_ACKED = f"state <> {State.DONE}"
INDEXES = (
    "CREATE INDEX jobs_in_order ON jobs (group_id, lane, due, turn)",
    f"CREATE INDEX jobs_by_number ON jobs (group_id, first, count) WHERE {MAY_BE_ACKED}",
    "CREATE INDEX jobs_by_id ON jobs (first_id, end_id)",
    "CREATE INDEX jobs_by_body ON jobs (body) WHERE body > 0",
    f"CREATE INDEX jobs_by_due ON jobs (group_id, due) WHERE {IS_DELAYED}",
    f"CREATE INDEX partitions ON jobs (group_id, state, part, first) WHERE {IS_IN_PARTITION}",
    f"CREATE INDEX dead_jobs ON jobs (turn) WHERE {IS_DEAD}",
    f"CREATE INDEX small_parts ON jobs (body) WHERE {IS_SMALL_PART}",
    "CREATE UNIQUE INDEX keys_by_name ON keys (name)",
)

_NO_TRUNCATING = "vacuum_truncate = off, toast.vacuum_truncate = off"  # that would block commits
POSTGRES_SETTINGS = (
    *(f"ALTER TABLE {table.name} SET ({_NO_TRUNCATING})" for table in TABLES),
    "ALTER TABLE bodies ALTER payloads SET STORAGE EXTERNAL",  # and so not compressed
    # A row's next version then fits in its own page, even when the disk is full.
    "ALTER TABLE groups SET (fillfactor = 50)",
    "ALTER TABLE jobs SET (fillfactor = 80)",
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
