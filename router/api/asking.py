"""Looking up and cancelling a job, and a group's counts and policy."""

from functools import partial
from typing import Any

from router.api.call import ApiError, Call
from router.core.protocol.access import recording_policy
from router.core.queues.verbs.groups import describe_group
from router.core.scheduler import Verb
from router.store.records import Kept
from router.wire.names import Wanted, check_job_id
from router.wire.text import as_record
from router.wire.vocabulary import JobState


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
    if not call.line.reserve(len(facts["payload"] or facts["result"] or b"")):
        raise ApiError("busy", "the memory for bodies is in use")
    return as_record(facts)


def cancel(call: Call, id: str) -> Any:
    """Cancel a job that waits or is delayed. With `cancelled`, no group will hand it out again."""
    return {"cancelled": call.run(call.broker.jobs.cancel(call, Wanted(check_job_id(id))))}


def cancel_by_key(call: Call, queue: str, key: str) -> Any:
    """Cancel the newest job that was published to the queue with this key."""
    wanted = Wanted.read(None, queue, key)
    return {"cancelled": call.run(call.broker.jobs.cancel(call, wanted))}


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
