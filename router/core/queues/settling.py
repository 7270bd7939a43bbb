"""Settling and reclaiming a group's jobs.

A job is named by its group's identity and its number, so this works across connections and
restarts, and wherever the job now is. If it is not in flight, it is looked up in the store first.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from router.core.counters import Counters
from router.core.queues.consumer import Client
from router.core.queues.member import Member
from router.core.queues.membership import Membership
from router.core.queues.registry import Registry
from router.core.queues.stored.batch import StoredBatch
from router.core.queues.stored.group import Group
from router.core.queues.stored.lookups import OnFound
from router.core.queues.subscription import MAX_IN_FLIGHT
from router.core.scheduler import Task
from router.wire.limits import MAX_WINDOW
from router.wire.vocabulary import Verdict

MAX_WAITING = 32_768  # lookups in the whole server, beyond which their clients are slowed

Batches = Iterable[StoredBatch]


class Settlement(NamedTuple):
    """What a worker says of one attempt at a job, other than that it is done."""

    number: int
    attempt: int
    verdict: Verdict
    delay: float
    reason: bytes


class Settling:
    """An identity that is no group's is ignored.

    `ack`, `settle` and `reclaim` return whether too many lookups wait. The caller is then to take
    nothing more from that client until `after_lookups`.
    """

    def __init__(self, registry: Registry, counters: Counters) -> None:
        self._registry, self._transactions = registry, registry.transactions
        self._groups, self._counters = registry.groups_by_id, counters
        self._waiting = 0
        self._waiting_of: dict[Client, int] = {}
        self._after_lookups: dict[Client, list[Task]] = {}

    def ack(self, client: Client, identity: int, numbers: range, result: bytes = b"") -> bool:
        """The jobs are done, whoever has them now. Only a single job can have a result."""
        group, how = self._groups.get(identity), (numbers, client.label, result)
        if group is None or group.ack_in_flight(*how) == len(numbers):
            return False

        def found(batches: Batches) -> None:
            self._transactions.hold(-len(result))
            group.ack_located(*how, batches)

        self._transactions.hold(len(result))
        return self._look_up(client, group, numbers, found)

    def settle(self, client: Client, identity: int, settlement: Settlement) -> bool:
        """It counts only if `client` holds that attempt of the job, or could reclaim it."""
        group, number = self._groups.get(identity), settlement.number
        if group is None:
            return False
        lease = group.leases.by_number.get(number)
        if lease is None and not client.was_kicked:
            then = partial(_settle_found, client, group, settlement)
            return self._look_up(client, group, range(number, number + 1), then)
        if lease and lease.is_held_by(client, settlement.attempt):
            _apply(group, lease.member, settlement)
        return False

    def reclaim(
        self,
        membership: Membership,
        numbers: range,
        attempt: int,
        on_lost: Callable[[list[int]], None],
    ) -> bool:
        """Give a member back the jobs that its client held before a break.

        `on_lost` is given those that it cannot have, since another member has had them.
        """
        group, member = self._groups.get(membership.subscription.id), membership.member
        if group is None or not (take := partial(self._take, group, member, numbers, attempt))([]):
            return False
        return self._look_up(member.client, group, numbers, lambda found: on_lost(take(found)))

    def after_lookups(self, client: Client, then: Task) -> None:
        """Call `then` once all that `client` has settled or reclaimed has had its effect."""
        if client in self._waiting_of:
            self._after_lookups.setdefault(client, []).append(then)
        else:
            then()

    def sync(self, client: Client, then: Task) -> None:
        """Call `then` once that is on disk too."""
        has_store = self._registry.pool.total
        self.after_lookups(
            client, partial(self._transactions.after_sync, then) if has_store else then
        )

    def _take(
        self, group: Group, member: Member, numbers: range, attempt: int, found: Batches
    ) -> list[int]:
        """Return the numbers that the member still lacks."""
        has_room = len(member.unacked) <= MAX_WINDOW
        has_room &= self._counters.in_flight < MAX_IN_FLIGHT + MAX_WINDOW
        if has_room and member in group.members and not member.client.was_kicked:
            group.reclaim(member, numbers, attempt, found)
        return [number for number in numbers if number not in member.unacked]

    def _look_up(self, client: Client, group: Group, numbers: range, then: OnFound) -> bool:
        self._waiting += 1
        self._waiting_of[client] = self._waiting_of.get(client, 0) + 1
        group.lookups.add(numbers, partial(self._found, client, then))
        return self._waiting > MAX_WAITING

    def _found(self, client: Client, then: OnFound, found: Batches) -> None:
        then(found)
        self._waiting -= 1
        self._waiting_of[client] -= 1
        if not self._waiting_of[client]:
            del self._waiting_of[client]
            for task in self._after_lookups.pop(client, ()):
                task()


def _settle_found(client: Client, group: Group, settlement: Settlement, found: Batches) -> None:
    member, (number, attempt, *_) = Member.stand_in(0, client), settlement
    group.reclaim(member, range(number, number + 1), attempt, found)
    _apply(group, member, settlement)


def _apply(group: Group, member: Member, settlement: Settlement) -> None:
    number, attempt, verdict, delay, reason = settlement
    if verdict is Verdict.NACK:
        group.nack(member, number, delay, reason)
    elif verdict is Verdict.FAIL:
        group.nack(member, number, group.policy.delay_after(max(1, attempt)), reason)
    elif verdict is Verdict.REJECT:
        group.reject(member, number, reason)
    elif verdict is Verdict.CANCEL:
        group.cancel_held(member, number, reason)
    else:
        group.release(member, number, delay)
