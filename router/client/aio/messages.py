"""What the asyncio client hands out. Each name means what it does in the blocking client."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self, TypeVar

from router.client.aio.driver import AsyncDriver
from router.client.arguments import Duration, seconds
from router.client.consuming.inbox import BaseMessage
from router.client.consuming.jobs import BaseDeadLetter, BaseJob
from router.client.consuming.signals import EXITS, stopping_on_signals
from router.client.consuming.subscription import BaseSubscription
from router.client.consuming.working import (
    attempt,
    check_awaitable,
    check_handler,
    check_ran,
    ending_forks,
)
from router.client.errors import Closed, describe_error
from router.client.twins import Awaited


class Message(BaseMessage, Awaited):
    """A direct message or a request. `payload` is its bytes.

    `async with message:` reports an exception to the caller, and lets it through.
    """

    __slots__ = ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            await self.fail(describe_error(error))


class Job(BaseJob, Awaited):
    """A queue message. `async with job:` holds it, then acks it, or nacks it on an exception."""

    __slots__ = ()

    async def __aenter__(self) -> Self:
        self._enter_block()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._exit_block(error)


class DeadLetter(Job, BaseDeadLetter):
    """A message that was rejected or used up its retries. `ack()` deletes it."""

    __slots__ = ()


J = TypeVar("J", bound=Job)


class Subscription(BaseSubscription[J], Awaited):
    """Queue messages, for `async for` or `receive`. Leaving its `async with` block closes it."""

    _driver: AsyncDriver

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
        (await self._driver.finish(self._driver.step(consumer.wind_down))).result()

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

    async def close(self) -> None:
        """Unsubscribe now. What is unsettled goes back to its group, and costs no attempt."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        leaving = self._driver.step(self._consumer.close, error)
        if error is None:
            (await self._driver.finish(leaving)).result()
