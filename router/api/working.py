"""Taking jobs, and settling them by their leases."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from router.api.call import ApiError, Call
from router.core.queues.consumer import Run
from router.core.queues.lending import Ack, Act, Hold, Loan, Taken
from router.core.queues.member import Member
from router.core.queues.membership import Terms
from router.core.queues.stored.group import Group
from router.wire.errors import Refusal
from router.wire.headers import read_headers, unpack_message
from router.wire.records import as_record
from router.wire.text import cut_text


def take(call: Call, body: dict[str, Any]) -> Any:
    """Take a group's next jobs. Each is yours until its lease runs out, even through a restart."""
    terms = Terms(body["pattern"], body["group"], body.get("count", 1), body["retry_timeout"], {})
    transactions = call.engine.transactions
    if transactions.obstacle:
        raise ApiError("busy", transactions.obstacle)
    wait, refusal = body.get("wait", 0), None
    with ExitStack() as stack:
        try:
            if wait:
                stack.enter_context(call.waiting(lambda: call.start(lambda _: waiting.end())))
        except Refusal as error:  # it may yet have the jobs that are ready
            wait, refusal = 0, error
        waiting, outcome = call.start(
            partial(call.engine.take, call, terms, wait, call.line.reserve)
        )
        taken: Taken = outcome.get()
    if refusal and not taken:
        raise refusal

    def give_back() -> None:
        for _, loan in taken:
            call.start(partial(call.engine.settle_loan, call, loan, Group.release))

    if taken and (waiting.has_failed or call.line.is_gone()):
        give_back()
        raise ApiError("busy", transactions.obstacle or "the jobs were given back")
    call.line.if_unsent(give_back)
    return {"jobs": [_describe(job) | {"lease": str(loan)} for job, loan in taken]}


def ack(call: Call, lease: Loan, body: bytes) -> None:
    """The job is done, and the body is its result. It may be late, but follow no other verdict."""
    _settle(call, lease, Ack(body))


def nack(call: Call, lease: Loan, delay: float | None = None, reason: str = "nacked") -> None:
    """The attempt has failed, which uses up a retry. `delay` overrides the group's backoff."""

    def act(group: Group, member: Member, number: int) -> None:
        backoff = group.policy.delay_after(group.leases.by_number[number].attempt)
        group.nack(member, number, backoff if delay is None else delay, cut_text(reason))

    _settle(call, lease, act)


def release(call: Call, lease: Loan, delay: float = 0.0) -> None:
    """Give the job back. That uses up nothing."""
    _settle(call, lease, partial(Group.release, delay=delay))


def reject(call: Call, lease: Loan, reason: str = "rejected") -> None:
    """Make the job a dead letter at once."""
    _settle(call, lease, partial(Group.reject, reason=cut_text(reason)))


def hold(call: Call, lease: Loan, progress: str | None = None) -> None:
    """Start the lease's time again."""
    _settle(call, lease, Hold(None if progress is None else cut_text(progress)))


def _settle(call: Call, loan: Loan, act: Ack | Hold | Act) -> None:
    if not call.ask(partial(call.engine.settle_loan, call, loan, act)):
        why = "the job is no longer yours: the lease has had its verdict, or its time ran out"
        raise ApiError("not_held", why)


def _describe(job: Run) -> dict[str, Any]:
    queue, id, published_at, priority, has_headers = job.envelope
    headers, payload = unpack_message(memoryview(job.payloads), has_headers)
    return as_record(
        {
            "id": f"{id:032x}",
            "queue": queue,
            "attempt": job.attempt,
            "priority": priority,
            "published_at": published_at,
            "key": b"".join(job.keys) or None,
            "partition": job.partition or None,
            "headers": read_headers(headers),
            "payload": payload,
        }
    )
