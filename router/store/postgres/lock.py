"""The advisory lock that makes a router the leader, and how a silent leader loses it."""

from zlib import crc32

from router.store.postgres import session
from router.store.postgres.session import Connection

SILENT_SECONDS = 5  # after which the leader's session is ended
STUCK_SECONDS = 2.5  # after which it is trouble. A leader that is well speaks every second

_LOCK_CLASS = int.from_bytes(b"SLOT")
_HOLDER = """
    FROM pg_locks JOIN pg_stat_activity USING (pid) JOIN pg_roles ON pg_roles.oid = usesysid
    WHERE locktype = 'advisory' AND granted AND database = datid AND datname = current_database()
        AND classid::bigint = %(class)s AND objid::bigint = %(key)s AND objsubid = 2
"""
_STARTING = "slot-router, starting"  # its `application_name` until it leads
_HOLDUP = f"""
    SELECT application_name = '{_STARTING}', concat(wait_event_type, ' ', wait_event),
        state_change < clock_timestamp() - make_interval(secs => {STUCK_SECONDS})
"""
_WAITS = {
    ("IPC SyncRep",): "waits for PostgreSQL's synchronous replica",
    ("Lock ",): "waits for a table that another session has locked",
    ("IO ", "LWLock WAL"): "waits for PostgreSQL's disk",
}
_IS_SILENT = "state_change < clock_timestamp() - make_interval(secs => %(seconds)s)"
# `state_change` is null if the session is hidden from this role, or its activity is not tracked.
_MAY_END = """
    state_change IS NOT NULL
    AND (pg_has_role(usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE'))
    AND (NOT rolsuper OR current_setting('is_superuser') = 'on')
    AND (
        SELECT bool_and(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc
        WHERE proname = 'pg_terminate_backend'
    )
"""


class LeaderLock:
    """It is held until the session ends."""

    def __init__(self, connection: Connection, schema: str) -> None:
        self._connection = connection
        key = crc32(schema.encode()) >> 1
        self._values = {"class": _LOCK_CLASS, "key": key, "seconds": SILENT_SECONDS}

    def try_acquire(self) -> bool:
        attempt = "SELECT pg_try_advisory_lock(%(class)s::int, %(key)s::int)"
        return self._connection.execute(attempt, self._values).fetchone() == (True,)

    def note_starting(self) -> None:
        session.change(self._connection, {"application_name": _STARTING})

    def note_leading(self) -> None:
        self._connection.execute("RESET application_name")

    def holdup(self) -> str:
        holder = self._connection.execute(f"{_HOLDUP} {_HOLDER}", self._values).fetchone()
        is_starting, wait, is_stuck = holder or (True, "", False)
        if not (is_stuck or is_starting):
            return ""
        known = (text for starts, text in _WAITS.items() if wait.startswith(starts))
        unknown = "has fallen silent" if is_stuck else "is still opening the store"
        return f"the router that has the store's lock {next(known, unknown)}"

    def expire_when_idle(self) -> None:
        """Have PostgreSQL end our session if we fall silent, whatever a standby's privileges.

        It does not notice a silence in the middle of a statement. That takes `end_silent_holder`.
        """
        timeouts = "idle_session_timeout", "idle_in_transaction_session_timeout"
        session.change(self._connection, dict.fromkeys(timeouts, f"{SILENT_SECONDS}s"))

    def end_silent_holder(self) -> bool:
        """End the holder's session if it is silent. Return False if we would not be able to."""
        if self._try_to_end():
            return True
        # A session belongs to the role that logged in, and not to one that `SET role` gave it.
        with self._connection.transaction():
            self._connection.execute("SET LOCAL ROLE NONE")
            return self._try_to_end()

    def _try_to_end(self) -> bool:
        execute, values = self._connection.execute, self._values
        holder = execute(f"SELECT {_MAY_END}, {_IS_SILENT} {_HOLDER}", values).fetchone()
        may_end, is_silent = holder or (True, False)
        if may_end and is_silent:
            execute(f"SELECT pg_terminate_backend(pid) {_HOLDER} AND {_IS_SILENT}", values)
        return bool(may_end)
