"""What the asyncio client hands out. Each name means what it does in the blocking client."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, Self, TypeVar

from router.client import calls
from router.client.aio.driver import AsyncDriver
from router.client.arguments import Duration, Headers, Moment, Payload, Timeout, seconds
from router.client.consuming.inbox import BaseMessage
from router.client.consuming.jobs import BaseDeadLetter, BaseJob
from router.client.consuming.reasons import describe_error
from router.client.consuming.signals import EXITS, stopping_on_signals
from router.client.consuming.subscription import BaseSubscription
from router.client.consuming.working import (
    attempt,
    check_awaitable,
    check_handler,
    check_ran,
    ending_forks,
)
from router.client.errors import Closed


class Message(BaseMessage):
    """A direct message or a request. `payload` is its bytes.

    `async with message:` reports an exception to the caller, and lets it through.
    """

    __slots__ = ()

    async def reply(self, payload: Payload, *, headers: Headers = None) -> bool:
        """Answer a request, or else send to the sender. Return False if nobody is there for it."""
        return bool(await self._driver.run(calls.reply, self, payload, headers))

    async def decline(self) -> None:
        """If it is a request, have its caller raise NoReply now."""
        self._driver.step(calls.decline, self._driver.session, self)

    async def fail(self, reason: str) -> None:
        """If it is a request, have its caller raise RemoteError with 255 bytes of `reason`."""
        self._driver.step(calls.fail, self._driver.session, self, reason)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            await self.fail(describe_error(error))


class Job(BaseJob):
    """A queue message. `async with job:` holds it, then acks it, or nacks it on an exception."""

    __slots__ = ()

    async def ack(self, result: Payload | None = None) -> None:
        """Settle it as done. A group keeps a `result` of up to 60 KiB, for `client.result`."""
        self._ack(result)

    async def nack(self, delay: Moment = 0, reason: str = "nacked") -> None:
        """Have it sent again, after `delay` seconds. That uses up a retry.

        If it was the last, `reason` is the dead letter's.
        """
        self._delivery.driver.step(self._nack, delay, reason)

    async def release(
        self, delay: Moment = 0, *, payload: Payload | None = None, headers: Headers = None
    ) -> None:
        """Give it back, to be sent again at once or after `delay`. That uses up nothing.

        With a new `payload` or new `headers`, it returns once they are stored, as a publish does.
        """
        if payload is None and headers is None:
            self._delivery.driver.step(self._release, delay)
        elif not self._settled:
            await self._delivery.driver.run(
                calls.release, *self._rewritten(delay, payload, headers)
            )
            self._ack()  # of its old number, which only frees its place in the window

    async def progress(self, text: str) -> None:
        """Say how far it has got, in up to 255 bytes, for `client.job`. It holds the job too."""
        self._delivery.driver.step(self._progress, text)

    async def hold(self) -> None:
        """Keep it from timing out until it is settled, for up to `max_hold` from now."""
        self._delivery.driver.step(self._hold)

    async def reject(self, reason: str = "rejected") -> None:
        """Make it a dead letter at once. The first 255 bytes of `reason` are kept."""
        self._delivery.driver.step(self._reject, reason)

    async def cancel(self, reason: str = "cancelled") -> None:
        """In a group, end it as cancelled. It is not sent again, and its key is free."""
        self._delivery.driver.step(self._cancel, reason)

    async def __aenter__(self) -> Self:
        self._enter_block()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._exit_block(error)


class DeadLetter(Job, BaseDeadLetter):
    """A message that was rejected or used up its retries. `ack()` deletes it."""

    __slots__ = ()

    async def requeue(self, *, timeout: Timeout = ...) -> None:
        """Return it to its own group alone, as new. Raises Unavailable if that group is gone."""
        await self._delivery.driver.run(calls.requeue, self, timeout)
        self._settled = True


J = TypeVar("J", bound=Job)


class Subscription(BaseSubscription[J, AsyncDriver], Generic[J]):
    """Queue messages, for `async for` or `receive`. Leaving its `async with` block closes it."""

    async def receive(self, timeout: Duration | None = None) -> J:
        """Take the next message. Raises TimeoutError after `timeout`, and Closed once stopped."""
        consumer = self._consumer
        job = consumer.take() or await self._driver.wait(consumer, consumer.take, seconds(timeout))
        return self._note_taken(job)

    async def __aiter__(self) -> AsyncIterator[J]:
        """Take messages until stopped. None times out during the loop's body."""
        consumer = self._consumer
        while True:
            try:
                job = await self.receive()
            except Closed:
                break
            held = job._delivery.session.in_loop
            held.add(job)
            try:
                yield job
            finally:
                held.discard(job)
        await self._driver.finish(self._driver.step(consumer.wind_down))

    async def work(self, handler: Callable[[J], Awaitable[object]], concurrency: int = 1) -> None:
        """Await `handler` for each job, and ack it. Whatever that raises fails only its own job.

        It runs up to `concurrency` at once, each as a task. After `stop` or SIGTERM, it returns
        once they are done.
        """
        errors: list[BaseException] = []

        async def call(job: J) -> BaseException | None:
            try:
                with ending_forks():
                    check_ran(await check_awaitable(handler(job)))
            except EXITS as error:  # a task that raised it would end the whole event loop
                return error
            return None

        async def run() -> None:
            try:
                async for job in self:
                    with attempt(job, self._consumer):
                        if ending := await asyncio.create_task(call(job)):
                            raise ending
                    if (me := asyncio.current_task()) and me.cancelling():  # not just the job
                        raise asyncio.CancelledError
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                errors.append(error)
                self.stop()

        check_handler(handler, is_async=True)
        if window := self._window_for(concurrency):
            await self.resize(window)
        with stopping_on_signals(self.stop):
            await asyncio.gather(*(run() for _ in range(concurrency)), return_exceptions=True)
        if errors:
            raise errors[0]

    async def resize(self, window: int) -> None:
        """Change the window, down to 0. In a group, buffered jobs that no longer fit go back."""
        await self._driver.run(calls.resize, self._consumer, window)

    async def close(self) -> None:
        """Unsubscribe now. What is unsettled goes back to its group, and costs no attempt."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        leaving = self._driver.step(self._consumer.close, error)
        if error is None:
            await self._driver.finish(leaving)
