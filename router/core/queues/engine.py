"""Which subscriptions exist, who is in them, and all that they share."""

import logging
from contextlib import ExitStack
from itertools import compress, starmap
from random import Random
from typing import NamedTuple

from router.core.counters import Discard
from router.core.queues.expiry import Expiry
from router.core.queues.groups.backlog import Backlog, Commons
from router.core.queues.groups.dead_letters import DeadLetters
from router.core.queues.groups.group import Group
from router.core.queues.groups.journal import Journal
from router.core.queues.groups.lane import ReadAhead
from router.core.queues.groups.limits import Starts
from router.core.queues.groups.room import Room
from router.core.queues.keys import Keys
from router.core.queues.member import Ending, Member, Receiver, Rights
from router.core.queues.memory.backlog import Pool
from router.core.queues.memory.paged import Lossy, PagedSubscription, Tap
from router.core.queues.memory.plain import Plain
from router.core.queues.publishing import Publishing
from router.core.queues.receipts import Receipts
from router.core.queues.routes import Routes
from router.core.queues.schedules import Schedules
from router.core.queues.steps import Steps
from router.core.queues.subscription import Context, Subscription
from router.core.region import Region
from router.core.scheduler import LONGEST_TICK, tick_interval
from router.core.settings import MAX_GROUPS, Settings
from router.core.shares import Shares
from router.store.database import RESCUE
from router.store.records import (
    DEAD,
    ORPHANS,
    PLAIN_LETTERS,
    Contents,
    GroupRow,
    Job,
    Outcome,
    Totals,
    lane_of,
)
from router.wire.errors import BadValue, Code, Refusal
from router.wire.limits import MAX_SECONDS, MAX_WINDOW, check_count, check_retry_timeout
from router.wire.names import DEAD_LETTERS, check_name, check_pattern
from router.wire.policy import Changes, check_changes, merge

MAX_MEMBERS = 16_384
MAX_TAPS = 16
EXPIRED_PER_TICK = 100
HEAD_BYTES, PARTITION_HEAD_BYTES = 2**20, 32 * 1024  # the most that is read at once

Key = tuple[bytes, bytes]  # a group's pattern and its name


class Terms(NamedTuple):
    """What a consumer asks for. A window or a retry timeout of 0 is the default."""

    pattern: bytes
    group: bytes
    window: int
    retry_timeout: float
    policy: Changes
    is_lossy: bool = False
    is_tap: bool = False
    is_resuming: bool = False  # so it must not undo a change of policy made since it first joined

    def check(self) -> None:
        if check_changes(self.policy) and (not self.group or self.pattern == DEAD_LETTERS):
            raise BadValue("only a group has a policy")
        if self.window:
            check_count("the window", self.window, 1, MAX_WINDOW)
        if self.retry_timeout:
            check_retry_timeout("the retry timeout", self.retry_timeout)
        if (self.is_lossy or self.is_tap) and self.group:
            raise BadValue("a subscription is either lossy or a group, not both")


class Membership(NamedTuple):
    subscription: Subscription
    member: Member
    window: int  # that was agreed. It is given nothing until its subscription's `resize` opens it
    identity: int | None  # of its group, for settling jobs even after it has left


