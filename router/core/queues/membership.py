"""Joining a subscription, and leaving it."""

from contextlib import ExitStack
from itertools import compress
from typing import NamedTuple

from router.core.counters import Discard
from router.core.queues.consumer import Consumer
from router.core.queues.member import Ending, Member
from router.core.queues.memory.lossy import Tap
from router.core.queues.memory.paged import PagedSubscription
from router.core.queues.registry import Registry
from router.core.queues.subscription import Context, Subscription
from router.core.scheduler import LONGEST_TICK, Task, tick_interval
from router.core.settings import Settings
from router.core.shares import Shares
from router.wire.errors import BadValue
from router.wire.limits import MAX_SECONDS, MAX_WINDOW, check_count, check_retry_timeout
from router.wire.names import DEAD_LETTERS, check_pattern
from router.wire.policy import Changes, check_changes

MAX_MEMBERS = 16_384
MAX_TAPS = 16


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


class Memberships:
    def __init__(self, settings: Settings, registry: Registry, context: Context) -> None:
        scheduler = context.scheduler
        self._settings, self._registry, self._scheduler = settings, registry, scheduler
        reporting = context.counters, scheduler
        self.members = Shares("subscribers", MAX_MEMBERS, *reporting)
        self._paged = Shares("subscriptions outside groups", registry.pool.owned, *reporting)
        self._taps = Shares("taps", MAX_TAPS, *reporting)
        self._hurried: dict[Member, float] = {}  # the timeouts that need a shorter tick

    def attach(self, consumer: Consumer, terms: Terms) -> Membership:
        """Make the subscription if it is missing, and join it."""
        terms.check()
        self._registry.check_enabled()
        account = consumer.client.account
        with ExitStack() as undo:
            for shares in self._limits(not terms.group, terms.is_tap):
                shares.take(account)
                undo.callback(shares.give_back, account)
            subscription = self._find_or_create(terms)
            undo.pop_all()
        if subscription is self._registry.dead_letters:
            identity, timeout = None, float(MAX_SECONDS)
        else:
            identity = subscription.id if terms.group else None
            timeout = terms.retry_timeout or self._settings.retry_timeout(bool(identity))
        window = terms.window or (1 if identity else self._settings.subscriber_window_size)
        subscription.join(member := Member(self._registry.new_id(), consumer, timeout))
        if (interval := tick_interval(timeout)) < LONGEST_TICK:
            self._hurried[member] = interval
            self._scheduler.set_tick_interval(min(self._scheduler.tick_interval, interval))
        return Membership(subscription, member, window, identity)

    def once_stored(self, subscription: Subscription, then: Task) -> None:
        """Call `then` once a group that has just been made or changed would outlast a crash."""
        if subscription in self._registry.uncommitted:
            self._registry.transactions.after_sync(then)
        else:
            then()

    def detach(self, subscription: Subscription, member: Member, ending: Ending) -> None:
        """What it holds goes back to its group. Any other subscription ends with its member."""
        self._hurried.pop(member, None)
        is_paged = isinstance(subscription, PagedSubscription)
        for shares in self._limits(is_paged, isinstance(subscription, Tap)):
            shares.give_back(member.client.account)
        subscription.leave(member, ending)
        if is_paged:
            self._registry.remove(subscription, Discard.SUBSCRIPTION_ENDED)

    def tick(self) -> None:
        self._scheduler.set_tick_interval(min(self._hurried.values(), default=LONGEST_TICK))

    def _limits(self, is_paged: bool, is_tap: bool) -> list[Shares]:
        return list(compress((self.members, self._paged, self._taps), (True, is_paged, is_tap)))

    def _find_or_create(self, terms: Terms) -> Subscription:
        registry, pattern, name = self._registry, terms.pattern, terms.group
        if pattern == name == DEAD_LETTERS:
            return registry.dead_letters
        check_pattern(pattern)
        if not name:
            return registry.create_paged(pattern, terms.is_lossy, terms.is_tap)
        if (group := registry.groups.get((pattern, name))) and terms.is_resuming:
            return group
        # Or a mistake by one worker could delete a lasting group, long afterwards.
        changes = {k: v for k, v in terms.policy.items() if not (group and k == "expires" and v)}
        return registry.declare_group(pattern, name, changes)
