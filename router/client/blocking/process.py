"""What the blocking clients of a process do when it forks or exits."""

import atexit
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Protocol

from router.client.errors import RouterError


class Closable(Protocol):
    def close(self, error: BaseException | None = None) -> None: ...

    def see_acks_through(self) -> None: ...

    def leave_parent(self) -> None: ...


_drivers: "weakref.WeakSet[Closable]" = weakref.WeakSet()
_finalized_in = 0  # the process in which multiprocessing has been told of `_end_of_child`


def watch(driver: Closable) -> None:
    global _finalized_in
    _drivers.add(driver)
    # A child of multiprocessing ends with os._exit, which runs no atexit function.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and _finalized_in != os.getpid():
        from multiprocessing.util import Finalize

        _finalized_in = os.getpid()
        Finalize(None, _end_of_child, exitpriority=0)


def _end_of_child() -> None:
    me = threading.current_thread()
    if all(thread.daemon or thread is me for thread in threading.enumerate()):
        return _close_all(sys.exception())
    for driver in list(_drivers):  # the other threads run on, and may still use them
        with suppress(RouterError):
            driver.see_acks_through()
    return None


@atexit.register
def _close_all(error: BaseException | None = None) -> None:
    for driver in list(_drivers):
        driver.close(error or getattr(sys, "last_value", None))


def _after_fork() -> None:
    for driver in list(_drivers):
        driver.leave_parent()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)
