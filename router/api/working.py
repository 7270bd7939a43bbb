"""Taking jobs, and settling them by their leases."""

import re
from functools import partial
from typing import Any

from router.api.call import ApiError, Call
from router.core.queues.engine import Terms
from router.core.queues.verbs import lending
from router.core.queues.verbs.lending import Ticket
from router.core.scheduler import Verb, run
from router.store.records import Job
from router.wire.errors import BadValue
from router.wire.headers import read_headers, unpack_message
from router.wire.text import as_record, cut_text, cut_traceback
from router.wire.vocabulary import Verdict

_PARAMETERS = re.compile(rb'\s*({\s*"(delay|reason)"|(delay|reason)=)')


def take(call: Call, body: dict[str, Any]) -> Any:
    """Take a group's next jobs. Each is yours until its lease runs out, even through a restart."""
    terms = Terms(body["pattern"], body["group"], body.get("count") or 1, body["retry_timeout"], {})
    if error := call.engine.journal.error:
        raise ApiError("busy", error)
    begin = partial(lending.take, call.engine, call, terms, call.line.reserve)
    taken, refusal = call.run_waiting(begin, body.get("wait") or 0)
    if taken is None:
        raise ApiError("busy", call.engine.journal.error or "the jobs were given back")
    if refusal and not taken:
        raise refusal

    def give_back() -> None:
        for _, ticket in taken:
            call.act(partial(run, lending.settle(call.engine, ticket, Verdict.RELEASE)))

    if taken and call.line.is_gone():
        give_back()
        raise ApiError("busy", "the jobs were given back")
    call.line.if_unsent(give_back)
    return {"jobs": [_describe(job) | {"lease": str(ticket)} for job, ticket in taken]}


def ack(call: Call, lease: Ticket, body: bytes) -> None:
    """The job is done, and the body is its result. It may be late, but follow no other verdict."""
    _settle(call, lending.ack(call.engine, call, lease, body))


def nack(
    call: Call, lease: Ticket, body: bytes = b"", delay: float | None = None, reason: str = "nacked"
) -> None:
    """The attempt has failed, which uses up a retry. The body is its traceback, if any.

    `delay` overrides the group's backoff.
    """
    verdict = Verdict.FAIL if delay is None else Verdict.NACK
    _settle(call, lending.settle(call.engine, lease, verdict, delay or 0, *_why(reason, body)))


def release(call: Call, lease: Ticket, delay: float = 0.0) -> None:
    """Give the job back. That uses up nothing."""
    _settle(call, lending.settle(call.engine, lease, Verdict.RELEASE, delay))


def reject(call: Call, lease: Ticket, body: bytes = b"", reason: str = "rejected") -> None:
    """Make the job a dead letter at once. The body is its traceback, if any."""
    _settle(call, lending.settle(call.engine, lease, Verdict.REJECT, 0, *_why(reason, body)))


def hold(call: Call, lease: Ticket, progress: str | None = None) -> None:
    """Start the lease's time again. 409 with the code `cancelled` tells you to stop."""
    _settle(
        call, lending.hold(call.engine, lease, None if progress is None else cut_text(progress))
    )


def _why(reason: str, traceback: bytes) -> tuple[bytes, bytes]:
    """Some clients send an empty object where there is no body."""
    if _PARAMETERS.match(traceback):
        raise BadValue("the body is for a traceback: give `delay` and `reason` in the query")
    text = "" if traceback.strip() == b"{}" else traceback.decode(errors="replace")
    return cut_text(reason), cut_traceback(text)


def _settle(call: Call, verb: Verb[bool]) -> None:
    if not call.run(verb):
        why = "the job is no longer yours: the lease has had its verdict, or its time ran out"
        raise ApiError("not_held", why)


def _describe(job: Job) -> dict[str, Any]:
    headers, payload = unpack_message(memoryview(job.message), job.has_headers)
    return as_record(
        {
            "id": job.id.hex(),
            "queue": job.queue,
            "attempt": job.attempt,
            "priority": job.priority,
            "published_at": job.published_at,
            "key": job.key or None,
            "partition": job.partition or None,
            "headers": read_headers(headers),
            "payload": payload,
        }
    )
