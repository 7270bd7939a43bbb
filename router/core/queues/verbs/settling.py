"""Settling and reclaiming a group's jobs that may not be in flight.

A job is named by its group and its number, so this works across connections and restarts, and
wherever the job now is.
"""

from collections.abc import Sequence

from router.core.queues.engine import Engine
from router.core.queues.groups.backlog import BY_REQUEST
from router.core.queues.groups.group import Group
from router.core.queues.member import Member, Program
from router.core.queues.messages import Publish, Result
from router.core.queues.routes import Route
from router.core.queues.subscription import MAX_IN_FLIGHT
from router.core.scheduler import Verb
from router.store.reads import Reads
from router.store.records import (
    ADMITTED,
    BEHIND,
    CANCELLED,
    DEAD,
    DELAYED,
    DONE,
    INLINE_BYTES,
    RETURNED,
    SUSPECT,
    Job,
    charge,
)
from router.wire.errors import Code, Refusal
from router.wire.limits import MAX_NUMBER, MAX_RETRIES, MAX_WINDOW
from router.wire.names import check_queue
from router.wire.options import NO_OPTIONS, Handle
from router.wire.vocabulary import Status, Verdict

_NOT_HELD = "the job is not there to be released: it has died, or its group has gone"


def find(group: Group, numbers: Sequence[int]) -> Verb[list[Job]]:
    """Those that are not done, as they are now. Meanwhile none of them is handed out."""
    journal, backlog = group.journal, group.backlog
    leases = [group.lease_of(number) for number in numbers]
    if all(leases):
        return [lease.job for lease in leases if lease and lease.job.state != DONE]
    backlog.seek(numbers, 1)
    while True:
        found = yield from journal.ask_together(Reads.by_number, [(group.id, n) for n in numbers])
        jobs = [journal.current(job) for n in numbers if (job := found.get((group.id, n)))]
        if not any(job.id in backlog.replaced for job in jobs):
            break
    backlog.seek(numbers, -1)
    for job in jobs:
        if job.state == BEHIND:  # its turn may have come meanwhile
            backlog.partitions.touch(job.partition)
    group.wake()
    jobs = [job for job in jobs if job.number in numbers]
    jobs = [job for job in jobs if job.state <= DEAD or job.state == CANCELLED]
    return [] if group.closed else list(map(group.current, jobs))


def ack_late(
    engine: Engine, group: Group, numbers: Sequence[int], client: Program, result: bytes
) -> Verb[None]:
    """Ack jobs that `client` did not hold. A Reclaim may give it some while they are sought."""
    engine.journal.held += len(result)
    jobs = {job.number: job for job in (yield from find(group, numbers))}
    engine.journal.held -= len(result)
    for number in group.ack_own(list(jobs), client, result):
        ack(engine, group, jobs[number], client.label, result)


def ack(engine: Engine, group: Group, job: Job, worker: bytes, result: bytes) -> None:
    """A job is done even if a break has cost it its last attempt, or let it be cancelled."""
    if job.state < DEAD:
        return group.ack_late(job, worker, result)
    if job.state == DEAD:
        engine.dead_letters.take_back(job)
        engine.dead_letters.acked += 1
    job.worker = worker
    return group.backlog.end([job], DONE, result)


def settle(
    group: Group,
    client: Program,
    number: int,
    attempt: int,
    verdict: Verdict,
    delay: float,
    reason: bytes,
    traceback: bytes,
) -> Verb[None]:
    """It counts only if `client` holds that attempt of the job, or could reclaim it."""
    journal = group.journal
    traceback = b"" if journal.is_behind() else traceback
    if not group.lease_of(number):
        journal.held += len(traceback)
        jobs = yield from find(group, [number])
        journal.held -= len(traceback)
        for job in jobs:
            if not group.lease_of(number) and _refund(group, job, client, attempt):
                group.judge(job, verdict, delay, reason, traceback)
    member = group.backlog.holders.get(number)
    if member and _has_attempt(member, member.unacked[number].job, client, attempt):
        group.settle(member, number, verdict, delay, reason, traceback)


