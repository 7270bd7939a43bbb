"""One worker process. Its supervisor starts it with `main`.

SIGTERM stops it after its grace. SIGHUP stops it with no job cut short, and SIGQUIT at once.
"""

import asyncio
import importlib
import json
import logging
import math
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import router
from router import aio
from router.tasks.app import App
from router.tasks.attempts import LOG, Run, name_of
from router.tasks.pulse import PATIENCE, Phase, Pulse
from router.tasks.running import CurrentJob, current

BEAT_SECONDS = 0.25
SCHEDULE = "@task"  # the name of each schedule that an app has made

_STOPS = signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
_unblock_signals = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, _STOPS)


class BadSetup(Exception):
    """It is told in one line."""


@dataclass(slots=True)
class _Running:
    deadline: float
    view: CurrentJob = field(init=False)
    thread: int | None = None
    progress: str | None = None  # that has yet to be sent


class Worker:
    def __init__(self, app: App, queues: list[str], concurrency: int, grace: float, pulse: Pulse):
        if unknown := set(queues) - app.queues.keys():
            raise BadSetup(f"{app.name} has no queue {min(unknown)}, only {', '.join(app.queues)}")
        if not app.queues:
            raise BadSetup(f"{app.name} has no task: have its module import those that define them")
        self._app, self._attempts, self._grace, self._pulse = app, app.attempts, grace, pulse
        self._queues = {
            queue: app.queues[queue].get("worker_concurrency", concurrency)
            for queue in queues or app.queues
        }
        self._for_former_queues = None if queues else concurrency
        self._members: list[aio.Subscription[aio.Job]] = []
        self._running: dict[aio.Job, _Running] = {}
        self._phase, self._leaves_at = Phase.WORKING, math.inf

    async def run(self, deploys: bool) -> None:
        """If it `deploys`, it sets the policies and the schedules of its queues."""
        app, self._loop = self._app, asyncio.get_running_loop()
        try:
            for task in app.tasks.values():
                task.codec.check()
        except TypeError as error:
            raise BadSetup(error) from None
        async with AsyncExitStack() as stack:
            if isinstance(lifespan := app.lifespan(), AbstractAsyncContextManager):
                await stack.enter_async_context(lifespan)
            else:
                stack.enter_context(lifespan)
            connecting = aio.connect(**app.link.terms(timeout=None, lazy=False))
            self._client = client = await stack.enter_async_context(connecting)
            while not await self._join(client, deploys):
                await asyncio.sleep(BEAT_SECONDS)
            os.register_at_fork(
                before=partial(signal.pthread_sigmask, signal.SIG_BLOCK, _STOPS),
                after_in_parent=_unblock_signals,
                after_in_child=_leave_signals_to_parent,
            )
            for number, grace in zip(_STOPS, (self._grace, None, 0), strict=True):
                self._loop.add_signal_handler(number, self._stop, grace)
            stack.callback(asyncio.create_task(self._watch()).cancel)
            working = map(self._work, self._members, self._queues.values())
            for failure in filter(None, await asyncio.gather(*working, return_exceptions=True)):
                raise failure

    async def _join(self, client: aio.Client, deploys: bool) -> bool:
        """Return False if the router went away in the middle."""
        app = self._app
        try:
            known = {(group.pattern, group.group) for group in await client.groups()}
            for queue in self._queues.keys() & app.queues.keys():
                if deploys or (app.link.pattern(queue), app.name) not in known:
                    await client.declare_group(
                        app.link.pattern(queue), app.name, **app.policy(queue)
                    )
            if deploys:
                await self._set_schedules(client)
            self._add_former_queues(pattern for pattern, name in known if name == app.name)
            for queue in list(self._queues)[len(self._members) :]:
                joining = client.subscribe(app.link.pattern(queue), group=app.name, window=0)
                self._members.append(await joining)
        except router.ConnectionLost:
            return False
        except (ValueError, TypeError) as error:
            raise BadSetup(f"a queue or a schedule of {app.name} is wrong: {error}") from None
        if deploys:
            self._announce()
        return True

    def _add_former_queues(self, patterns: Iterable[str]) -> None:
        """Jobs may still wait in one that a task has been moved out of."""
        for pattern in sorted(patterns) if self._for_former_queues else ():
            if match := re.fullmatch(rf"{self._app.name}\.([\w-]+)\.>", pattern):
                self._queues.setdefault(match[1], self._for_former_queues or 1)

    async def _set_schedules(self, client: aio.Client) -> None:
        app = self._app
        wanted = [it for it in app.tasks.values() if it.times and it.queue in self._queues]
        for task in wanted:
            await client.schedule(
                task.destination, "{}", name=SCHEDULE, **task.times or {}, **task.options
            )
        of_others, kept = app.queues.keys() - self._queues.keys(), {it.destination for it in wanted}
        for each in await client.schedules():
            name, queue, *_ = *each.queue.split("."), ""
            is_ours = (name, each.name) == (app.name, SCHEDULE) and queue not in of_others
            if is_ours and each.queue not in kept:
                await client.unschedule(each.queue, SCHEDULE)

    def _announce(self) -> None:
        for queue, concurrency in self._queues.items():
            tasks = [task for task in self._app.tasks.values() if task.queue == queue]
            names = ", ".join(task.name for task in tasks) or "no task"
            LOG.info("the queue %s runs %d at once: %s", queue, concurrency, names)
            for task in tasks:
                if times := task.times:
                    when = f"at {times['cron']} in {times['timezone']}" if times["cron"] else None
                    LOG.info("%s runs %s", task.name, when or f"every {times['every']}")

    # Jobs.

    async def _work(self, jobs: aio.Subscription[aio.Job], concurrency: int) -> None:
        try:
            with suppress(router.Closed):  # it was stopped before it began
                await jobs.work(
                    self._do, concurrency, timeout=self._timeout_of, on_failure=self._fail
                )
        finally:
            self._stop(None)

    def _timeout_of(self, job: aio.Job) -> float | None:
        return task.timeout if (task := self._attempts.task_of(job)) else None

    async def _do(self, job: aio.Job) -> None:
        running = _Running(time.monotonic() + (self._timeout_of(job) or math.inf))
        running.view = CurrentJob.of(job, partial(self._report, job, running))
        current.set(running.view)
        self._pulse.note_deadline(running.deadline)
        self._running[job] = running
        try:
            run = self._attempts.begin(job)
            on_thread = partial(aio.to_thread, _call, run, running)
            value = await (on_thread() if run.is_plain else run.acall(on_thread))
        finally:
            del self._running[job]
        await self._attempts.succeed(run, value)(job)

    async def _fail(self, job: aio.Job, error: BaseException) -> None:
        await self._attempts.fail(job, error)(job)

    def _report(self, job: aio.Job, running: _Running, text: str) -> None:
        """Any thread may call it, and as often as it likes."""

        async def send() -> None:
            text, running.progress = running.progress, None
            with suppress(router.RouterError):
                await job.progress(text or "")

        is_on_its_way, running.progress = running.progress is not None, str(text)
        if not is_on_its_way:
            asyncio.run_coroutine_threadsafe(send(), self._loop)

    # Stopping.

    def _stop(self, grace: float | None) -> None:
        self._phase = Phase.RETIRING
        if grace is not None:
            for view in (running.view for running in self._running.values()):
                view.grace_ends_at = min(view.grace_ends_at, time.monotonic() + grace)
            self._leaves_at = min(
                self._leaves_at, time.monotonic() + grace + PATIENCE * bool(grace)
            )
        for jobs in self._members:
            jobs.stop(grace)

    async def _watch(self) -> None:
        """A task that ignores its timeout can only be ended with its process."""
        while True:
            now, deadlines = time.monotonic(), [it.deadline for it in self._running.values()]
            stuck = [job for job, it in self._running.items() if now > it.deadline + PATIENCE]
            if stuck and self._phase is Phase.WORKING:
                LOG.error("%s ignores its timeout, so this process is replaced", name_of(stuck[0]))
                self._stop(None)
            if deadlines and (len(stuck) == len(deadlines) or now > self._leaves_at):
                await self._abandon(stuck)
            self._pulse.beat(self._phase, min(deadlines, default=math.inf))
            await asyncio.sleep(BEAT_SECONDS)

    async def _abandon(self, stuck: list[aio.Job]) -> NoReturn:
        """The other jobs go back at no cost."""
        frames = sys._current_frames()
        for job in stuck:
            frame = frames.get(self._running[job].thread or 0)
            where = "".join(traceback.format_stack(frame)) if frame else ""
            await self._attempts.fail(job, router.JobTimedOut(), where)(job)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._client.close(), PATIENCE)
        sys.stdout.flush()
        os._exit(0)


