"""One attempt at a job, for a worker and for `drain`: what to run, and how to settle it."""

import logging
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from inspect import iscoroutine
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import router
from router.tasks.running import DAY, Reject, Snooze
from router.tasks.task import Task

LOG = logging.getLogger("router.tasks")
DEPLOY_SECONDS = 600  # for which a task must have been unknown here, however old its job is
MAX_UNKNOWN = 1_000

AnyTask: TypeAlias = Task[..., Any, Any]
Manager: TypeAlias = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
Settle: TypeAlias = Callable[[Any], Any]  # is given the job. For an asyncio one, it is then awaited


class Run(NamedTuple):
    task: AnyTask
    arguments: dict[str, Any]
    around: Manager

    @property
    def is_plain(self) -> bool:
        """Whether `call` does all of it."""
        may_be_async = self.task.is_async or self.task.may_be_async
        return not may_be_async and isinstance(self.around, AbstractContextManager)

    def call(self) -> Any:
        """It may give a coroutine. For a plain task, a plain `around` has the same thread."""
        with self.around if self.is_plain else nullcontext():  # type: ignore[union-attr]
            return self.task.function(**self.arguments)

    async def acall(self, on_thread: Callable[[], Any]) -> Any:
        if isinstance(self.around, AbstractAsyncContextManager):
            async with self.around:
                return await self._finish(on_thread)
        with self.around:
            return await self._finish(on_thread)

    async def _finish(self, on_thread: Callable[[], Any]) -> Any:
        if self.task.is_async:
            return await self.task.function(**self.arguments)
        return await value if iscoroutine(value := await on_thread()) else value


class Attempts:
    def __init__(
        self, find: Callable[[str], AnyTask | None], around: Callable[[], Manager]
    ) -> None:
        self._find, self._around = find, around
        self._unknown_since: dict[str, float] = {}

    def task_of(self, job: Any) -> AnyTask | None:
        return self._find(name_of(job))

    def begin(self, job: Any) -> Run:
        """Raises Snooze or Reject if it is not to run."""
        if (task := self.task_of(job)) is None:
            raise self._unknown(job)
        if job.attempt > task.retries + 1:
            raise Reject("it has no retry left, and its last worker was lost")
        try:
            return Run(task, task.codec.unpack(job.payload), self._around())
        except ValueError as error:
            raise Reject(str(error)) from None

    def succeed(self, run: Run, value: object) -> Settle:
        """Raises Reject for a result that cannot be kept, since a retry would do the work again."""
        try:
            if len((result := run.task.codec.pack_result(value)) or b"") > router.MAX_RESULT:
                raise ValueError(f"it is over {router.MAX_RESULT:,} bytes as JSON")
        except Exception as error:
            raise Reject(f"it has run, but its result cannot be kept: {error}") from None
        return methodcaller("ack", result)

    def fail(self, job: Any, error: BaseException, where: str = "") -> Settle:
        """`where` is in place of its traceback."""
        if isinstance(error, Snooze):
            return methodcaller("release", error.delay)
        lines = where or format_traceback(error)
        reason = self.describe(error)
        task, what = self.task_of(job), f"attempt {job.attempt} of {name_of(job)} {job.id} failed"
        if task and self.may_retry(task, job.attempt, error):
            delay = task.backoff[min(job.attempt, len(task.backoff)) - 1]
            LOG.warning("%s, and is retried in %g s: %r\n%s", what, delay, reason, lines.rstrip())
            return methodcaller("nack", delay, reason, traceback=lines)
        LOG.error("%s, and is a dead letter: %r\n%s", what, reason, lines.rstrip())
        return methodcaller("reject", reason or "rejected", traceback=lines)

    def describe(self, error: BaseException) -> str:
        return str(error) if isinstance(error, Reject) else router.describe_error(error)

    def may_retry(self, task: AnyTask, attempt: int, error: BaseException) -> bool:
        return attempt <= task.retries and not isinstance(error, Reject)

    def _unknown(self, job: Any) -> Exception:
        """In the middle of a deploy, a newer worker may have it."""
        name, now = name_of(job), time.time()
        if len(self._unknown_since) >= MAX_UNKNOWN:
            del self._unknown_since[next(iter(self._unknown_since))]
        if name not in self._unknown_since:
            LOG.warning("this worker has no task %r, so it leaves such jobs to others", name)
        unknown_for = now - self._unknown_since.setdefault(name, now)
        if now - job.published_at >= DAY and unknown_for >= DEPLOY_SECONDS:
            return Reject(f"no worker has the task {name}")
        return Snooze(min(60, 1 + unknown_for / 10))


def format_traceback(error: BaseException) -> str:
    """From the task's own code on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("router."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def name_of(job: Any) -> str:
    return str(job.queue.split(".", 2)[2])
