"""Looking up one job, and waiting for it to end."""

from copy import copy
from operator import methodcaller
from typing import Any

from router.core.queues.engine import Engine
from router.core.queues.groups.group import Group
from router.core.queues.keys import Copy
from router.core.scheduler import Alarm, Verb
from router.core.trim import trim
from router.store.reads import Reads
from router.store.records import (
    CANCELLED,
    DEAD,
    DELAYED,
    DONE,
    EARLY,
    FAILURE,
    FINISHED,
    KEPT_FAILURES,
    Job,
    Kept,
    failure_id,
)
from router.wire.headers import read_headers, unpack_message
from router.wire.names import Wanted
from router.wire.vocabulary import JobState

Facts = dict[str, Any]

_FINAL = {DONE: JobState.DONE, DEAD: JobState.DEAD, CANCELLED: JobState.CANCELLED}


def find(engine: Engine, wanted: Wanted) -> Verb[list[Copy]]:
    """Each group's copy of a job. The oldest group comes first."""
    engine.check_enabled()
    while True:
        id = wanted.id.to_bytes(16)
        if wanted.key and not (id := (yield from engine.keys.find(wanted.queue, wanted.key))):
            return []
        found = yield from engine.journal.ask_together(Reads.by_id, [id])
        copies = as_copies(engine, found[id])
        if any(job.id in group.backlog.replaced for group, job in copies):
            continue
        ended = DONE if engine.journal.error else DEAD  # a full disk has no room for a death
        if not any(job.state >= ended and job.id in group.backlog.changed for group, job in copies):
            return copies
        yield from engine.journal.stored(Kept.ENDINGS)


def as_copies(engine: Engine, found: list[Job]) -> list[Copy]:
    """For the jobs of a query that has just ended."""
    copies = []
    for each in found:
        if group := engine.groups_by_id.get(each.group):
            job = group.current(each)
            if job.state <= DEAD or (job.state in FINISHED and group.remembers(job.ended_at)):
                copies.append(Copy(group, job))
    return sorted(copies, key=lambda each: (each.group.row.age_rank, str(each.group)))


def answering(copies: list[Copy]) -> list[Copy]:
    """The oldest group answers. Of groups with its name, one whose copy has got furthest does."""

    def progress(copy: Copy) -> tuple[bool, bool]:
        group, job = copy
        return job.state >= DEAD, bool(job.worker) or job.number in group.backlog.holders

    namesakes = [each for each in copies if each.group.name == copies[0].group.name]
    return sorted(namesakes, key=progress, reverse=True)


def await_end(id: bytes, groups: list[Group], alarm: Alarm, seconds: float) -> Verb[list[Copy]]:
    """The copies that end first, as their commit has them. It makes no query meanwhile."""
    ended: list[Copy] = []

    def watch(job: Job | None) -> None:
        if job and job.state in _FINAL:
            ended.extend(Copy(group, copy(job)) for group in groups if group.id == job.group)
        alarm.ring()

    for group in groups:
        group.backlog.watchers.setdefault(id, {})[watch] = None
    yield from alarm.sleep(seconds)
    for watchers in (group.backlog.watchers for group in groups):
        del watchers[id][watch]
        if not watchers[id]:
            del watchers[id]
            trim(watchers)
    return ended


def describe_all(
    engine: Engine, copies: list[Copy], with_payloads: bool = True
) -> Verb[list[Facts]]:
    """It reads the messages that are stored apart. A result is always read."""
    now = engine.scheduler.wall
    facts, jobs = [describe(each, now) for each in copies], [copy(job) for _, job in copies]
    wanted = [job for job in jobs if with_payloads or not _has_payload(job)]
    if unread := [job for job in wanted if job.body and not job.message]:
        yield from engine.journal.ask(methodcaller("read_bodies", unread))
    for its, job in zip(facts, jobs, strict=True):
        is_missing, its["result"] = bool(job.body and not job.message), job.result or None
        if not _has_payload(job):
            its["result"] = job.result or job.message or None
            its["has_lost_result"] = job.has_lost_result or is_missing
        elif with_payloads and not is_missing:
            headers, its["payload"] = unpack_message(memoryview(job.message), job.has_headers)
            its["headers"] = read_headers(headers)
    return facts


def failures_of(group: Group, job: Job) -> Verb[list[Facts]]:
    """Its last few, oldest first."""
    numbers = range(job.failures)[-KEPT_FAILURES:]
    ids = [failure_id(job.id, number) for number in numbers]
    found = (yield from group.journal.ask_together(Reads.by_id, ids)) if ids else {}
    return [
        {"attempt": it.attempt, "at": it.ended_at, "worker": _text(it.worker)}
        | {"reason": _text(it.reason), "traceback": _text(it.result)}
        for number, id in zip(numbers, ids, strict=True)
        for it in found[id]
        if (it.state, it.group, it.failures) == (FAILURE, group.id, number)
        and group.remembers(it.ended_at)
    ]


def _has_payload(job: Job) -> bool:
    return job.state <= DEAD or job.has_payload


def describe(copy: Copy, now: float) -> Facts:
    """Without its payload, its headers, its result and its failures."""
    (group, job), state = copy, state_of(copy, now)
    lease = group.lease_of(job.number)
    return {
        "id": job.id.hex(),
        "queue": job.queue.decode(),
        "pattern": group.pattern.decode(),
        "group": group.name.decode(),
        "state": state.value,
        "attempt": job.attempt,
        "key": _text(job.key),
        "partition": _text(job.partition),
        "priority": job.priority,
        "headers": {},
        "payload": None,
        "published_at": job.published_at,
        "due_at": job.due if job.state in (DELAYED, EARLY) else None,
        "started_at": job.started_at or None,
        "expires_at": None if job.stopped else job.expires_at or None,
        "batch": _text(job.batch),
        "after": _text(job.after),
        "failures": None,
        "finished_at": job.ended_at if state.is_final else None,
        "reason": _text(job.stopped if job.state < DEAD and job.stopped else job.reason),
        "worker": _text(job.worker),
        "progress": _text(lease.progress if lease else b""),
        "result": None,
        "has_lost_result": False,
    }


def state_of(copy: Copy, now: float) -> JobState:
    if final := _FINAL.get(copy.job.state):
        return final
    if copy.job.stopped or not copy.can_be_cancelled():
        return JobState.IN_FLIGHT
    return JobState.DELAYED if copy.job.due > now else JobState.WAITING


def _text(text: bytes) -> str | None:
    return text.decode(errors="replace") or None
