"""What the blocking client hands out: messages, jobs and subscriptions."""

from collections.abc import Iterator
from time import monotonic
from typing import Generic, Self, TypeVar

from router.client import calls
from router.client.errors import Closed
from router.client.feeds import BaseSubscription
from router.client.inbox import BaseMessage
from router.client.jobs import BaseDeadLetter, BaseJob
from router.client.link import Link
from router.client.options import Payload, Timeout, seconds


class Message(BaseMessage):
    """A direct message or a request. `payload` is its bytes."""

    __slots__ = ()

    def reply(self, payload: Payload) -> bool:
        """Answer a request, or else send to the sender. Return False if nobody is there for it."""
        return bool(self._link.run(calls.reply, self, payload))

    def decline(self) -> None:
        """If it is a request, have its caller raise NoReply now."""
        self._link.settle(calls.decline, self._link.session, self)


class Job(BaseJob):
    """A queue message. `payload` is its bytes. Only the first call that settles it counts.

    `with job:` keeps it from timing out, and acks it at the end. On an exception it nacks it with
    a delay of 1, 10, then 60 seconds, and lets the exception through.
    """

    __slots__ = ()

    def ack(self) -> None:
        """Settle it as done."""
        if self._ack(monotonic()):
            self._delivery.link.settle(self._delivery.membership.send_acks)

    def nack(self, delay: float = 0) -> None:
        """Have it sent again, after `delay` seconds. That uses up one of its retries."""
        self._delivery.link.settle(self._nack, delay)

    def reject(self, reason: str = "rejected") -> None:
        """Make it a dead letter at once. The first 255 bytes of `reason` are kept."""
        self._delivery.link.settle(self._reject, reason)

    def __enter__(self) -> Self:
        self._delivery.feed.in_block.add(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.ack()
        else:
            self._delivery.link.settle(self._fail, error)
        self._delivery.feed.in_block.discard(self)


class DeadLetter(Job, BaseDeadLetter):
    """A message that was rejected or used up its retries. `ack()` deletes it."""

    __slots__ = ()

    def requeue(self, *, timeout: Timeout = ...) -> None:
        """Return it to its own group alone, as new. Raises Unavailable if that group is gone."""
        self._delivery.link.run(calls.requeue, self, timeout)
        self._settled = True


J = TypeVar("J", bound=Job)


class Subscription(BaseSubscription[J, Link], Generic[J]):
    """Queue messages, to iterate over or to `receive`. Leaving its `with` block closes it."""

    def receive(self, timeout: float | None = None) -> J:
        """Take the next message. Raises TimeoutError after `timeout`, and Closed once stopped."""
        job = self._feed.take() or self._link.wait(self._feed.take, seconds(timeout))
        if self._feed.terms.lossy:
            job.ack()
        return job

    def __iter__(self) -> Iterator[J]:
        """Take messages until stopped. None times out during the loop's body."""
        feed, held = self._feed, self._feed.in_loop
        while True:
            try:
                job = self.receive()
            except Closed:
                break
            held.add(job)
            try:
                yield job
            finally:
                held.discard(job)
        self._link.finish(self._link.settle(feed.wind_down))

    def close(self) -> None:
        """Unsubscribe now. What is unsettled goes back to its group, and costs no attempt."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        leaving = self._link.settle(self._feed.close, error)
        if error is None:
            self._link.finish(leaving)
