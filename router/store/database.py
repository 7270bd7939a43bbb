"""The little that the store needs from a database engine."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol


class StoreError(OSError):
    """The store cannot be used. The message names it, and the cause."""


class DiskFull(Exception):
    """A transaction found no room, and was rolled back."""


class Database(Protocol):
    """Any method may raise StoreError. One thread at a time uses it."""

    location: str  # for people

    def execute(self, statement: str, values: Sequence[Any] = ()) -> Iterable[tuple[Any, ...]]:
        """Run a statement that has a `?` for each value."""

    def transaction(self, sync: bool) -> AbstractContextManager[None]:
        """Commit at the end of the block. Raises DiskFull if there is no room.

        Every commit outlasts a crash of the process. With `sync`, it and all before it outlast a
        power cut too.
        """

    def reading(self) -> AbstractContextManager[None]:
        """For a block of queries."""

    def disk_free(self) -> int:
        """The bytes that new messages may take on the disk."""

    def shrink(self) -> bool:
        """Spend a moment on giving unused space back. Return whether there is more."""

    def close(self) -> None: ...
