"""Each call is written once, and the blocking and the asyncio client each make a method of it.

A call's function begins the work, and returns what there is to wait for: nothing, a Pending, or a
procedure. That is a generator for work with several steps, as in `answer = yield from pending`.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from contextlib import closing
from functools import update_wrapper
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from router.client.pending import Pending

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", covariant=True)

Function: TypeAlias = Callable[..., Any]
Procedure: TypeAlias = Generator[Any, None, T]
Items: TypeAlias = Iterator[Pending[Any] | T]  # as a procedure, but it yields its results too


class Local:
    """It belongs to one process. Without this, pickling fails with an error about a lock."""

    __slots__ = ()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a router.{type(self).__name__} belongs to this process's connection, and cannot be "
            "pickled or copied: connect in the other process, or pass it only a payload"
        )


class Blocking:
    """The calls that a subclass inherits wait for their outcomes."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _make_methods(cls, _blocking, _iterating)


class Awaited:
    """The calls that a subclass inherits are coroutines."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _make_methods(cls, _awaited, _iterating_async)


class Twin(Protocol[P, R]):
    @overload
    def __get__(self, it: Blocking, _: object, /) -> Callable[P, R]: ...
    @overload
    def __get__(self, it: Awaited, _: object, /) -> Callable[P, Coroutine[Any, Any, R]]: ...
    @overload
    def __get__(self, it: object, _: object, /) -> Function: ...


class Listing(Protocol[P, R]):
    @overload
    def __get__(self, it: Blocking, _: object, /) -> Callable[P, Iterator[R]]: ...
    @overload
    def __get__(self, it: Awaited, _: object, /) -> Callable[P, AsyncIterator[R]]: ...
    @overload
    def __get__(self, it: object, _: object, /) -> Function: ...


@overload
def call(function: Callable[Concatenate[Any, P], None]) -> Twin[P, None]: ...
@overload
def call(function: Callable[Concatenate[Any, P], Pending[T] | Procedure[T]]) -> Twin[P, T]: ...
def call(function: Any) -> Any:
    function.is_listing = False
    return function


def listing(function: Callable[Concatenate[Any, P], Items[T]]) -> Listing[P, T]:
    """For a call that is iterated over."""
    marked: Any = function
    marked.is_listing = True
    return marked  # type: ignore[no-any-return]


def _make_methods(cls: type, *makers: Callable[[Function], Function]) -> None:
    for name, function in inspect.getmembers(cls, lambda it: hasattr(it, "is_listing")):
        method = makers[function.is_listing](function)
        if method is not function:
            setattr(cls, name, update_wrapper(method, function, updated=()))


def _blocking(function: Function) -> Function:
    def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        begun = function(self, *arguments, **options)
        if isinstance(begun, Pending):
            return self._driver.finish(begun).result()
        with closing(begun):
            while True:
                try:
                    pending = next(begun)
                except StopIteration as end:
                    return end.value
                self._driver.finish(pending)

    return function if function.__annotations__["return"] is None else method


def _awaited(function: Function) -> Function:
    async def method(self: Any, /, *arguments: Any, **options: Any) -> Any:
        if (begun := function(self, *arguments, **options)) is None:
            return None
        if isinstance(begun, Pending):
            return (await self._driver.finish(begun)).result()
        with closing(begun):
            while True:
                try:
                    step = next(begun)
                except StopIteration as end:
                    return end.value
                await (self._driver.finish(step) if isinstance(step, Pending) else step)

    return method


def _iterating(function: Function) -> Function:
    def method(self: Any, /, *arguments: Any, **options: Any) -> Iterator[Any]:
        for each in function(self, *arguments, **options):
            if isinstance(each, Pending):
                self._driver.finish(each)
            else:
                yield each

    return method


def _iterating_async(function: Function) -> Function:
    async def method(self: Any, /, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        for each in function(self, *arguments, **options):
            if isinstance(each, Pending):
                await self._driver.finish(each)
            else:
                yield each

    return method
