"""A router's session with PostgreSQL.

The router whose session holds an advisory lock leads. It writes only through that session, so once
the session has ended, nothing of its own can be committed.
"""

import itertools
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psycopg
from psycopg import sql

from router.store.database import (
    POSTGRES,
    RESCUE,
    UNKNOWN_DISK,
    Blocked,
    Damaged,
    DiskFull,
    Locked,
    Mark,
    SessionLost,
    StoreError,
)
from router.store.postgres import session
from router.store.postgres.lock import LeaderLock
from router.store.postgres.pooler import check_own_session
from router.store.postgres.url import PostgresUrl
from router.store.schema import FORMAT, TABLES, check_format, create_statements

LEASE_SECONDS = 4.0  # after its last statement began, for which a leader may deliver
BEAT_SECONDS = 0.5

_DEFAULTS = {
    "application_name": "slot-router",
    "target_session_attrs": "read-write",  # of several hosts, the primary
    "connect_timeout": "2",
    "tcp_user_timeout": "4000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}
_CANNOT_END_LEADER = (
    "has a leader whose session this router may not watch or end, so it may fail to replace a "
    "frozen one; give all routers the same role, and keep track_activities on"
)
_IS_OWNER = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'store'::regclass"
_A_LARGE_VALUE = "convert_to(repeat('x', 4000), 'UTF8')"
_BLOCKS: dict[type[Exception], Callable[[], Blocked]] = {
    psycopg.errors.DiskFull: DiskFull,
    psycopg.errors.LockNotAvailable: Locked,
}
_DAMAGE = Damaged, psycopg.errors.DataCorrupted, psycopg.errors.IndexCorrupted


class PostgresDatabase:
    """`database.SharedDatabase` says what the public methods mean. `try_lock` comes first."""

    dialect = POSTGRES

    def __init__(self, url: PostgresUrl) -> None:
        self.location, self._url = url.location, url
        self._warning: str | None = None
        self._is_set_up, self._may_end_leader = False, True
        self._risks: list[str] = []
        self._holdup = ""
        self.lease_until = 0.0
        try:
            self._connection = self._connect()
        except psycopg.Error as error:
            why = f"cannot connect to the store {self.location}: {_one_line(error)}"
            raise SessionLost(why) from None
        self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._cursor = psycopg.RawCursor(self._connection)
        self._lock = LeaderLock(self._connection, url.schema)
        self._connection.add_notice_handler(self._note)

    def try_lock(self, to_lead: bool = False) -> bool:
        with self._failing_as("open"), suppress(psycopg.errors.LockNotAvailable):
            if not self._is_set_up:  # here, where `interrupt` can end a wait
                self._set_up()
            is_ours = self._lock.try_acquire()
            if to_lead and is_ours:
                self._lock.expire_when_idle()
                self._lock.note_starting()
            self._holdup = self._lock.holdup() if to_lead and not is_ours else ""
            if to_lead:
                self._may_end_leader = is_ours or self._lock.end_silent_holder()
            if is_ours and not self._exists():
                self._create()
            return is_ours
        self._holdup = "another session has locked the store's tables"
        return False

    def note_leading(self) -> None:
        with self._failing_as("open"):
            self._lock.note_leading()

    def holdup(self) -> str:
        return self._holdup

    def risks(self) -> list[str]:
        risks = self._risks if self._may_end_leader else [*self._risks, _CANNOT_END_LEADER]
        return [f"the store {self.location} {risk}" for risk in risks]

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
            except tuple(_BLOCKS) as error:
                self._script("ROLLBACK")
                raise _BLOCKS[type(error)]() from error
        self._check_warning()

    def commit(self, statement: str, values: Sequence[Any], sync: bool) -> None:
        if not sync:
            with self.transaction(sync):
                self.execute(statement, values)
            return
        with self._failing_as("write to"):
            self._warning = None
            try:
                self.execute(statement, values)
            except tuple(_BLOCKS) as error:
                raise _BLOCKS[type(error)]() from error
        self._check_warning()

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._failing_as("read"):
            yield

    def disk_free(self) -> int:
        """PostgreSQL does not tell. Every tidy asks, so this also renews an idle leader's lease."""
        if time.monotonic() > self.lease_until - LEASE_SECONDS + BEAT_SECONDS:
            with self.reading():
                self.execute("SELECT 1")
        return UNKNOWN_DISK

    def shrink(self) -> bool:
        return False  # autovacuum does it

    def read_mark(self) -> None:
        """PostgreSQL has no place for one that is apart from the database."""

    def write_mark(self, mark: Mark) -> None:
        pass

    def rebuild_indexes(self) -> bool:
        return False  # it could outlast the lease, and its administrator has REINDEX

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
        self.interrupt()  # a forked child may have the socket too, and would keep the lock
        self._socket.close()

    def _check_warning(self) -> None:
        if self._warning:  # such as that someone cancelled a commit's wait for the replica
            raise SessionLost(f"a commit to the store {self.location} is in doubt: {self._warning}")

    def _connect(self, **changes: str) -> session.Connection:
        parameters: dict[str, Any] = _DEFAULTS | self._url.parameters | changes
        return psycopg.connect(autocommit=True, **parameters)

    def _connect_beside(self) -> session.Connection:
        """To the same host, unchecked. Before PostgreSQL 14, the check needs a pooler's session."""
        info = self._connection.info
        place = {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port)}
        return self._connect(**place, target_session_attrs="any")

    def _set_up(self) -> None:
        check_own_session(self._connection, self._connect_beside)
        session.set_up(self._connection, self._quoted_schema())
        session.check(self._connection, self._url.schema)
        self._exists()  # so that a standby learns of a newer format now
        several_hosts = "," in self._url.parameters.get("host", "")
        self._risks = session.find_risks(self._connection, several_hosts)
        self._is_set_up = True

    def _exists(self) -> bool:
        """Raises StoreError if it does, in a format that this router could not lead with."""
        if self._value("SELECT to_regclass('store') IS NULL"):
            return False
        with self._connection.transaction():
            self._script("SET LOCAL lock_timeout = '1s'")
            found = check_format(self._value("SELECT max(format) FROM store"))
        if found < FORMAT and not self._value(_IS_OWNER):
            raise StoreError(f"it has format {found}, and only its tables' owner can migrate it")
        return True

    def _create(self) -> None:
        """One query is one transaction. The first commit that is synced covers this one too."""
        statements = ["SET LOCAL synchronous_commit = off", *create_statements(POSTGRES)]
        if self._value("SELECT current_schema() IS NULL"):
            statements.insert(0, f"CREATE SCHEMA {self._quoted_schema()}")
        self._script(";".join(statements))
        self._prepare_for_vacuum()

    def _prepare_for_vacuum(self) -> None:
        """A table's first VACUUM makes a file, so on a full disk it would free nothing."""
        self._script("BEGIN")
        for table in TABLES:
            values = (_A_LARGE_VALUE if "bytes" in type else "0" for type in table.types.values())
            self._script(f"INSERT INTO {table.name} VALUES ({', '.join(values)})")
        self._script("ROLLBACK")
        self._script(f"VACUUM {', '.join(table.name for table in TABLES)}")

    def _script(self, statements: str) -> None:
        self._cursor.execute(statements.encode(), prepare=False)

    def _value(self, statement: str) -> Any:
        return self.execute(statement)[0][0]

    def _quoted_schema(self) -> str:
        return sql.Identifier(self._url.schema).as_string(self._connection)

    def _note(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            self._warning = notice.message_primary

    @contextmanager
    def _failing_as(self, verb: str) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            why = f"it is damaged ({_one_line(error)}); {RESCUE}"
            raise Damaged(f"cannot {verb} the store {self.location}: {why}") from None
        except (psycopg.Error, StoreError) as error:
            # These may pass, as a timeout or a failover does. The rest need someone to act.
            may_pass = SessionLost, psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction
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
