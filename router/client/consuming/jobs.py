"""Queue messages in the client."""

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from traceback import format_exception
from typing import Any

from msgspec import Struct

from router.client.answers import DeadLetterInfo
from router.client.arguments import Headers, Moment, Payload, Timeout, to_bytes, to_delay
from router.client.consuming.sessions import ConsumerSession
from router.client.errors import Closed, JobCancelled, Refused, describe_error
from router.client.pending import Pending
from router.client.sending.send_queues import release
from router.client.sending.sends import Send
from router.client.twins import Local, Procedure, call
from router.wire import frames
from router.wire.headers import read_headers
from router.wire.limits import MAX_RESULT, MAX_SECONDS
from router.wire.text import cut_text, cut_traceback
from router.wire.vocabulary import Verdict


class Delivery(Struct):
    """What the messages of one frame have in common."""

    driver: Any
    session: ConsumerSession
    sent_after: float  # on our clock. The frame may then have waited long in the socket
    queue: bytes
    attempt: int
    first: int  # the number of the first message, which has `id`; the others follow on
    id: bytes
    published_at: int  # in microseconds
    headers: Sequence[bytes] = ()  # of each message, packed; or none at all
    keys: Sequence[bytes] = ()  # of each message; or none at all
    partition: bytes = b""
    death: DeadLetterInfo | None = None


class BaseJob(Local):
    """A queue message. `payload` is its bytes. Only the first call that settles it counts."""

    __slots__ = ("_bad_result", "_delivery", "_held_since", "_number", "_settled", "payload")

    _held_since: float  # when the program took it, or last called `hold`

    def __init__(self, delivery: Delivery, number: int, payload: bytes) -> None:
        self._delivery = delivery
        self._number = number
        self._settled = self._bad_result = False
        self.payload = payload

    @property
    def queue(self) -> str:
        """The queue that it was published to."""
        return self._delivery.queue.decode()

    @property
    def attempt(self) -> int:
        """Which delivery this is, from 1. For a dead letter, the last that it had."""
        return self._delivery.attempt

    @property
    def id(self) -> str:
        """It is the same in every group, and over retries, requeues and restarts."""
        return f"{int.from_bytes(self._delivery.id) + self._number - self._delivery.first:032x}"

    @property
    def headers(self) -> dict[str, str]:
        """The headers that it was published with."""
        packed = self._delivery.headers
        return read_headers(packed[self._number - self._delivery.first]) if packed else {}

    @property
    def key(self) -> str | None:
        """The key that it was published with. Only a group tells it."""
        keys = self._delivery.keys
        return keys[self._number - self._delivery.first].decode() if keys else None

    @property
    def partition(self) -> str | None:
        """The partition that it was published in. Only a group tells it."""
        return self._delivery.partition.decode() or None

    @property
    def published_at(self) -> float:
        """When the server took it, in seconds since 1970 as `time.time()` gives them."""
        return self._delivery.published_at / 1e6

    @property
    def handle(self) -> str:
        """For `client.release`, which another process can call with it. Only a group has one."""
        return self._delivery.session.handle_of(self._number, self.queue)

    @property
    def cancelled(self) -> bool:
        """Whether it has been cancelled while it runs. A long job should look now and then."""
        return self._delivery.session.stopped.get(self._number, False)

    @property
    def superseded(self) -> bool:
        """Whether it has been replaced, or done by another worker. It may finish even so."""
        return not self._delivery.session.stopped.get(self._number, True)

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<{kind} on {self.queue}, attempt {self.attempt}: {self.payload[:40]!r}>"

    @property
    def _driver(self) -> Any:
        return self._delivery.driver

    @call
    def ack(self, result: Payload | None = None) -> None:
        """Settle it as done. A group keeps a `result` of up to 60 KiB, for `client.result`."""
        if result is not None:
            self._driver.step(self._ack_with, result)
        elif not self._settled:
            self._settled = True
            delivery = self._delivery
            if delivery.session.note_ack(self._number):
                delivery.driver.step(delivery.session.send_acks_now)

    @call
    def nack(self, delay: Moment = 0, reason: str = "nacked", *, traceback: str = "") -> None:
        """Have it sent again, after `delay` seconds. That uses up a retry.

        If it was the last, `reason` is the dead letter's. Both texts go into its `failures`.
        """
        self._driver.step(self._settle, Verdict.NACK, _to_ms(delay), *_why(reason, traceback))

    @call
    def release(
        self, delay: Moment = 0, *, payload: Payload | None = None, headers: Headers = None
    ) -> Procedure[None]:
        """Give it back, to be sent again at once or after `delay`. That uses up nothing.

        With a new `payload` or new `headers`, it returns once they are stored, as a publish does.
        """
        if payload is None and headers is None:
            self._driver.step(self._settle, Verdict.RELEASE, _to_ms(delay))
        elif not self._settled:
            payload = self.payload if payload is None else payload
            headers = self.headers if headers is None else headers
            yield from release(self._driver, self.handle, payload, delay, headers, ...)
            BaseJob.ack(self)  # of its old number, which only frees its place in the window

    @call
    def progress(self, text: str) -> None:
        """Say how far it has got, in up to 255 bytes, for `client.job`. It is a `hold` too."""
        self._driver.step(self._hold, cut_text(text))

    @call
    def hold(self) -> None:
        """Keep it from timing out until it is settled, for up to `max_hold` from now.

        Raises JobCancelled if it is `cancelled`.
        """
        self._driver.step(self._hold)

    @call
    def reject(self, reason: str = "rejected", *, traceback: str = "") -> None:
        """Make it a dead letter at once. The first 255 bytes of `reason` are kept."""
        self._driver.step(self._settle, Verdict.REJECT, 0, *_why(reason, traceback))

    @call
    def cancel(self, reason: str = "cancelled") -> None:
        """In a group, end it as cancelled. It is not sent again, and its key is free."""
        self._driver.step(self._settle, Verdict.CANCEL, 0, cut_text(reason))

    def _enter_block(self) -> None:
        self._delivery.session.in_block.add(self)

    def _exit_block(self, error: BaseException | None, is_to_blame: bool = False) -> None:
        """Ctrl-C and a clean exit cost it nothing, unless it is known to have caused them."""
        try:
            if error is None:
                BaseJob.ack(self)
                return
            with suppress(Closed):  # the program has its own error to hear of
                if self.cancelled:
                    self._driver.step(self._settle, Verdict.CANCEL)
                elif is_to_blame or not _is_clean_end(error):
                    self._driver.step(self._fail, error)
                else:
                    self._driver.step(self._settle, Verdict.RELEASE)
        finally:
            self._delivery.session.in_block.discard(self)

    # What follows runs in a step of the driver.

    def _ack_with(self, result: Payload) -> None:
        try:
            if (size := len(packed := to_bytes(result, sys.maxsize, "result"))) > MAX_RESULT:
                raise ValueError(f"the result is {size:,} bytes; the limit is {MAX_RESULT:,}")
            if not self._settled:
                self._delivery.session.ack_with(self._number, packed)
                self._settled = True
        except (TypeError, ValueError):
            self._bad_result = True
            raise

    def _hold(self, progress: bytes | None = None) -> None:
        if self.cancelled:
            raise JobCancelled(f"the job {self.id} has been cancelled")
        if not self._settled:
            self._delivery.session.hold_until_settled(self)
            if progress is not None:
                self._delivery.session.report_progress(self._number, progress)

    def _fail(self, error: BaseException, verdict: Verdict = Verdict.FAIL) -> None:
        """If its result was refused, the work is done, and a retry would only do it again."""
        why = _why(describe_error(error), "".join(format_exception(error)))
        self._settle(Verdict.REJECT if self._bad_result else verdict, 0, *why)

    def _settle(self, verdict: Verdict, delay_ms: int = 0, *why: bytes) -> None:
        if not self._settled:
            self._delivery.session.settle(self._number, self.attempt, verdict, delay_ms, *why)
            self._settled = True


