"""What a Celery app needs beyond a transport, for tasks with keys and partitions."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import celery
from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import TaskRevokedError
from celery.result import EagerResult

import router
from router.contrib import keys
from router.contrib.celery import messages
from router.contrib.celery.canvas import FOLLOWERS, is_ours, refuse_shared_keys
from router.contrib.celery.worker import needs_acks_late

# The tasks that the running `send_task` has left with no chance to run, and why.
dropped: ContextVar[list[Any]] = ContextVar("dropped")
stores_results: ContextVar[bool] = ContextVar("stores_results")  # whether its app does


def find(app: celery.Celery, key: str, queue: str | None = None) -> router.JobInfo | None:
    """What the router knows of the newest task that was sent to `queue` with this key."""
    with _topology(app) as topology:
        return _find(app, topology, key, queue)


def cancel(
    app: celery.Celery, key: str, queue: str | None = None, *, running: bool = False
) -> bool:
    """Return True if that task will not start, or be retried.

    With `running`, even if a worker has it. A task that has started goes on.
    """
    with _topology(app) as topology:
        job = _find(app, topology, key, queue)
        if job and job.state == "dead":
            return False
        return keys.cancel(topology.client, job, partial(_revoke, app), running)


def wrap_send_task() -> None:
    """A transport is not told its app, and so could not reach the result backend by itself."""
    send_task = celery.Celery.send_task

    @wraps(send_task)
    def send(app: celery.Celery, name: str, *arguments: Any, **options: Any) -> Any:
        task = options.get("task_type")
        if options.get("partition") is not None and task and not task.acks_late and is_ours(app):
            raise ValueError(needs_acks_late(f"the task {name} has a partition"))
        refuse_shared_keys(app, *filter(None, map(options.get, FOLLOWERS)))
        token = dropped.set(found := list[Any]())
        stores_results.set(not isinstance(app.backend, DisabledBackend))
        try:
            result = send_task(app, name, *arguments, **options)
        finally:
            dropped.reset(token)
        for payload, why in found:
            if not messages.is_report(payload) and _revoke(app, payload, why) == result.id:
                result = EagerResult(result.id, TaskRevokedError(why), states.REVOKED)
        return result

    celery.Celery.send_task = send


@contextmanager
def _topology(app: celery.Celery) -> Iterator[Any]:
    with app.connection_for_write() as connection:
        yield connection.connection.topology


def _find(app: celery.Celery, topology: Any, key: str, name: str | None) -> router.JobInfo | None:
    """Celery sends a queue's tasks to it directly, or else through its exchange."""
    queue = app.amqp.queues[name or app.conf.task_default_queue]
    routes = ("", queue.name), (queue.exchange.name, queue.routing_key or "")
    jobs = (
        topology.client.job(queue=topology.names.destination(*each), key=key) for each in routes
    )
    found: list[router.JobInfo] = list(filter(None, jobs))
    job = max(found, key=lambda job: job.published_at, default=None)
    if job and (why := messages.unreported_failure(job)):
        return job._replace(state="dead", reason=why)
    return job


def _revoke(app: celery.Celery, payload: bytes, why: str) -> str:
    """Store that as its result, for its chord and the rest of its chain too. Return its id."""
    request = Context(messages.request_of(payload, app.conf.accept_content))
    if not request.ignore_result or request.chord or request.chain:
        error = TaskRevokedError(why)
        app.backend.mark_as_failure(
            request.id, error, request=request, call_errbacks=False, state=states.REVOKED
        )
    return str(request.id)
