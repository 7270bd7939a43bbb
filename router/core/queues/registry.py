"""Which subscriptions exist, and the frames that join, leave and settle them."""

import itertools
import json
import logging
import math

from router.core.connections.connection import Connection
from router.core.counters import Counters, Discard
from router.core.queues.backlog import Run
from router.core.queues.kinds import DeadLetters, Lossy, Plain
from router.core.queues.pages import Pool
from router.core.queues.patterns import PatternIndex
from router.core.queues.subscription import Context, Member, Subscription
from router.core.scheduler import Scheduler, tick_interval
from router.core.settings import Settings
from router.core.trim import trim
from router.wire import frames
from router.wire.errors import Malformed, Refusal
from router.wire.limits import MAX_SECONDS, MAX_WINDOW, check_count, check_retry_timeout
from router.wire.names import DEAD_LETTERS, check_name, check_pattern
from router.wire.units import plural

MAX_SUBSCRIBERS = 16_384
_LISTING_BYTES = 8_192


class Queues:
    """A handler for each frame, named after it."""

    def __init__(
        self, settings: Settings, pool: Pool, scheduler: Scheduler, counters: Counters
    ) -> None:
        self._settings, self.pool, self._scheduler, self._counters = (
            settings,
            pool,
            scheduler,
            counters,
        )
        self._context = Context(
            scheduler,
            counters,
            pool,
            settings.max_subscriber_retries,
            self._dead_letter,
            scheduler.tick,
        )
        self._ids = itertools.count(1)
        self.subscriptions: dict[int, Subscription] = {}
        self.index: PatternIndex[Subscription] = PatternIndex()
        self.groups: dict[tuple[bytes, bytes], Subscription] = {}
        self.dead_letters = DeadLetters(self._context)
        self.subscribers = 0
        self._members: dict[Connection, dict[int, Member]] = {}  # by their tags
        self._overflow_logged = 0
        self._overflow_logged_at = -1.0
        for pattern, group in settings.declared_groups():
            try:
                self._create(Subscription, pattern, group)
            except Refusal as refusal:
                raise ValueError(refusal) from None

    def member(self, connection: Connection, tag: int) -> Member | None:
        members = self._members.get(connection)
        return members.get(tag) if members else None

    def subscribe(
        self,
        source: Connection,
        tag: int,
        lossy: int,
        window: int,
        retry_ms: int,
        pattern: bytes,
        group: bytes,
    ) -> None:
        if self.member(source, tag):
            raise Refusal(f"the tag {tag} already belongs to a subscriber")
        if self.subscribers >= MAX_SUBSCRIBERS:
            raise Refusal(f"the server has {MAX_SUBSCRIBERS:,} subscribers, which is the limit")
        if window:
            check_count("the window", window, 1, MAX_WINDOW)
        if retry_ms:
            check_retry_timeout("the retry timeout", retry_ms / 1000)
        if lossy and group:
            raise Refusal("a subscription is either lossy or a group, not both")

        subscription = self._find_or_create(pattern, group, bool(lossy))
        if subscription is not self.dead_letters:
            self._agree_on_timeout(subscription, retry_ms / 1000)
        shares_work = group and subscription is not self.dead_letters
        window = window or (1 if shares_work else self._settings.subscriber_window_size)
        member = Member(next(self._ids), subscription, source, tag, window)
        self._members.setdefault(source, {})[tag] = member
        subscription.join(member)
        self.subscribers += 1
        terms = {"window": window, "retry_timeout": subscription.retry_timeout}
        source.answer(tag, detail=json.dumps(terms).encode())

    def unsubscribe(self, source: Connection, tag: int, subscriber: int) -> None:
        if member := self.member(source, subscriber):
            self._remove(member, broken=False)
        source.answer(tag)

    def delete_group(
        self, source: Connection, tag: int, if_empty: int, pattern: bytes, name: bytes
    ) -> None:
        group = self.groups.get((check_pattern(pattern), check_name(name, "group name")))
        if group is None:
            raise Refusal(f"there is no group {name.decode()} on {pattern.decode()}")
        held = len(group)
        if held and if_empty:
            raise Refusal(f"{group} holds {plural(held, 'message')}")
        for member in list(group.members):
            self._remove(member, broken=False)
            member.connection.output.answer(frames.ENDED.pack(member.tag))
        self._destroy(group, Discard.GROUP_DELETED)
        self._counters.log(logging.INFO, f"client {source} deleted {group}; discarded {held:,}")
        source.answer(tag, count=min(held, 2**32 - 1))

    def list_dead(self, source: Connection, tag: int, first: int) -> None:
        source.answer(tag, detail=self.dead_letters.listing(first, _LISTING_BYTES))

    # What follows may name a subscriber that has just ended; then it does nothing.

    def ack(self, source: Connection, subscriber: int, first: int, count: int) -> None:
        if member := self.member(source, subscriber):
            member.subscription.ack(member, range(first, first + count))

    def hold(self, source: Connection, subscriber: int, first: int, count: int) -> None:
        if member := self.member(source, subscriber):
            member.subscription.hold(member, range(first, first + count))

    def nack(self, source: Connection, subscriber: int, number: int, delay_ms: int) -> None:
        if delay_ms > MAX_SECONDS * 1000:
            raise Malformed(f"a Nack asks for a delay of over {MAX_SECONDS:,} s")
        if member := self.member(source, subscriber):
            member.subscription.nack(member, number, delay_ms / 1000)

    def release(self, source: Connection, subscriber: int, number: int) -> None:
        if member := self.member(source, subscriber):
            member.subscription.release(member, number)

    def reject(self, source: Connection, subscriber: int, number: int, reason: bytes) -> None:
        if member := self.member(source, subscriber):
            member.subscription.reject(member, number, reason)

    def disconnect(self, connection: Connection, broken: bool) -> None:
        for member in list(self._members.get(connection, {}).values()):
            self._remove(member, broken)
        self._members.pop(connection, None)

    def tick(self) -> None:
        now, shortest = self._scheduler.now, math.inf
        for subscription in (*self.subscriptions.values(), self.dead_letters):
            if subscription.retry_timeout < shortest and subscription.members:
                shortest = subscription.retry_timeout
            if now >= subscription.scan_due and subscription.unacked:
                subscription.scan_due = now + 0.9 * tick_interval(subscription.retry_timeout)
                self._scheduler.defer(subscription.scan)
        self._scheduler.set_tick_interval(tick_interval(shortest))
        lost = self._counters.discards[Discard.DEAD_LETTERS_FULL] - self._overflow_logged
        if lost and self._scheduler.now - self._overflow_logged_at >= 1:
            self._overflow_logged += lost
            self._overflow_logged_at = self._scheduler.now
            self._counters.log(logging.WARNING, f"the dead letters are full; discarded {lost:,}")

    def _find_or_create(self, pattern: bytes, group: bytes, lossy: bool) -> Subscription:
        if pattern == group == DEAD_LETTERS and self.pool.total:
            return self.dead_letters
        if self.pool.total:
            check_pattern(pattern)
        if not group:
            return self._create(Lossy if lossy else Plain, pattern, group)
        existing = self.groups.get((pattern, check_name(group, "group name")))
        return existing or self._create(Subscription, pattern, group)

    def _agree_on_timeout(self, subscription: Subscription, asked: float) -> None:
        """The first member sets a group's retry timeout, and those who join it must agree."""
        if not subscription.members:
            subscription.retry_timeout = asked or self._settings.subscriber_retry_timeout
        elif asked and abs(asked - subscription.retry_timeout) >= 0.001:
            raise Refusal(
                f"{subscription} has members with a retry timeout of "
                f"{subscription.retry_timeout:g} s; this one asks for {asked:g} s"
            )
        interval = tick_interval(subscription.retry_timeout)
        self._scheduler.set_tick_interval(min(self._scheduler.tick_interval, interval))

    def _create(self, kind: type[Subscription], pattern: bytes, group: bytes) -> Subscription:
        if not self.pool.total:
            raise Refusal("this server has no queues: its --queue-memory is 0")
        if len(self.subscriptions) >= self.pool.guaranteed:
            raise Refusal(
                f"the limit of {self.pool.guaranteed:,} subscriptions is reached; "
                "more --queue-memory raises it"
            )
        subscription = kind(self._context, next(self._ids), pattern, group)
        subscription.retry_timeout = self._settings.subscriber_retry_timeout
        self.subscriptions[subscription.id] = subscription
        self.index.add(pattern, subscription)
        if group:
            self.groups[pattern, group] = subscription
        return subscription

    def _remove(self, member: Member, broken: bool) -> None:
        del self._members[member.connection][member.tag]
        trim(self._members[member.connection])
        self.subscribers -= 1
        member.subscription.leave(member, broken)
        if not member.subscription.group:
            self._destroy(member.subscription, Discard.SUBSCRIPTION_ENDED)

    def _destroy(self, subscription: Subscription, reason: Discard) -> None:
        del self.subscriptions[subscription.id]
        self.groups.pop((subscription.pattern, subscription.group), None)
        self.index.remove(subscription.pattern, subscription)
        subscription.close(reason)

    def _dead_letter(self, origin: Subscription, run: Run, reason: bytes) -> None:
        if not self.dead_letters.admit(origin, run, reason):
            self._counters.discards[Discard.DEAD_LETTERS_FULL] += 1
