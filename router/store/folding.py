"""What a fold does to the tables, and what it leaves in the log."""

from collections.abc import Iterator, Mapping
from operator import attrgetter

from msgspec import structs

from router.store.records import (
    DEAD,
    DONE,
    GONE,
    PLAIN_LETTERS,
    Changes,
    GroupRow,
    Job,
    counted,
)
from router.store.schema import GROUPS, RECEIPTS, SCHEDULES
from router.store.tables import Edit

ENDINGS_AT_ONCE = 512  # SQLite's own log must have room for all the pages that they change

_KEY, _BATCH = attrgetter("key"), attrgetter("batch")


def plan_fold(
    edit: Edit, changes: Changes, groups: Mapping[int, GroupRow], is_lean: bool = False
) -> None:
    """If it `is_lean`, jobs that have ended leave only their keys and their batches' counts."""
    for id in groups.keys() & {*changes.groups, *changes.jobs}:
        edit.add_group(id)
    edit.put(GROUPS, map(structs.astuple, changes.groups.values()))
    edit.put(RECEIPTS, map(structs.astuple, changes.receipts.values()))
    edit.put(
        SCHEDULES, (it for it in changes.schedules.values() if it.id not in changes.unscheduled)
    )
    edit.unscheduled |= changes.unscheduled
    changed, keyed = {}, list[Job]()
    for id, jobs in changes.jobs.items():
        if _is_deleted(id, groups):
            jobs = _gone(jobs, {state for state in range(GONE) if state != DEAD})
        elif id != PLAIN_LETTERS:
            jobs = jobs if groups[id].keep else _gone(jobs, range(DONE, GONE))
            keyed += filter(_KEY, jobs.values())
        changed[id] = _gone(jobs, range(DONE, GONE)) if is_lean else jobs
    had = edit.replace(changed)
    edit.update_keys(keyed)
    edit.update_paces(
        {it: at for it, at in changes.paces.items() if not _is_deleted(it[0], groups)}
    )
    in_batches = (job for jobs in changes.jobs.values() for job in filter(_BATCH, jobs.values()))
    for job, is_new in counted(in_batches, changes.joined):
        edit.tallies[job.batch].note(job, is_new, (job.group, job.id) in had)


def rest_of(logged: Changes, part: Changes) -> Changes:
    """What stays in the log, when `part` of it or of a newer commit is folded."""
    if part is logged:
        return Changes(logged.next_number, logged.is_clean)
    rest = Changes(max(logged.next_number, part.next_number), receipts=logged.receipts)
    for group, jobs in logged.jobs.items():
        folded = part.jobs.get(group, {})
        if left := {id: job for id, job in jobs.items() if id not in folded}:
            rest.jobs[group] = left
    rest.groups = {id: row for id, row in logged.groups.items() if id not in part.groups}
    rest.unscheduled = logged.unscheduled - part.unscheduled
    rest.schedules = {id: it for id, it in logged.schedules.items() if id not in part.unscheduled}
    rest.bodies, rest.joined = bodies_of(rest), logged.joined - part.joined
    rest.paces = {it: at for it, at in logged.paces.items() if it not in part.paces}
    return rest


def endings(logged: Changes, new: Changes, groups: Mapping[int, GroupRow]) -> Iterator[Changes]:
    """The parts of the log and of a new commit that free room."""
    deleted = {id: row for id, row in (logged.groups | new.groups).items() if row.deleted}
    if deleted or new.unscheduled:
        yield Changes(new.next_number, groups=deleted, unscheduled=new.unscheduled)
    ended = [
        job
        for id in logged.jobs.keys() | new.jobs.keys()
        for job in (logged.jobs.get(id, {}) | new.jobs.get(id, {})).values()
        if job.state >= DONE or (job.state != DEAD and _is_deleted(id, groups))
    ]
    for start in range(0, len(ended), ENDINGS_AT_ONCE):
        part = Changes(new.next_number)
        for job in ended[start : start + ENDINGS_AT_ONCE]:
            part.jobs.setdefault(job.group, {})[job.id] = job
            if job.id in logged.joined and not job.is_extra:
                part.joined.add(job.id)
        yield part


def bodies_of(changes: Changes) -> set[int]:
    return {job.body.id for jobs in changes.jobs.values() for job in jobs.values() if job.body}


def _is_deleted(id: int, groups: Mapping[int, GroupRow]) -> bool:
    return id != PLAIN_LETTERS and (id not in groups or bool(groups[id].deleted))


def _gone(jobs: dict[bytes, Job], states: range | set[int]) -> dict[bytes, Job]:
    """The same, but for those in some states, which are to leave nothing."""
    return {
        id: structs.replace(job, state=GONE) if job.state in states else job
        for id, job in jobs.items()
    }
