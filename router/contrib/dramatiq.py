"""A broker for Dramatiq: `dramatiq.set_broker(RouterBroker())`."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import dramatiq
from dramatiq.errors import ConnectionClosed, DecodeError, QueueJoinTimeout

import router
from router.contrib.names import MAX_WINDOW, word
from router.contrib.outages import through_outages

GROUP = "dramatiq"
JOIN_POLL_SECONDS = 0.05
FULL_PAUSE_SECONDS = 60

# The message whose middleware is running, now that its actor has ended.
_finishing: ContextVar["_Delivery | None"] = ContextVar("finishing", default=None)


class RouterBroker(dramatiq.Broker):
    """It takes the arguments of `router.connect`, and Dramatiq's `middleware`.

    It connects in the background, so that actors can be imported while the router is away.
    """

    def __init__(
        self,
        addr: str | int | None = None,
        *,
        middleware: list[dramatiq.Middleware] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(middleware)
        options = {"lazy": True, "timeout": 30, **options}
        self.client = router.connect(addr, **options)

    def declare_queue(self, queue_name: str) -> None:
        if queue_name not in self.queues:
            self.emit_before("declare_queue", queue_name)
            self.queues[queue_name] = None
            self.emit_after("declare_queue", queue_name)

    def enqueue(
        self, message: dramatiq.Message[Any], *, delay: int | None = None
    ) -> dramatiq.Message[Any]:
        seconds = max(0, delay or 0) / 1000
        publish = partial(self._publish, _queue(message.queue_name), message.encode(), seconds)
        self.emit_before("enqueue", message, delay)
        with _as_dramatiq_error():
            if finishing := _finishing.get():
                finishing.follow_up(publish)
            else:
                publish()
        self.emit_after("enqueue", message, delay)
        return message

    def emit_after(self, signal: str, *args: Any, **kwargs: Any) -> None:
        is_finishing = signal == "process_message" and isinstance(args[0], _Delivery)
        token = _finishing.set(args[0] if is_finishing else _finishing.get())
        try:
            super().emit_after(signal, *args, **kwargs)
        finally:
            _finishing.reset(token)

    def consume(
        self, queue_name: str, prefetch: int = 1, timeout: int = 30_000
    ) -> dramatiq.Consumer:
        with _as_dramatiq_error():
            window = min(prefetch, MAX_WINDOW)
            jobs = self.client.subscribe(
                _queue(queue_name), group=GROUP, window=window, max_hold=None
            )
        return _Consumer(jobs, timeout / 1000)

    def flush(self, queue_name: str) -> None:
        """Drop what waits, what is delayed, and the dead letters."""
        with _as_dramatiq_error():
            self.client.declare_group(queue := _queue(queue_name), GROUP)
            self.client.purge(queue, GROUP)
            self.client.purge_dead_letters(pattern=queue, group=GROUP)

    def flush_all(self) -> None:
        for queue_name in self.queues:
            self.flush(queue_name)

    def join(self, queue_name: str, *, timeout: int | None = None) -> None:
        """Wait until the queue has no message that waits, is delayed or is being worked on."""
        began, key = time.monotonic(), (_queue(queue_name), GROUP)
        with _as_dramatiq_error():
            while any(
                g.waiting + g.delayed + g.in_flight for g in self.client.groups() if g[:2] == key
            ):
                if timeout is not None and time.monotonic() - began >= timeout / 1000:
                    raise QueueJoinTimeout(queue_name)
                time.sleep(JOIN_POLL_SECONDS)

    def close(self) -> None:
        self.client.close()

    def _publish(self, queue: str, payload: bytes, delay: float) -> None:
        if not self.client.publish(queue, payload, delay=delay, optional=True):
            self.client.declare_group(queue, GROUP)  # no worker has ever been up
            self.client.publish(queue, payload, delay=delay)


class _Delivery(dramatiq.MessageProxy):
    def __init__(self, job: router.Job) -> None:
        super().__init__(dramatiq.Message.decode(job.payload))
        self.job = job

    def follow_up(self, publish: Callable[[], None]) -> None:
        """Publish its retry or its next step. If that fails, it must run again."""
        try:
            through_outages(publish)
        except router.RouterError as error:
            self.job.nack(FULL_PAUSE_SECONDS, f"what follows it could not be published: {error}")
            raise

    def failure(self) -> str:
        error = self._exception
        return f"{type(error).__name__}: {error}" if error else "failed"


class _Consumer(dramatiq.Consumer):
    def __init__(self, jobs: router.Subscription[router.Job], timeout: float) -> None:
        self._jobs, self._timeout = jobs, timeout

    def __next__(self) -> _Delivery | None:
        with _as_dramatiq_error(), suppress(TimeoutError):
            job = self._jobs.receive(self._timeout)
            job.hold()
            try:
                return _Delivery(job)
            except (DecodeError, TypeError, KeyError):
                job.reject("it is not a Dramatiq message")
        return None

    def ack(self, message: dramatiq.MessageProxy) -> None:
        cast(_Delivery, message).job.ack()

    def nack(self, message: dramatiq.MessageProxy) -> None:
        delivery = cast(_Delivery, message)
        delivery.job.reject(delivery.failure())

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for message in messages:
            cast(_Delivery, message).job.release()

    def close(self) -> None:
        self._jobs.stop()  # which leaves us the tasks that are still running


def _queue(queue_name: str) -> str:
    return f"dramatiq.{word(queue_name)}"


@contextmanager
def _as_dramatiq_error() -> Iterator[None]:
    try:
        yield
    except (router.ConnectionLost, router.Closed) as error:
        raise ConnectionClosed(error) from error
