"""A broker for Dramatiq: `dramatiq.set_broker(RouterBroker())`."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, cast

import dramatiq
from dramatiq.errors import ConnectionClosed, DecodeError, QueueJoinTimeout
from dramatiq.middleware import AgeLimit, SkipMessage
from dramatiq.results import Results

import router
from router import describe_error
from router.contrib import keys
from router.contrib.follow_ups import AS_FOLLOW_UP, persist
from router.contrib.keys import Naming
from router.contrib.names import MAX_WINDOW, priority, word
from router.contrib.rates import GRACE, Rates

GROUP = "dramatiq"
JOIN_POLL_SECONDS = 0.05
ENDINGS = "process_message", "skip_message"


class Dropped(Exception):
    """The result of a message that was a duplicate, or was replaced or cancelled."""


class RouterBroker(dramatiq.Broker):
    """It takes the arguments of `router.connect`, and Dramatiq's `middleware`.

    `policies` has the `rate`, `concurrency`, `per_partition`, `partition_rate` and `keep` of
    queues, by their names. It connects in the background, so that actors can be imported while
    the router is away.
    """

    def __init__(
        self,
        addr: str | int | None = None,
        *,
        middleware: list[dramatiq.Middleware] | None = None,
        policies: Mapping[str, Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._policies = {_queue(name): policy for name, policy in (policies or {}).items()}
        if unknown := set().union(*self._policies.values()).difference(keys.POLICY):
            raise ValueError(f"a policy has {', '.join(keys.POLICY)}, and no {min(unknown)}")
        # The message that a worker's thread is on.
        self._current = ContextVar[_Delivery | None]("current", default=None)
        self._threads: _Threads | None = None  # once there is a worker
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
        steps = [step.options for step in _steps(message)]
        if "group_completion_uuid" in steps[-1] and any(step.get("key") for step in steps):
            raise ValueError(
                "a group with completion callbacks would wait for ever for a duplicate"
            )
        self.emit_before("enqueue", message, delay)
        current = self._current.get()
        if current and (current.has_ended or current.message_id == message.message_id):
            current.add_follow_up(message, delay)
        else:
            outgoing = _Outgoing(message, message.encode(), delay)
            with _as_dramatiq_error():
                self._publish(outgoing)
            self.emit_after("enqueue", message, delay)
        return message

    def emit_before(self, signal: str, *args: Any, **kwargs: Any) -> None:
        if signal == "worker_boot":
            self._threads = _Threads(self.client, args[0].worker_threads)
        elif signal == "process_message" and isinstance(args[0], _Delivery):
            self._current.set(args[0])
            if self._drop_if_stopped(args[0]):
                raise SkipMessage
        super().emit_before(signal, *args, **kwargs)

    def emit_after(self, signal: str, *args: Any, **kwargs: Any) -> None:
        """Publish follow-ups after the last middleware, when no time limit can interrupt them."""
        if not (signal in ENDINGS and isinstance(delivery := args[0], _Delivery)):
            return super().emit_after(signal, *args, **kwargs)
        delivery.end(sys.exception() if signal == "skip_message" else None)
        try:
            super().emit_after(signal, *args, **kwargs)
        finally:
            self._current.set(None)
            while delivery.follow_ups:
                self._follow_up(delivery, delivery.follow_ups.pop(0))
        return None

    def consume(
        self, queue_name: str, prefetch: int = 1, timeout: int = 30_000
    ) -> dramatiq.Consumer:
        with _as_dramatiq_error():
            queue, window = _queue(queue_name), min(prefetch, MAX_WINDOW)
            policy = self._policies.get(queue, {})
            jobs = self.client.subscribe(
                queue, group=GROUP, window=0, max_hold=None, drop_stopped=False, **policy
            )
            (threads := self._threads or _Threads(self.client, 0)).add_queue(queue)
        return _Consumer(jobs, window, timeout / 1000, threads)

    def find(self, key: str, queue_name: str = "default") -> router.JobInfo | None:
        """What the router knows of the newest message with this key."""
        with _as_dramatiq_error():
            return self.client.job(queue=_queue(queue_name), key=key, group=GROUP)

    def cancel(self, key: str, queue_name: str = "default", *, running: bool = False) -> bool:
        """Return True if that message will not start, or be retried.

        With `running`, even if a worker has it. An actor that has started goes on.
        """
        with _as_dramatiq_error():
            return keys.cancel(self.client, self.find(key, queue_name), self._drop, running)

    def flush(self, queue_name: str) -> None:
        """Drop what waits, what is delayed, and the dead letters."""
        with _as_dramatiq_error():
            for group in self._groups(queue_name):
                self.client.purge(group.pattern, GROUP)
            self.client.purge_dead_letters(pattern=_queue(queue_name), group=GROUP)

    def flush_all(self) -> None:
        for queue_name in self.queues:
            self.flush(queue_name)

    def join(self, queue_name: str, *, timeout: int | None = None) -> None:
        """Wait until the queue has no message that waits, is delayed or is being worked on."""
        began = time.monotonic()
        with _as_dramatiq_error():
            while any(
                g.waiting + g.held_back + g.delayed + g.in_flight for g in self._groups(queue_name)
            ):
                if timeout is not None and time.monotonic() - began >= timeout / 1000:
                    raise QueueJoinTimeout(queue_name)
                time.sleep(JOIN_POLL_SECONDS)

    def close(self) -> None:
        self.client.close()

    def _groups(self, queue_name: str) -> list[router.GroupInfo]:
        return [g for g in self.client.groups() if g[:2] == (_queue(queue_name), GROUP)]

    def _publish(
        self, outgoing: "_Outgoing", parent: router.Job | None = None, **terms: Any
    ) -> None:
        message, payload, _ = outgoing
        queue, rank = _queue(message.queue_name), priority(message.options.get("broker_priority"))
        terms |= {"delay": outgoing.delay, "priority": rank}
        publish: Callable[..., object] = partial(self.client.publish, queue, payload, **terms)
        if named := Naming.read(message.message_id, message.options):
            named = named.after(parent.key if parent and parent.queue == queue else None)
            publish = partial(named.publish, self.client, queue, payload, self._drop, **terms)
        if not publish(optional=True):  # no worker has ever been up
            self.client.declare_group(queue, GROUP, **self._policies.get(queue, {}))
            publish()

    def _drop(self, payload: bytes, why: str) -> None:
        """Give it a result, and each later step of its pipeline too."""
        for step in _steps(dramatiq.Message.decode(payload)):
            for results in (each for each in self.middleware if isinstance(each, Results)):
                results.backend.store_exception(step, Dropped(why), results.result_ttl)

    def _drop_if_stopped(self, delivery: "_Delivery") -> bool:
        if why := keys.why_stopped(delivery.job):
            delivery.dropped = why
            self._drop(delivery.job.payload, why)
        return bool(why)

    def _follow_up(self, delivery: "_Delivery", outgoing: "_Outgoing") -> None:
        job, (message, payload, _) = delivery.job, outgoing
        is_retry = message.message_id == delivery.message_id
        if is_retry and self._drop_if_stopped(delivery):
            return
        delivery.is_retried |= is_retry
        try:
            if is_retry and (job.key or job.partition) and _queue(message.queue_name) == job.queue:
                persist(partial(job.release, outgoing.delay, payload=payload))
            else:
                persist(partial(self._publish, outgoing, job, **AS_FOLLOW_UP))
        except router.Closed:
            raise  # the worker is ending, and has given the message back
        except (router.RouterError, ValueError, TypeError) as error:
            delivery.cannot_go_on(error)
        else:
            self.emit_after("enqueue", message, outgoing.delay_ms)


class _Outgoing(NamedTuple):
    message: dramatiq.Message[Any]
    payload: bytes
    delay_ms: int | None

    @property
    def delay(self) -> float:
        return max(0, self.delay_ms or 0) / 1000


class _Delivery(dramatiq.MessageProxy):
    def __init__(self, job: router.Job) -> None:
        super().__init__(dramatiq.Message.decode(job.payload))
        self.job, self.redelivered = job, job.attempt > 1
        self.follow_ups: list[_Outgoing] = []  # its retry, its next step, its callbacks
        self.has_ended = self.is_retried = False
        self._unsendable = self.dropped = ""

    def end(self, skip: BaseException | None) -> None:
        """Its actor has returned or raised, or else it was skipped. Its middleware runs next."""
        self.has_ended = True
        if skip and not self.failed:
            self.dropped = "skipped"
        elif skip and _is_from_age_limit(skip):
            self.dropped = "expired"

    def add_follow_up(self, message: dramatiq.Message[Any], delay: int | None) -> None:
        try:
            self.follow_ups.append(_Outgoing(message, message.encode(), delay))
        except Exception as error:  # whatever the encoder raises
            self.cannot_go_on(error)
            raise

    def cannot_go_on(self, error: Exception) -> None:
        """Make a dead letter of it, which can be requeued once the cause is mended."""
        self.fail()
        self._unsendable = f"what follows it cannot be published: {error}"

    def settle(self) -> None:
        """Dramatiq also acks one that was skipped, or that raised with no `Retries` middleware."""
        if self._unsendable:
            self.job.reject(self._unsendable)
        elif self.is_retried and not self.failed:
            keys.ack(self.job)
        elif self.dropped:
            self.job.cancel(self.dropped)
        elif error := self._exception:
            self.job.reject(
                describe_error(error), traceback="".join(traceback.format_exception(error))
            )
        elif self.failed:
            self.job.reject("failed")
        else:
            keys.ack(self.job)


class _Threads:
    """A worker's. If one of its queues has a rate, a message is taken only for a free one."""

    def __init__(self, client: router.Client, count: int) -> None:
        self.count, self._taken, self._freed = count, 0, threading.Condition()
        self._rates = Rates(client, lambda: None) if count else None
        self._queues: list[str] = []

    def add_queue(self, queue: str) -> None:
        if self._rates:
            self._rates.ask()
            self._queues.append(queue)

    def is_paced(self) -> bool:
        return any((queue, GROUP) in (self._rates or ()) for queue in self._queues)

    def take(self, timeout: float) -> bool:
        with self._freed:
            may_take = self._freed.wait_for(self._has_room, timeout)
            self._taken += may_take
            return may_take

    def free(self) -> None:
        with self._freed:
            self._taken -= 1
            self._freed.notify()

    def _has_room(self) -> bool:
        return self._taken < self.count or not self.is_paced()


