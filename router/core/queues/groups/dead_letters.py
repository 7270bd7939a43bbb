"""The jobs of all groups whose state is dead, as a subscription that clients can join."""

import heapq
import logging
from collections.abc import Mapping

from router.core.counters import Discard
from router.core.queues.groups.backlog import Backlog, Commons
from router.core.queues.groups.group import Group
from router.core.queues.groups.lane import Lane
from router.core.queues.member import Ending, Lease, Member, Rights, Run
from router.core.queues.subscription import RUNS_PER_TASK, WEIGHT_BYTES, Context, Subscription
from router.core.scheduler import Verb, run
from router.store.reads import Page, Scan
from router.store.records import (
    DEAD,
    GONE,
    INLINE_BYTES,
    PLAIN_LETTERS,
    Job,
    Origin,
    charge,
    lane_of,
)
from router.wire.limits import MAX_WINDOW_BYTES
from router.wire.names import DEAD_LETTERS
from router.wire.vocabulary import Verdict

PLAIN_SHARE = 64  # the dead letters of plain subscriptions may take one part in this many
READ_BYTES = 128 * 1024


class DeadLetters(Subscription):
    """A letter's number is its turn. Only deleting a letter changes the store.

    So an Ack or a reject deletes it, and a Nack merely has it handed out again.
    """

    def __init__(self, context: Context, commons: Commons, groups: Mapping[int, Group]) -> None:
        super().__init__(context, PLAIN_LETTERS, DEAD_LETTERS)
        self._commons, self._journal, self._groups = commons, commons.journal, groups
        self.plain = Backlog(commons, PLAIN_LETTERS)
        self.plain_limit = commons.journal.room.limit // PLAIN_SHARE
        self._feeds: dict[str, tuple[Lane, Rights]] = {}  # by account. Each sees other letters
        self.holders: dict[int, Member] = {}
        self._delayed: dict[int, Lease] = {}
        self._delays: list[tuple[float, int]] = []  # a heap: when each of those is to go back
        self._is_stopped = False
        self._unlogged, self._logged_at = 0, -1.0

    def __len__(self) -> int:
        return max(0, self._journal.room.dead)

    def size(self) -> int:
        return self._journal.room.dead_size

    def in_flight(self) -> int:
        return len(self.holders) + len(self._delayed)

    def backlog_of(self, letter: Job) -> Backlog:
        """A letter may outlast its group. That then has a backlog only while a letter changes."""
        if group := self._groups.get(letter.group):
            return group.backlog
        if letter.group == PLAIN_LETTERS:
            return self.plain
        backlog = self._journal.dirty.get(letter.group)
        if not isinstance(backlog, Backlog):
            backlog = Backlog(self._commons, letter.group)
            backlog.is_deleted = True
        return backlog

    def add_from_plain(self, origin: Subscription, run: Run, reason: bytes) -> None:
        (queue, id, published_at, has_headers), journal = run.envelope, self._journal
        message, size = bytes(run.payloads), charge(len(run.payloads), queue)
        if size > min(self.plain_limit - self.plain.size, journal.room.free()):
            return self._overflow(origin.pattern)
        turn = journal.take_numbers()
        job = Job(
            PLAIN_LETTERS, turn.to_bytes(16), turn, turn, DEAD, queue, published_at, size, message
        )
        job.has_headers, job.attempt, job.reason = has_headers, run.attempt, reason
        job.ended_at = self._scheduler.wall
        job.origin = Origin(origin.id, origin.pattern, b"", id.to_bytes(16))
        if len(message) > INLINE_BYTES:
            job.body, job.message = journal.add_body(turn, message), b""
        self.plain.add([job])
        return journal.add_operation(lambda ok: None if ok else self._overflow(origin.pattern))

    def note_deaths(self, letters: list[Job]) -> None:
        for lane, _ in self._feeds.values():
            lane.rewind(letters[0])
        self.wake()

    def scan(self, after: int, size: int, with_bodies: bool = True) -> Verb[Page]:
        """Any letter whose body is damaged is set aside."""
        scan = Scan(None, lane_of(DEAD), (0, after), size)
        page, sound = (yield from self._journal.scan(scan, with_bodies)), []
        for letter in page.jobs:
            backlog = self.backlog_of(letter)
            if not with_bodies or letter.message or not letter.body:
                sound += [letter] * (letter.id not in backlog.replaced)
            elif letter.id not in backlog.changed and self.is_free(letter):
                backlog.set_aside(letter)
        return page._replace(jobs=sound)

    def is_free(self, letter: Job) -> bool:
        return letter.turn not in self.holders

    def take_back(self, letter: Job) -> None:
        """Wherever it is. It is about to be deleted or requeued."""
        if member := self.holders.get(letter.turn):
            self._counters.in_flight -= self._end_lease(member, letter.turn).weight
        elif lease := self._delayed.pop(letter.turn, None):
            self._counters.in_flight -= lease.weight
        for lane, _ in self._feeds.values():
            lane.remove(letter)

    def discard(self, letter: Job) -> None:
        self.take_back(letter)
        self.backlog_of(letter).end([letter], GONE)
        self.acked += 1  # the server's counters have each of these as dead already
        self._counters.discards[Discard.DEAD_LETTER_DELETED] += 1

    def start_over(self) -> None:
        """Each member's account may have other rights by now."""
        for account in (member.client.account for member in self.members):
            self._feeds[account.name] = (lane := self._feeds[account.name][0]), account
            lane.start_over(0)
        self.wake()

    def stop(self) -> None:
        self._is_stopped = True

    def join(self, member: Member) -> None:
        super().join(member)
        if (account := member.client.account).name not in self._feeds:
            self._feeds[account.name] = (lane := Lane(lane_of(DEAD), self._commons.heads)), account
            lane.start_over(0)

    def leave(self, member: Member, ending: Ending) -> None:
        super().leave(member, ending)
        for number in list(member.unacked):
            self.settle(member, number, Verdict.RELEASE)
        name = member.client.account.name
        if not any(each.client.account.name == name for each in self.members):
            self._feeds.pop(name)[0].evict()

    def ack(self, member: Member, numbers: range) -> None:
        for number in filter(member.unacked.__contains__, numbers):
            self.discard(member.unacked[number].job)
        self._journal.want()

    def settle(
        self, member: Member, number: int, verdict: Verdict, delay: float = 0, reason: bytes = b""
    ) -> None:
        if verdict is Verdict.REJECT:
            self.ack(member, range(number, number + 1))
        elif number in member.unacked:
            self._delayed[number] = self._end_lease(member, number)
            heapq.heappush(self._delays, (self._scheduler.now + delay, number))
            self.tick()

    def tick(self) -> None:
        now = self._scheduler.now
        while self._delays and self._delays[0][0] <= now:
            if lease := self._delayed.pop(heapq.heappop(self._delays)[1], None):
                self._counters.in_flight -= lease.weight
                for lane, rights in self._feeds.values():
                    if may_see(rights, lease.job):
                        lane.put_back(lease.job)
        if self._unlogged and now - self._logged_at >= 1:
            line = f"the dead letters of plain subscriptions are full; discarded {self._unlogged:,}"
            self._counters.log(logging.WARNING, line)
            self._unlogged, self._logged_at = 0, now

    def _may_have_more(self) -> bool:
        lanes = (lane for lane, _ in self._feeds.values())
        return not self._is_stopped and any(lane.head or lane.unread for lane in lanes)

    def _serve(self, member: Member, share: int) -> int:
        (lane, rights), given = self._feeds[member.client.account.name], 0
        while (
            lane.head and given < min(share, RUNS_PER_TASK) and self._has_room(member, lane.head[0])
        ):
            letter = lane.head[0]
            if not member.consumer.take_jobs([letter]):
                break
            self.take_back(letter)
            size, deadline = len(letter.message), self._scheduler.now + member.retry_timeout
            lease = member.unacked[letter.turn] = Lease(
                letter, deadline, size, 1 + size // WEIGHT_BYTES
            )
            self.holders[letter.turn], given = member, given + 1
            member.unacked_bytes += size
            self._counters.in_flight += lease.weight
        if len(member.unacked) < member.window and member.consumer.room():
            self._idle[member] = None
            if lane.unread and not (lane.head or lane.is_reading):
                run(self._read(lane, rights))
        return given

    def _has_room(self, member: Member, letter: Job) -> bool:
        held = member.unacked_bytes
        fits = not held or held + len(letter.message) <= MAX_WINDOW_BYTES
        return len(member.unacked) < member.window and fits and bool(self._may_send())

    def _read(self, lane: Lane, rights: Rights) -> Verb[None]:
        lane.is_reading, cursor = True, lane.cursor
        page = yield from self.scan(cursor[1], READ_BYTES)
        lane.is_reading = False
        if lane.cursor == cursor and self._feeds.get(rights.name) == (lane, rights):
            letters = [
                letter
                for letter in page.jobs
                if self.is_free(letter)
                and letter.turn not in self._delayed
                and letter.id not in self.backlog_of(letter).changed
                and may_see(rights, letter)
            ]
            lane.load(letters, page)
        self.wake()

    def _end_lease(self, member: Member, number: int) -> Lease:
        del self.holders[number]
        lease = member.remove(number)
        self.offer(member)
        return lease

    def _overflow(self, pattern: bytes) -> None:
        self._counters.discard(Discard.DEAD_LETTERS_FULL, 1, self._scheduler.now, pattern)
        self._unlogged += 1


def origin_of(letter: Job) -> Origin:
    assert letter.origin is not None
    return letter.origin


def may_see(rights: Rights, letter: Job) -> bool:
    return rights.may_use(origin_of(letter).pattern, origin_of(letter).group)
