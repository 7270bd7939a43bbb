"""Django's tasks as an app of `router.tasks`, which its worker then runs."""

import inspect
import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from hashlib import sha256
from importlib import import_module
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.apps import apps
from django.conf import settings
from django.db import connections, reset_queries
from django.utils.module_loading import autodiscover_modules

import router
from router.contrib.django import results
from router.contrib.django.interface import base, signals
from router.contrib.django.outbox import Outbox
from router.tasks import App, Reject, Snooze, Task, current_job
from router.tasks.attempts import AnyTask, Attempts, format_traceback

LOG = logging.getLogger("router.tasks")
FOR_ALL_TASKS = "retries", "backoff", "timeout"
OPTIONS = "name", "connect", "databases", "queues", "tasks", *FOR_ALL_TASKS
FOR_ONE_TASK = *FOR_ALL_TASKS, "expires", "cron", "every", "timezone"
LOST_WORKERS = 3  # after which a task with no retries is run again

defined: dict[str, Any] = {}  # Django's tasks by their paths, and by the digests of those


def digest(path: str) -> str:
    return sha256(path.encode()).hexdigest()[:10]


def find_defined(path: str) -> Any:
    """It imports only a module of an installed app."""
    module = path.rpartition(".")[0]
    is_ours = any(f"{module}.".startswith(f"{app.name}.") for app in apps.get_app_configs())
    if path not in defined and is_ours and module not in sys.modules and "__" not in module:
        try:
            import_module(module)
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and module.startswith(error.name or "")):
                LOG.exception("the module %s cannot be imported", module)
    return task if (task := defined.get(path)) and task.module_path == path else None


def discover() -> None:
    """Import the modules that are likely to define tasks."""
    autodiscover_modules("tasks")
    if urls := getattr(settings, "ROOT_URLCONF", None):
        import_module(urls)


