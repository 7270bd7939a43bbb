"""Looking up and cancelling a job, and a group's counts and policy."""

from functools import partial
from typing import Any

from router.api.call import ApiError, Call
from router.core.protocol.policies import recording_policy
from router.core.queues.places import Place
from router.wire.errors import BadValue
from router.wire.names import Wanted, check_job_id
from router.wire.policy import check_changes
from router.wire.records import as_record
from router.wire.vocabulary import JobState


def job(call: Call, id: str, **more: Any) -> Any:
    """Look up a job. With `wait`, it answers as soon as the job is done, dead or cancelled."""
    return _look_up(call, Wanted(check_job_id(id)), **more)


def job_by_key(call: Call, queue: str, key: str, **more: Any) -> Any:
    """Look up the newest job that was published to the queue with this key."""
    return _look_up(call, Wanted.read(None, queue, key), **more)


def _look_up(call: Call, wanted: Wanted, wait: float = 0.0, group: bytes | None = None) -> Any:
    name = group.decode() if group else None
    look = partial(call.broker.jobs.look_up, call, wanted, name, 0.0, True)
    if (facts := call.ask(look)) and wait and not JobState(facts["state"]).is_final:
        names = facts["pattern"], facts["group"] or name
        del facts  # whose payload is not counted yet
        _await_end(call, wanted, names, wait)
        facts = call.ask(look)
    if facts is None:
        raise ApiError("unknown_job", "no group has or remembers that job")
    if not call.line.reserve(len(facts["payload"] or facts["result"] or b"")):
        raise ApiError("busy", "the memory for bodies is in use")
    return as_record(facts)


def _await_end(call: Call, wanted: Wanted, names: tuple[Any, Any], wait: float) -> None:
    """`names` are the pattern and the group that have answered, as far as the caller is told."""

    def choose(places: list[Place]) -> list[Place]:
        return [
            each
            for each in places
            if names[0] in (None, each.group.pattern.decode())
            and names[1] in (None, each.group.name.decode())
        ]

    with call.waiting(lambda: call.start(lambda _: withdraw())):
        withdraw, outcome = call.start(partial(call.engine.look_up, wanted, choose, wait, False))
        outcome.get()


def cancel(call: Call, id: str) -> Any:
    """Cancel a job that waits or is delayed. With `cancelled`, no group will hand it out again."""
    return {"cancelled": call.ask(partial(call.broker.jobs.cancel, call, Wanted(check_job_id(id))))}


def cancel_by_key(call: Call, queue: str, key: str) -> Any:
    """Cancel the newest job that was published to the queue with this key."""
    wanted = Wanted.read(None, queue, key)
    return {"cancelled": call.ask(partial(call.broker.jobs.cancel, call, wanted))}


def group(call: Call, pattern: bytes, group: bytes) -> Any:
    """One group's exact counts, and its policy. Scale its workers by `waiting`."""
    return call.engine.describe_group((pattern, group))


def declare_group(call: Call, pattern: bytes, group: bytes, body: dict[str, Any]) -> Any:
    """Make the group if it is missing, and set the values of its policy. Null is the default."""

    def begin(then: Any) -> None:
        with recording_policy(call.engine, call.broker.audit, call, pattern, group, body):
            call.engine.declare_group((pattern, group), body, then)

    try:
        check_changes(body)
    except TypeError as error:
        raise BadValue(str(error)) from None
    call.ask(begin)
    return call.engine.describe_group((pattern, group))
