"""Looking up one job, waiting for it to end, and cancelling it."""

from collections.abc import Callable
from copy import copy
from operator import methodcaller
from typing import Any

from router.core.queues.engine import Engine
from router.core.queues.groups.group import Group
from router.core.queues.keys import Copy, awaits_reclaims
from router.core.scheduler import Alarm, Verb
from router.core.trim import trim
from router.store.reads import Reads
from router.store.records import CANCELLED, DEAD, DELAYED, DONE, HISTORY, Job, Kept
from router.wire.headers import read_headers, unpack_message
from router.wire.names import Wanted
from router.wire.vocabulary import JobState

Facts = dict[str, Any]
Choose = Callable[[list[Copy]], list[Copy]]  # those that the caller means, and may touch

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
    for job in map(engine.journal.current, found):
        if (group := engine.groups_by_id.get(job.group)) is None:
            continue
        if job.state <= DEAD or (job.state in HISTORY and group.remembers(job.ended_at)):
            lease = group.lease_of(job.number)
            copies.append(Copy(group, lease.job if lease else job))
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
    wanted = [job for job in jobs if with_payloads or job.state in HISTORY]
    if unread := [job for job in wanted if job.body and not job.message]:
        yield from engine.journal.ask(methodcaller("read_bodies", unread))
    for its, job in zip(facts, jobs, strict=True):
        is_missing = bool(job.body and not job.message)
        if job.state in HISTORY:
            its["result"] = job.message or None
            its["has_lost_result"] = job.has_lost_result or is_missing
        elif with_payloads and not is_missing:
            headers, its["payload"] = unpack_message(memoryview(job.message), job.has_headers)
            its["headers"] = read_headers(headers)
    return facts


def describe(copy: Copy, now: float) -> Facts:
    """Without its payload, its headers and its result."""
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
        "due_at": job.due if job.state == DELAYED else None,
        "finished_at": job.ended_at if state.is_final else None,
        "reason": _text(job.reason),
        "worker": _text(job.worker),
        "progress": _text(lease.progress if lease else b""),
        "result": None,
        "has_lost_result": False,
    }


def state_of(copy: Copy, now: float) -> JobState:
    if final := _FINAL.get(copy.job.state):
        return final
    if not copy.can_be_cancelled():
        return JobState.IN_FLIGHT
    return JobState.DELAYED if copy.job.due > now else JobState.WAITING


def cancel(engine: Engine, wanted: Wanted, choose: Choose) -> Verb[tuple[bool, int]]:
    """Return whether no group will hand it out again, and in how many it was waiting."""
    while awaits_reclaims(copies := choose(found := (yield from find(engine, wanted)))):
        yield from Alarm(engine.scheduler).sleep(0.05)
    taken = [each for each in copies if each.can_be_cancelled()]
    for group, job in taken:
        group.backlog.pull(job)
        group.cancel(job)
    states = {job.state for _, job in found}
    is_cancelled = bool(copies) and CANCELLED in states and states <= set(HISTORY)
    if taken or is_cancelled:
        yield from engine.journal.stored(Kept.ENDINGS)
    return is_cancelled, len(taken)


def _text(text: bytes) -> str | None:
    return text.decode(errors="replace") or None
