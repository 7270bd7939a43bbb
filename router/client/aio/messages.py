"""What the asyncio client hands out. Each name means what it does in the blocking client."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self, TypeVar

from router.client.aio.driver import AsyncDriver
from router.client.aio.threads import current_attempt
from router.client.arguments import Duration, seconds
from router.client.consuming.inbox import BaseMessage
from router.client.consuming.jobs import BaseDeadLetter, BaseJob
from router.client.consuming.subscription import BaseSubscription
from router.client.consuming.working import (
    Attempt,
    Shift,
    TimeLimit,
    check_awaitable,
    check_handler,
    check_ran,
    end_if_forked,
)
from router.client.errors import Closed, JobTimedOut, describe_error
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

    async def work(
        self,
        handler: Callable[[J], Awaitable[object]],
        concurrency: int = 1,
        *,
        timeout: TimeLimit[J] = None,
        grace: Duration | None = None,
        on_failure: Callable[[J, BaseException], Awaitable[object]] | None = None,
    ) -> None:
        """Await `handler` for each job, and ack it. Whatever that raises fails only its own job.

        After `stop` or SIGTERM, it returns once the running jobs are done. A handler is cancelled
        if its job is.

        Args:
            concurrency: How many to run at once, each as a task.
            timeout: After this long, the handler is cancelled, and its job fails.
                It may be a function of the job.
            grace: The same happens this long after a stop, but the job goes back at no cost.
            on_failure: It is given the job and the error. If it settles the job, nothing is logged.
        """
        errors, parent = list[BaseException](), os.getpid()
        shift = Shift(self._driver, self._consumer, timeout, grace)

        async def call(attempt: Attempt, job: J) -> BaseException | None:
            """It returns its error, since a task that raised SystemExit would end the loop."""
            current_attempt.set(attempt)
            try:
                check_ran(await check_awaitable(handler(job)))
            except BaseException as error:
                end_if_forked(parent, error)
                if isinstance(error, asyncio.CancelledError) and not attempt.interrupt:
                    return JobTimedOut().with_traceback(error.__traceback__)
                return error
            end_if_forked(parent, None)
            return None

        async def do(job: J) -> None:
            attempt, error = shift.begin(job), None
            job._delivery.session.on_cancel = shift.interrupt_cancelled
            attempt.interrupt = (task := asyncio.create_task(call(attempt, job))).cancel
            try:
                error = await task
            except asyncio.CancelledError as cancelled:
                error = cancelled
            try:
                if on_failure and error and shift.has_failed(attempt, error):
                    await on_failure(job, error)
            finally:
                shift.end(attempt, error, is_handled=bool(on_failure and job._settled))

        async def run() -> None:
            try:
                async for job in self:
                    await do(job)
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
        with shift.watching():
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
