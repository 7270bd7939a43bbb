"""What a shell can wait for."""

from collections.abc import Callable, Generator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Signal:
    """Something that changes as frames arrive. A shell may listen to it."""

    _listeners: tuple[Callable[[], None], ...] = ()

    def add_listener(self, listener: Callable[[], None]) -> None:
        self._listeners += (listener,)

    def remove_listener(self, listener: Callable[[], None]) -> None:
        self._listeners = tuple([other for other in self._listeners if other != listener])

    def notify(self) -> None:
        for listener in self._listeners:
            listener()


class Flag(Signal):
    """That something has happened since it was last taken."""

    is_set = False

    def set(self) -> None:
        self.is_set = True
        if self._listeners:
            self.notify()

    def take(self) -> bool | None:
        was_set, self.is_set = self.is_set, False
        return was_set or None


class Pending(Signal, Generic[T]):
    """The outcome of a call, which may not be known yet."""

    value: T
    error: Exception | None = None
    done = False

    def succeed(self, value: T) -> Self:
        self.value, self.error, self.done = value, None, True
        if self._listeners:
            self.notify()
        return self

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True
        self.notify()

    def if_done(self) -> Self | None:
        return self if self.done else None

    def result(self) -> T:
        if self.error:
            raise self.error
        return self.value

    def __iter__(self) -> Generator[Self, None, T]:
        """For a procedure, which waits with `yield from`."""
        yield self
        return self.result()

    def abandon(self) -> None:
        """The caller has stopped waiting: send no more for it, and undo what can be undone."""