class BaseDeadLetter(BaseJob):
    """A message that was rejected or used up its retries. `ack()` deletes it."""

    __slots__ = ()

    @property
    def pattern(self) -> str:
        """The pattern of the subscription that it died in."""
        return self._death.pattern

    @property
    def group(self) -> str | None:
        """The group that it died in, or None for a plain subscription."""
        return self._death.group

    @property
    def reason(self) -> str:
        """Why its last attempt failed: an exception, a reason that was given, or "timed out"."""
        return self._death.reason

    @property
    def died_at(self) -> float:
        """When it became a dead letter, in seconds since 1970."""
        return self._death.died_at

    @call
    def requeue(self, *, timeout: Timeout = ...) -> Procedure[None]:
        """Return it to its own group alone, as new. Raises Unavailable if that group is gone."""
        session = self._driver.own_session()
        yield from self._driver.start(self._requeue, session, session.options.resolve(timeout))
        self._settled = True

    def _requeue(self, session: Any, timeout: float) -> Pending[Any]:
        holder, tag = self._delivery.session, next(session.channel.tags)
        if self._settled or not holder.is_current():
            why = "this dead letter is no longer held: it was settled, or the connection ended"
            raise Refused(why, "not_held")
        label, send = f"the home of this dead letter on {self.queue}", Send([b""], timeout)
        session.sends.add_single(
            label, tag, frames.REQUEUE.pack(tag, holder.tag, self._number), send
        )
        return send

    @property
    def _death(self) -> DeadLetterInfo:
        assert self._delivery.death is not None
        return self._delivery.death


def _is_clean_end(error: BaseException) -> bool:
    is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0)
    return is_clean_exit or isinstance(error, KeyboardInterrupt)


def _why(reason: str, traceback: str) -> tuple[bytes, bytes]:
    return cut_text(reason), cut_traceback(str(traceback))


def _to_ms(delay: Moment) -> int:
    return math.ceil(to_delay(delay, MAX_SECONDS) * 1000)
