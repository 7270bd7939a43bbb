"""The little that the store needs from a database engine."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

UNKNOWN_DISK = 2**53  # free bytes, where the engine does not tell
RESCUE = "stop the server, and `slot-router --store OLD --copy-to NEW` saves all that is sound"


class StoreError(OSError):
    """The store cannot be used. The message names it, and the cause."""


class SessionLost(StoreError):
    """A shared store cannot be reached, or is no longer ours. That may pass."""


class Damaged(StoreError):
    """What is on the disk is not what was written. Whoever tells the user adds RESCUE."""


class Blocked(Exception):
    """A transaction was rolled back, for a reason that may pass. The message is for publishers."""


class DiskFull(Blocked):
    def __init__(self) -> None:
        super().__init__("the store's disk is full")


class Locked(Blocked):
    def __init__(self) -> None:
        super().__init__("another program has locked the store")


class Dialect(NamedTuple):
    """An engine's words for a table."""

    key: str
    bytes: str
    without_rowid: str


SQLITE = Dialect("INTEGER PRIMARY KEY", "BLOB", "WITHOUT ROWID")
POSTGRES = Dialect("BIGINT PRIMARY KEY", "BYTEA", "")


class Mark(NamedTuple):
    """How far a store had got. The id of its last commit rises with each one."""

    store_id: int
    commit: int

    def is_behind(self, other: "Mark | None") -> bool:
        return other is not None and other.store_id == self.store_id and other > self


class Database(Protocol):
    """Any method may raise StoreError. One thread at a time uses it."""

    dialect: Dialect
    location: str  # for people
    lease_until: float  # until when, on the monotonic clock, no other router can be leading

    def execute(self, statement: str, values: Sequence[Any] = ()) -> Iterable[tuple[Any, ...]]:
        """Run a statement that has a `?` for each value."""

    def transaction(self, sync: bool) -> AbstractContextManager[None]:
        """Commit at the end of the block, or raise Blocked.

        Every commit outlasts a crash of the process. With `sync`, it and all before it outlast a
        power cut too.
        """

    def commit(self, statement: str, values: Sequence[Any], sync: bool) -> None:
        """A transaction of one statement."""

    def reading(self) -> AbstractContextManager[None]:
        """For a block of queries."""

    def disk_free(self) -> int:
        """The bytes that new messages may take on the disk."""

    def shrink(self) -> bool:
        """Spend a moment on giving unused space back. Return whether there is more."""

    def read_mark(self) -> Mark | None:
        """The last that was written, unless a crash has lost it or the engine needs none."""

    def write_mark(self, mark: Mark) -> None:
        """Keep it apart from the database, so that it shows if commits vanish from there."""

    def rebuild_indexes(self) -> bool:
        """Return False instead if more than the indexes is damaged, or it cannot be done."""

    def interrupt(self) -> None:
        """From another thread: end any wait for the network. Only `close` may follow."""

    def close(self) -> None: ...


class SharedDatabase(Database, Protocol):
    """One that several routers connect to, and one at a time uses."""

    def try_lock(self, to_lead: bool = False) -> bool:
        """Become the one that may use the store, if nobody is. It is made if it is missing.

        With `to_lead`, silence costs the lock: its present holder's, and later our own.
        """

    def note_leading(self) -> None:
        """The store is open. Until now, the other routers have seen one that is starting."""

    def holdup(self) -> str:
        """If `try_lock` found that nobody leads, why not."""

    def risks(self) -> list[str]:
        """What `try_lock` found that could lose or stall work, and cannot mend. For people."""
