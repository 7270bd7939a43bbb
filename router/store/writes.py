"""The statements of a commit.

Each carries many rows, because the thread has to win the GIL back after every statement.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain

from router.store.database import Database
from router.store.records import LOW_HALF, GroupRow, JobRow, Payloads, ReceiptRow, ScheduleRow
from router.store.rows import Row, encode_group, encode_job, encode_key, seal
from router.store.schema import GROUPS, JOBS, KEYS, RECEIPTS, SCHEDULES, Table
from router.store.transaction import Transaction
from router.wire.limits import MAX_BATCH

ROWS_AT_ONCE = 64
BYTES_AT_ONCE = 2**18  # SQLite copies the values, and a cached statement keeps its last ones


def _upsert(table: Table, changing: Iterable[str] = ()) -> str:
    changes = ", ".join(f"{name} = excluded.{name}" for name in changing or list(table.types)[1:])
    insert = f"INSERT INTO {table.name} ({table.columns}) VALUES {{}}"
    return f"{insert} ON CONFLICT (id) DO UPDATE SET {changes}"


_PUT_GROUPS, _PUT_RECEIPTS = _upsert(GROUPS), _upsert(RECEIPTS)
_PUT_SCHEDULES = _upsert(SCHEDULES)
_PUT_KEYS = (
    f"INSERT INTO keys ({KEYS.columns}) VALUES {{}} "
    "ON CONFLICT (name) DO UPDATE SET id = excluded.id, checksum = excluded.checksum"
)
_PUT_JOBS = _upsert(JOBS, ("remaining", "unsettled", "checksum"))  # all that changes in a row
_PUT_BODIES = "INSERT INTO bodies (id, payloads) VALUES {} ON CONFLICT DO NOTHING"
_DELETE_JOBS = "DELETE FROM jobs WHERE id IN ({})"
_DELETE_UNUSED_BODIES = (
    "DELETE FROM bodies WHERE id IN ({}) "
    "AND (SELECT 1 FROM jobs WHERE body > 0 AND body = bodies.id LIMIT 1) IS NULL"
)
_DELETE_UNUSED_KEYS = f"""
    DELETE FROM keys WHERE id >= ? AND id < ? AND (
        SELECT 1 FROM jobs
        WHERE first_id <= keys.id AND first_id > keys.id - {MAX_BATCH} AND end_id > keys.id
        AND length(jobs.keys) > 0 ORDER BY first_id DESC LIMIT 1
    ) IS NULL
"""


class Writes:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def apply(self, transaction: Transaction) -> None:
        """Bodies are deleted after the new rows are there, which may be what still uses them."""
        changes = transaction.changes
        gone = [change.row for change in changes if change.before and not change.after]
        if gone:
            self.delete_jobs([row.id for row in gone])
        self.put_bodies(transaction.bodies)
        self.put_jobs((row, after) for row, _, before, after, _ in changes if 0 != after != before)
        if transaction.keys:
            self.put_keys(encode_key(id, name) for name, id in transaction.keys.items())
        if gone:
            self.delete_unused_bodies({row.body.id for row in gone} - {0})
            self.delete_unused_keys(_ids(row) for row in gone if row.keys)
        if transaction.schedules or transaction.unscheduled:
            self._each("DELETE FROM schedules WHERE id IN ({})", list(zip(transaction.unscheduled)))
            self.put_schedules(transaction.schedules)
        self.put_receipts(transaction.receipts.values())
        self.put_groups(transaction.groups)

    def put_groups(self, groups: Iterable[GroupRow]) -> None:
        self._each(_PUT_GROUPS, list(map(encode_group, groups)))

    def put_receipts(self, receipts: Iterable[ReceiptRow]) -> None:
        self._each(_PUT_RECEIPTS, list(map(seal, receipts)))

    def put_schedules(self, schedules: Iterable[ScheduleRow]) -> None:
        self._each(_PUT_SCHEDULES, list(map(seal, schedules)))

    def put_keys(self, rows: Iterable[Row]) -> None:
        self._each(_PUT_KEYS, list(rows))

    def put_jobs(self, jobs: Iterable[tuple[JobRow, int]]) -> None:
        """Each is a row, and the jobs that are in it."""
        self._each(_PUT_JOBS, [encode_job(*job) for job in jobs])

    def put_bodies(self, bodies: Iterable[tuple[int, Payloads]]) -> None:
        rows: list[Row] = []
        size = 0
        for row in bodies:
            if size + len(row[1]) > BYTES_AT_ONCE or len(rows) == ROWS_AT_ONCE:
                self._each(_PUT_BODIES, rows)
                rows, size = [], 0
            rows.append(row)
            size += len(row[1])
        self._each(_PUT_BODIES, rows)

    def delete_jobs(self, ids: Iterable[int]) -> None:
        self._each(_DELETE_JOBS, list(zip(ids)))

    def delete_unused_bodies(self, ids: Iterable[int]) -> None:
        self._each(_DELETE_UNUSED_BODIES, list(zip(ids)))

    def delete_unused_keys(self, spans: Iterable[tuple[int, int]]) -> None:
        """Each span is the `first_id` and the `end_id` of a row that has gone."""
        merged: list[list[int]] = []
        for first, end in sorted(spans):
            if merged and first <= merged[-1][1]:
                merged[-1][1] = max(end, merged[-1][1])
            else:
                merged.append([first, end])
        for span in merged:
            self._execute(_DELETE_UNUSED_KEYS, span)

    def _each(self, statement: str, rows: Sequence[Row]) -> None:
        """Run it with the rows in place of its `{}`."""
        for start in range(0, len(rows), ROWS_AT_ONCE):
            some = rows[start : start + ROWS_AT_ONCE]
            self._execute(_expand(statement, len(some), len(some[0])), [*chain.from_iterable(some)])


def _ids(row: JobRow) -> tuple[int, int]:
    return (first := row.envelope.id & LOW_HALF), first + len(row.lengths)


@cache
def _expand(statement: str, rows: int, columns: int) -> str:
    return statement.format(", ".join([f"({', '.join('?' * columns)})"] * rows))
