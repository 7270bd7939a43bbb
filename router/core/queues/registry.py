"""Which subscriptions exist."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import starmap
from operator import methodcaller
from random import Random
from typing import NamedTuple

from router.core.counters import Discard
from router.core.queues.consumer import Rights
from router.core.queues.member import Member
from router.core.queues.memory.lossy import Lossy, Tap
from router.core.queues.memory.pages import Pool
from router.core.queues.memory.plain import Plain
from router.core.queues.patterns import PatternIndex
from router.core.queues.stored.dead_letters import DeadLetters
from router.core.queues.stored.group import Group
from router.core.queues.stored.history import Forgetting
from router.core.queues.stored.receipts import Receipts
from router.core.queues.stored.storage import Storage
from router.core.queues.subscription import Context, Subscription
from router.core.region import Region
from router.core.settings import MAX_GROUPS, Settings
from router.core.shares import Shares
from router.store.queries import Lanes
from router.store.records import ORPHANS, GroupRow, JobRow
from router.store.transaction import Contents
from router.wire.errors import Code, Refusal
from router.wire.names import check_name, check_pattern
from router.wire.policy import Changes, merge

EXPIRED_PER_TICK = 100
RECENT_QUEUES = 64  # whose routes are kept


class Route(NamedTuple):
    """Who gets a queue's messages."""

    targets: tuple[Subscription, ...]
    groups: tuple[Group, ...]  # among those
    taps: tuple[Subscription, ...]


