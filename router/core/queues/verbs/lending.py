"""Jobs for callers that keep no connection, such as those over HTTP.

Such a job is in flight with no member. Its state is LENT, and its deadline is stored, so it stays
its worker's through a restart.
"""

import re
from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple, Self

from router.core.queues.engine import Engine, Terms
from router.core.queues.groups.backlog import BY_REQUEST
from router.core.queues.groups.group import Group
from router.core.queues.member import Ending, Program, Receiver
from router.core.queues.verbs import settling
from router.core.scheduler import Alarm, Verb
from router.store.records import DEAD, LENT, Job, Kept
from router.wire.bundles import fitting
from router.wire.errors import BadValue, Code, Refusal
from router.wire.limits import MAX_NUMBER, MAX_SECONDS
from router.wire.vocabulary import Verdict

TAKE_BYTES = 2**20  # in one take, or else just one job

_TICKET = re.compile("-".join(["([0-9a-f]{1,16})"] * 4))


class Ticket(NamedTuple):
    """What a worker is given to settle a loan by."""

    identity: int
    number: int
    secret: int
    timeout_ms: int

    @classmethod
    def read(cls, text: str) -> Self:
        if match := _TICKET.fullmatch(text.strip().lower()):
            ticket = cls._make(int(part, 16) for part in match.groups())
            if ticket.number <= MAX_NUMBER and 0 < ticket.timeout_ms <= MAX_SECONDS * 1000:
                return ticket
        raise BadValue(f"{text!r:.80} is not a lease that a take has given")

    def __str__(self) -> str:
        return "-".join(f"{part:x}" for part in self)


class Taker(Receiver):
    """A member for as long as it waits. The first jobs that it is handed end that."""

    def __init__(self, client: Program, alarm: Alarm, reserve: Callable[[int], bool]) -> None:
        super().__init__(client, 0)
        self._alarm, self._reserve, self._size = alarm, reserve, 0
        self.jobs: list[Job] = []

    def room(self) -> int:
        return max(0, TAKE_BYTES - self._size)

    def take_jobs(self, jobs: Sequence[Job]) -> int:
        sizes = [len(job.message) for job in jobs]
        count = fitting(sizes, self.room(), 0) or int(not self.jobs)
        if not (count and self._reserve(sum(sizes[:count]))):
            return 0
        self._size += sum(sizes[:count])
        self.jobs += map(copy, jobs[:count])
        self._alarm.ring()
        return count

    def dismiss(self) -> None:
        self._alarm.ring()


def take(
    engine: Engine,
    client: Program,
    terms: Terms,
    reserve: Callable[[int], bool],
    alarm: Alarm,
    wait: float,
) -> Verb[list[tuple[Job, Ticket]] | None]:
    """Return the jobs once their loans are stored, or None if the store could not take those.

    It never makes a group. `reserve` is asked for the jobs' memory, and `alarm` ends the wait.
    """
    group, taker = engine.find_group((terms.pattern, terms.group)), Taker(client, alarm, reserve)
    member = engine.attach(taker, terms).member
    group.resize(member, terms.window)
    yield from alarm.sleep(wait)
    while not alarm.has_rung and group.is_fetching():
        yield from engine.journal.ask(lambda _: None)
    if group.closed:
        return []
    timeout = member.retry_timeout
    wanted = {n for n, it in member.unacked.items() if it.job.state < DEAD and not it.job.stopped}
    taken = [job for job in taker.jobs if job.number in wanted]
    for job in taken:
        group.lend(job.number, member.id, timeout)
    group.note_take()
    engine.detach(group, member, Ending.CLEAN)
    tickets = [Ticket(group.id, job.number, member.id, round(timeout * 1000)) for job in taken]
    if taken and not (yield from engine.journal.tried()):
        for ticket in tickets:
            _judge(group, ticket, Verdict.RELEASE, 0, b"", b"")
        return None
    return list(zip(taken, tickets, strict=True))


# Each of the rest returns whether it counts, once that is stored. Only a loan's first verdict does.


def ack(engine: Engine, client: Program, ticket: Ticket, result: bytes) -> Verb[bool]:
    """It may be late. So that it can be repeated, one for a job that is done or unknown counts."""
    if group := engine.groups_by_id.get(ticket.identity):
        if _lent(group, ticket):
            group.ack_own([ticket.number], client, result)
        else:
            for job in (yield from settling.find(group, [ticket.number])):
                if ticket.secret not in job.lapsed:
                    return False
                settling.ack(engine, group, job, client.label, result)
        group.note_take()
        yield from engine.journal.stored(Kept.ENDINGS)
    return True


def settle(
    engine: Engine,
    ticket: Ticket,
    verdict: Verdict,
    delay: float = 0,
    reason: bytes = b"",
    traceback: bytes = b"",
) -> Verb[bool]:
    if (group := engine.groups_by_id.get(ticket.identity)) is None:
        return False
    group.note_take()
    if not (counts := _judge(group, ticket, verdict, delay, reason, traceback)):
        for job in (yield from settling.find(group, [ticket.number])):
            if ticket.secret in job.lapsed and job.state <= DEAD:  # so no Ack may follow it
                job.lapsed = tuple(each for each in job.lapsed if each != ticket.secret)
                if job.state == DEAD:
                    engine.dead_letters.take_back(job)
                elif not group.lease_of(job.number):
                    group.backlog.pull(job)
                group.backlog.note_change(job)
    yield from engine.journal.stored()
    return counts


def hold(engine: Engine, ticket: Ticket, progress: bytes | None) -> Verb[bool]:
    """Raises Refusal if the worker is to stop."""
    group = engine.groups_by_id.get(ticket.identity)
    if not (group and (job := _lent(group, ticket))):
        return False
    if job.state != LENT:
        return _judge(group, ticket, Verdict.RELEASE, 0, b"", b"")
    if job.stopped == BY_REQUEST:
        raise Refusal(Code.CANCELLED, "the job has been cancelled: stop, and release it")
    group.lend(ticket.number, ticket.secret, ticket.timeout_ms / 1000, progress)
    yield from engine.journal.stored()
    return True


def _lent(group: Group, ticket: Ticket) -> Job | None:
    lease = group.lease_of(ticket.number)
    return (
        lease.job if lease and lease.job.loan and lease.job.loan.secret == ticket.secret else None
    )


def _judge(
    group: Group, ticket: Ticket, verdict: Verdict, delay: float, reason: bytes, traceback: bytes
) -> bool:
    """It does not count if a late Ack has made the job done, but it frees the job's places."""
    counts = bool((job := _lent(group, ticket)) and job.state == LENT)
    if job:
        member = group.backlog.holders[ticket.number]
        group.settle(member, ticket.number, verdict, delay, reason, traceback)
    return counts