class _Consumer(dramatiq.Consumer):
    def __init__(
        self,
        jobs: router.Subscription[router.Job],
        prefetch: int,
        timeout: float,
        threads: _Threads,
    ) -> None:
        self._jobs, self._prefetch, self._timeout, self._threads = jobs, prefetch, timeout, threads
        self._window, self._is_resting = 0, False

    def __next__(self) -> _Delivery | None:
        with _as_dramatiq_error(), suppress(TimeoutError):
            if job := self._wake() if self._is_resting else self._take():
                try:
                    return _Delivery(job)
                except (DecodeError, TypeError, KeyError):
                    self._threads.free()
                    job.reject("it is not a Dramatiq message")
        return None

    def ack(self, message: dramatiq.MessageProxy) -> None:
        self._threads.free()
        cast(_Delivery, message).settle()

    def nack(self, message: dramatiq.MessageProxy) -> None:
        message.fail()
        self.ack(message)

    def requeue(self, messages: Iterable[dramatiq.MessageProxy]) -> None:
        for message in messages:
            self._threads.free()
            cast(_Delivery, message).job.release()

    def close(self) -> None:
        self._jobs.stop()  # which leaves us the tasks that are still running

    def _take(self) -> router.Job | None:
        """If other queues keep every thread busy, give back what has come, and get no more."""
        job = self._receive(self._timeout)
        if self._threads.take(GRACE):
            return job
        self._window, self._is_resting = 0, True
        self._jobs.resize(0)
        job.release()
        return None

    def _wake(self) -> router.Job | None:
        """Keep a thread while its job comes, or a queue that has not rested would always get it."""
        if not self._threads.take(self._timeout):
            self._jobs.resize(0)  # again, which says that this worker is busy and not gone
            return None
        self._is_resting = False
        try:
            return self._receive(GRACE)
        except BaseException:
            self._threads.free()
            raise

    def _receive(self, timeout: float) -> router.Job:
        most = self._threads.count if self._threads.is_paced() else MAX_WINDOW
        if (window := min(self._prefetch, most)) != self._window:
            self._jobs.resize(window)
            self._window = window
        return keys.hold(self._jobs.receive(timeout))


def _steps(message: dramatiq.Message[Any]) -> Iterator[dramatiq.Message[Any]]:
    """It, and the rest of its pipeline."""
    yield message
    while following := message.options.get("pipe_target"):
        yield (message := dramatiq.Message(**following))


def _is_from_age_limit(skip: BaseException) -> bool:
    """Any other middleware that fails a message as it skips it wants a dead letter."""
    code = AgeLimit.before_process_message.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_tb(skip.__traceback__))


def _queue(queue_name: str) -> str:
    return f"dramatiq.{word(queue_name)}"


@contextmanager
def _as_dramatiq_error() -> Iterator[None]:
    try:
        yield
    except (router.ConnectionLost, router.Closed) as error:
        raise ConnectionClosed(error) from error
