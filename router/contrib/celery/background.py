"""Calls to the router that must not hold up their caller, or must not be given up."""

import atexit
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import router
from router.contrib.celery.worker import is_in_loop, is_in_task
from router.contrib.follow_ups import persist

LOOP_SECONDS = 1
MAX_WAITING = 1_000

log = logging.getLogger(__name__)
TIMEOUT = 1
MAX_AGE = 5  # seconds, which is also how long Celery's monitors keep an event
LOG_EVERY = 60

_all: "weakref.WeakSet[Background]" = weakref.WeakSet()


class Background:
    """It makes them in order, on a thread that lasts while there are any. None may raise."""

    def __init__(self, patience: float) -> None:
        """`patience` is how long the end of a connection, or of the program, waits for them."""
        self._patience = patience
        self.forget()
        _all.add(self)

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, call: Callable[[], object]) -> None:
        with self._changed:
            self._calls.append(call)
            if len(self._calls) == 1:
                threading.Thread(target=self._run, daemon=True).start()

    def wait(self, timeout: float | None, leaving: int = 0) -> None:
        with self._changed:
            self._changed.wait_for(lambda: len(self._calls) <= leaving, timeout)

    def finish(self) -> None:
        self.wait(self._patience)

    def forget(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()  # the first is being made
        self._changed = threading.Condition()

    def _run(self) -> None:
        calls, changed = self._calls, self._changed
        while True:
            calls[0]()
            with changed:
                calls.popleft()
                changed.notify_all()
                if not calls:
                    return


@atexit.register
def _finish_all() -> None:
    for background in list(_all):
        background.finish()


def _leave_to_parent() -> None:
    for background in list(_all):
        background.forget()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_leave_to_parent)


class EventPublisher:
    """For events and control replies. They never wait, and are dropped if they cannot go."""

    def __init__(self, client: router.Client) -> None:
        self._client, self._background = client, Background(TIMEOUT)
        self._dropped, self._log_at = 0, 0.0

    def publish(self, queue: str, payload: bytes) -> None:
        if len(self._background) < MAX_WAITING:
            self._background.add(partial(self._send, queue, payload, time.monotonic() + MAX_AGE))
        else:
            self._drop("too many are waiting")

    def finish(self) -> None:
        self._background.finish()

    def _send(self, queue: str, payload: bytes, deadline: float) -> None:
        if time.monotonic() > deadline:
            return self._drop("they have waited too long")
        try:
            self._client.publish(queue, payload, optional=True, timeout=TIMEOUT)
        except (router.RouterError, ValueError) as error:
            self._drop(error)
        return None

    def _drop(self, why: object) -> None:
        self._dropped += 1
        if time.monotonic() >= self._log_at:
            self._log_at = time.monotonic() + LOG_EVERY
            log.warning("dropped %d events or control replies so far: %s", self._dropped, why)


class RetryPolicy:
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