class DjangoApp(App):
    def __init__(self, backend: Any) -> None:
        self._backend, self.options = backend, backend.options
        name = "django" if backend.alias == "default" else f"django-{backend.alias}"
        super().__init__(self.options.get("name", name), **self.options.get("connect", {}))
        self.outbox = Outbox(backend.alias, self.link, self.options.get("databases", ["default"]))
        self.attempts = _Attempts(self.find, self._terms)

    def load(self) -> "DjangoApp":
        """For running its tasks."""
        discover()
        for path in self.options.get("tasks", {}):
            import_module(path.rpartition(".")[0])
        own = [task for task in list(defined.values()) if task.backend == self._backend.alias]
        for queue in sorted(self._backend.queues or {"default", *(it.queue_name for it in own)}):
            self.queue(queue, **self.options.get("queues", {}).get(queue, {}))
        for task in own:
            self.find(task.module_path)
        return self

    def find(self, name: str) -> AnyTask | None:
        if name not in self.tasks and (task := find_defined(name)):
            terms: dict[str, Any] = {"retries": LOST_WORKERS, **self._terms(name)}
            terms |= {"name": name, "queue": task.queue_name, "priority": priority(task)}
            self.tasks[name] = Task(self.link, self._runner(task), **terms)
        return self.tasks.get(name)

    def policy(self, queue: str) -> dict[str, Any]:
        """Any task may be sent to any queue."""
        retries = (
            self._terms(path).get("retries", 0) for path in ("", *self.options.get("tasks", {}))
        )
        return super().policy(queue) | {"retries": max(LOST_WORKERS, *retries)}

    def _terms(self, path: str) -> dict[str, Any]:
        shared = {name: self.options[name] for name in FOR_ALL_TASKS if name in self.options}
        return shared | dict(self.options.get("tasks", {}).get(path, {}))

    def _runner(self, task: Any) -> Callable[..., Any]:
        """Its parameters are those of the payload."""

        def run(
            args: list[Any] | None = None,
            kwargs: dict[str, Any] | None = None,
            id: str = "",
            priority: int | None = None,
            run_after: str | None = None,
        ) -> Any:
            payload = {"args": args, "kwargs": kwargs, "priority": priority, "run_after": run_after}
            with self._attempt(task, id, payload) as (result, call):
                results.update(result, _return_value=base.normalize_json(call()))
            return result._return_value

        async def arun(**payload: Any) -> Any:
            async with ThreadSensitiveContext():  # as an ASGI request has, for its connections
                attempt = self._attempt(task, payload.get("id", ""), payload)
                result, call = await sync_to_async(attempt.__enter__)()
                try:
                    results.update(result, _return_value=base.normalize_json(await call()))
                finally:
                    await sync_to_async(_leave)(attempt, *sys.exc_info())
            return result._return_value

        vars(arun).update(__signature__=inspect.signature(run))
        arun.__annotations__ = run.__annotations__
        return arun if inspect.iscoroutinefunction(task.func) else run

    @contextmanager
    def _attempt(
        self, task: Any, id: str, payload: dict[str, Any]
    ) -> Iterator[tuple[Any, Callable[[], Any]]]:
        job, sender = current_job(), type(self._backend)
        _renew_connections()
        task = task.using(backend=self._backend.alias, queue_name=job.queue)
        result = results.read_result(task, id or job.id, job.published_at, payload)
        if job.attempt > 1 and (earlier := self.client.job(job.id, group=self.name)):
            results.add_progress(result, earlier)
        now, me = results.moment(time.time()), f"{socket.gethostname()}, pid {os.getpid()}"
        started = {"started_at": result.started_at or now, "last_attempted_at": now}
        workers = [*(result.worker_ids + [""] * job.attempt)[: job.attempt - 1], me]
        results.update(result, status=results.Status.RUNNING, worker_ids=workers, **started)
        context = [base.TaskContext(task_result=result)] * task.takes_context
        try:
            signals.task_started.send(sender, task_result=result)
            yield result, lambda: task.func(*context, *result.args, **result.kwargs)
        except BaseException as error:
            self._note_failure(result, error)
            signals.task_finished.send_robust(sender, task_result=result)
            raise
        else:
            results.update(
                result, status=results.Status.SUCCESSFUL, finished_at=results.moment(time.time())
            )
            signals.task_finished.send_robust(sender, task_result=result)
        finally:
            _renew_connections()

    def _note_failure(self, result: Any, error: BaseException) -> None:
        task, attempt = self.tasks[result.task.module_path], current_job().attempt
        results.update(result, status=results.Status.READY)
        if not (isinstance(error, Snooze) or current_job().is_handed_back):
            lines = format_traceback(error)
            result.errors.append(
                base.TaskError(exception_class_path=results.class_path(error), traceback=lines)
            )
            if not self.attempts.may_retry(task, attempt, error):
                results.update(
                    result, status=results.Status.FAILED, finished_at=results.moment(time.time())
                )


class _Attempts(Attempts):
    """Django retries nothing. So unless `retries` is set, only a lost worker's task runs again."""

    def __init__(
        self, find: Callable[[str], AnyTask | None], terms: Callable[[str], dict[str, Any]]
    ) -> None:
        super().__init__(find, nullcontext)
        self._terms = terms

    def describe(self, error: BaseException) -> str:
        """With the whole path of its class, which a TaskResult has."""
        if isinstance(error, Reject | router.JobTimedOut):
            return super().describe(error)
        return results.class_path(error) + super().describe(error).removeprefix(
            type(error).__name__
        )

    def may_retry(self, task: AnyTask, attempt: int, error: BaseException) -> bool:
        return "retries" in self._terms(task.name) and super().may_retry(task, attempt, error)


def priority(task: Any) -> int:
    """Django's 0 is our 4. Small priorities are the commonest, so they get most of the steps."""
    return sum(task.priority >= least for least in (-49, -9, -1, 0, 1, 2, 5, 10, 50))


def _renew_connections() -> None:
    """As between requests. One that a Django test holds open is left alone."""
    reset_queries()
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


def _leave(attempt: Any, *error: Any) -> None:
    """An async task's thread ends with it, and so must that thread's connections."""
    try:
        attempt.__exit__(*error)
    finally:
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()
