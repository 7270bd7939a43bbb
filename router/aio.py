"""The asyncio client. Each name means what it does in the blocking client, and is awaited.

Cancelling any call is safe: no message is lost, and no answer goes to the wrong call.
"""

import time
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Generator, Iterable
from typing import Any, Self

from router.client import calls
from router.client.aio_link import AsyncLink
from router.client.aio_messages import DeadLetter, Job, Message, Subscription
from router.client.errors import Closed
from router.client.feeds import Feed
from router.client.inquiries import DeadLetterInfo, Peer
from router.client.options import Address, Options, Payload, Timeout, seconds
from router.client.session import Shell
from router.client.transfers import Transfer, iterate
from router.wire.ids import RouterId

__all__ = ["Client", "DeadLetter", "Job", "Message", "Subscription", "connect"]

Payloads = Iterable[Payload] | AsyncIterable[Payload]


def connect(
    addr: str | int | None = None,
    *,
    name: str | None = None,
    shared: bool = False,
    token: str | None = None,
    timeout: float | None = 5,
) -> "_Connecting":
    """Connect as `router.connect` does. Either await the result, or use it in `async with`."""
    return _Connecting(_open_client(Options.read(addr, name, shared, token, timeout)))


class Client:
    """A connection that looks after itself. The tasks of one event loop may share it."""

    def __init__(self, link: AsyncLink) -> None:
        self._link = link
        weakref.finalize(self, setattr, link, "dropped", True)

    @property
    def id(self) -> RouterId:
        """This connection's address. It changes when the client reconnects."""
        return self._link.session.id

    @property
    def name(self) -> str | None:
        """The name that this client holds."""
        return self._link.session.options.name.decode() or None

    async def send(self, to: Address, payload: Payload, *, timeout: Timeout = ...) -> None:
        """Send to a RouterId, its text form, or a name. A `str` payload is sent as UTF-8."""
        await self._link.run(calls.send, to, payload, timeout)

    async def send_many(self, to: Address, payloads: Payloads, *, timeout: Timeout = ...) -> int:
        """Send an iterable, async or not, and return the count. An error has `.accepted`."""
        return await self._pour(payloads, self._link.do(calls.send_many, to, timeout))

    async def receive(self, timeout: float | None = None) -> Message:
        """Take the next direct message or request. Raises TimeoutError after `timeout`."""
        inbox = self._link.session.inbox
        message: Message = await self._link.wait(inbox, inbox.take, seconds(timeout))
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
        reply: bytes = await self._link.run(calls.request, to, payload, timeout)
        return reply

    async def publish(
        self, queue: str, payload: Payload, *, timeout: Timeout = ..., optional: bool = False
    ) -> bool:
        """Publish to all matching subscriptions. With none, `optional` makes it return False."""
        return bool(await self._link.run(calls.publish, queue, payload, timeout, optional))

    async def publish_many(self, queue: str, payloads: Payloads, *, timeout: Timeout = ...) -> int:
        """Publish an iterable, async or not, and return the count. An error has `.accepted`."""
        return await self._pour(payloads, self._link.do(calls.publish_many, queue, timeout))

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
        terms = (pattern, group, lossy, window, retry_timeout, max_hold)
        return await self._open(self._link.do(calls.subscribe, *terms))

    async def dead_letters(self, *, window: int | None = None) -> Subscription[DeadLetter]:
        """Join the group of dead letters, to requeue or to delete them."""
        return await self._open(self._link.do(calls.dead_letters, window))

    async def list_dead_letters(self) -> AsyncIterator[DeadLetterInfo]:
        """Read the dead letters with `async for`, oldest first, and leave them where they are."""
        first = 0
        while letters := await self._link.run(calls.list_dead_letters, first):
            for letter in letters:
                yield letter
            first = letters[-1].number + 1

    async def delete_group(self, pattern: str, group: str, *, if_empty: bool = False) -> int:
        """Delete a group, and return how many messages went with it. Its members get Refused."""
        return await self._link.run(calls.delete_group, pattern, group, if_empty)

    async def peers(self) -> list[Peer]:
        """List the connected clients, this one included."""
        found: list[Peer] = []
        while page := await self._link.run(calls.peers, found):
            found += page
        return found

    async def stats(self) -> dict[str, Any]:
        """The server's snapshot, with only the ten worst rows of each table."""
        return await self._link.run(calls.stats)

    async def ping(self) -> float:
        """Time a round trip to the server, in seconds."""
        began = time.perf_counter()
        await self._link.run(calls.ping)
        return time.perf_counter() - began

    async def close(self) -> None:
        """See pending Acks through, return unsettled jobs, and disconnect."""
        await self._link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._link.close(error)

    async def _open(self, feed: Feed[Any]) -> Subscription[Any]:
        await self._link.finish(feed.opening)
        return Subscription(self, self._link, feed)

    async def _pour(self, payloads: Payloads, transfer: Transfer) -> int:
        link = self._link
        try:
            if isinstance(payloads, AsyncIterable):
                source = aiter(payloads)
                while await transfer.fill_async(source):
                    await link.finish(link.settle(transfer.flush))
            else:
                items = iterate(payloads)
                while transfer.fill(items):
                    await link.finish(link.settle(transfer.flush))
            await link.finish(link.settle(transfer.flush))
            return transfer.finish()
        finally:
            link.settle(transfer.abandon)


async def _open_client(options: Options) -> Client:
    link = AsyncLink(options, lambda link: Shell(link, Message, Job, DeadLetter))
    await link.open()
    return Client(link)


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
