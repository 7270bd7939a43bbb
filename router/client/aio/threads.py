"""Running a plain function from an async handler, so that its job's time limit reaches it."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from router.client.consuming.interrupting import Interruptible
from router.client.consuming.working import Attempt, end_if_forked
from router.client.errors import JobTimedOut

P = ParamSpec("P")
T = TypeVar("T")

current_attempt = ContextVar[Attempt | None]("current_attempt", default=None)


async def to_thread(function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
    """As `asyncio.to_thread`, but it never returns while the function is still running.

    If it is cancelled, as by `work`'s timeout, JobTimedOut is thrown into the function. A job's
    own cancel does not do that: the function sees `job.cancelled`.
    """
    loop, attempt, parent = asyncio.get_running_loop(), current_attempt.get(), os.getpid()
    call, context, pool = Interruptible(threading.Lock()), copy_context(), _pool(parent)
    ended = asyncio.Event()
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome[:] = context.run(call.run, partial(function, *arguments, **options)), None
        except BaseException as error:
            outcome[:] = None, error
        end_if_forked(parent, outcome[1])
        pool.report(loop, ended)

    pool.start(run)
    if attempt:
        attempt.threads += 1
    while not ended.is_set():
        try:
            await ended.wait()
        except asyncio.CancelledError:
            call.interrupt()
    pool.idle.append(None)
    if attempt:
        attempt.threads -= 1
    value, error = outcome
    if isinstance(error, JobTimedOut) and not (attempt and attempt.interrupt is None):
        raise asyncio.CancelledError from error
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


class _Pool:
    """It has as many threads as were ever needed at once. One that is stuck holds up no exit."""

    def __init__(self) -> None:
        self._calls, self.idle = SimpleQueue[Callable[[], None]](), deque[None]()
        self._ended: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        self._lock = threading.Lock()

    def start(self, call: Callable[[], None]) -> None:
        try:
            self.idle.pop()
        except IndexError:
            threading.Thread(target=self._serve, name="router work", daemon=True).start()
        self._calls.put(call)

    def report(self, loop: asyncio.AbstractEventLoop, ended: asyncio.Event) -> None:
        """Waking a loop is slow, so calls that end at about the same time share one wake."""
        with self._lock:
            (events := self._ended.setdefault(loop, [])).append(ended)
            is_first = len(events) == 1
        if is_first:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(self._announce, loop)

    def _announce(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            events = self._ended.pop(loop)
        for ended in events:
            ended.set()

    def _serve(self) -> None:
        while True:
            self._calls.get()()


@cache
def _pool(process: int) -> _Pool:
    """A forked child has none of its parent's threads."""
    return _Pool()
