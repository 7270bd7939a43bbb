"""Noting how a task has ended.

Celery acks one that failed or was revoked just as one that succeeded, and sends its signals only
afterwards, or in another process. So this listens to the methods of its `Request`.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from billiard.einfo import ExceptionWithTraceback  # type: ignore[import-untyped]
from celery import signals
from celery.exceptions import Ignore, Retry, TaskRevokedError, TimeLimitExceeded
from celery.worker.request import Request

from router import describe_error
from router.contrib.celery.messages import STOPPED, Message
from router.contrib.keys import why_stopped

Handle = Callable[[], object]  # Celery's own method, with its arguments


def wrap_request() -> None:
    _wrap("revoked", _is_revoked)
    _wrap("on_accepted", _on_accepted)
    _wrap("on_failure", _on_failure)
    _wrap("on_timeout", _on_timeout)
    _wrap("send_event", _on_event)
    _wrap("_announce_revoked", _on_revoked)
    _wrap("_announce_cancelled", _on_cancelled)
    signals.task_received.connect(_on_received)


def _wrap(name: str, listener: Callable[..., object]) -> None:
    method = getattr(Request, name)

    @wraps(method)
    def call(request: Any, /, *arguments: Any, **options: Any) -> Any:
        handle = partial(method, request, *arguments, **options)
        if isinstance(request.message, Message):
            return listener(request.message, handle, *arguments, **options)
        return handle()

    setattr(Request, name, call)


def _on_received(request: Any, **_: object) -> None:
    if isinstance(message := request.message, Message) and not request.task.acks_late:
        message.acks_early = True
        if message.channel.is_paced:  # each task's class has an `on_success` of its own
            message.is_running, request.on_success = True, partial(_on_success, request)


def _is_revoked(message: Message, handle: Handle) -> object:
    """Celery asks just before it gives a task to its pool."""
    return handle() or _drop_if_stopped(message)


def _on_accepted(message: Message, handle: Handle, *_: object) -> None:
    """A pool of threads has a queue of its own, and calls this as a task comes out of that."""
    if message.is_for_a_thread and _drop_if_stopped(message):
        raise TaskRevokedError(message.dropped)
    handle()


def _drop_if_stopped(message: Message) -> bool:
    if why := message.request and why_stopped(message.job):
        message.request._announce_revoked(why, False, None, False)
    return bool(why)


def _on_success(request: Any, *arguments: Any, **options: Any) -> None:
    """It is called for any task that has returned to its pool, even with an exception."""
    del request.on_success
    try:
        request.on_success(*arguments, **options)
    finally:
        request.message.channel.note_end(request.message)


def _on_failure(message: Message, handle: Handle, exc_info: Any, *_: object, **__: object) -> None:
    if isinstance(error := exc_info.exception, ExceptionWithTraceback):
        error = error.exc
    if isinstance(error, Retry) and not message.acks_early:  # whose own retry has replaced it
        message.dropped = why_stopped(message.job)
    if isinstance(error, Retry | Ignore):
        handle()
    else:
        message.traceback = message.traceback or str(exc_info.traceback or "")
        _fail(message, handle, describe_error(error))


def _on_timeout(message: Message, handle: Handle, soft: bool, timeout: float) -> None:
    if soft:
        handle()
    else:
        _fail(message, handle, describe_error(TimeLimitExceeded(timeout)))


def _on_revoked(message: Message, handle: Handle, why: str, terminated: bool, *_: object) -> None:
    if terminated:
        _fail(message, handle, "it was revoked while it ran")
    else:
        message.dropped = why
        handle()


def _on_cancelled(message: Message, handle: Handle, **_: object) -> None:
    _fail(message, handle, STOPPED)


def _on_event(message: Message, handle: Handle, type: str, /, **_: object) -> None:
    """Celery may retry a task whose process was lost, or find that it had succeeded first."""
    if type in ("task-retried", "task-succeeded"):
        message.failure = None
    handle()


def _fail(message: Message, handle: Handle, why: str) -> None:
    """One failure may be told twice: as a time limit, say, and then as the end of its process."""
    is_first, message.failure = not message.failure, message.failure or why
    try:
        handle()
    finally:
        if is_first and message.acks_early:
            message.channel.note_end(message)
            if message.failure:
                message.channel.publisher.report_failure(message, why)
