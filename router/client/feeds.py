"""A subscription as the client sees it: what is buffered, what is held, and how it ends."""

import json
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import count, repeat
from typing import Any, Generic, NamedTuple, TypeVar

from router.client.errors import Closed, ConnectionLost, Refused, RouterError
from router.client.exchange import Asked, Exchange, Question
from router.client.jobs import BaseJob, Delivery, Membership
from router.client.pending import Pending, Signal
from router.wire import frames
from router.wire.batches import ranges
from router.wire.frames import Status
from router.wire.limits import MAX_WINDOW, check_count, check_retry_timeout

J = TypeVar("J", bound=BaseJob)
L = TypeVar("L")


class Terms(NamedTuple):
    """The fields of a Subscribe frame. Zero asks for the server's default."""

    lossy: bool
    window: int
    retry_ms: int
    pattern: bytes
    group: bytes


class Feed(Signal, Generic[J]):
    """`take`, the flags and the two sets are used without the shell's lock; all else with it."""

    def __init__(
        self,
        exchange: Exchange,
        by_tag: "dict[int, Feed[Any]]",
        job_type: type[J],
        terms: Terms,
        max_hold: float,
    ) -> None:
        super().__init__()
        self._exchange, self._by_tag, self._job_type = exchange, by_tag, job_type
        self.terms, self._max_hold = terms, max_hold
        self.opening: Pending[None] = _Opening(self)
        self.membership = Membership(exchange, 0, 0, 0)  # until the server has answered
        self.live = False
        # What is held for the program. A job that a loop hands to a thread can be in both.
        self.in_loop: set[J] = set()
        self.in_block: set[J] = set()
        self.current: J | None = None  # the last one taken
        self.active = True  # the program has taken or settled a message since the last tick
        self.missed = 0
        self.stopping = False
        self.dropped = False  # nothing can take its messages any more
        self.ended: tuple[type[RouterError], str] | None = None
        self._before_gap: deque[J] | None = None  # what a lost connection had brought
        self._active_at = self._held_at = exchange.now
        self._tag = 0

    def subscribe(self) -> None:
        tag = self._tag = next(self._exchange.tags)
        asked = Asked(partial(self._answered, tag), self._unanswered)
        self._exchange.ask(tag, frames.SUBSCRIBE.pack(tag, *self.terms), asked)

    def take(self) -> J | None:
        if self.stopping or self._before_gap is not None:
            return self._take_interrupted()
        try:
            job: J = self.membership.buffer.popleft()
        except IndexError:
            self.current = None
            return None
        self.current, self.active = job, True
        return job

    def deliver(self, delivery: Delivery, first: int, payloads: Iterable[bytes]) -> None:
        member = self.membership
        if delivery.attempt > 1:  # it replaces any copy that timed out in the buffer
            for job in [job for job in list(member.buffer) if job._number == first]:
                with suppress(ValueError):
                    member.buffer.remove(job)
                    member.received -= 1
        jobs = list(map(self._job_type, repeat(delivery), count(first), payloads))
        if self.terms.lossy:
            self.missed += first - member.next_number
            member.next_number = first + len(jobs)
        member.buffer.extend(jobs)
        member.received += len(jobs)
        self.notify()

    def tick(self) -> None:
        now, member = self._exchange.now, self.membership
        if self.active:
            self.active, self._active_at = False, now
        if member.acks:
            member.send_acks()
        if self.dropped and (not member.unsettled() or self._idle_for(member.retry_timeout)):
            self.wind_down()
        if self.stopping:
            self.notify()
            if not self.current or self.current._settled or self._idle_for(member.retry_timeout):
                self.wind_down()
        due = now - self._held_at >= member.retry_timeout / 4
        if due and self.live and not self.terms.lossy and not self._idle_for(self._max_hold):
            self._held_at = now
            held = [j for j in self.in_loop | self.in_block if j._delivery.membership is member]
            for first, length in ranges(job._number for job in [*held, *member.buffer]):
                member.tell(frames.HOLD, first, length)

    def wind_down(self) -> Pending[None]:
        """After `stop`: unsubscribe, unless another thread or task is still at work."""
        return Pending[None]().succeed(None) if self.in_loop or self.in_block else self.close()

    def close(self, error: BaseException | None = None) -> Pending[None]:
        """Unsubscribe. If `error` ends the program, the job that it was working on is to blame."""
        if isinstance(error, Exception) and self.current:
            self.current._nack(0)
        self.membership.send_acks()
        was_live = self.live
        self.end(Closed, "the subscription is closed")
        if was_live:
            return _Leaving(self._exchange, lambda *_: None, frames.UNSUBSCRIBE, self._tag)
        self._exchange.withdraw(self._tag)
        return Pending[None]().succeed(None)

    def end(self, kind: type[RouterError], why: str) -> None:
        self.ended = self.ended or (kind, why)
        self.stopping, self.live = True, False
        self._by_tag.pop(self._tag, None)
        self.membership.buffer.clear()
        if not self.opening.done:
            self.opening.fail(kind(why))
        self.notify()

    def lost(self) -> None:
        if not self.live:
            return
        self.live = False
        del self._by_tag[self._tag]
        if self.terms.group:
            self.membership.buffer.clear()  # they have gone back to the group
        elif not self.terms.lossy and self._before_gap is None:
            self._before_gap = self.membership.buffer
            self.membership = Membership(self._exchange, 0, 0, 0)
            self.notify()

    def _idle_for(self, seconds: float) -> bool:
        return self._exchange.now - self._active_at >= seconds

    def _take_interrupted(self) -> J | None:
        self.current, earlier = None, self._before_gap
        if self.stopping or earlier is None:
            kind, why = self.ended or (Closed, "the subscription was stopped")
            raise kind(why)
        with suppress(IndexError):
            return earlier.popleft()
        self._before_gap = None
        pattern = self.terms.pattern.decode()
        raise ConnectionLost(f"the connection was lost: messages on {pattern} may be missing")

    def _answered(self, tag: int, status: int, _: int, detail: bytes) -> None:
        if status != Status.ACCEPTED:
            self.end(Refused, detail.decode(errors="replace"))
            return
        terms = json.loads(detail)
        check_count("the window", terms["window"], 1, MAX_WINDOW)
        check_retry_timeout("the retry timeout", terms["retry_timeout"])
        self.membership = Membership(self._exchange, tag, terms["window"], terms["retry_timeout"])
        self._by_tag[tag] = self
        self.live = True
        self.opening.succeed(None)
        if self.ended:  # it was closed while the question was on its way
            self.close()

    def _unanswered(self, error: RouterError) -> None:
        if not self.opening.done:
            self.end(type(error), str(error))


class _Opening(Pending[None]):
    def __init__(self, feed: Feed[Any]) -> None:
        super().__init__()
        self._feed = feed

    def abandon(self) -> None:
        self._feed.close()


class _Leaving(Question[None]):
    def fail(self, error: Exception) -> None:
        self.succeed(None)  # a lost connection ends the subscription just as well


class BaseSubscription(Generic[J, L]):
    """What the two shells' subscriptions have in common."""

    def __init__(self, client: object, link: L, feed: Feed[J]) -> None:
        self._client = client  # a client that is dropped closes
        self._link, self._feed = link, feed
        if feed.terms.group:  # or it would go on taking jobs from the other members
            weakref.finalize(self, setattr, feed, "dropped", True)

    @property
    def missed(self) -> int:
        """How many messages a lossy subscription has skipped."""
        return self._feed.missed

    def stop(self) -> None:
        """End the loop after the current job; the rest go back. Safe in a signal handler."""
        self._feed.stopping = True

    def __repr__(self) -> str:
        terms = self._feed.terms
        group = f", group {terms.group.decode()}" if terms.group else ""
        return f"<Subscription {terms.pattern.decode()}{group}>"
