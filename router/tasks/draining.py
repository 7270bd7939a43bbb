"""Running an app's waiting tasks in the caller's own thread, for tests."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from contextvars import Context
from inspect import iscoroutine
from itertools import chain
from typing import Any

import router
from router.tasks.attempts import Attempts, Manager, name_of
from router.tasks.link import Link
from router.tasks.running import CurrentJob, Snooze, current

MOMENT = 0.25  # seconds for which a job that is held back may be about to go
MOST_LOOKS = 20  # for a job that waits and does not come, as under a rate

Await = Callable[[Coroutine[Any, Any, Any]], Any]  # runs a coroutine to its end


def drain(
    link: Link, attempts: Attempts, lifespan: Manager, delayed: bool, wait: Await, context: Context
) -> int:
    """`wait` runs its coroutines in `context`."""
    count = 0
    with ExitStack() as stack:
        _enter(stack, lifespan, wait, context)
        for job in _jobs(link, stack, delayed):
            count += 1
            token = context.run(current.set, CurrentJob.of(job, job.progress))
            try:
                _run(attempts, job, wait, context)
            finally:
                context.run(current.reset, token)
    return count


def _run(attempts: Attempts, job: router.Job, wait: Await, context: Context) -> None:
    try:
        run = context.run(attempts.begin, job)
        with ExitStack() as stack:
            if not run.is_plain:
                _enter(stack, run.around, wait, context)
            value = wait(value) if iscoroutine(value := context.run(run.call)) else value
        attempts.succeed(run, value)(job)
    except router.JobCancelled:
        job.cancel()
    except Exception as error:
        attempts.fail(job, error)(job)
        if attempts.task_of(job) is None:
            raise LookupError(f"the app has no task {name_of(job)}: import its module") from None
        if not isinstance(error, Snooze):
            raise


def _jobs(link: Link, stack: ExitStack, delayed: bool) -> Iterator[router.Job]:
    """One at a time, so that a task finds the others still waiting."""
    client = router.connect(**link.terms())
    stack.callback(client.close)  # which waits until the last job's end is stored
    members, hurried = dict[str, router.Subscription[router.Job]](), set[str]()

    def take(pattern: str) -> router.Job | None:
        if pattern not in members:
            members[pattern] = client.subscribe(pattern, group=link.name, window=0)
        members[pattern].resize(1)
        with suppress(TimeoutError), ExitStack() as shutting:
            shutting.callback(members[pattern].resize, 0)
            return members[pattern].receive(MOMENT)
        return None

    def groups() -> list[router.GroupInfo]:
        return [it for it in client.groups() if it.group == link.name and not it.paused]

    def has_due(group: router.GroupInfo) -> bool:
        """Its counts lack a job that has just fallen due, and its list a step that is let go."""
        listed = client.find_jobs(group.pattern, group.group, state="waiting", limit=1)
        return bool(listed or group.waiting or group.held_back)

    def take_due() -> router.Job | None:
        """Each look waits for a commit, and a step is let go within two of its batch's end."""
        for look in range(MOST_LOOKS):
            for group in filter(has_due, sorted(groups(), key=lambda it: not it.waiting)):
                if job := take(group.pattern):
                    return job
            if look and not any(group.waiting for group in groups()):
                break
        return None

    def take_delayed() -> router.Job | None:
        """Each only once, or a task that always snoozes would never let it end."""
        lists = (client.find_jobs(*it[:2], state="delayed", limit=None) for it in groups())
        for job in sorted(chain(*lists), key=lambda job: job.due_at or 0):
            if job.id not in hurried:
                hurried.add(client.retry(job.id))
                if taken := take_due():
                    return taken
        return take_due()

    while job := take_due() or (take_delayed() if delayed else None):
        yield job


def _enter(stack: ExitStack, manager: Manager, wait: Await, context: Context) -> None:
    if isinstance(manager, AbstractAsyncContextManager):
        wait(manager.__aenter__())
        stack.push(lambda *error: wait(manager.__aexit__(*error)))
    else:
        context.run(manager.__enter__)
        stack.push(lambda *error: context.run(manager.__exit__, *error))
