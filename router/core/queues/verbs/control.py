"""Cancelling a job or a whole batch, and running a job again."""

from collections.abc import Callable
from copy import copy
from functools import partial
from operator import methodcaller

from router.core.queues.engine import Engine
from router.core.queues.groups.backlog import BY_REQUEST
from router.core.queues.keys import Copy, awaits_reclaims
from router.core.queues.messages import Publish, Result
from router.core.queues.verbs.letters import send_home
from router.core.queues.verbs.lookups import as_copies, find
from router.core.scheduler import Alarm, Verb
from router.store import scans
from router.store.records import (
    CANCELLED,
    DEAD,
    DELAYED,
    DONE,
    EARLY,
    FINISHED,
    RETURNED,
    Job,
    Kept,
    first_wait,
)
from router.wire.errors import Code, Refusal
from router.wire.names import Wanted
from router.wire.options import JobOptions
from router.wire.vocabulary import Status

Choose = Callable[[list[Copy]], list[Copy]]  # those that the caller means, and may touch
_Query = Callable[..., scans.Found]


def cancel(engine: Engine, wanted: Wanted, choose: Choose, running: bool) -> Verb[tuple[bool, int]]:
    """Return whether no group will hand it out again, and in how many that is new."""
    while awaits_reclaims(copies := choose(found := (yield from find(engine, wanted)))):
        yield from _pause(engine)
    stopped = _stop(copies, running)
    left = [job for _, job in found if job.state != DONE]
    is_cancelled = bool(copies and left) and all(
        job.state == CANCELLED or (running and job.stopped) for job in left
    )
    if stopped or is_cancelled:
        yield from _stored(engine, left if is_cancelled else stopped)
    return is_cancelled, len(stopped)


def cancel_batch(
    engine: Engine, name: bytes, choose: Choose, running: bool
) -> Verb[tuple[bool, int]]:
    """Return whether there was one and none of it is left, and how many copies it has taken.

    A batch's steps go before its jobs, or they would be let go. So do the steps of those steps.
    """
    engine.check_enabled()
    count, is_whole = 0, True
    stack: list[tuple[_Query, bytes, scans.Cursor]] = [(scans.unfinished, name, scans.FIRST_JOB)]
    stack.append((scans.steps, name, scans.FIRST_STEP))
    begun = set[bytes]()  # batches that it has lately been through, or is in the middle of
    while stack:
        query, batch, cursor = stack[-1]
        begun.add(batch)
        jobs, following = yield from engine.journal.ask(partial(query, batch=batch, cursor=cursor))
        found = [each for each in as_copies(engine, jobs) if each.job.state < DEAD]
        copies = choose(found)
        batches = {job.batch for _, job in copies if job.batch}
        if batches - begun:
            stack += [(scans.steps, each, scans.FIRST_STEP) for each in sorted(batches - begun)]
        elif awaits_reclaims(copies) or any(job.id in it.backlog.replaced for it, job in copies):
            yield from _pause(engine)
        else:
            count += len(stopped := _stop(copies, running))
            is_whole &= all(job.state == CANCELLED or (running and job.stopped) for _, job in found)
            begun -= batches
            stack[-1:] = [(query, batch, following)] if following else []
            if any(job.state < DEAD for job in stopped):
                yield from _stored(engine, stopped)
    yield from engine.journal.stored(Kept.ENDINGS)
    is_known = count or (yield from engine.journal.ask(partial(scans.tally, batch=name))).total
    return is_whole and bool(is_known), count


def retry(
    engine: Engine, wanted: Wanted, choose: Choose, may_publish: Callable[[bytes], None]
) -> Verb[Result]:
    """The result has the id of the job that will run. Raises Refusal if there is none."""
    copies = choose((yield from find(engine, wanted)))
    if not (unfinished := [it for it in copies if it.job.state <= DEAD and not it.job.stopped]):
        return (yield from _publish_again(engine, copies, may_publish))
    if refusal := engine.publishing.admission.refuse_commit():
        return refusal
    for group, job in unfinished:
        if job.state == DEAD:
            send_home(engine, job, frozenset(), [])
        elif job.state in (DELAYED, EARLY) and job.number not in group.backlog.holders:
            group.backlog.pull(job)
            job.expires_at = job.failed_by = 0
            group.backlog.move(job, RETURNED if job.state == DELAYED else first_wait(job))
    yield from engine.journal.stored()
    return Result(Status.ACCEPTED, 1, ids=unfinished[0].job.id)


def _publish_again(
    engine: Engine, copies: list[Copy], may_publish: Callable[[bytes], None]
) -> Verb[Result]:
    if not copies:
        raise Refusal(Code.UNKNOWN_JOB, "no group has or remembers that job")
    may_publish(copies[0].job.queue)
    job = next((copy(it) for _, it in copies if it.has_payload or it.state not in FINISHED), None)
    if job and job.body:
        yield from engine.journal.ask(methodcaller("read_bodies", [job]))
    if job is None or (job.body and not job.message):
        why = "its payload is not remembered; a group does that if its policy has keep_payloads"
        raise Refusal(Code.UNKNOWN_JOB, f"the job has ended, and {why}")
    options = JobOptions(job.has_headers, job.priority, partition=job.partition)
    options = options._replace(batch=job.batch, after=job.after)
    request = Publish(job.queue, (len(job.message),), memoryview(job.message), [options])
    results = list[Result]()
    engine.publishing.publish(request, results.append)
    while not results:
        yield from engine.journal.stored(Kept.NOTHING)
    return results[0]


def _stop(copies: list[Copy], running: bool) -> list[Job]:
    """Return those for which that is news."""
    stopped = []
    for each in copies:
        is_running = each.job.state < DEAD and each.job.stopped != BY_REQUEST
        if each.can_be_cancelled() or (running and is_running):
            each.group.stop_job(each.job, BY_REQUEST)
            stopped.append(each.job)
    return stopped


def _stored(engine: Engine, jobs: list[Job]) -> Verb[None]:
    """A full disk has no room to mark a running job, but it has once the worker has let go."""
    while True:
        have_ended = not any(job.stopped and job.state < DEAD for job in jobs)
        yield from engine.journal.stored(Kept.ENDINGS)
        if have_ended or not engine.journal.error:
            return
        yield from _pause(engine)


def _pause(engine: Engine) -> Verb[None]:
    return Alarm(engine.scheduler).sleep(0.05)
