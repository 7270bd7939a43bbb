"""A job as Django's TaskResult, and a task's arguments as a payload."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.utils import timezone

import router
from router.contrib.django.interface import base

Status = base.TaskResultStatus
_STATUSES = {
    "in_flight": Status.RUNNING,
    "done": Status.SUCCESSFUL,
    "dead": Status.FAILED,
    "cancelled": Status.FAILED,
}
_OWN_CAUSES = {"timed out": "router.JobTimedOut", "connection lost": "router.ConnectionLost"}


def pack(result: Any, id: str | None = None) -> str:
    """`id` is its result's, if that is not its job's."""
    task = result.task
    more = {
        "id": id,
        "priority": task.priority,
        "run_after": task.run_after and task.run_after.isoformat(),
    }
    given = {"args": result.args, "kwargs": result.kwargs}
    given |= {name: it for name, it in more.items() if it}
    return json.dumps(given, allow_nan=False, separators=(",", ":"))


def new_result(
    task: Any, id: str, enqueued_at: float | None, args: Any = (), kwargs: Any = None
) -> Any:
    never = dict.fromkeys(("started_at", "last_attempted_at", "finished_at"))
    call = {"task": task, "backend": task.backend, "args": args, "kwargs": kwargs or {}}
    return base.TaskResult(
        id=id,
        status=Status.READY,
        enqueued_at=moment(enqueued_at),
        errors=[],
        worker_ids=[],
        **never,
        **call,
    )


def read_result(task: Any, id: str, enqueued_at: float, payload: dict[str, Any]) -> Any:
    """`task` has its queue and its backend already."""
    run_after = payload.get("run_after") and datetime.fromisoformat(payload["run_after"])
    task = task.using(priority=payload.get("priority") or 0, run_after=run_after or None)
    return new_result(task, id, enqueued_at, payload.get("args") or (), payload.get("kwargs"))


def add_progress(result: Any, job: router.JobInfo) -> Any:
    """The router knows when the last attempt began, and when the earlier ones ended."""
    failures = job.failures or []
    causes = [(_class_of(it.reason or ""), it.traceback or it.reason) for it in failures]
    if job.state == "cancelled":
        causes.append(("router.JobCancelled", job.reason))
    elif job.state == "dead" and not causes:  # its failures are no longer remembered
        causes.append((_class_of(job.reason or ""), job.reason))
    errors = [base.TaskError(exception_class_path=it, traceback=text or "") for it, text in causes]
    workers = {each.attempt: each.worker for each in failures}
    attempts = job.attempt - (job.state not in ("in_flight", "done", "dead"))
    first = min(filter(None, (job.started_at, *(each.at for each in failures))), default=None)
    return update(
        result,
        status=_STATUSES.get(job.state, Status.READY),
        errors=errors,
        worker_ids=[workers.get(number + 1) or job.worker or "" for number in range(attempts)],
        started_at=moment(first),
        last_attempted_at=moment(job.started_at),
        finished_at=moment(job.finished_at),
        _return_value=json.loads(job.result or b"null"),
    )


def update(result: Any, **changes: Any) -> Any:
    """It is frozen, and Django's own backends change it in the same way."""
    for name, value in changes.items():
        object.__setattr__(result, name, value)
    return result


def moment(time: float | None) -> datetime | None:
    aware = None if time is None else datetime.fromtimestamp(time, UTC)
    return aware if settings.USE_TZ or aware is None else timezone.make_naive(aware)


def class_path(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def _class_of(reason: str) -> str:
    path = re.match(r"\w+(\.[\w<>]+)+(?=: |$)", reason)
    return path[0] if path else _OWN_CAUSES.get(reason, "router.JobFailed")
