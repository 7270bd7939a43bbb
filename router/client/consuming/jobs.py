"""Queue messages in the client."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from router.client.consuming.consumer_session import ConsumerSession
from router.client.errors import Closed
from router.client.local import Local
from router.wire.frames import Verdict
from router.wire.limits import MAX_SECONDS, MAX_TEXT, check_range

RETRY_DELAYS = (1, 10, 60)


@dataclass(slots=True)
class Delivery:
    """What the messages of one frame have in common."""

    driver: Any
    session: ConsumerSession
    queue: str
    attempt: int
    pattern: str = ""
    group: str = ""
    reason: str = ""


class BaseJob(Local):
    """What the two shells' queue messages have in common."""

    __slots__ = ("_delivery", "_number", "_settled", "payload")

    def __init__(self, delivery: Delivery, number: int, payload: bytes) -> None:
        self._delivery = delivery
        self._number = number
        self._settled = False
        self.payload = payload

    @property
    def queue(self) -> str:
        """The queue that it was published to."""
        return self._delivery.queue

    @property
    def attempt(self) -> int:
        """Which delivery this is, from 1. For a dead letter, the last that it had."""
        return self._delivery.attempt

    def __repr__(self) -> str:
        kind = type(self).__name__
        return f"<{kind} on {self.queue}, attempt {self.attempt}: {self.payload[:40]!r}>"

    def _ack(self) -> None:
        """Settle it as done."""
        if not self._settled:
            self._settled = True
            delivery = self._delivery
            if delivery.session.note_ack(self._number):
                delivery.driver.step(delivery.session.send_acks_now)

    def _enter_block(self) -> None:
        self._delivery.session.in_block.add(self)

    def _exit_block(self, error: BaseException | None) -> None:
        try:
            self._settle_block(error)
        finally:
            self._delivery.session.in_block.discard(self)

    def _settle_block(self, error: BaseException | None) -> None:
        if error is None:
            self._ack()
        else:
            with suppress(Closed):  # the program has its own error to hear of
                self._delivery.driver.step(self._fail, error)

    # What follows runs in a step of the driver.

    def _nack(self, delay: float) -> None:
        check_range("the delay", delay, 0, MAX_SECONDS, " s")
        self._settle(Verdict.NACK, round(delay * 1000), b"nacked")

    def _reject(self, reason: object) -> None:
        text = str(reason).encode(errors="replace")[:MAX_TEXT]
        self._settle(Verdict.REJECT, 0, text.decode(errors="ignore").encode())

    def _fail(self, error: BaseException) -> None:
        """Settle it after its `with` block has raised `error`."""
        if isinstance(error, Exception | SystemExit):
            self._nack(RETRY_DELAYS[min(self.attempt, len(RETRY_DELAYS)) - 1])
        else:  # Ctrl-C or a cancelled task is not the job's fault
            self._settle(Verdict.RELEASE)

    def _settle(self, verdict: Verdict, delay_ms: int = 0, reason: bytes = b"") -> None:
        if not self._settled:
            self._delivery.session.settle(self._number, self.attempt, verdict, delay_ms, reason)
            self._settled = True


class BaseDeadLetter(BaseJob):
    """What the two shells' dead letters have in common."""

    __slots__ = ()

    @property
    def pattern(self) -> str:
        """The pattern of the subscription that it died in."""
        return self._delivery.pattern

    @property
    def group(self) -> str | None:
        """The group that it died in, or None for a plain subscription."""
        return self._delivery.group or None

    @property
    def reason(self) -> str:
        """What was given to `reject`, or else "nacked", "timed out" or "connection lost"."""
        return self._delivery.reason
