"""Throwing JobTimedOut into a plain function that is running on another thread or greenlet."""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from router.client.errors import JobTimedOut

T = TypeVar("T")
_WAKE = getattr(signal, "SIGURG", None)  # which is ignored by default, and Windows lacks


@contextmanager
def waking_main_thread() -> Iterator[None]:
    """Only a signal with a handler ends a sleep or a wait for a socket, and only on that thread."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (_WAKE and is_main and signal.getsignal(_WAKE) == signal.SIG_DFL):
        yield
        return
    signal.signal(_WAKE, _do_nothing)
    try:
        yield
    finally:
        signal.signal(_WAKE, signal.SIG_DFL)


class Interruptible:
    """One call of a function. The error is thrown under `lock`, and never after the call's end."""

    def __init__(self, lock: Any) -> None:
        self._lock, self._is_late = lock, False
        self._thrower: _Thread | _Greenlet | None = None

    def interrupt(self) -> None:
        with self._lock:
            if self._thrower and not self._is_late:
                self._thrower.throw()
            self._is_late = True

    def run(self, function: Callable[..., T], *arguments: object) -> T:
        monkey, returned = sys.modules.get("gevent.monkey"), []
        thrower = _Greenlet() if monkey and monkey.is_module_patched("threading") else _Thread()
        try:
            try:
                self._thrower = thrower
                if self._is_late:
                    raise JobTimedOut
                returned.append(function(*arguments))
            finally:
                with self._lock:
                    self._thrower = None
                    thrower.withdraw()
        except JobTimedOut:
            if not returned:
                raise
        return returned[0]


class _Thread:
    def __init__(self) -> None:
        self._id, self._has_thrown = threading.get_ident(), False

    def throw(self) -> None:
        self._has_thrown = True
        self._set(ctypes.py_object(JobTimedOut))
        if _WAKE and self._id == threading.main_thread().ident:
            signal.pthread_kill(self._id, _WAKE)

    def withdraw(self) -> None:
        if self._has_thrown:
            self._set(None)

    def _set(self, exception: object) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._id), exception)


class _Greenlet:
    def __init__(self) -> None:
        self._gevent = sys.modules["gevent"]
        self._greenlet, self._throwing = self._gevent.getcurrent(), None

    def throw(self) -> None:
        self._throwing = self._gevent.get_hub().loop.run_callback(self._greenlet.throw, JobTimedOut)

    def withdraw(self) -> None:
        if self._throwing is not None:
            self._throwing.stop()


def _do_nothing(*_: object) -> None:
    pass