def _leave_signals_to_parent() -> None:
    """Or a child that a task has forked would pass its own SIGTERM on to the worker's loop."""
    signal.set_wakeup_fd(-1)
    for number in _STOPS:
        signal.signal(number, signal.SIG_DFL)
    _unblock_signals()


def _call(run: Run, running: _Running) -> Any:
    running.thread = threading.get_ident()
    return run.call()


def load(target: str) -> App:
    """Any error of the module's own is left to show its traceback."""
    module, _, name = target.strip().partition(":")
    module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(module.split(".")):
        raise BadSetup(f"{target!r} names no module; give the app as MODULE:NAME")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise BadSetup(f"there is no module {module} here; give the app as MODULE:NAME") from None
    if not isinstance(app := getattr(found, name or "app", None), App):
        raise BadSetup(f"the module {module} has no router.tasks.App named {name or 'app'}")
    return app


def main() -> None:
    terms = json.loads(sys.argv.pop())
    pulse, sys.path[:0] = Pulse(terms["pulse"]), terms["path"]
    try:
        app = load(terms["target"])
        app.link.options |= terms["connection"]
        logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
        LOG.setLevel(LOG.level or logging.INFO)
        worker = Worker(app, terms["queues"], terms["concurrency"], terms["grace"], pulse)
        asyncio.run(worker.run(terms["deploys"]))
    except (BadSetup, router.RouterError) as error:
        sys.exit(f"routerctl: {error}")
    finally:
        pulse.beat(pulse.phase, 0)  # so that a thread that holds up the exit counts as frozen
