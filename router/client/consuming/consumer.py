"""A subscription as the client sees it: what is buffered, what is held, and how it ends."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import count, repeat
from typing import Any, Generic, NamedTuple, TypeVar

from router.client.connection.channel import Callbacks, Channel, Question
from router.client.consuming.jobs import BaseJob, Delivery
from router.client.consuming.sessions import ConsumerSession, GroupSession
from router.client.consuming.settlements import Settlements
from router.client.errors import (
    Closed,
    ConnectionLost,
    Refused,
    RouterError,
    Unreachable,
    code_name,
)
from router.client.pending import Pending, Signal
from router.wire import frames
from router.wire.frames import Mode
from router.wire.limits import MAX_WINDOW, check_count, check_retry_timeout
from router.wire.vocabulary import Status, Verdict

LEAST_STUCK = 0.1  # seconds without asking for a job, however short `max_hold` is
MAX_GAPS = 16  # that the program has yet to read past; what comes after them joins the last

J = TypeVar("J", bound=BaseJob)


class ConsumerOptions(NamedTuple):
    """The fields of a Subscribe frame. Zero asks for the server's default."""

    lossy: bool
    tap: bool
    window: int
    retry_ms: int
    pattern: bytes
    group: bytes
    policy: bytes


class Consumer(Signal, Generic[J]):
    """`take`, `stop` and `close_soon` are called without the shell's lock."""

    def __init__(
        self,
        channel: Channel,
        driver: Any,
        settlements: Settlements,
        job_type: type[J],
        options: ConsumerOptions,
        max_hold: float,
    ) -> None:
        self._channel, self._clock, self._settlements = channel, driver.clock, settlements
        self._job_type, self.options, self.max_hold = job_type, options, max_hold
        self.opening: Pending[None] = _Opening(self)
        self.session = ConsumerSession(channel, driver.clock)  # until the server has answered
        self.live, self.drops_stopped = False, True
        self.missed = self.gaps = 0
        self.grace_ends_at = math.inf  # when `work` is to cut its jobs short
        self.ended: tuple[Callable[[str], RouterError], str] | None = None
        self._current: J | None = None  # the last one taken
        self._stopping = self._close_wanted = False
        self._window: int | None = None  # if it has been resized
        self._reclaiming = False  # its buffered jobs may have gone to other members
        self._reclaimed_at = 0.0  # `_asked_at`, when that last ended
        self._server_window = 0  # as we last asked for it
        self._before_gaps: deque[deque[J]] = deque()  # what each lost connection had brought
        self._progress = (0, 0)  # the jobs taken and settled, as of the last tick
        self._active_at = self._held_at = channel.now
        self._asked_at = channel.now  # when the program last asked for a job
        self._fed_at = channel.now  # when a job last came while it had nothing to do
        self._stuck_after: float | None = None  # `_asked_at`, when it was last found stuck
        self.tag = next(channel.tags)  # on every connection, so that the server knows it again

    def subscribe(self) -> None:
        lossy, tap, *rest = self.options
        mode = Mode.LOSSY * lossy | Mode.TAP * tap | Mode.STOPPABLE
        mode |= Mode.SHUT * self._joins_shut() | Mode.RESUMING * self._reclaiming
        frame = frames.SUBSCRIBE.pack(self.tag, mode, *rest)
        self._channel.ask(self.tag, frame, Callbacks(self._answered, self._unanswered))

    def take(self) -> J | None:
        self._asked_at = now = self._clock()
        if self._stopping or self._reclaiming or self._before_gaps:
            return self._take_interrupted()
        buffer, self._current = self.session.buffer, None
        try:
            if buffer:
                job: J = buffer.popleft()
                self._current, job._held_since = job, now
                return job
        except IndexError:  # another thread was quicker
            pass
        return None

    def stop(self, grace: float = math.inf) -> None:
        """Hand out no more, and unsubscribe once the jobs that were taken are settled."""
        self.grace_ends_at = min(self.grace_ends_at, self._clock() + grace)
        self._stopping = self.session.is_stopping = True

    def is_stopping(self) -> bool:
        return self._stopping

    def close_soon(self) -> None:
        """Close at the next tick."""
        self._stopping = self._close_wanted = True

    def resize(self, window: int) -> Pending[None]:
        if self._stopping:
            raise Closed(self.ended[1] if self.ended else "the subscription was stopped")
        self._window = window
        if not self.live:  # the next connection will ask for it
            return Pending[None]().succeed(None)
        self.session.resize(window)
        self._server_window = window
        return _Change(self._channel, self._resized, frames.RESIZE, self.tag, window)

    def deliver(self, delivery: Delivery, payloads: Iterable[bytes]) -> None:
        first = delivery.first
        if self.options.lossy:
            self.missed += first - self.session.next_number
        if not self._has_work():
            self._fed_at = self._channel.now
        jobs = list(map(self._job_type, repeat(delivery), count(first), payloads))
        self.session.add(first, jobs, delivery.attempt)
        self.notify()

    def tick(self) -> None:
        now, session = self._channel.now, self.session
        session.send_acks()
        if (progress := (session.unsettled(), session.settled)) != self._progress:
            self._progress, self._active_at = progress, now
        if self._close_wanted:
            self.close()
        session.forget_settled()
        if self._stopping:
            self.notify()
            self.wind_down()
        if self.live and not self.options.lossy:
            self._check_stuck()
            self._fit_window()
            if now - self._held_at >= session.retry_timeout / 4:
                self._held_at = now
                session.hold(self.max_hold)

    def wind_down(self) -> Pending[None]:
        """After `stop`: give back the buffer, and unsubscribe unless jobs are still being done."""
        session = self.session
        session.is_stopping = True
        session.send_acks()
        has_taken = session.unsettled() > 0 and not self._idle_for(session.retry_timeout)
        if not (session.is_at_work() or has_taken):
            return self.close()
        if self.options.group:
            session.release_excess(session.window)
        return Pending[None]().succeed(None)

    def close(self, error: BaseException | None = None) -> Pending[None]:
        """Unsubscribe. If `error` ends the program, the job that it was working on is to blame."""
        if isinstance(error, Exception) and self._current:
            with suppress(Closed):
                self._current._fail(error, Verdict.NACK)
        self.session.send_acks()
        was_live = self.live
        self.end(Closed, "the subscription is closed")
        if was_live:
            return _Change(self._channel, lambda *_: None, frames.UNSUBSCRIBE, self.tag)
        self._channel.withdraw(self.tag)
        return Pending[None]().succeed(None)

    def end(self, kind: Callable[[str], RouterError], why: str) -> None:
        self.ended = self.ended or (kind, why)
        self._stopping, self.live = True, False
        self.session.clear_buffer()
        self._before_gaps.clear()
        if not self.opening.done:
            self.opening.fail(kind(why))
        self.notify()

    def lost(self) -> None:
        if not self.live:
            return
        self.live = False
        if isinstance(self.session, GroupSession):
            self._reclaiming = True
        elif self.options.group:
            self.session.clear_buffer()  # dead letters, which have gone back
        else:
            gaps, buffer = self._before_gaps, self.session.buffer
            if not gaps or (buffer and len(gaps) < MAX_GAPS):
                gaps.append(buffer)
            self.session = ConsumerSession(self._channel, self._clock)
            self.notify()

    def _joins_shut(self) -> bool:
        """Whether its window is to stay shut until it has had its say."""
        return self._reclaiming or self._stopping or self._window is not None

    def _is_on_a_job(self) -> bool:
        return (job := self._current) is not None and not job._settled

    def _has_work(self) -> bool:
        job = self._current
        return bool(self.session.buffer or (job and not job._settled))

    def _is_stuck(self) -> bool:
        return self._stuck_after == self._asked_at

    def _check_stuck(self) -> None:
        """A program that has had work for `max_hold`, and has asked for none, is given no more."""
        asked_at = self._asked_at
        waited = self._channel.now - max(asked_at, self._fed_at)
        if waited >= max(self.max_hold, LEAST_STUCK) and self._has_work():
            self._stuck_after = asked_at
            self.notify()  # so that a program that polls will ask again

    def _idle_for(self, seconds: float) -> bool:
        return self._channel.now - self._active_at >= seconds

    def _take_interrupted(self) -> J | None:
        self._current = None
        if self._stopping:
            kind, why = self.ended or (Closed, "the subscription was stopped")
            raise kind(why)
        try:
            earlier = self._before_gaps[0]
        except IndexError:
            return None
        with suppress(IndexError):
            return earlier.popleft()
        with suppress(ValueError):  # another thread has got to this gap first
            self._before_gaps.remove(earlier)
            self.gaps += 1
        if self.options.lossy:
            return self.take()
        pattern = self.options.pattern.decode()
        raise ConnectionLost(f"the connection was lost: messages on {pattern} may be missing")

    def _answered(self, status: int, code: int, detail: bytes) -> None:
        if status != Status.ACCEPTED:
            self.end(partial(Refused, code=code_name(code)), detail.decode(errors="replace"))
            return
        self._start_session(**json.loads(detail))
        self.live, self._server_window = True, self.session.window
        self.opening.succeed(None)
        if self.ended:  # it was closed while the question was on its way
            self.close()
        elif self._joins_shut():
            if self._stopping or self._window is not None:
                self.session.resize(0 if self._stopping else self._window or 0)
            may_lose = self._reclaiming and self.session.unsettled() > 0
            self._ask_window(0 if may_lose else self._usable_window(), self._reclaimed)

    def _ask_window(self, window: int, on_answer: Callable[..., None]) -> None:
        self._server_window, tag = window, next(self._channel.tags)
        self._channel.ask(tag, frames.RESIZE.pack(tag, self.tag, window), Callbacks(on_answer))

    def _usable_window(self) -> int:
        """A job that was lost takes up room until the program has done with it, or wants another.

        Otherwise a hung worker that was kicked would be sent the very job that the kick had freed.
        """
        if self._is_stuck() or self._settlements.is_full():
            return 0
        is_on_it = self._is_on_a_job() and self._asked_at <= self._reclaimed_at
        return max(0, self.session.window - self.session.lost_in_hand * is_on_it)

    def _fit_window(self) -> None:
        if self._reclaiming or self._stopping:
            return
        window = self._usable_window()
        if window != self._server_window:
            self._ask_window(window, self._resized)
        elif self._is_stuck():
            self._resized()

    def _start_session(
        self, window: int, retry_timeout: float, identity: str | None = None, **_: object
    ) -> None:
        check_count("the window", window, 1, MAX_WINDOW)
        check_retry_timeout("the retry timeout", retry_timeout)
        old, terms = self.session, (self._channel, self._clock, self.tag, window)
        if identity is None:
            self.session = ConsumerSession(*terms, retry_timeout)
        elif isinstance(old, GroupSession) and old.identity == int(identity):
            old.retry_timeout = retry_timeout
        else:
            check_count("the identity", int(identity), 0, 2**64 - 1)
            self.session = GroupSession(*terms, retry_timeout, int(identity), self._settlements)
            self.session.drops_stopped = self.drops_stopped

    def _resized(self, *_: object) -> None:
        """No job that was sent under the old window can still come."""
        if self.options.group:
            self.session.release_excess(0 if self._is_stuck() else self.session.window)

    def _reclaimed(self, *_: object) -> None:
        self._reclaiming, self._reclaimed_at = False, self._asked_at
        self._resized()
        self._fit_window()
        self.notify()

    def _unanswered(self, error: RouterError) -> None:
        if self.opening.done:
            return  # it is asked again on the next connection
        if isinstance(error, Unreachable):
            self.end(Unreachable, str(error))
        elif isinstance(error, Refused):
            self.end(partial(Refused, code=error.code), str(error))
        else:
            self.subscribe()


class _Opening(Pending[None]):
    def __init__(self, consumer: Consumer[Any]) -> None:
        self._consumer = consumer

    def abandon(self) -> None:
        self._consumer.close()


class _Change(Question[None]):
    """If the connection is lost first, the next one begins as if it had been made."""

    def fail(self, error: Exception) -> None:
        self.succeed(None)
