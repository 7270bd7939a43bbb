"""How long a call to the router may take, which depends on who makes it."""

import logging
from collections.abc import Callable
from functools import partial

import router
from router.contrib.celery.background import Background
from router.contrib.celery.worker import is_in_loop, is_in_task
from router.contrib.follow_ups import persist

LOOP_SECONDS = 1
MAX_WAITING = 1_000

log = logging.getLogger(__name__)


class Patience:
    """A task waits without limit, and a program outside a worker waits for its timeout.

    A worker's loop publishes too, as when a task hits its time limit and has an errback. That must
    not be lost, and the loop must not stand still, so it goes on in the background.
    """

    def __init__(self, timeout: float) -> None:
        self._background = Background(timeout)
        self.has_run_out = False  # the last caller gave up waiting for a connection

    def run(self, call: Callable[[], object]) -> None:
        if is_in_task():
            persist(call)
        elif is_in_loop():
            is_behind = len(self._background) > 0
            self._background.wait(None, leaving=MAX_WAITING)
            self.later(call)
            self._background.wait(0 if is_behind else LOOP_SECONDS)
        else:
            try:
                call()
            except router.ConnectionLost:
                self.has_run_out = True
                raise
            self.has_run_out = False

    def after(self, call: Callable[[], object]) -> None:
        """For an Ack, which must not overtake what the loop is publishing for the same task."""
        if len(self._background):
            self.later(call)
        else:
            call()

    def later(self, call: Callable[[], object]) -> None:
        self._background.add(partial(_persist_or_log, call))

    def finish(self) -> None:
        self._background.finish()


def _persist_or_log(call: Callable[[], object]) -> None:
    try:
        persist(call)
    except Exception:
        log.exception("the worker could not publish")
