"""What the two shells' subscriptions have in common."""

import weakref
from typing import Generic, TypeVar

from router.client.consuming.consumer import Consumer
from router.client.consuming.jobs import BaseJob

J = TypeVar("J", bound=BaseJob)
D = TypeVar("D")


class BaseSubscription(Generic[J, D]):
    def __init__(self, client: object, driver: D, consumer: Consumer[J]) -> None:
        self._client = client  # kept alive, since a client that is dropped closes
        self._driver, self._consumer = driver, consumer
        if consumer.options.group:  # or it would go on taking jobs from the other members
            weakref.finalize(self, consumer.drop)

    @property
    def missed(self) -> int:
        """How many messages a lossy subscription has skipped."""
        return self._consumer.missed

    def stop(self) -> None:
        """End the loop after the current job; the rest go back. Safe in a signal handler."""
        self._consumer.stop()

    def __repr__(self) -> str:
        options = self._consumer.options
        group = f", group {options.group.decode()}" if options.group else ""
        return f"<Subscription {options.pattern.decode()}{group}>"
