"""Jobs and batches, for the pages. No payload, header or result leaves."""

from contextlib import suppress
from itertools import chain

from router.core.broker import Broker
from router.core.queues.groups.figures import cause_of
from router.core.queues.groups.group import Group
from router.core.queues.keys import Copy
from router.core.queues.verbs import groups, lookups
from router.core.scheduler import Verb
from router.core.status.diagnostics import Facts
from router.core.status.query import read_number
from router.store import scans
from router.store.reads import Reads
from router.store.records import (
    BEHIND,
    DEAD,
    DELAYED,
    EARLY,
    STEP,
    Job,
    Tally,
    newness,
    serial_of,
)
from router.wire.errors import BadValue
from router.wire.names import check_job_id
from router.wire.vocabulary import JobState

MOST_FOUND, MOST_STEPS = 200, 50

_NOT_SHOWN = "headers", "payload", "result", "has_lost_result", "failures"


def search(broker: Broker, text: str) -> Verb[Facts]:
    """The jobs whose id or key is `text`, once for each group, and whether it names a batch."""
    keys, ids = {each.encode(errors="replace") for each in (text, text.strip())}, set[bytes]()
    with suppress(BadValue):
        ids.add(check_job_id(text).to_bytes(16))

    def query(reads: Reads) -> tuple[list[Job], bool]:
        named = set[bytes]().union(*(reads.with_key_anywhere(it, MOST_FOUND + 1) for it in keys))
        found = chain.from_iterable(reads.by_id(sorted(ids | named)).values())
        meant = [job for job in found if job.id in ids or job.key in keys]
        return meant, scans.tally(reads, text.strip().encode(errors="replace")).total > 0

    found, is_batch = yield from broker.engine.journal.ask(query)
    copies = sorted(lookups.as_copies(broker.engine, found), key=lambda it: newness(it.job.id))
    jobs = [outline(broker, each) for each in copies[:MOST_FOUND]] + _orphans(broker, found)
    return {"jobs": jobs, "has_more": len(copies) > MOST_FOUND, "is_batch": is_batch}


def describe_job(broker: Broker, id: str) -> Verb[Facts]:
    """Each group's copy, with its failures. Raises BadValue."""
    wanted, jobs = check_job_id(id).to_bytes(16), []
    found = (yield from broker.engine.journal.ask_together(Reads.by_id, [wanted]))[wanted]
    copies = lookups.as_copies(broker.engine, found)
    for copy, facts in [(each, outline(broker, each)) for each in copies]:
        failed = {"failed": copy.job.failures, "has_payload": copy.job.has_payload}
        jobs.append(facts | failed | {"failures": (yield from lookups.failures_of(*copy))})
    return {"jobs": jobs + _orphans(broker, found)}


def list_jobs(broker: Broker, group: Group, state: str, place: str, **given: str) -> Verb[Facts]:
    """One step through a group's jobs, narrowed by `queue`, `partition`, `cause` and `waits`."""
    cause, waits, wanted = given["cause"], given["waits"], JobState(state)
    is_held = wanted is JobState.WAITING and waits in ("partition", "batch")
    filter = groups.Filter(wanted, given["queue"].encode(), given["partition"].encode(), is_held)
    copies, rest = yield from groups.list_copies(broker.engine, group, filter, bytes.fromhex(place))
    jobs = (
        outline(broker, each)
        for each in copies
        if cause in ("", as_text(cause_of(each.job.reason)))
    )
    return {"jobs": [it for it in jobs if waits in ("", *it["waits"])], "next": rest.hex()}


def describe_batch(broker: Broker, name: bytes) -> Verb[Facts]:
    def query(reads: Reads) -> tuple[Tally, scans.Found]:
        return scans.tally(reads, name), scans.steps(reads, name, scans.FIRST_STEP, 32 * 1024)

    tally, (found, following) = yield from broker.engine.journal.ask(query)
    copies = lookups.as_copies(broker.engine, found)
    steps = list({it.job.id: it for it in copies if it.job.state in (EARLY, STEP)}.values())
    return {
        **tally.counts(),
        "steps": [outline(broker, each) for each in steps[:MOST_STEPS]],
        "has_more": bool(following or steps[MOST_STEPS:]),
    }


