"""Real threads and queues, even in a program that gevent has monkey-patched.

There, `threading.Thread` is a greenlet on the host's hub, and would block and die with it.
"""

import queue
from collections.abc import Callable
from typing import Any

from gevent import monkey


def start_thread(target: Callable[[], None]) -> None:
    monkey.get_original("_thread", "start_new_thread")(target, ())


def new_queue() -> "queue.SimpleQueue[Any]":
    made: queue.SimpleQueue[Any] = monkey.get_original("queue", "SimpleQueue")()
    return made
