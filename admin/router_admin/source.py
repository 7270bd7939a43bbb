"""All that the status server may ask of the router. Every answer is plain data."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Facts = dict[str, Any]


class NotFound(Exception):
    """There is no such group."""


class NotNow(Exception):
    """The router stands by, or its store does not answer."""


class Source(Protocol):
    def pace(self, items: Iterable[T]) -> Iterable[T]:
        """For a long loop: it gives the items back, and lets the router run now and then."""

    def unready(self) -> str:
        """Why it should be sent no clients, if so."""

    def snapshot(self, host_name: str = ..., **query: Any) -> Facts:
        """`host_name` is what the reader calls the router's machine."""

    def figures(self) -> Facts:
        """The snapshot, with `groups` and `late_schedules` for the metrics."""

    def group(self, pattern: str, name: str) -> Facts: ...

    def search(self, text: str) -> Facts:
        """The jobs with this id or key."""

    def job(self, id: str) -> Facts: ...

    def batch(self, name: str) -> Facts: ...

    def schedules(self, filter: str = ..., page: int = ..., rows: int = ...) -> Facts: ...

    # These take one step through the store. The `next` of each is the `place` for the following.

    def partitions(self, pattern: str, name: str, place: str) -> Facts: ...

    def deaths(self, pattern: str, name: str, place: str) -> Facts: ...

    def jobs(self, pattern: str, name: str, state: str, place: str, **filters: str) -> Facts: ...

    def batch_jobs(self, name: str, place: str) -> Facts: ...