class Registry:
    def __init__(
        self,
        settings: Settings,
        region: Region,
        context: Context,
        contents: Contents,
        random: Random,
    ) -> None:
        self._context, self._random = context, random
        scheduler, counters = context.scheduler, context.counters
        self.pool, self.receipts = Pool(region), Receipts(contents.receipts)
        self.storage = Storage(settings, scheduler, counters, contents, self._read_lanes_again)
        self.transactions = self.storage.transactions
        self.dead_letters = DeadLetters(context, self.storage)
        self._forgetting = Forgetting(self.storage)
        self.subscriptions: dict[int, Subscription] = {}  # by id
        self.groups: dict[tuple[bytes, bytes], Group] = {}  # by pattern and name
        self.groups_by_id: dict[int, Group] = {}
        self.uncommitted: Counter[Subscription] = Counter()  # changes that are not yet stored
        self.index: PatternIndex[Subscription] = PatternIndex()  # of all but the taps
        self._taps: PatternIndex[Subscription] = PatternIndex()
        self._group_shares = Shares("groups", MAX_GROUPS, counters, scheduler)
        self._routes: dict[bytes, Route] = {}
        self._expiring: dict[Group, None] = {}  # those whose policy says so
        self._wall = scheduler.wall  # at the last tick

        for row in self.storage.ledger.groups.values():
            if row.id > ORPHANS:
                self._add_group(row)
        self._start_reading(contents.lanes)
        for pattern, name in settings.declared_groups():
            self.declare_group(pattern, name, {})

    def new_id(self) -> int:
        """Random, so that no later run of the server gives the same one to something else."""
        return self._random.randrange(ORPHANS + 1, 2**63)

    def check_room_for_group(self, account: Rights) -> None:
        """An account holds every group that it may use, whoever made it."""
        groups = self.groups
        self._group_shares.check(
            account, len(groups) + 1, lambda: sum(starmap(account.may_use, groups))
        )

    def declare_group(self, pattern: bytes, name: bytes, changes: Changes) -> Group:
        """Make it if it is missing, and set the values of its policy that are given."""
        group = self.groups.get((pattern, check_name(name, "group name")))
        if group is None:
            self.check_enabled()
            row = GroupRow(self.new_id(), pattern, name, age_rank=self.storage.ledger.new_id())
            self.storage.ledger.add_group(row, self._context.scheduler.wall)
            self._save(group := self._add_group(row), merge({}, changes))
        elif (given := merge(group.backlog.given, changes)) != group.backlog.given:
            self._save(group, given)
        group.note_use()
        return group

    def find_group(self, key: tuple[bytes, bytes]) -> Group:
        pattern, name = check_pattern(key[0]), check_name(key[1], "group name")
        if (group := self.groups.get(key)) is None:
            raise Refusal(Code.NO_GROUP, f"there is no group {name.decode()} on {pattern.decode()}")
        return group

    def route(self, queue: bytes) -> Route:
        """A group that goes `into` another is replaced by that one."""
        if (route := self._routes.get(queue)) is None:
            if len(self._routes) >= RECENT_QUEUES:
                self._routes.clear()
            targets = tuple(dict.fromkeys(map(self._receiver, self.index.match(queue))))
            groups = tuple(each for each in targets if isinstance(each, Group))
            route = self._routes[queue] = Route(targets, groups, tuple(self._taps.match(queue)))
        return route

    def has_group(self, queue: bytes) -> bool:
        return bool(self.route(queue).groups)

    def home_of(self, letter: JobRow) -> Subscription | None:
        """Where a dead letter goes back to. A group that was made again will do."""
        if (death := letter.death) is None:
            return None
        return self.groups.get((death.pattern, death.group)) or self.subscriptions.get(death.origin)

    def create_paged(self, pattern: bytes, is_lossy: bool, is_tap: bool) -> Subscription:
        terms = self._context, self.pool, self.new_id(), pattern
        lossy = Tap if is_tap else Lossy if is_lossy else None
        subscription = lossy(*terms) if lossy else Plain(*terms, self.dead_letters)
        self._add(subscription)
        return subscription

    def remove(self, subscription: Subscription, reason: Discard) -> None:
        del self.subscriptions[subscription.id]
        if isinstance(group := subscription, Group):
            del self.groups[group.pattern, group.name], self.groups_by_id[group.id]
            self._expiring.pop(group, None)
        is_tap = isinstance(subscription, Tap)
        (self._taps if is_tap else self.index).remove(subscription.pattern, subscription)
        self._routes.clear()
        subscription.close(reason)

    def has_plain_messages(self) -> bool:
        return any(len(each) for each in self.subscriptions.values() if isinstance(each, Plain))

    def busy_members(self) -> Iterator[Member]:
        """The members of groups that are holding jobs."""
        return (m for group in self.groups.values() for m in group.members if m.unacked)

    def check_enabled(self) -> None:
        if not self.pool.total:
            raise Refusal(Code.NO_QUEUES, "this server has no queues: its --queue-memory is 0")

    def tick(self) -> None:
        if self.pool.total:
            self.transactions.tick()
            self.dead_letters.tick()
            self._forgetting.tick()
            self._check_clock()
            expired = [group for group in self._expiring if group.has_expired()]
            for group in expired[:EXPIRED_PER_TICK]:
                if len(group):
                    line = f"{group} has expired; discarded {len(group):,}"
                    self._context.counters.log(logging.WARNING, line)
                self.remove(group, Discard.GROUP_EXPIRED)

    def stop_groups(self) -> None:
        self.dead_letters.stop()
        for group in self.groups.values():
            group.stop()

    def _receiver(self, match: Subscription) -> Subscription:
        if isinstance(match, Group) and (into := match.policy.into):
            return self.groups.get((into.encode(), match.name), match)
        return match

    def _check_clock(self) -> None:
        """If it has been put back, jobs that seemed due are delayed again."""
        before, self._wall = self._wall, self._context.scheduler.wall
        for group in self.groups.values() if self._wall < before else ():
            group.backlog.drop_heads()
            group.backlog.delayed.watch()

    def _read_lanes_again(self) -> None:
        self.transactions.ask(methodcaller("lanes"), self._start_reading)
        self.dead_letters.start_over()

    def _start_reading(self, lanes: Lanes) -> None:
        for id in lanes.keys() & self.groups_by_id.keys():
            self.groups_by_id[id].backlog.start_reading(lanes[id])
            self.groups_by_id[id].history.start_reading(lanes[id])

    def _save(self, group: Group, given: Changes) -> None:
        group.backlog.set_policy(given)
        self._watch_expiry(group)
        self._routes.clear()
        self.uncommitted[group] += 1
        self.transactions.after_sync(partial(self._saved, group))

    def _saved(self, group: Group) -> None:
        self.uncommitted[group] -= 1
        if not self.uncommitted[group]:
            del self.uncommitted[group]

    def _add_group(self, row: GroupRow) -> Group:
        group = Group(self._context, self.storage, row, self.dead_letters, self._forgetting)
        self.groups[row.pattern, row.name] = self.groups_by_id[row.id] = group
        self._add(group)
        self._watch_expiry(group)
        return group

    def _watch_expiry(self, group: Group) -> None:
        if group.backlog.policy.expires:
            self._expiring[group] = None

    def _add(self, subscription: Subscription) -> None:
        self.subscriptions[subscription.id] = subscription
        is_tap = isinstance(subscription, Tap)
        (self._taps if is_tap else self.index).add(subscription.pattern, subscription)
        self._routes.clear()