def reclaim(
    engine: Engine, group: Group, member: Member, numbers: range, attempt: int
) -> Verb[list[int]]:
    """Give a member back the jobs that its client last had as `attempt`, before a break.

    Return the numbers of those that it cannot have, since another member has had them.
    """
    jobs, client = (yield from find(group, numbers)), member.client
    has_room = (
        len(member.unacked) <= MAX_WINDOW and engine.counters.in_flight < MAX_IN_FLIGHT + MAX_WINDOW
    )
    for job in jobs if has_room and member in group.members and not client.was_kicked else ():
        if holder := group.backlog.holders.get(job.number):
            if _has_attempt(holder, job, client, attempt) and (lease := group.take_back(job)):
                group.lease(member, [job], lease.since)
                group.report_progress(member, job.number, lease.progress)
        elif _refund(group, job, client, attempt):
            if job.state >= BEHIND:  # a power cut has lost the commit that admitted it
                group.backlog.move(job, ADMITTED)
            group.lease(member, [job], engine.scheduler.now)
    for job in jobs:
        if job.stopped:
            member.consumer.stop_job(job.number, job.stopped == BY_REQUEST)
    group.wake()
    return [number for number in numbers if number not in member.unacked]


def rewrite(engine: Engine, client: Program, handle: Handle, request: Publish) -> Verb[Result]:
    """Put a job back with a new payload, as a framework's retry needs. Whoever holds it by now.

    It keeps its id, its key and its place in its partition. It gets a new number, so whatever is
    said of the old one afterwards does nothing: a repeat of this, or an Ack.
    """
    check_queue(request.queue)
    group, journal = engine.groups_by_id.get(handle.identity), engine.journal
    if not (
        group and handle.number <= MAX_NUMBER and client.account.may_use(group.pattern, group.name)
    ):
        raise Refusal(Code.NOT_HELD, _NOT_HELD)
    (options,) = request.options or [NO_OPTIONS]
    options.check(engine.scheduler.wall)
    request.is_follow_up, message = True, bytes(request.payloads)
    room = engine.publishing.admission.admit(request, request.lengths, Route((group,), (), ()))
    if isinstance(room, Result):
        return room
    journal.held += len(message)
    jobs = yield from find(group, [handle.number])
    journal.held -= len(message)
    if group.closed or any(job.queue != request.queue or job.state == DEAD for job in jobs):
        raise Refusal(Code.NOT_HELD, _NOT_HELD)
    for job in jobs:
        if job.state < DEAD:
            if lease := group.take_back(job):
                group.figures.runs.add(engine.scheduler.now - lease.since)
            if group.is_overdue(job):
                group.backlog.cancel([job])
                continue
            job.number = journal.take_numbers()
            job.has_headers = options.has_headers
            job.message = message
            job.body = (
                journal.add_body(job.number, message) if len(message) > INLINE_BYTES else None
            )
            job.loan, job.failed_by, due = None, 0, options.due(engine.scheduler.wall)
            size = charge(len(message), job.queue, job.key, job.partition, job.batch, job.after)
            group.backlog.move(job, DELAYED if due else RETURNED, due, size)
            journal.next.size += len(message)
    yield from journal.stored()
    return Result(Status.ACCEPTED, 1, ids=bytes(16))


def _has_attempt(holder: Member, job: Job, client: Program, attempt: int) -> bool:
    return not job.loan and job.attempt == attempt and holder.client.client_id == client.client_id


def _refund(group: Group, job: Job, client: Program, attempt: int) -> bool:
    """Take it out of its turn, if it waits and nobody has had it since `attempt`.

    A suspect may have been charged for the break.
    """
    if client.was_kicked or job.state >= DEAD or job.attempt > attempt + (job.state == SUSPECT):
        return False
    group.backlog.pull(job)
    job.attempt, job.worker = max(1, min(attempt, MAX_RETRIES + 1)), client.label
    return True
