"""What a task sees of its job, and how it can end that."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import router

DAY = 86_400


class Snooze(Exception):
    """Raise it to run again after `delay`, which is at most a day. That costs no attempt."""

    def __init__(self, delay: router.Duration) -> None:
        self.delay = to_seconds("the delay of a Snooze", delay, DAY)


class Reject(Exception):
    """Raise it with a reason to make the job a dead letter, with no more retries."""


class CurrentJob:
    """The job that a task is running for. In a plain call of the function, its `id` is empty.

    Attributes:
        attempt: From 1.
        task: The task's name.
    """

    id = task = queue = ""
    attempt, published_at = 1, 0.0
    key: str | None = None
    partition: str | None = None
    grace_ends_at = math.inf
    _job: Any = None

    @classmethod
    def of(cls, job: Any, report: Callable[[str], object]) -> "CurrentJob":
        it = cls()
        it.id, it.attempt, it.key, it.partition = job.id, job.attempt, job.key, job.partition
        _, it.queue, it.task = job.queue.split(".", 2)
        it.published_at, it._job, it._report = job.published_at, job, report
        return it

    @property
    def headers(self) -> dict[str, str]:
        """Those that it was enqueued with."""
        return dict(self._job.headers) if self._job else {}

    @property
    def cancelled(self) -> bool:
        """Whether it has been cancelled while it runs."""
        return bool(self._job and self._job.cancelled)

    @property
    def is_handed_back(self) -> bool:
        """Whether its worker is stopping, and its grace is over. That costs the job nothing."""
        return time.monotonic() >= self.grace_ends_at

    def progress(self, text: str) -> None:
        """Say how far it has got. It never waits. Raises JobCancelled if it is `cancelled`."""
        if self.cancelled:
            raise router.JobCancelled(f"the job {self.id} has been cancelled")
        if self._job:
            self._report(text)

    _report: Callable[[str], object]


current = ContextVar("current_job", default=CurrentJob())  # noqa: B039  # it never changes


def current_job() -> CurrentJob:
    """The job that the calling task is running for."""
    return current.get()


def to_seconds(what: str, duration: router.Duration, most: float) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float):
        raise TypeError(f"{what} must be seconds or a timedelta, not {duration!r}")
    if not 0 <= seconds <= most:
        raise ValueError(f"{what} is {seconds:,} s; it must be 0 to {most:,} s")
    return seconds
