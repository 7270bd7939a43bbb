"""A subscription as the client sees it: what is buffered, what is held, and how it ends."""

import json
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, repeat
from typing import Any, Generic, NamedTuple, TypeVar

from router.client.channel import Callbacks, Channel, Question
from router.client.consuming.consumer_session import ConsumerSession
from router.client.consuming.jobs import BaseJob, Delivery
from router.client.errors import Closed, ConnectionLost, Refused, RouterError
from router.client.pending import Pending, Signal
from router.wire import frames
from router.wire.frames import Status
from router.wire.limits import MAX_WINDOW, check_count, check_retry_timeout

J = TypeVar("J", bound=BaseJob)


class ConsumerOptions(NamedTuple):
    """The fields of a Subscribe frame. Zero asks for the server's default."""

    lossy: bool
    window: int
    retry_ms: int
    pattern: bytes
    group: bytes


class Consumer(Signal, Generic[J]):
    """`take`, `stop` and `drop` are called without the shell's lock; all else with it."""

    def __init__(
        self,
        channel: Channel,
        driver: Any,
        by_tag: "dict[int, Consumer[Any]]",
        job_type: type[J],
        options: ConsumerOptions,
        max_hold: float,
    ) -> None:
        """It puts itself in `by_tag` for as long as it is live."""
        super().__init__()
        self._channel, self._driver, self._by_tag = channel, driver, by_tag
        self._job_type, self.options, self._max_hold = job_type, options, max_hold
        self.opening: Pending[None] = _Opening(self)
        self.session = ConsumerSession(channel, driver.clock)  # until the server has answered
        self.live = False
        self.missed = 0
        self.ended: tuple[type[RouterError], str] | None = None
        self._current: J | None = None  # the last one taken
        self._stopping = self._dropped = False
        self._before_gap: deque[J] | None = None  # what a lost connection had brought
        self._progress = (0, 0)  # the jobs taken and settled, as of the last tick
        self._active_at = self._held_at = channel.now
        self._tag = 0

    def subscribe(self) -> None:
        self._tag = next(self._channel.tags)
        frame = frames.SUBSCRIBE.pack(self._tag, *self.options)
        self._channel.ask(self._tag, frame, Callbacks(self._answered, self._unanswered))

    def take(self) -> J | None:
        if self._stopping or self._before_gap is not None:
            return self._take_interrupted()
        try:
            job: J = self.session.buffer.popleft()
        except IndexError:
            self._current = None
            return None
        self._current = job
        return job

    def stop(self) -> None:
        """Hand out no more, and unsubscribe once the current job is settled."""
        self._stopping = True

    def drop(self) -> None:
        """Nothing can take its jobs any more. Unsubscribe once those taken are settled."""
        self._dropped = True

    def deliver(self, delivery: Delivery, first: int, payloads: Iterable[bytes]) -> None:
        if self.options.lossy:
            self.missed += first - self.session.next_number
        jobs = list(map(self._job_type, repeat(delivery), count(first), payloads))
        self.session.add(first, jobs, is_retry=delivery.attempt > 1)
        self.notify()

    def tick(self) -> None:
        now, session = self._channel.now, self.session
        session.send_acks()
        if (progress := (session.unsettled(), session.settled)) != self._progress:
            self._progress, self._active_at = progress, now
        has_timed_out = self._idle_for(session.retry_timeout)
        if self._dropped and (has_timed_out or not session.unsettled()):
            self.wind_down()
        if self._stopping:
            self.notify()
            if has_timed_out or not self._current or self._current._settled:
                self.wind_down()
        is_due = now - self._held_at >= session.retry_timeout / 4
        if is_due and self.live and not self.options.lossy and not self._idle_for(self._max_hold):
            self._held_at = now
            session.hold()

    def wind_down(self) -> Pending[None]:
        """After `stop`: unsubscribe, unless another thread or task is still at work."""
        is_at_work = self.session.in_loop or self.session.in_block
        return Pending[None]().succeed(None) if is_at_work else self.close()

    def close(self, error: BaseException | None = None) -> Pending[None]:
        """Unsubscribe. If `error` ends the program, the job that it was working on is to blame."""
        if isinstance(error, Exception) and self._current:
            self._current._nack(0)
        self.session.send_acks()
        was_live = self.live
        self.end(Closed, "the subscription is closed")
        if was_live:
            return _Leaving(self._channel, lambda *_: None, frames.UNSUBSCRIBE, self._tag)
        self._channel.withdraw(self._tag)
        return Pending[None]().succeed(None)

    def end(self, kind: type[RouterError], why: str) -> None:
        self.ended = self.ended or (kind, why)
        self._stopping, self.live = True, False
        self._by_tag.pop(self._tag, None)
        self.session.clear_buffer()
        if not self.opening.done:
            self.opening.fail(kind(why))
        self.notify()

    def lost(self) -> None:
        if not self.live:
            return
        self.live = False
        del self._by_tag[self._tag]
        if self.options.group:
            self.session.clear_buffer()  # they have gone back to the group
        elif not self.options.lossy and self._before_gap is None:
            self._before_gap = self.session.buffer
            self.session = ConsumerSession(self._channel, self._driver.clock)
            self.notify()

    def _idle_for(self, seconds: float) -> bool:
        return self._channel.now - self._active_at >= seconds

    def _take_interrupted(self) -> J | None:
        self._current, earlier = None, self._before_gap
        if self._stopping or earlier is None:
            kind, why = self.ended or (Closed, "the subscription was stopped")
            raise kind(why)
        with suppress(IndexError):
            return earlier.popleft()
        self._before_gap = None
        pattern = self.options.pattern.decode()
        raise ConnectionLost(f"the connection was lost: messages on {pattern} may be missing")

    def _answered(self, status: int, _: int, detail: bytes) -> None:
        if status != Status.ACCEPTED:
            self.end(Refused, detail.decode(errors="replace"))
            return
        agreed = json.loads(detail)
        window, retry_timeout = agreed["window"], agreed["retry_timeout"]
        check_count("the window", window, 1, MAX_WINDOW)
        check_retry_timeout("the retry timeout", retry_timeout)
        clock = self._driver.clock
        self.session = ConsumerSession(self._channel, clock, self._tag, window, retry_timeout)
        self._by_tag[self._tag] = self
        self.live = True
        self.opening.succeed(None)
        if self.ended:  # it was closed while the question was on its way
            self.close()

    def _unanswered(self, error: RouterError) -> None:
        if not self.opening.done:
            self.end(type(error), str(error))


class _Opening(Pending[None]):
    def __init__(self, consumer: Consumer[Any]) -> None:
        super().__init__()
        self._consumer = consumer

    def abandon(self) -> None:
        self._consumer.close()


class _Leaving(Question[None]):
    def fail(self, error: Exception) -> None:
        self.succeed(None)  # a lost connection ends the subscription just as well
