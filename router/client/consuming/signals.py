"""How `work` hears that its process is told to stop, and how a forked child does not."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

EXITS = SystemExit, KeyboardInterrupt

_stops: list[Callable[[], None]] = []  # of the loops that run on the main thread
_forking = threading.local()


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGTERM, and when the handler of any signal ends the program, as Ctrl-C does.

    The program's own handlers are still called. Only the main thread can have any.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _stops.append(stop)
    try:
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if _is_the_programs(handler) or (number == signal.SIGTERM and not callable(handler)):
                signal.signal(number, _Listener(handler or signal.SIG_DFL))
        yield
    finally:
        if stop in _stops:  # a forked child has none
            _stops.remove(stop)
        if not _stops:
            _stop_listening()


def may_miss_a_stop() -> bool:
    """Whether a job has put a signal handler of its own in the place of ours."""
    handlers = map(signal.getsignal, (signal.SIGTERM, signal.SIGINT))
    return bool(_stops) and any(map(_is_the_programs, handlers))


@dataclass(frozen=True)
class _Listener:
    earlier: Any  # the program's own handling of the signal

    def __call__(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM:
            _stop_all()
        try:
            if callable(self.earlier):
                self.earlier(number, frame)
        except EXITS:
            _stop_all()
            raise


def _is_the_programs(handler: object) -> bool:
    return callable(handler) and not isinstance(handler, _Listener)


def _stop_all() -> None:
    for stop in _stops:
        stop()


def _stop_listening() -> None:
    for number in signal.valid_signals():
        if isinstance(handler := signal.getsignal(number), _Listener):
            signal.signal(number, handler.earlier)


def _before_fork() -> None:
    """A child may be terminated at once. That has to wait until our handler is out of its way."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if _stops else [])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _stops:
        _stops.clear()
        _stop_listening()
    _after_fork()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
