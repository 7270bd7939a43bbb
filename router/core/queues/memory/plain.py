"""The subscription of one client, which ends with its connection."""

import heapq
from bisect import insort
from collections.abc import Sequence
from itertools import groupby
from typing import cast

from router.core.counters import Discard
from router.core.queues.groups.dead_letters import DeadLetters
from router.core.queues.member import Lease, Member, Run
from router.core.queues.memory.backlog import PageRun, Pool
from router.core.queues.memory.paged import PagedSubscription
from router.core.queues.messages import Messages
from router.core.queues.subscription import Context, Demand
from router.core.region import PAGE_BYTES
from router.core.trim import trim
from router.store.records import Job
from router.wire.limits import MAX_PAYLOAD
from router.wire.vocabulary import Verdict

MAX_PENDING_RETRIES = 128  # with this many waiting to go out again, nothing new is handed out


class Plain(PagedSubscription):
    """Its window slides: it starts at the oldest unsettled message.

    A message that has left the backlog is `unacked` until it is settled. Meanwhile it is in one of
    three places: with the member, among the `redeliveries`, or among the `delays`.
    """

    def __init__(
        self, context: Context, pool: Pool, id: int, pattern: bytes, dead_letters: DeadLetters
    ) -> None:
        super().__init__(context, pool, id, pattern)
        self._dead_letters = dead_letters
        self.unacked: dict[int, PageRun] = {}  # by number, oldest first
        self.redeliveries: list[int] = []  # sorted
        self.delays: list[tuple[float, int]] = []  # a heap of (due, number)

    def __len__(self) -> int:
        return self.backlog.waiting + len(self.unacked)

    def room(self, demand: Demand, granted: bool = False) -> int:
        held, free = self.backlog.held, self._pool.shared_free
        if demand.large and not self._memory.may_hold(demand.large, self.backlog.large_bytes):
            return 0
        if not held or (free >= demand.others and (held < free or granted)):
            return PAGE_BYTES + demand.large
        room = 0 if demand.groups else self.backlog.tail_room()
        return room + demand.large if room >= 2 else 0

    def prepare(self, parts: list[Messages]) -> None:
        """Other publishes may fill its last page before the commit is made, so it reserves one."""
        self.backlog.reserve_page()
        if len(parts[0].payloads) > MAX_PAYLOAD:
            self._memory.hold(parts[0].payloads)

    def commit(self, parts: list[Messages], is_committed: bool) -> None:
        self.backlog.release_page()  # which frees just the room that they need
        if len(parts[0].payloads) > MAX_PAYLOAD:
            self._memory.release(parts[0].payloads)
        super().commit(parts, is_committed)

    def close(self, reason: Discard) -> None:
        super().close(reason)
        self._counters.in_flight -= len(self.unacked)
        self.unacked, self.redeliveries, self.delays = {}, [], []

    def ack(self, member: Member, numbers: range) -> None:
        if acked := list(filter(member.unacked.__contains__, numbers)):
            member.remove_all(acked)
            self._count_acks(len(acked))
            self._settle(acked)
            self.offer(member)

    def settle(
        self, member: Member, number: int, verdict: Verdict, delay: float = 0, reason: bytes = b""
    ) -> None:
        if number not in member.unacked:
            return
        member.remove(number)
        run = self.unacked[number].only(number)
        if verdict is Verdict.RELEASE:
            self._put_back(run, 0)
        elif verdict is Verdict.REJECT or run.attempt > self._default_policy.retries:
            self._count_death()
            self._dead_letters.add_from_plain(self, run.run(), reason)
            self._settle([number])
        else:
            self._count_retry()
            self._put_back(run._replace(attempt=run.attempt + 1), delay)
        self.offer(member)

    def in_flight(self) -> int:
        return len(self.unacked) - len(self.redeliveries) - len(self.delays)

    def delayed(self) -> int:
        return len(self.delays)

    def is_failing(self) -> bool:
        return len(self.redeliveries) + len(self.delays) >= MAX_PENDING_RETRIES

    def oldest_age(self) -> float | None:
        if oldest := next(iter(self.unacked.values()), None):
            return max(0, self._scheduler.wall - oldest.envelope.published_at)
        return super().oldest_age()

    def _tick(self) -> None:
        while self.delays and self.delays[0][0] <= self._scheduler.now:
            insort(self.redeliveries, heapq.heappop(self.delays)[1])
        super()._tick()

    def _may_have_more(self) -> bool:
        return bool(self.backlog.waiting or self.redeliveries)

    def _peek(self, member: Member, most: int, room: int) -> Run | None:
        if self.redeliveries:
            return self.unacked[self.redeliveries[0]].run()
        oldest = next(iter(self.unacked), self.backlog.next_number)
        most = min(most, oldest + member.window - self.backlog.next_number)
        if most > 0 and self.backlog.waiting and not self.is_failing():
            return self.backlog.peek(most, room).run()
        return None

    def _hand_out(self, member: Member, run: Run) -> None:
        numbers = list(range(run.first, run.first + len(run.lengths)))
        deadline = self._scheduler.now + member.retry_timeout
        each = sum(run.lengths) // len(numbers)
        member.unacked.update(dict.fromkeys(numbers, Lease(cast(Job, None), deadline, each)))
        member.unacked_bytes += each * len(numbers)
        if run.first in self.unacked:
            del self.redeliveries[0]
        else:
            self.backlog.take(run.source)
            self.unacked.update(dict.fromkeys(numbers, run.source))
            self._counters.in_flight += len(numbers)

    def _put_back(self, run: PageRun, delay: float) -> None:
        self.unacked[run.first] = run
        if delay:
            heapq.heappush(self.delays, (self._scheduler.now + delay, run.first))
        else:
            insort(self.redeliveries, run.first)

    def _settle(self, numbers: Sequence[int]) -> None:
        for run, settled in groupby(map(self.unacked.pop, numbers)):
            self.backlog.settle(run.page, len(list(settled)))
        trim(self.unacked)
        self.backlog.forget_large(numbers)
        self._counters.in_flight -= len(numbers)
