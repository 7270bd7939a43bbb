"""Jobs for callers that keep no connection, such as those over HTTP.

Such a job is in flight with no member. Its row has the state LENT and a deadline, so it stays its
worker's through a restart.

Only a loan's first verdict counts. Once the job has moved on, its row does not say whether that was
by a verdict or by the deadline. So a late Ack counts only if memory knows that it is the first.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from operator import methodcaller
from typing import NamedTuple, Self

from router.core.queues.consumer import Client, Consumer, Run
from router.core.queues.member import Ending, Member
from router.core.queues.membership import Memberships, Terms
from router.core.queues.registry import Registry
from router.core.queues.stored.batch import StoredBatch
from router.core.queues.stored.group import Group
from router.store.records import State
from router.wire.errors import BadValue
from router.wire.limits import MAX_NUMBER, MAX_SECONDS

TAKE_BYTES = 2**20  # in one take, or else just one job
MAX_UNDECIDED = 16_384  # loans that are known to have had no verdict. The oldest is forgotten

_LOAN = re.compile("-".join(["([0-9a-f]{1,16})"] * 4))


class Loan(NamedTuple):
    """What a worker is given to settle a job by."""

    identity: int
    number: int
    nonce: int  # of the take
    timeout_ms: int

    @classmethod
    def read(cls, text: str) -> Self:
        if match := _LOAN.fullmatch(text.strip().lower()):
            loan = cls._make(int(part, 16) for part in match.groups())
            if loan.number <= MAX_NUMBER and 0 < loan.timeout_ms <= MAX_SECONDS * 1000:
                return loan
        raise BadValue(f"{text!r:.80} is not a lease that a take has given")

    def __str__(self) -> str:
        return "-".join(f"{part:x}" for part in self)


Taken = list[tuple[Run, Loan]]  # each run is one job
Act = Callable[[Group, Member, int], object]  # on a job that the member holds, by its number


class Ack(NamedTuple):
    result: bytes


class Hold(NamedTuple):
    progress: bytes | None


class Take(Consumer):
    """A member for as long as it waits. It ends with the first jobs that it is handed."""

    def __init__(
        self,
        registry: Registry,
        memberships: Memberships,
        client: Client,
        terms: Terms,
        reserve: Callable[[int], bool],
        then: Callable[[Taken], None],
    ) -> None:
        super().__init__(client, 0)
        self._memberships, self._reserve, self._then = memberships, reserve, then
        self._transactions, self._scheduler = registry.transactions, registry.storage.scheduler
        self._group = registry.find_group((terms.pattern, terms.group))
        self._member = memberships.attach(self, terms).member
        self._taken: Taken = []
        self._size, self._is_over = 0, False
        self.has_failed = False  # to store the deadlines, so its jobs must be given back

    def begin(self, count: int, wait: float) -> None:
        self._group.resize(self._member, count)
        self._scheduler.call_at(self._scheduler.now + wait, self._give_up)

    def room(self) -> int:
        return 0 if self._is_over else max(0, TAKE_BYTES - self._size)

    def take(self, run: Run) -> bool:
        if not self._reserve(len(run.payloads)):
            return False
        self._size, timeout = self._size + len(run.payloads), self._member.retry_timeout
        for job in run.each():
            self._taken.append(
                (job, Loan(self._group.id, job.first, self._member.id, round(timeout * 1000)))
            )
        self._scheduler.defer(self.end)
        return True

    def dismiss(self) -> None:
        self._is_over = True
        self._scheduler.cancel(self._give_up)
        self._then([])

    def end(self) -> None:
        """`then` is called once the deadlines are stored, or the store has failed to take them."""
        if not self._is_over:
            self._is_over = True
            self._scheduler.cancel(self._give_up)
            self._taken = [each for each in self._taken if each[0].first in self._member.unacked]
            for job, _ in self._taken:
                self._group.lend(self._member, job.first, self._member.retry_timeout)
            self._group.note_take()
            self._memberships.detach(self._group, self._member, Ending.CLEAN)
            self._transactions.add(self) if self._taken else self._then([])

    def finish(self, committed: bool) -> None:
        self.has_failed = not committed
        self._then(self._taken)

    def _give_up(self) -> None:
        """The group may be reading its next jobs, so this waits its turn behind that."""
        look = methodcaller("read_rows", [], 0)
        self._transactions.ask(look, lambda _: self._scheduler.defer(self.end))


class Lending:
    def __init__(self, registry: Registry, memberships: Memberships) -> None:
        self._registry, self._memberships = registry, memberships
        self._undecided: OrderedDict[Loan, bool] = OrderedDict()

    def take(
        self,
        client: Client,
        terms: Terms,
        wait: float,
        reserve: Callable[[int], bool],
        then: Callable[[Taken], None],
    ) -> Take:
        """It never makes a group. `reserve` is asked for the memory of each run of jobs."""

        def lent(taken: Taken) -> None:
            self._undecided.update((loan, True) for _, loan in taken)
            while len(self._undecided) > MAX_UNDECIDED:
                self._undecided.popitem(last=False)
            then(taken)

        take = Take(self._registry, self._memberships, client, terms, reserve, lent)
        take.begin(terms.window, wait)
        return take

    def settle(
        self, client: Client, loan: Loan, act: Ack | Hold | Act, then: Callable[[bool], None]
    ) -> None:
        """`then` is given whether it counts, once that is stored.

        So that an Ack can be repeated, one for a job that is done or unknown counts too.
        """
        group = self._registry.groups_by_id.get(loan.identity)
        numbers = range(loan.number, loan.number + 1)
        is_first = not isinstance(act, Hold) and self._undecided.pop(loan, False)

        def found(batches: Iterable[StoredBatch]) -> None:
            assert group is not None
            member = Member.stand_in(loan.nonce, client)
            if isinstance(act, Ack):
                if is_first or any(_is_lent(each, loan) for each in batches):
                    group.ack_located(numbers, client.label, act.result, batches)
                elif any(_is_not_done(each, numbers) for each in batches):
                    return then(False)
            elif not group.call_in(member, loan.number, batches):
                return then(False)
            elif isinstance(act, Hold):
                group.lend(member, loan.number, loan.timeout_ms / 1000, act.progress)
            else:
                act(group, member, loan.number)
            group.note_take()
            return self._registry.transactions.after_sync(partial(then, True))

        group.lookups.add(numbers, found) if group else then(isinstance(act, Ack))


def _is_lent(batch: StoredBatch, loan: Loan) -> bool:
    row = batch.row
    return row.state == State.LENT and row.failed_by == loan.nonce and bool(batch.unsent)


def _is_not_done(batch: StoredBatch, numbers: range) -> bool:
    return batch.row.state != State.DONE and bool(batch.unsettled & batch.bits(numbers))
