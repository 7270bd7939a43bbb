"""What the asyncio client hands out. Each name means what it does in the blocking client."""

from collections.abc import AsyncIterator
from typing import Generic, Self, TypeVar

from router.client import calls
from router.client.aio_link import AsyncLink
from router.client.errors import Closed
from router.client.feeds import BaseSubscription
from router.client.inbox import BaseMessage
from router.client.jobs import BaseDeadLetter, BaseJob
from router.client.options import Payload, Timeout, seconds


class Message(BaseMessage):
    """A direct message or a request. `payload` is its bytes."""

    __slots__ = ()

    async def reply(self, payload: Payload) -> bool:
        """Answer a request, or else send to the sender. Return False if nobody is there for it."""
        return bool(await self._link.run(calls.reply, self, payload))

    async def decline(self) -> None:
        """If it is a request, have its caller raise NoReply now."""
        self._link.settle(calls.decline, self._link.session, self)


class Job(BaseJob):
    """A queue message. `async with job:` holds it, then acks it, or nacks it on an exception."""

    __slots__ = ()

    async def ack(self) -> None:
        """Settle it as done."""
        self._ack_soon()

    async def nack(self, delay: float = 0) -> None:
        """Have it sent again, after `delay` seconds. That uses up one of its retries."""
        self._delivery.link.settle(self._nack, delay)

    async def reject(self, reason: str = "rejected") -> None:
        """Make it a dead letter at once. The first 255 bytes of `reason` are kept."""
        self._delivery.link.settle(self._reject, reason)

    async def __aenter__(self) -> Self:
        self._delivery.feed.in_block.add(self)
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._ack_soon()
        else:
            self._delivery.link.settle(self._fail, error)
        self._delivery.feed.in_block.discard(self)

    def _ack_soon(self) -> None:
        link = self._delivery.link
        if self._ack(link.loop.time()):
            link.settle(self._delivery.membership.send_acks)


class DeadLetter(Job, BaseDeadLetter):
    """A message that was rejected or used up its retries. `ack()` deletes it."""

    __slots__ = ()

    async def requeue(self, *, timeout: Timeout = ...) -> None:
        """Return it to its own group alone, as new. Raises Unavailable if that group is gone."""
        await self._delivery.link.run(calls.requeue, self, timeout)
        self._settled = True


J = TypeVar("J", bound=Job)


class Subscription(BaseSubscription[J, AsyncLink], Generic[J]):
    """Queue messages, for `async for` or `receive`. Leaving its `async with` block closes it."""

    async def receive(self, timeout: float | None = None) -> J:
        """Take the next message. Raises TimeoutError after `timeout`, and Closed once stopped."""
        feed = self._feed
        job = feed.take() or await self._link.wait(feed, feed.take, seconds(timeout))
        if feed.terms.lossy:
            job._ack_soon()
        return job

    async def __aiter__(self) -> AsyncIterator[J]:
        """Take messages until stopped. None times out during the loop's body."""
        feed = self._feed
        while True:
            try:
                job = await self.receive()
            except Closed:
                break
            feed.in_loop.add(job)
            try:
                yield job
            finally:
                feed.in_loop.discard(job)
        await self._link.finish(self._link.settle(feed.wind_down))

    async def close(self) -> None:
        """Unsubscribe now. What is unsettled goes back to its group, and costs no attempt."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        leaving = self._link.settle(self._feed.close, error)
        if error is None:
            await self._link.finish(leaving)
