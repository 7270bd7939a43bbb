"""What the two shells' `work` loops share: which handlers they take, and what one's end means."""

import inspect
import logging
import math
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeAlias, TypeVar

from router.client.arguments import Duration, seconds
from router.client.consuming.consumer import Consumer
from router.client.consuming.jobs import BaseJob
from router.client.consuming.signals import EXITS, may_miss_a_stop, stopping_on_signals
from router.client.errors import Closed

# Unlike the client's own lines, these are shown even if the program has not set up logging.
LOG = logging.getLogger("slot_router.work")


J = TypeVar("J", bound=BaseJob)
TimeLimit: TypeAlias = Duration | Callable[[J], Duration | None] | None


class WrongHandler(TypeError):
    """The handler is of a kind that this client cannot run."""


def check_handler(handler: Callable[..., object], is_async: bool) -> None:
    if not callable(handler):
        raise WrongHandler(f"the handler must be a function, not {type(handler).__name__}")
    forms = [handler, type(handler).__call__]
    if any(inspect.isgeneratorfunction(it) or inspect.isasyncgenfunction(it) for it in forms):
        raise WrongHandler("the handler is a generator, so calling it runs nothing: remove `yield`")
    if not is_async:
        if any(map(inspect.iscoroutinefunction, forms)):
            raise WrongHandler("the handler is async: use router.aio, or give a plain function")
    elif not any(map(_may_be_async, forms)):
        raise WrongHandler(
            "the handler is a plain function: write it with `async def`, or use router.connect"
        )


def _may_be_async(function: Callable[..., object]) -> bool:
    """A lambda has no way to say that it is, and a decorator's wrapper often does not."""
    inner = inspect.unwrap(function, stop=inspect.iscoroutinefunction)
    if inspect.iscoroutinefunction(inner) or getattr(inner, "__name__", "") == "<lambda>":
        return True
    return isinstance(inner, partial) and _may_be_async(inner.func)


def check_awaitable(returned: object) -> Awaitable[object]:
    if not inspect.isawaitable(returned):
        raise WrongHandler(f"the handler returned {type(returned).__name__}, and no awaitable")
    return returned


def check_ran(returned: object) -> None:
    """A wrapper can hide from `check_handler` that its job would be acked without having run."""
    if inspect.iscoroutine(returned):
        returned.close()
    elif not (inspect.isgenerator(returned) or inspect.isasyncgen(returned)):
        return
    raise WrongHandler(f"the handler returned its {type(returned).__name__} without running it")


@dataclass(slots=True, eq=False)
class Attempt:
    job: BaseJob
    deadline: float
    interrupt: Callable[[], object] | None = None  # while its handler runs, and has not been
    was_cut_short: bool = False  # by a stop, which is not its fault
    threads: int = 0  # that its async handler waits for


class Shift:
    """One call of `work`: the attempts that are running, and how long each may take."""

    def __init__(
        self, driver: Any, consumer: Consumer[Any], timeout: TimeLimit[Any], grace: Duration | None
    ) -> None:
        self._driver, self._consumer, self.running = driver, consumer, set[Attempt]()
        self._timeout = timeout if callable(timeout) else seconds(timeout)
        self._grace = seconds(grace, "grace")
        if not self._timeout:
            raise ValueError("a timeout of 0 leaves a job no time; for no limit, give None")

    @contextmanager
    def watching(self) -> Iterator[None]:
        consumer, watches = self._consumer, self._driver.session.consumers.watches
        max_hold = consumer.max_hold
        consumer.max_hold = max_hold if self._timeout == math.inf else math.inf
        watches[self._interrupt_overdue] = None
        try:
            with stopping_on_signals(consumer.stop):
                yield
        finally:
            consumer.max_hold = max_hold
            del watches[self._interrupt_overdue]

    def begin(self, job: BaseJob) -> Attempt:
        timeout = seconds(self._timeout(job)) if callable(self._timeout) else self._timeout
        job._enter_block()
        self.running.add(attempt := Attempt(job, job._held_since + timeout))
        return attempt

    def has_failed(self, attempt: Attempt, error: BaseException) -> bool:
        """Whether the job is to blame, and not a stop or a cancel."""
        is_leaving = isinstance(error, EXITS) and self._consumer.is_stopping()
        return not (is_leaving or attempt.was_cut_short or attempt.job.cancelled)

    def end(self, attempt: Attempt, error: BaseException | None, is_handled: bool = False) -> None:
        """As the end of `with job:`, but the error is raised only if it is to end the worker."""
        job = attempt.job
        self.running.discard(attempt)
        if error is None:
            try:
                return job._exit_block(None)
            except Closed as closed:
                return _log_failure(job, closed)
        if isinstance(error, EXITS) and self._consumer.is_stopping():
            job._exit_block(error)
            raise error
        if attempt.was_cut_short:
            return job._exit_block(KeyboardInterrupt())
        job._exit_block(error, is_to_blame=True)
        if _ends_worker(error):
            raise error
        return None if job.cancelled or is_handled else _log_failure(job, error)

    def interrupt_cancelled(self) -> None:
        for attempt in list(self.running):
            if attempt.job.cancelled and not attempt.threads:
                _interrupt(attempt)

    def _interrupt_overdue(self) -> None:
        now, consumer = self._driver.clock(), self._consumer
        if consumer.is_stopping():
            consumer.stop(self._grace)
        for attempt in list(self.running):
            if attempt.interrupt and now >= min(attempt.deadline, consumer.grace_ends_at):
                attempt.was_cut_short = now < attempt.deadline
                _interrupt(attempt)


def _interrupt(attempt: Attempt) -> None:
    interrupt, attempt.interrupt = attempt.interrupt, None
    if interrupt:
        interrupt()


def _ends_worker(error: BaseException) -> bool:
    if isinstance(error, EXITS):
        return may_miss_a_stop()
    killed = getattr(sys.modules.get("greenlet"), "GreenletExit", GeneratorExit)
    return isinstance(error, WrongHandler | GeneratorExit | killed)


def _log_failure(job: BaseJob, error: BaseException) -> None:
    LOG.error("attempt %d of job %s on %s failed", job.attempt, job.id, job.queue, exc_info=error)


def end_if_forked(parent: int, error: BaseException | None) -> None:
    """A child of `os.fork` ends where it leaves the handler, since the rest is its parent's."""
    if os.getpid() != parent:
        _exit_child(error or SystemExit())


def _exit_child(error: BaseException) -> NoReturn:
    code = 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = error.code or 0
        else:
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
