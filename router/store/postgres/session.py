"""What the store assumes of its PostgreSQL session: set where it can be, and otherwise checked."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import psycopg

from router.store.database import SessionLost, StoreError
from router.store.schema import TABLES

Connection: TypeAlias = psycopg.Connection[tuple[Any, ...]]

# The server, the database, the role and the URL can each give these another default.
_SETTINGS = {
    "client_min_messages": "warning",  # only a warning tells that a commit may lack its replica
    "default_transaction_isolation": "read committed",  # a stricter level can refuse a commit
    "lock_timeout": "0",
    "transaction_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    # A queue's tables fill and empty faster than their statistics follow, and every query here is
    # written for an index. Left to itself, the planner would keep a scan that it chose for no rows.
    "enable_indexscan": "on",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}
_SET = """
    SELECT set_config(name, wanted, false)
    FROM unnest(%s::text[], %s::text[]) AS settings (name, wanted)
    WHERE current_setting(name, true) IS NOT NULL
"""

_TABLE_NAMES = [table.name for table in TABLES]
_LACKS_PRIVILEGE = """
    EXISTS (
        SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace,
            unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege
        WHERE nspname = %s AND relname = ANY(%s) AND NOT (
            has_schema_privilege(relnamespace, 'USAGE')
            AND has_table_privilege(pg_class.oid, privilege)
        )
    )
"""

# A router can work in spite of these, and only an administrator can change them.
_RISKS = {
    "current_setting('fsync') = 'off'": "has fsync off, so a power cut can lose Accepted jobs",
    "current_setting('full_page_writes') = 'off'": (
        "has full_page_writes off, so a power cut can damage it"
    ),
    "'off' IN (current_setting('autovacuum'), current_setting('track_counts'))": (
        "has autovacuum or track_counts off, so the room of acked jobs is not given back"
    ),
    "current_setting('track_activities') = 'off'": (
        "has track_activities off, so a standby cannot see that the leader is frozen"
    ),
    "%(several_hosts)s AND current_setting('synchronous_standby_names') = ''": (
        "has no synchronous_standby_names, so a promoted replica may lack Accepted jobs"
    ),
    """current_setting('synchronous_standby_names') <> ''
        AND NOT EXISTS (SELECT FROM pg_stat_replication)""": (
        "has synchronous_standby_names and no replica, so commits wait until one connects"
    ),
}


def set_up(connection: Connection, quoted_schema: str) -> None:
    connection.execute(f"SET statement_timeout = 0; SET search_path = {quoted_schema}".encode())
    # Even a value that is kept is set, or a reload of the server's configuration could lower it.
    is_stricter = _holds(connection, "current_setting('synchronous_commit') = 'remote_apply'")
    change(connection, _SETTINGS | {"synchronous_commit": "remote_apply" if is_stricter else "on"})


def change(connection: Connection, settings: Mapping[str, str]) -> None:
    """A setting that this version of PostgreSQL lacks is left out."""
    connection.execute(_SET, (list(settings), list(settings.values())))


def check(connection: Connection, schema: str) -> None:
    """Raise if this session could not lead. A standby would otherwise learn that too late."""
    # This is not overridden, since it is how a primary is fenced off before a switchover.
    if _holds(connection, "current_setting('transaction_read_only') = 'on'"):
        raise SessionLost("it is a replica, or has default_transaction_read_only on")
    if _holds(connection, _LACKS_PRIVILEGE, (schema, _TABLE_NAMES)):
        raise StoreError("this role may not read and write all its tables; use their owner")


def find_risks(connection: Connection, several_hosts: bool) -> list[str]:
    """Each is a sentence about the store, without its subject."""
    query = f"SELECT {', '.join(_RISKS)}"
    (found,) = connection.execute(query, {"several_hosts": several_hosts})
    return [risk for risk, is_found in zip(_RISKS.values(), found, strict=True) if is_found]


def _holds(connection: Connection, condition: str, values: tuple[Any, ...] = ()) -> bool:
    return connection.execute(f"SELECT {condition}", values).fetchone() == (True,)
