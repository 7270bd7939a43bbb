"""The asyncio client."""

import time
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Generator, Iterable
from typing import Any, Self

from router.client import calls
from router.client.aio.driver import AsyncDriver
from router.client.aio.messages import DeadLetter, Job, Message, Subscription
from router.client.consuming.consumer import Consumer
from router.client.errors import Closed
from router.client.local import Local
from router.client.options import Address, Options, Payload, Timeout, seconds
from router.client.queries import DeadLetterInfo, Peer
from router.client.sending.pending_send import PendingSend, iterate
from router.client.shell import Shell
from router.wire.ids import RouterId

Payloads = Iterable[Payload] | AsyncIterable[Payload]


def connect(
    addr: str | int | None = None,
    *,
    name: str | None = None,
    shared: bool = False,
    token: str | None = None,
    timeout: float | None = 5,
    lazy: bool = False,
) -> "_Connecting":
    """Connect as `router.connect` does. Either await the result, or use it in `async with`."""
    return _Connecting(_open_client(Options.read(addr, name, shared, token, timeout, lazy)))


class Client(Local):
    """A connection that looks after itself. The tasks of one event loop may share it."""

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

    @property
    def name(self) -> str | None:
        """The name that this client holds."""
        return self._driver.session.options.name.decode() or None

    async def send(self, to: Address, payload: Payload, *, timeout: Timeout = ...) -> None:
        """Send to a RouterId, its text form, or a name. A `str` payload is sent as UTF-8."""
        await self._driver.run(calls.send, to, payload, timeout)

    async def send_many(self, to: Address, payloads: Payloads, *, timeout: Timeout = ...) -> int:
        """Send an iterable, async or not, and return the count. An error has `.accepted`."""
        return await self._send_all(payloads, self._driver.start(calls.send_many, to, timeout))

    async def receive(self, timeout: float | None = None) -> Message:
        """Take the next direct message or request. Raises TimeoutError after `timeout`."""
        inbox = self._driver.session.inbox
        message: Message = await self._driver.wait(inbox, inbox.take, seconds(timeout))
        return message

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Take direct messages and requests until the client is closed."""
        while True:
            try:
                message = await self.receive()
            except Closed:
                return
            yield message

    async def request(self, to: Address, payload: Payload, *, timeout: Timeout = ...) -> bytes:
        """Send, and return the reply. NoReply means that it was delivered but not answered."""
        reply: bytes = await self._driver.run(calls.request, to, payload, timeout)
        return reply

    async def publish(
        self, queue: str, payload: Payload, *, timeout: Timeout = ..., optional: bool = False
    ) -> bool:
        """Publish to all matching subscriptions. With none, `optional` makes it return False."""
        return bool(await self._driver.run(calls.publish, queue, payload, timeout, optional))

    async def publish_many(self, queue: str, payloads: Payloads, *, timeout: Timeout = ...) -> int:
        """Publish an iterable, async or not, and return the count. An error has `.accepted`."""
        return await self._send_all(
            payloads, self._driver.start(calls.publish_many, queue, timeout)
        )

    async def subscribe(
        self,
        pattern: str,
        *,
        group: str | None = None,
        lossy: bool = False,
        window: int | None = None,
        retry_timeout: float | None = None,
        max_hold: float | None = 3600,
    ) -> Subscription[Job]:
        """Subscribe to the queues that match, as `router.Client.subscribe` does."""
        options = (pattern, group, lossy, window, retry_timeout, max_hold)
        return await self._open(self._driver.start(calls.subscribe, *options))

    async def dead_letters(self, *, window: int | None = None) -> Subscription[DeadLetter]:
        """Join the group of dead letters, to requeue or to delete them."""
        return await self._open(self._driver.start(calls.dead_letters, window))

    async def list_dead_letters(self) -> AsyncIterator[DeadLetterInfo]:
        """Read the dead letters with `async for`, oldest first, and leave them where they are."""
        first = 0
        while letters := await self._driver.run(calls.list_dead_letters, first):
            for letter in letters:
                yield letter
            first = letters[-1].number + 1

    async def delete_group(self, pattern: str, group: str, *, if_empty: bool = False) -> int:
        """Delete a group, and return how many messages went with it. Its members get Refused."""
        return await self._driver.run(calls.delete_group, pattern, group, if_empty)

    async def peers(self) -> list[Peer]:
        """List the connected clients, this one included."""
        found: list[Peer] = []
        while page := await self._driver.run(calls.peers, found):
            found += page
        return found

    async def stats(self) -> dict[str, Any]:
        """The server's snapshot, with only the ten worst rows of each table."""
        return await self._driver.run(calls.stats)

    async def ping(self) -> float:
        """Time a round trip to the server, in seconds."""
        began = time.perf_counter()
        await self._driver.run(calls.ping)
        return time.perf_counter() - began

    async def close(self) -> None:
        """See pending Acks through, return unsettled jobs, and disconnect."""
        await self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._driver.close(error)

    async def _open(self, consumer: Consumer[Any]) -> Subscription[Any]:
        await self._driver.finish(consumer.opening)
        return Subscription(self, self._driver, consumer)

    async def _send_all(self, payloads: Payloads, send: PendingSend) -> int:
        driver = self._driver
        try:
            if isinstance(payloads, AsyncIterable):
                source = aiter(payloads)
                while await driver.unless_closed(send.fill_async(source)):
                    await driver.finish(driver.step(driver.session.sends.flush, send))
            else:
                items = iterate(payloads)
                while send.fill(items):
                    await driver.finish(driver.step(driver.session.sends.flush, send))
            await driver.finish(driver.step(driver.session.sends.flush, send))
            return send.finish()
        finally:
            driver.step(send.abandon)


async def _open_client(options: Options) -> Client:
    driver = AsyncDriver(
        options, lambda driver: Shell(driver, Message, Job, DeadLetter, soon=driver.soon)
    )
    await driver.open()
    return Client(driver)


class _Connecting(Coroutine[Any, Any, Client]):
    """A coroutine that is an async context manager too."""

    def __init__(self, opening: Coroutine[Any, Any, Client]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, Any, Client]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Client:
        self._client = await self._opening
        return self._client

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._client.__aexit__(_, error, __)
