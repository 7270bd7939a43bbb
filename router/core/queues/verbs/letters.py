"""Listing, requeueing and deleting dead letters."""

from copy import copy
from typing import NamedTuple, cast

from msgspec import Struct

from router.core.queues.engine import Engine
from router.core.queues.groups.dead_letters import may_see, origin_of
from router.core.queues.groups.group import Group
from router.core.queues.member import Member, Rights
from router.core.queues.memory.plain import Plain
from router.core.queues.messages import Envelope, Grants, Messages, Publish, Result
from router.core.queues.routes import Route
from router.core.scheduler import Alarm, Verb
from router.store.records import BEHIND, GONE, NEW, Job, Kept
from router.wire.errors import Code, Refusal
from router.wire.text import searchable
from router.wire.vocabulary import Status, Sweep

LISTED_BYTES, SWEPT_BYTES = 48 * 1024, 256 * 1024  # in one step


class LetterFilter(NamedTuple):
    """An empty field matches any letter."""

    pattern: bytes
    group: bytes
    queue: bytes
    id: bytes
    reason: str  # a part of it, as `searchable` gives it
    rights: Rights

    def matches(self, letter: Job) -> bool:
        origin = origin_of(letter)
        its = origin.pattern, origin.group, letter.queue, origin.message_id or letter.id
        is_wanted = all(each in (b"", found) for each, found in zip(self, its, strict=False))
        if self.reason and self.reason not in searchable(letter.reason.decode(errors="replace")):
            return False
        return is_wanted and may_see(self.rights, letter)


class SweepStep(Struct):
    """What one step of a sweep has done."""

    left: range  # the numbers that the next step is to go through
    done: int = 0
    homeless: int = 0  # letters that stayed, since their subscription is gone
    is_full: bool = False  # it stopped at a letter whose subscription has no room
    listed: list[Job] = []


def sweep(
    engine: Engine, action: Sweep, wanted: LetterFilter, numbers: range, limit: int
) -> Verb[SweepStep]:
    """Do one step of `action`, on the letters that no member holds. Listing shows those too.

    The first step gives `range(0)`, which stands for all that are there now. So a letter that is
    requeued and dies again is not met twice.
    """
    letters, journal = engine.dead_letters, engine.journal
    if not (len(letters) or letters.plain.uncommitted):
        return SweepStep(range(0))
    end = min(numbers.stop or 2**62, journal.next_number)
    size = LISTED_BYTES if action is Sweep.LIST else SWEPT_BYTES
    with_bodies = action in (Sweep.LIST, Sweep.REQUEUE)
    page = yield from letters.scan(min(numbers.start, end) - 1, size, with_bodies)
    swept = SweepStep(range(min(end, page.end[1] + 1) if page.unread else end, end))
    moved: list[Job] = []
    for letter in page.jobs:
        if letter.turn >= end or swept.done == limit:
            swept.left = range(min(end, letter.turn), end)
            break
        if not (wanted.matches(letter) and (action is Sweep.LIST or letters.is_free(letter))):
            continue
        status, turn = Status.ACCEPTED, letter.turn
        if action is Sweep.LIST:
            swept.listed.append(letter)
        elif action is Sweep.PURGE:
            letters.discard(letter)
        elif action is Sweep.REQUEUE:
            status = send_home(engine, letter, frozenset(), moved).status
        if status is Status.BUSY:
            swept.left, swept.is_full = range(turn, end), True
            break
        swept.done += status is Status.ACCEPTED
        swept.homeless += status is not Status.ACCEPTED
    if not (yield from _finish_moves(engine, moved)):
        swept.left = range(moved[0].turn, end)
        swept.done = swept.done - len(moved)
        swept.is_full = True
    if swept.done and action in (Sweep.REQUEUE, Sweep.PURGE):
        yield from journal.stored(Kept.ALL if action is Sweep.REQUEUE else Kept.ENDINGS)
    elif swept.is_full:  # the caller will ask again, and should not do so at once
        yield from Alarm(engine.scheduler).sleep(0.1)
    return swept


def requeue(engine: Engine, member: Member | None, number: int, grants: Grants) -> Verb[Result]:
    """Return a letter that `member` holds to the subscription that it died in."""
    if member is None or engine.dead_letters.holders.get(number) is not member:
        raise Refusal(Code.NOT_HELD, f"this connection does not hold dead letter {number}")
    moved: list[Job] = []
    result = send_home(engine, member.unacked[number].job, grants, moved)
    if not (yield from _finish_moves(engine, moved)):
        return engine.publishing.admission.blocked()
    if result.status is Status.ACCEPTED:
        yield from engine.journal.stored()
    return result


def send_home(engine: Engine, letter: Job, grants: Grants, moved: list[Job]) -> Result:
    """A group that was made again will do. A letter that goes to such a one is added to `moved`."""
    origin, letters, admission = origin_of(letter), engine.dead_letters, engine.publishing.admission
    namesake = engine.groups.get((origin.pattern, origin.group))
    if (home := namesake or engine.subscriptions.get(origin.subscription)) is None:
        return admission.unavailable("it is gone")
    request = Publish(
        letter.queue, (len(letter.message),), memoryview(letter.message), grants=grants
    )
    route = (
        Route((home,), (), ()) if isinstance(home, Group) else Route((), (cast(Plain, home),), ())
    )
    try:  # in its own group, it has its room already
        if home.id == letter.group:
            room: int | Result | None = admission.refuse_commit()
        else:
            room = admission.admit(request, request.lengths, route)
    except Refusal as refusal:
        return Result.refused(refusal)
    if isinstance(room, Result):
        return room
    letters.take_back(letter)
    engine.counters.accepted += 1
    engine.counters.published += 1
    if not isinstance(home, Group):
        envelope = Envelope(
            letter.queue, int.from_bytes(origin.message_id), letter.published_at, letter.has_headers
        )
        cast(Plain, home).append(Messages(envelope, request.lengths, letter.message))
        letters.backlog_of(letter).end([letter], GONE)
    elif home.id == letter.group:
        home.backlog.move(_renew(engine, letter), BEHIND if letter.partition else NEW)
        home.backlog.published += 1
        engine.counters.copies += 1
    else:
        job = _renew(engine, copy(letter))
        job.group, job.turn, job.state = home.id, job.number, BEHIND if job.partition else NEW
        home.backlog.add([job])
        letters.backlog_of(letter).replace(letter)
        moved.append(letter)
        return Result(Status.ACCEPTED, 1)
    letters.acked += 1
    return Result(Status.ACCEPTED, 1)


def _renew(engine: Engine, job: Job) -> Job:
    job.number = engine.journal.take_numbers()
    job.attempt = 1
    job.origin = None
    job.failed_by = job.expires_at = job.started_at = 0
    job.lapsed = ()
    job.message = b"" if job.body else job.message
    return job


def _finish_moves(engine: Engine, letters: list[Job]) -> Verb[bool]:
    """Each leaves one group and joins another in one commit. Return whether that was made."""
    if letters and not (yield from engine.journal.tried()):
        engine.counters.accepted -= len(letters)
        engine.counters.published -= len(letters)
        return False
    for letter in letters:
        engine.dead_letters.backlog_of(letter).end([letter], GONE)
    engine.dead_letters.acked += len(letters)
    return True
