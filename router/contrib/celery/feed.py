"""Getting one binding's jobs to a channel."""

import time
from collections import deque
from contextlib import suppress

import router
from router.contrib.celery.bindings import Binding

RACE_SECONDS = 0.5  # for a job that was seen waiting to come, unless another consumer got it
LOOK_AHEAD = 16


class Feed:
    """It is stopped by shutting its window. To unsubscribe would give back the running tasks."""

    def __init__(self, client: router.Client, binding: Binding, expires: float | None) -> None:
        self.binding, self._client = binding, client
        self._jobs = client.subscribe(
            binding.pattern, group=binding.group, window=0, max_hold=None, expires=expires
        )
        self._first: deque[router.Job] = deque()  # those that `open` waited for
        self._window = 0

    def open(self, window: int) -> None:
        """Return once the first jobs that were waiting are here, as AMQP's clients expect."""
        waiting = self._client.peek(*self.binding[:2], limit=min(window, LOOK_AHEAD))
        count = sum((job.due_at or 0) <= time.time() for job in waiting)
        self.resize(window)
        with suppress(TimeoutError):
            while len(self._first) < count:
                self._first.append(job := self._jobs.receive(RACE_SECONDS))
                job.hold()

    def resize(self, window: int) -> None:
        if window != self._window:
            self._window = window
            self._jobs.resize(window)

    def shut(self) -> None:
        self.resize(0)
        while self._first:
            self._first.popleft().release()

    def take(self) -> router.Job | None:
        """A job that is here already. It is held until it is settled."""
        if self._first:
            return self._first.popleft()
        if job := self._jobs.poll():
            job.hold()
        return job

    def take_one(self, held: int) -> router.Job | None:
        """A job, if one waits now. `held` is how many the channel has not settled."""
        if self._window:
            return self.take()
        if not self._client.peek(*self.binding[:2], limit=1):
            return None
        self.open(held + 1)
        job = self.take()
        self.shut()
        return job

    def close(self) -> None:
        self._jobs.close()
