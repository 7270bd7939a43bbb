"""What the two shells' `work` loops share: which handlers they take, and what one's end means."""

import inspect
import logging
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from router.client.consuming.consumer import Consumer
from router.client.consuming.jobs import BaseJob
from router.client.consuming.signals import EXITS, may_miss_a_stop
from router.client.errors import Closed

# Unlike the client's own lines, these are shown even if the program has not set up logging.
LOG = logging.getLogger("slot_router.work")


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


@contextmanager
def attempt(job: BaseJob, consumer: Consumer[Any]) -> Iterator[None]:
    """As `with job:`, but an exception goes on only if it is to end the worker."""
    job._enter_block()
    try:
        yield
    except BaseException as error:
        if isinstance(error, EXITS) and consumer.is_stopping():
            job._exit_block(error)
            raise
        job._exit_block(error, is_to_blame=True)
        if _ends_worker(error):
            raise
        _log_failure(job)
    else:
        try:
            job._exit_block(None)
        except Closed:
            _log_failure(job)


def _ends_worker(error: BaseException) -> bool:
    if isinstance(error, EXITS):
        return may_miss_a_stop()
    killed = getattr(sys.modules.get("greenlet"), "GreenletExit", GeneratorExit)
    return isinstance(error, WrongHandler | GeneratorExit | killed)


def _log_failure(job: BaseJob) -> None:
    LOG.exception("attempt %d of job %s on %s failed", job.attempt, job.id, job.queue)


@contextmanager
def ending_forks() -> Iterator[None]:
    """A child of `os.fork` ends where it leaves the handler, since the rest is its parent's."""
    parent = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != parent:
            _exit_child(error)
        raise
    if os.getpid() != parent:
        _exit_child(SystemExit())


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
