"""The frames that join a subscription, settle its messages, and leave it."""

import json
from collections import Counter
from typing import TypeVar

from router.core.audit import Audit
from router.core.connections.connection import Connection
from router.core.protocol.access import read_policy, recording_policy
from router.core.protocol.publishing import answer_result
from router.core.protocol.subscriber import Subscriber
from router.core.queues.engine import Engine, Membership, Terms
from router.core.queues.groups.group import Group
from router.core.queues.member import Ending
from router.core.queues.verbs import letters, settling
from router.core.scheduler import Verb, run
from router.core.trim import trim
from router.store.records import Kept
from router.wire import frames
from router.wire.bundles import ranges
from router.wire.errors import BadValue, Code, Malformed, Refusal
from router.wire.frames import Mode
from router.wire.limits import (
    MAX_BUNDLE,
    MAX_NUMBER,
    MAX_RESULT,
    MAX_SECONDS,
    MAX_TRACEBACK,
    MAX_WINDOW,
    check_count,
)
from router.wire.vocabulary import Status, Verdict

T = TypeVar("T")
MAX_SEEKING = 32_768  # statements that wait for the store, beyond which their clients are slowed


class Subscribing:
    """A handler for each frame, named after it."""

    def __init__(self, engine: Engine, audit: Audit) -> None:
        self._engine, self._audit = engine, audit
        self._subscribers: dict[Connection, dict[int, Subscriber]] = {}  # by their tags
        self._groups, self._journal = engine.groups_by_id, engine.journal
        self._seeking: Counter[Connection] = Counter()  # those statements
        self._all_seeking = 0

    def subscribe(
        self,
        source: Connection,
        tag: int,
        bits: int,
        window: int,
        retry_ms: int,
        pattern: bytes,
        group: bytes,
        policy: memoryview,
    ) -> Verb[None]:
        if self._find(source, tag):
            raise BadValue(f"the tag {tag} already belongs to a subscriber")
        mode = Mode(bits)
        kind = Mode.LOSSY in mode, Mode.TAP in mode, Mode.RESUMING in mode
        terms = Terms(pattern, group, window, retry_ms / 1000, read_policy(policy), *kind)
        with recording_policy(self._engine, self._audit, source, (pattern, group), terms.policy):
            subscriber = Subscriber(self._engine, source, tag, terms, self._forget)
        subscriber.is_stoppable = Mode.STOPPABLE in mode
        self._subscribers.setdefault(source, {})[tag] = subscriber
        subscription, member, window, identity = subscriber.membership
        if identity and self._journal.has_unsaved(identity):  # it must outlast a crash
            yield from self._journal.stored(Kept.SETTINGS)
        agreed: dict[str, object] = {"window": window, "retry_timeout": member.retry_timeout}
        source.answer(
            tag,
            detail=json.dumps(agreed | ({"identity": str(identity)} if identity else {})).encode(),
        )
        if identity and subscription.closed:  # while this answer waited
            source.output.answer(frames.ENDED.pack(tag))
        if Mode.SHUT not in mode:
            subscription.resize(member, window)

    def resize(self, source: Connection, tag: int, subscriber: int, window: int) -> Verb[None]:
        check_count("the window", window, 0, MAX_WINDOW)
        if (found := self._find(source, subscriber)) is None:
            raise Refusal(Code.NOT_HELD, f"this connection has no subscriber {subscriber}")
        yield from self._await_statements(source)
        source.answer(tag)
        found.subscription.resize(found.member, window)

    def unsubscribe(self, source: Connection, tag: int, subscriber: int) -> Verb[None] | None:
        if found := self._subscribers.get(source, {}).get(subscriber):
            self._detach(found, Ending.CLEAN)
        if found and found.is_stored:  # the answer says that its Acks are stored
            return self.sync(source, tag)
        source.answer(tag)
        return None

    def sync(self, source: Connection, tag: int) -> Verb[None]:
        yield from self._await_statements(source)
        if self._engine.pool.total:
            yield from self._journal.stored()
        source.answer(tag)

    def requeue(self, source: Connection, tag: int, subscriber: int, number: int) -> Verb[None]:
        found, grants = self._find(source, subscriber), source.stop_waiting(tag)
        result = yield from letters.requeue(
            self._engine, found.member if found else None, number, grants
        )
        if result.status is Status.ACCEPTED:
            self._audit.record(source, "requeue_dead_letters", number=number)
        answer_result(source, tag, grants, result)

    # These name a group by its identity. One that is no group's is ignored.

    def ack_jobs(
        self, source: Connection, identity: int, first: int, count: int, result: bytes = b""
    ) -> Verb[None] | None:
        numbers, group = _numbers(first, count), self._groups.get(identity)
        if group is not None and (others := group.ack_own(numbers, source, result)):
            late = settling.ack_late(self._engine, group, others, source, result)
            return self._seek(source, late)
        return None

    def ack_result(
        self, source: Connection, identity: int, number: int, result: memoryview
    ) -> Verb[None]:
        if len(result) > MAX_RESULT:
            raise Malformed(f"a result is over {MAX_RESULT:,} bytes")
        if late := self.ack_jobs(source, identity, number, 1, bytes(result)):
            run(late)
        if self._journal.is_behind():
            resume = source.pause()
            yield from self._journal.stored(Kept.ENDINGS)
            resume()

    def settle_job(
        self,
        source: Connection,
        identity: int,
        number: int,
        attempt: int,
        verdict: int,
        delay_ms: int,
        reason: bytes,
        traceback: memoryview,
    ) -> Verb[None] | None:
        if verdict > max(Verdict):
            raise Malformed(f"there is no verdict {verdict}")
        if len(traceback) > MAX_TRACEBACK:
            raise Malformed(f"a traceback is over {MAX_TRACEBACK:,} bytes")
        how = _numbers(number, 1)[0], attempt, Verdict(verdict), _delay(delay_ms), reason
        if (group := self._groups.get(identity)) is None:
            return None
        return self._seek(source, settling.settle(group, source, *how, bytes(traceback)))

    # These name a subscriber. It may have just ended, and then they do nothing.

    def reclaim(
        self, source: Connection, subscriber: int, first: int, count: int, attempt: int
    ) -> Verb[None]:
        numbers, found = _numbers(first, count), self._find(source, subscriber)
        if found and isinstance(group := found.subscription, Group):
            reclaim = settling.reclaim(self._engine, group, found.member, numbers, attempt)
            for lost in ranges((yield from self._seek(source, reclaim))):
                source.output.answer(frames.LOST.pack(subscriber, *lost))

    def hold(self, source: Connection, subscriber: int, first: int, count: int) -> None:
        if found := self._find(source, subscriber):
            found.subscription.hold(found.member, range(first, first + count))

    def progress(self, source: Connection, subscriber: int, number: int, text: bytes) -> None:
        if found := self._find(source, subscriber):
            found.subscription.report_progress(found.member, number, text)

    def ack(self, source: Connection, subscriber: int, first: int, count: int) -> None:
        if found := self._find(source, subscriber):
            self._record_letters(source, found, range(first, first + count))
            found.subscription.ack(found.member, range(first, first + count))

    def nack(
        self, source: Connection, subscriber: int, number: int, delay_ms: int, reason: bytes
    ) -> None:
        delay = _delay(delay_ms)
        if found := self._find(source, subscriber):
            found.subscription.settle(found.member, number, Verdict.NACK, delay, reason)

    def release(self, source: Connection, subscriber: int, number: int) -> None:
        if found := self._find(source, subscriber):
            found.subscription.settle(found.member, number, Verdict.RELEASE)

    def reject(self, source: Connection, subscriber: int, number: int, reason: bytes) -> None:
        if found := self._find(source, subscriber):
            self._record_letters(source, found, range(number, number + 1))
            found.subscription.settle(found.member, number, Verdict.REJECT, 0, reason)

    def disconnect(self, connection: Connection, ending: Ending) -> None:
        for subscriber in list(self._subscribers.get(connection, {}).values()):
            self._detach(subscriber, ending)
        self._subscribers.pop(connection, None)

    def _record_letters(self, source: Connection, found: Membership, numbers: range) -> None:
        """To settle a dead letter deletes it."""
        is_letters = found.subscription is self._engine.dead_letters
        if is_letters and (count := len(found.member.unacked.keys() & numbers)):
            self._audit.record(source, "purge_dead_letters", count, number=numbers.start)

    def _find(self, connection: Connection, tag: int) -> Membership | None:
        subscribers = self._subscribers.get(connection)
        return found.membership if subscribers and (found := subscribers.get(tag)) else None

    def _detach(self, subscriber: Subscriber, ending: Ending) -> None:
        self._forget(subscriber)
        self._engine.detach(*subscriber.membership[:2], ending)

    def _forget(self, subscriber: Subscriber) -> None:
        del self._subscribers[subscriber.client][subscriber.tag]
        trim(self._subscribers[subscriber.client])
        subscriber.stop_waiting()

    def _seek(self, source: Connection, verb: Verb[T]) -> Verb[T]:
        """For a statement whose job may have to be found in the store first."""
        self._seeking[source] += 1
        self._all_seeking += 1
        if is_slowed := self._all_seeking > MAX_SEEKING:
            source.answers_owed += 1  # a connection that is owed many answers is not read
        value = yield from verb
        self._all_seeking -= 1
        self._seeking[source] -= 1
        if not self._seeking[source]:
            del self._seeking[source]
        if is_slowed:
            source.end_owed()
        return value

    def _await_statements(self, source: Connection) -> Verb[None]:
        """Until all that it has settled or reclaimed has had its effect."""
        while source in self._seeking:
            yield from self._journal.ask(lambda _: None)


# A statement cannot be Refused, so a value that is out of range is Malformed.


def _numbers(first: int, count: int) -> range:
    if count > MAX_BUNDLE or first > MAX_NUMBER:
        raise Malformed(f"a frame names over {MAX_BUNDLE:,} jobs, or a number over 2^62")
    return range(first, first + count)


def _delay(delay_ms: int) -> float:
    if delay_ms > MAX_SECONDS * 1000:
        raise Malformed(f"a Nack asks for a delay of over {MAX_SECONDS:,} s")
    return delay_ms / 1000
