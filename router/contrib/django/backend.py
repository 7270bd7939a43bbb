"""The backend: enqueueing, results and system checks."""

import json
import re
import secrets
import time
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from contextvars import copy_context
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from asgiref.sync import async_to_sync
from django.apps import apps
from django.core import checks
from django.db import connections
from django.utils import timezone
from django.utils.module_loading import import_string

import router
from router.contrib.django import bridge, results
from router.contrib.django.bridge import DjangoApp, defined, digest
from router.contrib.django.interface import backends, base, exceptions, signals, tasks
from router.tasks import App, current_job
from router.tasks.link import check_word
from router.tasks.running import DAY, to_seconds

LONGEST_QUEUE = 29  # so that a result's id is under 64 characters, as Django promises
LEAST_KEEP = 3_600

_apps: dict[str, DjangoApp] = {}  # Django makes a backend for each thread


class RouterBackend(backends.BaseTaskBackend):  # type: ignore[name-defined]
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    @property
    def app(self) -> DjangoApp:
        """Its `router.tasks.App`, which has a `client`."""
        if self.alias not in _apps or _apps[self.alias].options != self.options:
            _apps[self.alias] = DjangoApp(self)
        return _apps[self.alias]

    def validate_task(self, task: Any) -> None:
        """Django calls this for every task that is made."""
        super().validate_task(task)
        if (path := task.module_path) not in defined:
            defined[path] = defined[digest(path)] = task

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        app, own = self.app, self.options.get("tasks", {}).get(task.module_path, {})
        options = _options_of(task, own.get("expires"))
        result = results.new_result(task, "", time.time(), args, kwargs)
        queue = f"{app.name}.{check_word('queue', task.queue_name)}.{task.module_path}"
        publish = partial(app.link.publish, task.queue_name, queue)
        if (connection := app.outbox.open_transaction()) is None:
            terms = options | {"follow_up": bool(current_job().id)}
            id = str(publish(results.pack(result).encode(), terms))
        else:
            options["key"] = options.get("key") or secrets.token_hex(11)
            id = f"{digest(task.module_path)}.{task.queue_name}.{options['key']}"
            if options.get("replace"):  # a repeat of that would replace the job itself
                payload = results.pack(result, id).encode()
                connection.on_commit(lambda: publish(payload, options), robust=True)
            else:
                app.outbox.add(connection, id, queue, results.pack(result, id), options)
        signals.task_enqueued.send(type(self), task_result=results.update(result, id=id))
        return result

    def get_result(self, result_id: str) -> Any:
        """A row leaves the outbox only once the router has its job, so that is read first."""
        app, id = self.app, str(result_id)
        for database in app.outbox.databases if "." in id else ():
            if row := app.outbox.rows(database).filter(result_id=id).last():
                result = self._read(id, row.queue, row.created_at.timestamp(), row.payload)
                error = base.TaskError(exception_class_path="router.Refused", traceback=row.error)
                return results.update(result, errors=[error] * bool(row.error))
        if (job := self._find(id)) is None:
            raise exceptions.TaskResultDoesNotExist(id)
        return results.add_progress(self._read(id, job.queue, job.published_at, job.payload), job)

    def check(self, **_: Any) -> Iterator[Any]:
        for number, problem in self._problems():
            yield checks.Error(problem, obj=f"TASKS[{self.alias!r}]", id=f"slot_router.E00{number}")

    def _find(self, id: str) -> router.JobInfo | None:
        name, client = self.app.name, self.app.client
        with suppress(ValueError):  # it is no id of ours
            if "." not in id:
                return client.job(id, group=name)
            of, queue, key = id.split(".", 2)
            if of not in defined:
                bridge.discover()
            if of in defined:
                return client.job(
                    queue=f"{name}.{queue}.{defined[of].module_path}", key=key, group=name
                )
        return None

    def _read(self, id: str, queue: str, enqueued_at: float, payload: str | bytes | None) -> Any:
        _, queue_name, path = queue.split(".", 2)
        if (task := bridge.find_defined(path)) is None:
            bridge.discover()
        if (task := task or bridge.find_defined(path)) is None:
            raise exceptions.TaskResultDoesNotExist(f"{id}: there is no task {path} here")
        task = task.using(backend=self.alias, queue_name=queue_name)
        return results.read_result(task, id, enqueued_at, json.loads(payload or "{}"))

    def _problems(self) -> Iterator[tuple[int, str]]:
        options, queues = self.options, self.options.get("queues", {})
        if not apps.is_installed("router.contrib.django"):
            yield 1, "Add 'router.contrib.django' to INSTALLED_APPS, and migrate."
        for name in sorted(options.keys() - bridge.OPTIONS):
            yield 2, f"OPTIONS has no {name!r}. It has {', '.join(bridge.OPTIONS)}."
        for name in sorted(set(options.get("databases", [])) - set(connections)):
            yield 3, f"{name!r} is not in DATABASES."
        for name in sorted(self.queues):
            if not re.fullmatch(rf"[\w-]{{1,{LONGEST_QUEUE}}}", name):
                yield (
                    4,
                    f"The queue {name!r} must be up to {LONGEST_QUEUE} letters, digits, _ and -.",
                )
        for name, policy in queues.items():
            if self.queues and name not in self.queues:
                yield 5, f"OPTIONS has limits for the queue {name!r}, which is not in QUEUES."
            try:
                App("check").queue(name, **policy)
                if to_seconds("keep", policy.get("keep", LEAST_KEEP), 366 * DAY) < LEAST_KEEP:
                    raise ValueError("keep must be an hour, or the outbox could repeat a task")
            except (TypeError, ValueError) as error:
                yield 6, f"For the queue {name!r}, {error}."
        for path, own in options.get("tasks", {}).items():
            for name in sorted(own.keys() - bridge.FOR_ONE_TASK):
                yield 7, f"{path} has no option {name!r}, only {', '.join(bridge.FOR_ONE_TASK)}."
            try:
                if not isinstance(import_string(path), base.Task):
                    yield 7, f"{path} is not a task."
            except ImportError as error:
                yield 7, f"The task {path} cannot be imported: {error}"


def drain(backend: str = "default", *, delayed: bool = False) -> int:
    """For tests: run the waiting tasks in this thread, as `App.drain` does."""

    @async_to_sync  # so that an async task's queries come back to this thread, and its transaction
    async def wait(coroutine: Coroutine[Any, Any, Any]) -> Any:
        return await coroutine

    app, context, count = tasks.task_backends[backend].app.load(), copy_context(), 0
    while True:
        app.outbox.relay()
        if not (ran := app.drain_with(delayed, lambda it: context.run(wait, it), context)):
            return count
        count, delayed = count + ran, delayed and bool(app.outbox.relay())


def _options_of(task: Any, expires: router.Duration | None) -> dict[str, Any]:
    """Those of its publish, whose times no longer count from now."""
    options: dict[str, Any] = {"priority": bridge.priority(task), **getattr(task, "options", {})}
    if task.run_after:
        options["delay"] = _aware(task.run_after)
    if (expires := options.get("expires", expires)) is not None:
        is_time = isinstance(expires, datetime)
        options["expires"] = _aware(expires if is_time else timezone.now() + _duration(expires))
    router.NewJob(b"", **options).check()
    return options


def _duration(duration: router.Duration) -> timedelta:
    return duration if isinstance(duration, timedelta) else timedelta(seconds=duration)


def _aware(moment: datetime) -> datetime:
    return moment if timezone.is_aware(moment) else timezone.make_aware(moment)
