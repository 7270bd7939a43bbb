"""The store in a PostgreSQL schema, which several routers may be pointed at.

The one whose session holds an advisory lock leads. It writes only through that session, so once
the session has ended, nothing of its own can be committed.
"""

import itertools
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from zlib import crc32

import psycopg
from psycopg import sql

from router.store.database import UNKNOWN_DISK, DiskFull, SessionLost, StoreError
from router.store.postgres_url import PostgresUrl
from router.store.schema import check_format, create_statements

LEASE_SECONDS = 4.0  # after its last statement began, for which a leader may deliver
SILENT_SECONDS = 5  # after which a standby ends the leader's session
BEAT_SECONDS = 0.5

_LOCK_CLASS = int.from_bytes(b"SLOT")
_DEFAULTS = {
    "application_name": "slot-router",
    "target_session_attrs": "read-write",  # of several hosts, the primary
    "connect_timeout": "2",
    "tcp_user_timeout": "4000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}
# A queue's tables fill and empty faster than their statistics follow, and every query here is
# written for an index. Left to itself, the planner would keep a scan that it chose for no rows.
_SETTINGS = """
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') <> 'remote_apply'
"""
_END_SILENT_LEADER = f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND database = datid AND datname = current_database()
        AND classid::bigint = ? AND objid::bigint = ? AND objsubid = 2
        AND state_change < clock_timestamp() - interval '{SILENT_SECONDS} seconds'
"""


class PostgresDatabase:
    """`database.Database` says what the public methods mean. `try_lock` must succeed first."""

    def __init__(self, url: PostgresUrl) -> None:
        self.location, self._schema = url.location, url.schema
        self._lock_key = _LOCK_CLASS, crc32(url.schema.encode()) >> 1
        self._warning: str | None = None
        self.lease_until = 0.0
        try:
            parameters: dict[str, Any] = _DEFAULTS | url.parameters
            self._connection = psycopg.connect(autocommit=True, **parameters)
        except psycopg.Error as error:
            why = f"cannot connect to the store {self.location}: {_one_line(error)}"
            raise SessionLost(why) from None
        self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._cursor = psycopg.RawCursor(self._connection)
        self._connection.add_notice_handler(self._note)
        with self._failing_as("open"):
            self._script(f"SET search_path = {self._quoted_schema()}; {_SETTINGS}")

    def try_lock(self, end_silent_leader: bool = False) -> bool:
        """Become the one that may use the store, if nobody is. It is made if it is missing."""
        with self._failing_as("open"):
            if self._value("SELECT pg_try_advisory_lock(?::int, ?::int)", *self._lock_key):
                self._prepare()
                return True
            if end_silent_leader:
                self.execute(_END_SILENT_LEADER, self._lock_key)
        return False

    def execute(self, statement: str, values: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        began, cursor = time.monotonic(), self._cursor
        cursor.execute(_numbered(statement), values, binary=True)
        self.lease_until = began + LEASE_SECONDS
        return cursor.fetchall() if cursor.rownumber is not None else []

    @contextmanager
    def transaction(self, sync: bool) -> Iterator[None]:
        with self._failing_as("write to"):
            try:
                self._script("BEGIN" if sync else "BEGIN; SET LOCAL synchronous_commit = off")
                yield
                self._warning = None
                self._script("COMMIT")
            except psycopg.errors.DiskFull as error:
                self._script("ROLLBACK")
                raise DiskFull from error
        if self._warning:  # such as that someone cancelled its wait for the replica
            raise SessionLost(f"a commit to the store {self.location} is in doubt: {self._warning}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._failing_as("read"):
            yield

    def disk_free(self) -> int:
        """PostgreSQL does not tell. This is asked after each transaction, so it keeps the beat."""
        if time.monotonic() > self.lease_until - LEASE_SECONDS + BEAT_SECONDS:
            with self.reading():
                self.execute("SELECT 1")
        return UNKNOWN_DISK

    def shrink(self) -> bool:
        return False  # autovacuum does it

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self.interrupt()  # a forked child may have the socket too, and would keep the lock
        self._socket.close()

    def _prepare(self) -> None:
        if self._value("SELECT to_regclass('store') IS NOT NULL"):
            check_format(self._value("SELECT max(format) FROM store"))
            return
        statements = create_statements(key="BIGINT PRIMARY KEY", bytes="BYTEA")
        statements += [
            "ALTER TABLE batches ALTER payloads SET STORAGE EXTERNAL",  # and so not compressed
            "ALTER TABLE batches SET (vacuum_truncate = off)",  # that would block commits
        ]
        if self._value("SELECT current_schema() IS NULL"):
            statements.insert(0, f"CREATE SCHEMA {self._quoted_schema()}")
        self._script(";".join(statements))  # one query is one transaction

    def _script(self, statements: str) -> None:
        self._cursor.execute(statements.encode(), prepare=False)

    def _value(self, statement: str, *values: Any) -> Any:
        return self.execute(statement, values)[0][0]

    def _quoted_schema(self) -> str:
        return sql.Identifier(self._schema).as_string(self._connection)

    def _note(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            self._warning = notice.message_primary

    @contextmanager
    def _failing_as(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, StoreError) as error:
            # These may pass, as a timeout or a failover does. The rest need someone to act.
            may_pass = psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction
            is_lost = self._connection.closed or isinstance(error, may_pass)
            why = f"cannot {verb} the store {self.location}: {_one_line(error)}"
            raise (SessionLost if is_lost else StoreError)(why) from None


@cache
def _numbered(statement: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", statement).encode()


def _one_line(error: Exception) -> str:
    """The detail of a failed statement is left out, since it can quote a payload."""
    primary = error.diag.message_primary if isinstance(error, psycopg.Error) else None
    return " ".join((primary or str(error)).split())