class Engine:
    """Whatever raises Refusal has changed nothing. The folder `verbs` has all that must wait."""

    def __init__(
        self, settings: Settings, region: Region, context: Context, stored: Contents, random: Random
    ) -> None:
        self._settings, self._context, self._random = settings, context, random
        self.scheduler, self.counters = scheduler, counters = context.scheduler, context.counters
        self.subscriptions: dict[int, Subscription] = {}  # by id
        self.groups: dict[Key, Group] = {}
        self.groups_by_id: dict[int, Group] = {}
        self.pool, self.routes = Pool(region), Routes(self.groups)
        self.damage = ""  # the first that was found

        history = sum(each.history for each in stored.totals.values())
        memory = settings.read_ahead_memory
        self.room = Room(settings.store_size, stored.disk_free, history)
        self.journal = Journal(
            scheduler, counters, self.room, stored, memory // 2, self._note_outcome
        )
        self.steps = Steps(self.journal, self.groups_by_id)
        self.expiry = Expiry(self.journal, self.groups_by_id, stored.next_expiry)
        self.commons = Commons(
            self.journal,
            ReadAhead(memory, HEAD_BYTES),
            ReadAhead(memory // 2, PARTITION_HEAD_BYTES),
            Starts(),
            self.steps.backlogs,
            on_deaths=self._note_deaths,
            on_batches=self.steps.touch,
            on_expiry=self.expiry.note,
            on_damage=self._report,
        )
        self.dead_letters = DeadLetters(context, self.commons, self.groups_by_id)
        self.keys = Keys(self.journal, self.groups_by_id, self.dead_letters)
        helpers = self.routes, self.keys, self.steps, Receipts(stored.receipts)
        self.publishing = Publishing(self.journal, *helpers, self._new_id())
        self.schedules = Schedules(self.journal, self.routes, self.publishing, stored.schedules)

        self.members = Shares("subscribers", MAX_MEMBERS, counters, scheduler)
        self._group_shares = Shares("groups", MAX_GROUPS, counters, scheduler)
        self._paged = Shares("subscriptions outside groups", self.pool.owned, counters, scheduler)
        self._taps = Shares("taps", MAX_TAPS, counters, scheduler)
        self._hurried: dict[Member, float] = {}  # the timeouts that need a shorter tick
        self._expiring: dict[Group, None] = {}  # those whose policy says so
        self._wall = scheduler.wall  # at the last tick
        self._restore(stored)
        for key in settings.declared_groups():
            self._declare(key, {})

    # Groups.

    def check_enabled(self) -> None:
        if not self.pool.total:
            raise Refusal(Code.NO_QUEUES, "this server has no queues: its --queue-memory is 0")

    def find_group(self, key: Key) -> Group:
        pattern, name = check_pattern(key[0]), check_name(key[1], "group name")
        if (group := self.groups.get(key)) is None:
            raise Refusal(Code.NO_GROUP, f"there is no group {name.decode()} on {pattern.decode()}")
        return group

    def declare(self, account: Rights, key: Key, changes: Changes) -> Group:
        """Make it if it is missing, and set the values of its policy that are given.

        An account holds every group that it may use, whoever made it.
        """
        check_pattern(key[0]), check_name(key[1], "group name"), check_changes(changes)
        if key not in (groups := self.groups):
            self.check_enabled()
            self._group_shares.check(
                account, len(groups) + 1, lambda: sum(starmap(account.may_use, groups))
            )
        return self._declare(key, changes)

    def delete(self, group: Group, reason: Discard) -> None:
        group.stop()
        for member in list(group.members):
            self.detach(group, member, Ending.CLEAN)
            member.consumer.dismiss()
        del self.groups[group.pattern, group.name], self.groups_by_id[group.id]
        self._expiring.pop(group, None)
        self._remove(group, reason)

    # Members.

    def attach(self, consumer: Receiver, terms: Terms) -> Membership:
        """Make the subscription if it is missing, and join it."""
        terms.check()
        self.check_enabled()
        account = consumer.client.account
        with ExitStack() as undo:
            for shares in self._limits(not terms.group, terms.is_tap):
                shares.take(account)
                undo.callback(shares.give_back, account)
            subscription = self._find_or_create(account, terms)
            undo.pop_all()
        if subscription is self.dead_letters:
            identity, timeout = None, float(MAX_SECONDS)
        else:
            identity = subscription.id if terms.group else None
            timeout = terms.retry_timeout or self._settings.retry_timeout(bool(identity))
        window = terms.window or (1 if identity else self._settings.subscriber_window_size)
        subscription.join(member := Member(self._new_id(), consumer, timeout))
        if (interval := tick_interval(timeout)) < LONGEST_TICK:
            self._hurried[member] = interval
            self.scheduler.set_tick_interval(min(self.scheduler.tick_interval, interval))
        return Membership(subscription, member, window, identity)

    def detach(self, subscription: Subscription, member: Member, ending: Ending) -> None:
        """What it holds goes back to its group. Any other subscription ends with its member."""
        self._hurried.pop(member, None)
        is_paged = isinstance(subscription, PagedSubscription)
        for shares in self._limits(is_paged, isinstance(subscription, Tap)):
            shares.give_back(member.client.account)
        subscription.leave(member, ending)
        if is_paged:
            self._remove(subscription, Discard.SUBSCRIPTION_ENDED)

    # The server's.

    def tick(self) -> None:
        self.scheduler.set_tick_interval(min(self._hurried.values(), default=LONGEST_TICK))
        if not self.pool.total:
            return
        for part in (self.journal, self.dead_letters, self.publishing, self.schedules, self.expiry):
            part.tick()
        before, self._wall = self._wall, self.scheduler.wall
        if self._wall < before:
            self.expiry.note(0)
            self.scheduler.defer_each(it.backlog.recount_delayed for it in self.groups.values())
        for group in [each for each in self._expiring if each.has_expired()][:EXPIRED_PER_TICK]:
            if len(group):
                self.counters.log(logging.WARNING, f"{group} has expired; discarded {len(group):,}")
            self.delete(group, Discard.GROUP_EXPIRED)

    def drain(self) -> None:
        """For a shutdown: hand out no more jobs, and take only what the store will keep."""
        self.publishing.admission.is_draining = True
        self.dead_letters.stop()
        self.schedules.stop()
        for group in self.groups.values():
            group.stop()

    def refuse_publishes(self) -> None:
        self.publishing.admission.is_draining = self.publishing.admission.is_closed = True

    def note_stop(self) -> None:
        """For the last commit. If no worker can be running a job, the next start need not wait."""
        if not any(group.may_be_reclaimed() for group in self.groups.values()):
            self.journal.next.changes.is_clean = True

    def _new_id(self) -> int:
        """Random, so that no later run of the server gives the same one to something else."""
        return self._random.randrange(ORPHANS + 1, 2**63)

    def _restore(self, stored: Contents) -> None:
        loans: dict[int, list[Job]] = {}
        for job in stored.loans:
            loans.setdefault(job.group, []).append(job)
        for row in stored.groups:
            self._add_group(row)
        for id, totals in stored.totals.items():
            if group := self.groups_by_id.get(id):
                group.backlog.recount(totals)
                group.restore(loans.get(id, []), stored.is_clean)
            elif letters := totals.lanes.get(lane_of(DEAD)):
                backlog = (
                    self.dead_letters.plain if id == PLAIN_LETTERS else Backlog(self.commons, id)
                )
                backlog.recount(Totals({lane_of(DEAD): letters}))
        if self.steps.backlogs:
            self.steps.start_over()
        self.counters.discards[Discard.STORE_DAMAGED] += stored.lost
        if stored.damage:
            self._report(stored.damage)

    def _declare(self, key: Key, changes: Changes) -> Group:
        if (group := self.groups.get(key)) is None:
            group = self._add_group(
                GroupRow(self._new_id(), *key, age_rank=self.journal.take_numbers())
            )
            group.set_policy(merge({}, changes))
        elif (given := merge(group.given, changes)) != group.given:
            group.set_policy(given)
            self.routes.clear()
        if group.policy.expires:
            self._expiring[group] = None
        group.note_use()
        return group

    def _add_group(self, row: GroupRow) -> Group:
        group = Group(self._context, self.commons, row)
        self.groups[row.pattern, row.name] = self.groups_by_id[row.id] = group
        if group.policy.expires:
            self._expiring[group] = None
        self._add(group)
        return group

    def _add(self, subscription: Subscription) -> None:
        self.subscriptions[subscription.id] = subscription
        self.routes.add(subscription)

    def _remove(self, subscription: Subscription, reason: Discard) -> None:
        del self.subscriptions[subscription.id]
        self.routes.remove(subscription)
        subscription.close(reason)

    def _limits(self, is_paged: bool, is_tap: bool) -> list[Shares]:
        return list(compress((self.members, self._paged, self._taps), (True, is_paged, is_tap)))

    def _find_or_create(self, account: Rights, terms: Terms) -> Subscription:
        key = terms.pattern, terms.group
        if key == (DEAD_LETTERS, DEAD_LETTERS):
            return self.dead_letters
        if not terms.group:
            parts = self._context, self.pool, self._new_id(), check_pattern(terms.pattern)
            lossy = Tap if terms.is_tap else Lossy if terms.is_lossy else None
            self._add(subscription := lossy(*parts) if lossy else Plain(*parts, self.dead_letters))
            return subscription
        if (group := self.groups.get(key)) and terms.is_resuming:
            return group
        # Or a mistake by one worker could delete a lasting group, long afterwards.
        changes = {k: v for k, v in terms.policy.items() if not (group and k == "expires" and v)}
        return self.declare(account, key, changes)

    def _note_deaths(self, letters: list[Job]) -> None:
        self.dead_letters.note_deaths(letters)

    def _note_outcome(self, outcome: Outcome) -> None:
        if outcome.damage:  # it may have misled those who read the store
            self._report(outcome.damage)
            self.dead_letters.start_over()
            self.steps.start_over()
            self.expiry.note(0)
        self.steps.touch(sorted(outcome.batches))
        for id, totals in outcome.totals.items():
            if group := self.groups_by_id.get(id):
                group.backlog.count_keys(totals.keys)
                if self.damage and outcome.is_folded and id not in self.journal.dirty:
                    group.backlog.recount(totals)
        for group in self.groups.values() if outcome.damage else ():
            group.backlog.start_over()

    def _report(self, damage: str) -> None:
        self.damage = self.damage or damage
        self.counters.log(logging.ERROR, f"the store is damaged: {damage}; {RESCUE}")
