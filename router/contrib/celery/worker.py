"""What a Celery worker needs beyond a transport, and which part of it the caller is in."""

import os
import threading
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from celery import bootsteps, current_task, signals
from celery.worker import consumer

from router.contrib.celery.messages import HELD, SUCCESSOR_OF, Message

_loop = threading.local()
_held: "WeakValueDictionary[str, Message]" = WeakValueDictionary()  # by their tasks' ids


def is_in_task() -> bool:
    if not current_task:
        return False
    task = current_task.app.current_worker_task  # which may have called another task directly
    return task is not None and not task.request.is_eager


def is_in_loop() -> bool:
    """Whether this thread takes a worker's tasks, and keeps its time limits and its signals."""
    return getattr(_loop, "pid", None) == os.getpid()  # the pool's processes are forked from it


class Parent(NamedTuple):
    """The task on whose behalf something is being published."""

    request: Any
    acks_late: bool
    id: str  # this and the rest are of its job
    handle: str
    queue: str
    key: str | None
    partition: str | None
    first_task_id: str

    def is_retried_as(self, headers: dict[str, Any]) -> bool:
        retries = (self.request.retries or 0) + 1
        return (headers.get("id"), headers.get("retries")) == (self.request.id, retries)

    def goes_on_as(self, headers: dict[str, Any], properties: dict[str, Any]) -> bool:
        """Whether that task takes over its key or its partition: as its retry, or in its place."""
        replaces = tuple(properties.get(SUCCESSOR_OF, ())) == (self.key, self.partition)
        return bool(self.key or self.partition) and (replaces or self.is_retried_as(headers))


def parent_of(task_id: str, queue: str) -> Parent | None:
    """If it came from that queue. The loop publishes the retry of a task whose process was lost."""
    if is_in_task():
        task = current_task.app.current_worker_task
        request, properties = task.request, task.request.get("properties") or {}
    elif is_in_loop() and (message := _held.get(task_id)) and message.request:
        task = message.request.task
        request = message.request._context
        properties = message.properties
    else:
        return None
    if (held := properties.get(HELD)) is None or held["queue"] != queue:
        return None
    return Parent(request, task.acks_late, **held)


def held_for(headers: dict[str, Any]) -> list[Message]:
    """The task whose retry or errback the loop is publishing, if it is."""
    ids = (headers.get("id"), headers.get("parent_id")) if is_in_loop() else ()
    return [message for id in ids if (message := _held.get(str(id)))]


def needs_acks_late(what: str) -> str:
    return f"{what}, so it must be acked when it ends: set task_acks_late = True"


def acks_early(task_name: str | None = None) -> bool:
    """Whether this worker acks that task, or with no name every task, before running it."""
    tasks = _loop.app.tasks if getattr(_loop, "pid", None) else {}
    own = [task for name, task in tasks.items() if not name.startswith("celery.")]
    meant = [task for task in own if task_name in (None, task.name)]
    return bool(meant) and not any(task.acks_late for task in meant)


def is_unknown(task_name: str | None) -> bool:
    return bool(task_name) and is_in_loop() and task_name not in _loop.app.tasks


def pool_size() -> int:
    """How many tasks this worker can run at once, or 0 outside a worker's loop."""
    if not is_in_loop():
        return 0
    pool = _loop.worker.pool
    size: int = _loop.worker.max_concurrency or (
        pool.limit if pool.is_green else pool.num_processes
    )
    return size


class Loop(bootsteps.StartStopStep):  # type: ignore[misc]
    """Marks the loop's thread, once the worker has made its connections."""

    requires = (consumer.Events,)

    def start(self, parent: Any) -> None:
        _loop.pid, _loop.app, _loop.worker = os.getpid(), parent.app, parent.controller

    def stop(self, _: object) -> None:
        _loop.pid = None

    def shutdown(self, parent: Any) -> None:
        parent.perform_pending_operations()  # the last Acks, which Celery 5.3 would leave unsent


class Mingle(consumer.Mingle):  # type: ignore[misc]
    """A new worker asks the others what is revoked. Celery does so only on brokers it knows."""

    requires = (Loop,)
    compatible_transports: ClassVar = {"slotrouter"}


def connect_signals(*steps: type) -> None:
    def add_steps(sender: Any, **_: object) -> None:
        sender.app.steps["consumer"].update((Loop, Mingle, *steps))

    signals.worker_init.connect(add_steps, weak=False)
    signals.task_received.connect(_note_request)
    signals.task_retry.connect(_revoke_if_stopped)


def _note_request(request: Any, **_: object) -> None:
    if isinstance(request.message, Message):
        request.message.request = request
        request.message.is_for_a_thread = is_in_loop() and not _loop.worker.pool.uses_semaphore
        _held[request.id] = request.message


def _revoke_if_stopped(sender: Any, request: Any, **_: object) -> None:
    """Celery has just stored that it will be retried."""
    if why := request.get("slotrouter_stopped"):
        sender.backend.mark_as_revoked(request.id, why, request, not request.ignore_result)
