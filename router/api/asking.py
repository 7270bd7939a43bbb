"""The calls about one job, about a batch, and about a group."""

from functools import partial
from typing import Any

from router.api.call import ApiError, Call
from router.core.protocol.access import recording_policy
from router.core.queues.verbs import groups
from router.core.queues.verbs.groups import Filter, describe_group
from router.core.queues.verbs.lookups import Facts
from router.core.scheduler import Verb
from router.store.records import Kept
from router.wire.names import Wanted, check_batch, check_job_id
from router.wire.text import as_record
from router.wire.vocabulary import JobState, Status


def job(call: Call, id: str, **more: Any) -> Any:
    """Look up a job. With `wait`, it answers as soon as the job is done, dead or cancelled."""
    return _look_up(call, Wanted(check_job_id(id)), **more)


def job_by_key(call: Call, queue: str, key: str, **more: Any) -> Any:
    """Look up the newest job that was published to the queue with this key."""
    return _look_up(call, Wanted.read(None, queue, key), **more)


def _look_up(call: Call, wanted: Wanted, wait: float = 0.0, group: bytes | None = None) -> Any:
    name = group.decode() if group else None
    lookup, jobs = (call, wanted, name, True), call.broker.jobs
    if not wait:
        facts = call.run(jobs.look_up(*lookup))
    else:
        facts, refusal = call.run_waiting(partial(jobs.wait_for, *lookup), wait)
        if refusal and facts and not JobState(facts["state"]).is_final:
            raise refusal
    if facts is None:
        raise ApiError("unknown_job", "no group has or remembers that job")
    _reserve(call, [facts])
    return as_record(facts)


def _reserve(call: Call, jobs: list[Facts]) -> None:
    size = sum(len(it[name] or b"") for it in jobs for name in ("payload", "result"))
    if not call.line.reserve(size):
        raise ApiError("busy", "the memory for bodies is in use")


def cancel(call: Call, id: str, running: bool = False) -> Any:
    """Cancel a job that waits or is delayed. With `cancelled`, no group will hand it out again."""
    return {"cancelled": call.run(call.broker.jobs.cancel(call, Wanted(check_job_id(id)), running))}


def cancel_by_key(call: Call, queue: str, key: str, running: bool = False) -> Any:
    """Cancel the newest job that was published to the queue with this key."""
    wanted = Wanted.read(None, queue, key)
    return {"cancelled": call.run(call.broker.jobs.cancel(call, wanted, running))}


def retry(call: Call, id: str) -> Any:
    """Have a job run again now. The answer has the id of the job that will."""
    result = call.run(call.broker.jobs.retry(call, Wanted(check_job_id(id))))
    if result.status is not Status.ACCEPTED:
        raise ApiError.of_answer(result.status, result.count, result.why)
    return {"id": result.ids.hex()}


def batch(call: Call, batch: str) -> Any:
    """Count a batch's jobs."""
    if counts := call.run(call.broker.jobs.batch(call, check_batch(batch))):
        return counts
    raise ApiError("not_found", "that batch has had no job, or ended over a day ago")


def batch_jobs(call: Call, batch: str, cursor: int = 0) -> Any:
    """A page of a batch's jobs, in the order in which they were published.

    The last page has no `cursor`, but a `total`. If you have had fewer, some are not remembered.
    """
    page = call.run(call.broker.jobs.batch_jobs(call, check_batch(batch), cursor))
    _reserve(call, page["jobs"])
    return page | {"jobs": list(map(as_record, page["jobs"]))}


def cancel_batch(call: Call, batch: str, running: bool = False) -> Any:
    """Cancel a batch's jobs, and the steps that wait for it."""
    return {"cancelled": call.run(call.broker.jobs.cancel_batch(call, check_batch(batch), running))}


def purge(
    call: Call, pattern: bytes, group: bytes, queue: bytes = b"", partition: bytes = b""
) -> Any:
    """Drop the jobs that wait or are delayed."""
    found = call.engine.find_group((pattern, group))
    wanted = Filter(JobState.WAITING, queue, partition)
    total, cursor = call.run(groups.purge(call.engine, found, wanted, False, b""))
    while cursor:
        count, cursor = call.run(groups.purge(call.engine, found, wanted, False, cursor))
        total += count
    what = {"pattern": pattern, "group": group, "queue": queue, "partition": partition}
    call.act(partial(call.broker.audit.record, call, "purge", total, **what))
    return {"purged": total}


def group(call: Call, pattern: bytes, group: bytes) -> Any:
    """One group's exact counts, and its policy. Scale its workers by `waiting`."""
    return describe_group(call.engine.find_group((pattern, group)))


def declare_group(call: Call, pattern: bytes, group: bytes, body: dict[str, Any]) -> Any:
    """Make the group if it is missing, and set the values of its policy. Null is the default."""

    def declare() -> Verb[Any]:
        with recording_policy(call.engine, call.broker.audit, call, (pattern, group), body):
            declared = call.engine.declare(call.account, (pattern, group), body)
        yield from call.engine.journal.stored(Kept.SETTINGS)
        return describe_group(declared)

    return call.run(declare())
