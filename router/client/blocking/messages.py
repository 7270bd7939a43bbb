"""What the blocking client hands out: messages, jobs and subscriptions."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Self, TypeVar

from router.client.arguments import Duration, seconds
from router.client.blocking.driver import BlockingDriver
from router.client.consuming.inbox import BaseMessage
from router.client.consuming.interrupting import Interruptible, waking_main_thread
from router.client.consuming.jobs import BaseDeadLetter, BaseJob
from router.client.consuming.subscription import BaseSubscription
from router.client.consuming.working import (
    Shift,
    TimeLimit,
    check_handler,
    check_ran,
    end_if_forked,
)
from router.client.errors import Closed, describe_error
from router.client.twins import Blocking


class Message(BaseMessage, Blocking):
    """A direct message or a request. `payload` is its bytes.

    `with message:` reports an exception to the caller, and lets it through.
    """

    __slots__ = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self.fail(describe_error(error))


class Job(BaseJob, Blocking):
    """A queue message. `payload` is its bytes. Only the first call that settles it counts.

    `with job:` keeps it from timing out, and acks it at the end. On an exception it nacks it with
    the group's backoff, by default 1, 10, then 60 seconds, and lets the exception through.
    """

    __slots__ = ()

    def __enter__(self) -> Self:
        self._enter_block()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._exit_block(error)


class DeadLetter(Job, BaseDeadLetter):
    """A message that was rejected or used up its retries. `ack()` deletes it."""

    __slots__ = ()


J = TypeVar("J", bound=Job)


class Subscription(BaseSubscription[J], Blocking):
    """Queue messages, to iterate over or to `receive`. Leaving its `with` block closes it."""

    _driver: BlockingDriver

    def receive(self, timeout: Duration | None = None) -> J:
        """Take the next message. Raises TimeoutError after `timeout`, and Closed once stopped."""
        consumer = self._consumer
        job = consumer.take() or self._driver.wait(consumer, consumer.take, seconds(timeout), False)
        return self._note_taken(job)

    def poll(self) -> J | None:
        """As `receive`, but only if the client has a message already. See `Client.wait`."""
        return (job := self._consumer.take()) and self._note_taken(job)

    def __iter__(self) -> Iterator[J]:
        """Take messages until stopped. None times out during the loop's body."""
        consumer, wait = self._consumer, self._driver.wait
        # Unless it is lossy, `poll` only calls `take`, and going there directly is quicker.
        poll = self.poll if consumer.options.lossy else consumer.take
        while True:
            try:
                job = poll() or self._note_taken(wait(consumer, consumer.take, math.inf, False))
            except Closed:
                break
            held = job._delivery.session.in_loop
            held.add(job)
            try:
                yield job
            finally:
                held.discard(job)
        self._driver.finish(self._driver.step(consumer.wind_down)).result()

    def work(
        self,
        handler: Callable[[J], object],
        concurrency: int = 1,
        *,
        timeout: TimeLimit[J] = None,
        grace: Duration | None = None,
        on_failure: Callable[[J, BaseException], object] | None = None,
    ) -> None:
        """Call `handler` for each job, and ack it. Whatever that raises fails only its own job.

        After `stop` or SIGTERM, it returns once the running jobs are done.

        Args:
            concurrency: How many to run at once, on threads if that is over 1.
            timeout: After this long, JobTimedOut is thrown into the handler, and its job fails.
                It may be a function of the job.
            grace: The same happens this long after a stop, but the job goes back at no cost.
            on_failure: It is given the job and the error. If it settles the job, nothing is logged.
        """
        errors, parent = list[BaseException](), os.getpid()
        shift = Shift(self._driver, self._consumer, timeout, grace)

        def do(job: J) -> None:
            attempt, call = shift.begin(job), Interruptible(self._driver.lock)
            attempt.interrupt = call.interrupt
            try:
                check_ran(call.run(handler, job))
            except BaseException as error:
                end_if_forked(parent, error)
                try:
                    if on_failure and shift.has_failed(attempt, error):
                        on_failure(job, error)
                finally:
                    shift.end(attempt, error, is_handled=bool(on_failure and job._settled))
            else:
                end_if_forked(parent, None)
                shift.end(attempt, None)

        def run() -> None:
            try:
                for job in self:
                    do(job)
            except BaseException as error:
                errors.append(error)
                self.stop()

        check_handler(handler, is_async=False)
        if window := self._window_for(concurrency):
            self.resize(window)
        with shift.watching(), waking_main_thread(), ExitStack() as threads:
            try:
                # Not a ThreadPoolExecutor: a process that one of its threads starts exits with 1.
                for _ in range(concurrency - 1):
                    (thread := threading.Thread(target=run, name="router work")).start()
                    threads.callback(thread.join)
                run()
            finally:
                self.stop()
        if errors:
            raise errors[0]

    def close(self) -> None:
        """Unsubscribe now. What is unsettled goes back to its group, and costs no attempt."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._driver.is_interrupting():
            return self._consumer.close_soon()
        leaving = self._driver.step(self._consumer.close, error)
        if error is None:
            self._driver.finish(leaving).result()
        return None
