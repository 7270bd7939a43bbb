"""Statements for many rows at once. The store's thread must win the GIL back after each one."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from router.store.database import SQLITE, Database, Dialect
from router.store.rows import Row
from router.store.schema import Table

ROWS_AT_ONCE, PUT_AT_ONCE = 256, 64
BYTES_AT_ONCE = 2**18  # SQLite copies the values, and a cached statement keeps its last ones
_LARGE_COLUMNS = {"jobs": -2, "bodies": 1, "schedules": 3}


def value(database: Database, statement: str, *values: Any) -> Any:
    """The one value that a statement gives, or None if it gives no row."""
    rows = list(database.execute(statement, values))
    return rows[0][0] if rows else None


def with_list(database: Database, statement: str, items: Iterable[Any]) -> list[Row]:
    """Run it with the items in place of its `{}`."""
    return _with_rows(database, statement, list(zip(items)))


def select_jobs(database: Database, columns: str, where: str, wanted: Sequence[Row]) -> list[Row]:
    """Seek each of `wanted`. In `where`, which ends with a LIMIT, its values are a, b, c and so on.

    The columns are read from the table itself, so a damaged index cannot make a row look damaged.
    """
    statement = _join(database.dialect, columns, where, len(wanted[0])) if wanted else ""
    return _with_rows(database, statement, wanted)


def put(database: Database, table: Table, rows: Iterable[Row]) -> None:
    """Insert them, or replace those that are there."""
    for some in _in_steps(rows, _LARGE_COLUMNS.get(table.name)):
        statement = _expand(_upsert(table), len(some), len(table.types))
        database.execute(statement, [*chain.from_iterable(some)])


def _in_steps(rows: Iterable[Row], large_column: int | None) -> Iterator[list[Row]]:
    some, size = list[Row](), 0
    for row in rows:
        its_size = len(row[large_column]) if large_column else 0
        if some and (size + its_size > BYTES_AT_ONCE or len(some) == PUT_AT_ONCE):
            yield some
            some, size = [], 0
        some.append(row)
        size += its_size
    if some:
        yield some


def _with_rows(database: Database, statement: str, rows: Sequence[Row]) -> list[Row]:
    found: list[Row] = []
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some, width = rows[start : start + ROWS_AT_ONCE], len(rows[0])
        count = 1 << (len(some) - 1).bit_length()  # so that few statements have to be prepared
        values = [*chain.from_iterable(some), *[None] * width * (count - len(some))]
        found += database.execute(_expand(statement, count, width), values)
    return found


@cache
def _expand(statement: str, rows: int, width: int) -> str:
    return statement.format(", ".join([f"({', '.join('?' * width)})"] * rows))


@cache
def _upsert(table: Table) -> str:
    changes = (
        f"{name} = excluded.{name}" for name in table.types if name not in table.key.split(", ")
    )
    insert = f"INSERT INTO {table.name} ({table.columns}) VALUES {{}}"
    return f"{insert} ON CONFLICT ({table.key}) DO UPDATE SET {', '.join(changes)}"


@cache
def _join(dialect: Dialect, columns: str, where: str, width: int) -> str:
    if dialect is SQLITE:
        jobs = f"jobs ON jobs.id IN (SELECT id FROM jobs WHERE {where})"
    else:
        jobs = f"LATERAL (SELECT * FROM jobs WHERE {where}) AS jobs"
    names = ", ".join("abcd"[:width])
    return f"WITH wanted ({names}) AS (VALUES {{}}) SELECT {columns} FROM wanted CROSS JOIN {jobs}"
