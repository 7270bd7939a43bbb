"""The frames that join a subscription, settle its messages, and leave it."""

import json
from functools import partial
from typing import Any, NamedTuple

from router.core.connections.connection import Connection
from router.core.counters import Counters, Discard
from router.core.queues.member import Ending, Member
from router.core.queues.registry import Queues
from router.core.queues.stored.group import Group
from router.core.queues.subscription import Subscription
from router.core.scheduler import LONGEST_TICK, Scheduler, tick_interval
from router.core.settings import Settings
from router.core.trim import trim
from router.wire import frames
from router.wire.errors import Code, Malformed, Refusal
from router.wire.frames import Mode
from router.wire.limits import MAX_SECONDS, MAX_WINDOW, check_count, check_retry_timeout
from router.wire.names import DEAD_LETTERS, check_pattern
from router.wire.policy import Policy

MAX_SUBSCRIBERS = 16_384


class Subscriber(NamedTuple):
    subscription: Subscription[Any]
    member: Member


class Subscribing:
    """A handler for each frame, named after it."""

    def __init__(
        self, settings: Settings, queues: Queues, scheduler: Scheduler, counters: Counters
    ) -> None:
        self._settings, self._queues, self._journal = settings, queues, queues.journal
        self._scheduler, self._counters = scheduler, counters
        self.count = 0
        self._subscribers: dict[Connection, dict[int, Subscriber]] = {}  # by their tags
        self._hurried: dict[Member, float] = {}  # the timeouts that need a shorter tick

    def find(self, connection: Connection, tag: int) -> Subscriber | None:
        subscribers = self._subscribers.get(connection)
        return subscribers.get(tag) if subscribers else None

    def subscribe(self, source: Connection, tag: int, lossy: int, *rest: Any) -> None:
        self.subscribe_with(source, tag, Mode.LOSSY if lossy else 0, *rest)

    def subscribe_with(
        self,
        source: Connection,
        tag: int,
        mode: int,
        window: int,
        retry_ms: int,
        pattern: bytes,
        group: bytes,
        packed_policy: bytes | memoryview = b"",
    ) -> None:
        policy = Policy.unpack(packed_policy).check()
        if policy != Policy() and (not group or pattern == DEAD_LETTERS):
            raise Refusal(Code.BAD_VALUE, "only a group has a retry policy")
        if self.find(source, tag):
            raise Refusal(Code.BAD_VALUE, f"the tag {tag} already belongs to a subscriber")
        if self.count >= MAX_SUBSCRIBERS:
            raise Refusal(
                Code.LIMIT, f"the server has {MAX_SUBSCRIBERS:,} subscribers, which is the limit"
            )
        if window:
            check_count("the window", window, 1, MAX_WINDOW)
        if retry_ms:
            check_retry_timeout("the retry timeout", retry_ms / 1000)
        if mode & (Mode.LOSSY | Mode.TAP) and group:
            raise Refusal(Code.BAD_VALUE, "a subscription is either lossy or a group, not both")

        # A worker that reconnects must not undo a change that was made since it started.
        keeps_policy = Mode.RESUMING in Mode(mode) and (pattern, group) in self._queues.groups
        subscription = self._find_or_create(pattern, group, Mode(mode))
        if isinstance(subscription, Group) and not keeps_policy:
            self._queues.change_policy(subscription, policy)
        if subscription is self._queues.dead_letters:
            shares_work, timeout = False, float(MAX_SECONDS)
        else:
            shares_work = bool(group)
            timeout = retry_ms / 1000 or self._settings.retry_timeout(shares_work)
        window = window or (1 if shares_work else self._settings.subscriber_window_size)
        member = Member(self._queues.new_id(), source, tag, timeout)
        self._add(Subscriber(subscription, member))

        def accept() -> None:
            agreed: dict[str, object] = {"window": window, "retry_timeout": timeout}
            if shares_work and source.client_id:
                agreed["identity"] = str(subscription.id)
            source.answer_owed(tag, detail=json.dumps(agreed).encode())
            if subscription.closed and group:
                source.output.answer(frames.ENDED.pack(tag))
            if Mode.SHUT not in Mode(mode):
                subscription.resize(member, window)

        source.owe_answer()
        if subscription in self._queues.uncommitted:  # once Accepted, it must outlast a crash
            self._journal.after_sync(accept)
        else:
            accept()

    def unsubscribe(self, source: Connection, tag: int, subscriber: int) -> None:
        found = self.find(source, subscriber)
        if found:
            self._remove(found, Ending.CLEAN)
        if found and found.subscription.group:  # the answer says that its Acks are stored
            source.owe_answer()
            self._journal.after_sync(partial(source.answer_owed, tag))
        else:
            source.answer(tag)

    # What follows may name a subscriber that has just ended; then it does nothing.

    def ack(self, source: Connection, subscriber: int, first: int, count: int) -> None:
        if found := self.find(source, subscriber):
            found.subscription.ack(found.member, range(first, first + count))

    def hold(self, source: Connection, subscriber: int, first: int, count: int) -> None:
        if found := self.find(source, subscriber):
            found.member.hold(range(first, first + count), self._scheduler.now)

    def nack(
        self,
        source: Connection,
        subscriber: int,
        number: int,
        delay_ms: int,
        reason: bytes = b"nacked",
    ) -> None:
        delay = check_delay(delay_ms)
        if found := self.find(source, subscriber):
            found.subscription.nack(found.member, number, delay, reason)

    def release(self, source: Connection, subscriber: int, number: int) -> None:
        if found := self.find(source, subscriber):
            found.subscription.release(found.member, number)

    def reject(self, source: Connection, subscriber: int, number: int, reason: bytes) -> None:
        if found := self.find(source, subscriber):
            found.subscription.reject(found.member, number, reason)

    def end_members(self, group: Group) -> None:
        for member in list(group.members):
            self._remove(Subscriber(group, member), Ending.CLEAN)
            member.connection.output.answer(frames.ENDED.pack(member.tag))

    def disconnect(self, connection: Connection, ending: Ending) -> None:
        for subscriber in list(self._subscribers.get(connection, {}).values()):
            self._remove(subscriber, ending)
        self._subscribers.pop(connection, None)

    def tick(self) -> None:
        self._scheduler.set_tick_interval(min(self._hurried.values(), default=LONGEST_TICK))

    def _find_or_create(self, pattern: bytes, group: bytes, mode: Mode) -> Subscription[Any]:
        queues = self._queues
        queues.check_enabled()
        if pattern == group == DEAD_LETTERS:
            return queues.dead_letters
        check_pattern(pattern)
        if not group:
            return queues.create_paged(pattern, mode)
        return queues.find_or_create_group(pattern, group)

    def _add(self, subscriber: Subscriber) -> None:
        subscription, member = subscriber
        self._subscribers.setdefault(member.connection, {})[member.tag] = subscriber
        self.count += 1
        subscription.join(member)
        if (interval := tick_interval(member.retry_timeout)) < LONGEST_TICK:
            self._hurried[member] = interval
            self._scheduler.set_tick_interval(min(self._scheduler.tick_interval, interval))

    def _remove(self, subscriber: Subscriber, ending: Ending) -> None:
        subscription, member = subscriber
        del self._subscribers[member.connection][member.tag]
        trim(self._subscribers[member.connection])
        self._hurried.pop(member, None)
        self.count -= 1
        subscription.leave(member, ending)
        if not subscription.group:
            self._queues.remove(subscription, Discard.SUBSCRIPTION_ENDED)


def check_delay(delay_ms: int) -> float:
    """A Nack's delay in seconds. A statement cannot be Refused, so too long a one is Malformed."""
    if delay_ms > MAX_SECONDS * 1000:
        raise Malformed(f"a Nack asks for a delay of over {MAX_SECONDS:,} s")
    return delay_ms / 1000
