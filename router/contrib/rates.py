"""Keeping a group's rate for the starts of its tasks.

The router spaces jobs as it hands them out. Those that then wait in a worker would start together,
so a worker that has a queue with a rate takes a task only when it can start it.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import router

# Seconds for which a worker may be busy before it gives back the jobs that it has no room for.
GRACE = 0.1
ASK_SECONDS = 5.0
SECONDS_PER_GROUP = 0.1  # more, since the answer lists them all


class Rates:
    """The groups that have one. An operator may set it at any time, so this keeps asking."""

    def __init__(self, client: router.Client, on_change: Callable[[], object]) -> None:
        self._client, self._on_change = client, on_change
        self._groups: set[tuple[str, str]] = set()
        self._pause = ASK_SECONDS
        threading.Thread(target=self._keep_asking, daemon=True).start()

    def __contains__(self, group: tuple[str, str]) -> bool:
        return group in self._groups

    def ask(self) -> None:
        groups = self._client.groups()
        self._pause = ASK_SECONDS + SECONDS_PER_GROUP * len(groups)
        old = self._groups
        self._groups = {(g.pattern, g.group) for g in groups if g.rate or g.partition_rate}
        if old != self._groups:
            self._on_change()

    def _keep_asking(self) -> None:
        while True:
            time.sleep(self._pause)
            with suppress(router.RouterError):  # the worker will meet it too
                try:
                    self.ask()
                except router.Closed:
                    return
