"""Getting one binding's jobs to a channel."""

import threading
import time
from collections import deque
from contextlib import suppress

import router
from router.contrib.celery.bindings import Binding, Queue
from router.contrib.keys import hold

RACE_SECONDS = 0.5  # for a job that was seen waiting to come, unless another consumer got it
RETURN_SECONDS = 0.1  # the same for one that was given back, which has likely gone to another
LOOK_AHEAD = 16


class Feed:
    """It is stopped by shutting its window. To unsubscribe would give back the running tasks."""

    def __init__(self, client: router.Client, binding: Binding, queue: Queue) -> None:
        self.binding, self._client = binding, client
        is_declared = binding in queue.bindings
        # An operator may delete a group that was only found, and that must not stop the worker.
        self._unless_deleted = suppress(*() if is_declared else (router.Refused, router.Closed))
        self._jobs = client.subscribe(
            binding.pattern,
            group=binding.group,
            window=0,
            max_hold=None,
            drop_stopped=False,  # whoever waits for such a task has to be told
            expires=queue.expires if is_declared else None,
        )
        if is_declared and queue.expires:  # joining sets that only on a group that it makes
            client.declare_group(*binding[:2], expires=queue.expires)
        self._first: deque[router.Job] = deque()  # those that were waited for
        self._window = 0
        self._is_open = self._is_resting = False
        self._lock = threading.RLock()  # `rest` is called from another thread

    def open(self, window: int) -> None:
        """Return once the first jobs that were waiting are here, as AMQP's clients expect."""
        with self._lock, self._unless_deleted:
            waiting = self._client.peek(*self.binding[:2], limit=min(window, LOOK_AHEAD))
            self.resize(window)
            self._await(sum((job.due_at or 0) <= time.time() for job in waiting), RACE_SECONDS)

    def resize(self, window: int) -> None:
        with self._lock, self._unless_deleted:
            old, self._window = self._window, window
            self._is_open |= window > 0
            if window != old and not self._is_resting:
                self._jobs.resize(window)

    def shut(self) -> None:
        with self._lock:
            self.resize(0)
            self._is_open = self._is_resting = False
            self._release_first()

    def rest(self) -> None:
        """If jobs are waiting here, give them back, and get no more until the next `take`."""
        with self._lock, self._unless_deleted:
            if self._is_open and (self._is_resting or not self._window):
                self._jobs.resize(0)  # again, which says that this worker is busy and not gone
            elif self._window and (job := self.take()):
                self._is_resting = True
                self._first.appendleft(job)
                self._jobs.resize(0)
                self._release_first()

    def take(self) -> router.Job | None:
        """A job that is here already. It is held until it is settled."""
        with self._lock, self._unless_deleted:
            if self._is_resting:
                self._wake()
            if self._first:
                return self._first.popleft()
            if job := self._jobs.poll():
                return hold(job)
        return None

    def take_one(self, held: int) -> router.Job | None:
        """A job, if one waits now. `held` is how many the channel has not settled."""
        if self._window:
            return self.take()
        with self._unless_deleted:
            if self._client.peek(*self.binding[:2], limit=1):
                self.open(held + 1)
        job = self.take()
        self.shut()
        return job

    def close(self) -> None:
        self._jobs.close()

    def _wake(self) -> None:
        """Wait for a job, or a feed that has not rested would always be ahead of this one."""
        self._is_resting = False
        self._jobs.resize(self._window)
        self._await(1, RETURN_SECONDS)

    def _await(self, count: int, timeout: float) -> None:
        with suppress(TimeoutError):
            while len(self._first) < count:
                self._first.append(hold(self._jobs.receive(timeout)))

    def _release_first(self) -> None:
        while self._first:
            self._first.popleft().release()
