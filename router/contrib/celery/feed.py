"""Getting one binding's jobs to a channel."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import router
from router.contrib.celery.bindings import Binding

RACE_SECONDS = 0.5  # for a job that was seen waiting to come, unless another consumer got it
LOOK_AHEAD = 16


class Feed:
    """kombu waits for several queues at once, so a thread takes each one's jobs as they come.

    It is stopped by shutting its window. To unsubscribe would give back the tasks that are running.
    """

    def __init__(
        self,
        client: router.Client,
        binding: Binding,
        expires: float | None,
        on_change: Callable[[], None],
    ) -> None:
        self.binding, self._client, self._on_change = binding, client, on_change
        self._jobs = client.subscribe(
            binding.pattern, group=binding.group, window=0, max_hold=None, expires=expires
        )
        self._ready: deque[router.Job] = deque()
        self._arrival = threading.Condition()
        self._window = 0
        self._error: router.RouterError | None = None
        threading.Thread(target=self._receive, daemon=True).start()

    def __len__(self) -> int:
        return len(self._ready)

    def open(self, window: int) -> None:
        """Return once the first jobs that were waiting are here, as AMQP's clients expect."""
        waiting = self._client.peek(*self.binding[:2], limit=min(window, LOOK_AHEAD))
        count = sum((job.due_at or 0) <= time.time() for job in waiting)
        self.resize(window)
        with self._arrival:
            self._arrival.wait_for(lambda: len(self._ready) >= count, RACE_SECONDS)

    def resize(self, window: int) -> None:
        if window != self._window:
            self._window = window
            self._jobs.resize(window)

    def shut(self) -> None:
        self.resize(0)
        with self._arrival:
            while self._ready:
                self._ready.popleft().release()

    def take(self) -> router.Job | None:
        if self._error:
            raise self._error
        return self._ready.popleft() if self._ready else None

    def take_one(self, held: int) -> router.Job | None:
        """A job, if one waits now. `held` is how many the channel has not settled."""
        window = self._window
        if not (self._ready or window) and self._client.peek(*self.binding[:2], limit=1):
            self.open(held + 1)
        job = self.take()
        if not window:
            self.shut()
        return job

    def close(self) -> None:
        self._on_change = lambda: None
        self._jobs.close()

    def _receive(self) -> None:
        try:
            with suppress(router.Closed):
                while True:
                    job = self._jobs.receive()
                    with self._arrival:
                        if not self._window:
                            job.release()
                            continue
                        job.hold()
                        self._ready.append(job)
                        self._arrival.notify()
                    self._on_change()
        except router.RouterError as error:  # its group was deleted
            self._error = error
            self._on_change()
