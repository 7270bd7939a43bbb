"""Publishing from inside a task."""

import time
from collections.abc import Callable
from typing import TypeVar

import router

T = TypeVar("T")

PAUSE_SECONDS = 0.1


def through_outages(call: Callable[[], T]) -> T:
    """Repeat `call` for as long as the router is away.

    A task's retry and the next step of its chain are published by its worker. If that fails, the
    frameworks log it and ack the task, so the work would be lost.
    """
    while True:
        try:
            return call()
        except router.ConnectionLost:
            time.sleep(PAUSE_SECONDS)
