"""What the two shells' subscriptions have in common."""

import weakref
from contextlib import suppress
from typing import Any, Generic, TypeVar

from router.client.arguments import Duration, seconds
from router.client.consuming.consumer import Consumer
from router.client.consuming.jobs import BaseJob
from router.client.errors import Closed
from router.client.pending import Pending
from router.client.twins import Local, call
from router.wire.limits import MAX_WINDOW, check_count

J = TypeVar("J", bound=BaseJob)


class BaseSubscription(Local, Generic[J]):
    def __init__(self, client: object, driver: Any, consumer: Consumer[J]) -> None:
        self._client = client  # kept alive, since a client that is dropped closes
        self._driver, self._consumer = driver, consumer
        # Left open, it would take jobs from the other members, or make its queues Busy.
        weakref.finalize(self, consumer.stop).atexit = False

    @property
    def missed(self) -> int:
        """How many messages a lossy subscription has skipped."""
        return self._consumer.missed

    @property
    def gaps(self) -> int:
        """How many lost connections a plain or lossy subscription has been read past.

        What was published during one is not counted in `missed`, since its amount is not known.
        """
        return self._consumer.gaps

    def stop(self, grace: Duration | None = None) -> None:
        """End the loop after the current job, giving back the buffer. Safe in a signal handler.

        `grace` is as for `work`.
        """
        self._consumer.stop(seconds(grace, "grace"))

    @call
    def resize(self, window: int) -> Pending[None]:
        """Change the window, down to 0. In a group, buffered jobs that no longer fit go back."""
        check_count("the window", window, 0, MAX_WINDOW)
        resizing: Pending[None] = self._driver.start(self._consumer.resize, window)
        return resizing

    def __repr__(self) -> str:
        options = self._consumer.options
        group = f", group {options.group.decode()}" if options.group else ""
        return f"<Subscription {options.pattern.decode()}{group}>"

    def _window_for(self, concurrency: int) -> int | None:
        """The window that `work` is to ask for, unless it has a wide enough one."""
        check_count("the concurrency", concurrency, 1, MAX_WINDOW)
        return concurrency if self._consumer.session.window < concurrency else None

    def _note_taken(self, job: J) -> J:
        """A lossy subscription's message needs no Ack from the program, so it gets one here."""
        if self._consumer.options.lossy:
            with suppress(Closed):
                BaseJob.ack(job)
        return job
