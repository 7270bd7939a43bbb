"""Moving a cold shutdown out of its signal handler.

Celery does all of it there: it cancels its consumer, sends events, and waits for its pool. But a
signal comes at any point, such as inside a call to the client, or in gevent's hub, which must not
wait. The handler would raise there before it had ended the tasks, and the worker would await them.
"""

import _thread
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import bootsteps

from router.contrib.celery.worker import Loop, is_in_loop, is_in_task

_waiting: list[Callable[[], object]] = []  # Celery's handler, from its signal until it has run


def is_due() -> bool:
    return bool(_waiting)


class ColdShutdown(bootsteps.StartStopStep):  # type: ignore[misc]
    """While the worker's loop runs, it calls Celery's handler between two of its turns."""

    requires = (Loop,)

    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        self._call_soon, self._has_loop = parent.call_soon, False
        self._is_green = parent.pool.is_green

    def start(self, _: object) -> None:
        self._has_loop = True
        for number in signal.valid_signals():
            if getattr(handler := signal.getsignal(number), "__name__", "") == "worker_Cold":
                signal.signal(number, partial(self._on_signal, handler))

    def stop(self, _: object) -> None:
        self._has_loop = False
        _run_waiting()

    def _on_signal(self, handler: Any, number: int, _: object) -> None:
        is_repeat = is_due()
        _waiting[:] = [partial(handler, number, None)]
        # The solo pool runs its task in the loop, which has no next turn until that has ended.
        is_solo = is_in_loop() and is_in_task()
        if (
            self._is_green
        ):  # its loop may be waiting for the pool, and a greenlet interrupts nothing
            _thread.start_new_thread(_run_waiting, ())
        elif is_repeat or is_solo or not self._has_loop:
            _run_waiting()
        else:  # even this call takes a lock
            _thread.start_new_thread(self._call_soon, (_run_waiting,))


def _run_waiting() -> None:
    if _waiting:
        _waiting.pop()()