def list_batch(broker: Broker, name: bytes, place: str) -> Verb[Facts]:
    """One step through its jobs."""
    after = read_number(place or "0")

    def query(reads: Reads) -> tuple[list[Job], int]:
        start = after or scans.tally(reads, name).first - 1
        return scans.members(reads, name, start, groups.LISTED_BYTES)

    found, following = yield from broker.engine.journal.ask(query)
    copies = sorted(lookups.as_copies(broker.engine, found), key=lambda it: serial_of(it.job))
    return {"jobs": [outline(broker, each) for each in copies], "next": str(following or "")}


def states_of(broker: Broker, ids: list[str]) -> Verb[Facts]:
    """Of those that are remembered. Of several copies, a dead one speaks, or else the oldest."""
    found = yield from broker.engine.journal.ask_together(Reads.by_id, map(bytes.fromhex, ids))
    copies = lookups.as_copies(broker.engine, list(chain.from_iterable(found.values())))
    copies.sort(key=lambda it: (it.job.state == DEAD, -it.group.row.age_rank))
    return {it.job.id.hex(): lookups.state_of(it, broker.scheduler.wall).value for it in copies}


def outline(broker: Broker, copy: Copy) -> Facts:
    """After a restart, a job that its worker has reclaimed has run for longer than is known."""
    facts = lookups.describe(copy, broker.scheduler.wall)
    lease = copy.group.lease_of(copy.job.number)
    is_waiting = facts["state"] in (JobState.WAITING.value, JobState.DELAYED.value)
    for name in _NOT_SHOWN:
        del facts[name]
    return facts | {
        "running_for": broker.scheduler.now - lease.since if lease else None,
        "is_reclaimed": bool(lease and lease.is_reclaimed and not copy.job.loan),
        "waits": _waits(copy, broker.scheduler.wall) if is_waiting else [],
    }


def _waits(copy: Copy, now: float) -> list[str]:
    """All that it waits for."""
    (group, job), policy = copy, copy.group.policy
    is_later, is_early = job.due > now, job.state == EARLY
    is_paced = job.state == DELAYED and policy.partition_rate and not job.started_at
    is_in_line = job.state < BEHIND and not is_later
    has_idle_member = is_in_line and group.has_idle_member()
    applying = {
        "partition_rate" if is_paced and job.partition else "time": is_later,
        "resume": group.is_paused(),
        "batch": job.state == STEP or (is_early and job.after),
        "partition": job.state == BEHIND,
        "key": (job.queue, job.key) in group.gate.held,
        "concurrency": is_in_line and group.in_flight() >= (policy.concurrency or 2**62),
        "rate": is_in_line and policy.rate and has_idle_member,
        "failing": is_in_line and group.is_failing(),
        "worker": not (is_later or group.is_attended()),
    }
    return [name for name, applies in applying.items() if applies] or ["turn"]


def _orphans(broker: Broker, found: list[Job]) -> list[Facts]:
    """The dead letters among them whose groups have been deleted."""
    engine = broker.engine
    return [
        {"id": job.id.hex(), "state": JobState.DEAD.value, "is_orphan": True, "waits": []}
        | {"pattern": job.origin.pattern.decode(), "group": job.origin.group.decode()}
        | {"queue": job.queue.decode(), "key": as_text(job.key) or None, "attempt": job.attempt}
        | {"published_at": job.published_at, "finished_at": job.ended_at}
        | {"reason": as_text(job.reason), "worker": as_text(job.worker) or None}
        for job in map(engine.journal.current, found)
        if job.state == DEAD and job.origin and job.group not in engine.groups_by_id
    ][:MOST_FOUND]


def as_text(text: bytes) -> str:
    return text.decode(errors="replace")
