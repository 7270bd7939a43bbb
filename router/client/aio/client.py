"""The asyncio client."""

import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from router.client.aio.driver import AsyncDriver
from router.client.aio.messages import DeadLetter, Job, Message, Subscription
from router.client.answers import JobInfo
from router.client.arguments import Duration, seconds
from router.client.calls.base import BaseClient, PublishMethod
from router.client.calls.jobs import FindMethod
from router.client.connection import options
from router.client.consuming.consumer import Consumer
from router.client.errors import Closed
from router.client.sending.sends import JobId
from router.client.session import Shell
from router.client.twins import Awaited
from router.wire.ids import RouterId

P = ParamSpec("P")
J = TypeVar("J", bound=Job)
T = TypeVar("T", bound=AbstractAsyncContextManager[Any])


class Opening(Coroutine[Any, Any, T]):
    """Either await it, or use it in `async with`, which closes the result at the end."""

    def __init__(self, opening: Coroutine[Any, Any, T]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, Any, T]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> T:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *error: Any) -> None:
        await self._opened.__aexit__(*error)


def _connecting(read: Callable[P, options.Options]) -> Callable[P, Opening["Client"]]:
    async def open(given: options.Options) -> "Client":
        driver = AsyncDriver(given, lambda it: Shell(it, Message, Job, DeadLetter, soon=it.soon))
        await driver.open()
        return Client(driver)

    return wraps(read)(lambda *a, **k: Opening(open(read(*a, **k))))


def _subscribing(
    begin: Callable[Concatenate[Any, P], Consumer[Any]], _: type[J]
) -> Callable[Concatenate["Client", P], Opening[Subscription[J]]]:
    async def open(self: "Client", /, *a: P.args, **k: P.kwargs) -> Subscription[J]:
        consumer = begin(self, *a, **k)
        (await self._driver.finish(consumer.opening)).result()
        return Subscription(self, self._driver, consumer)

    return wraps(begin)(lambda *a, **k: Opening(open(*a, **k)))


connect = _connecting(options.connect)


class Client(BaseClient, Awaited):
    """A connection that looks after itself. The tasks of one event loop may share it."""

    _driver: AsyncDriver
    publish: PublishMethod[Coroutine[Any, Any, JobId], Coroutine[Any, Any, JobId | Literal[False]]]  # type: ignore[assignment]
    find_jobs: FindMethod[Coroutine[Any, Any, list[JobInfo]], AsyncIterator[JobInfo]]  # type: ignore[assignment]
    subscribe = _subscribing(BaseClient._subscribe, Job)
    dead_letters = _subscribing(BaseClient._dead_letters, DeadLetter)

    def __init__(self, driver: AsyncDriver) -> None:
        self._driver = driver
        weakref.finalize(self, driver.drop)

    @property
    def id(self) -> RouterId:
        """This connection's address. It changes when the client reconnects."""
        session = self._driver.session
        if not session.first_connection.done:
            raise session.channel.not_connected()
        return session.id

    async def receive(self, timeout: Duration | None = None) -> Message:
        """Take the next direct message or request. Raises TimeoutError after `timeout`."""
        inbox = self._driver.session.inbox
        message: Message = await self._driver.wait(inbox, inbox.take, seconds(timeout))
        return message

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Take direct messages and requests until the client is stopped or closed."""
        while True:
            try:
                message = await self.receive()
            except Closed:
                return
            yield message

    async def close(self) -> None:
        """See pending Acks through, return unsettled jobs, and disconnect."""
        await self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._driver.close(error)
