"""kombu's channel: publishing, consuming and settling."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from amqp.protocol import queue_declare_ok_t
from celery.exceptions import ImproperlyConfigured
from kombu.exceptions import ChannelError
from kombu.transport.base import StdChannel, to_rabbitmq_queue_arguments
from kombu.utils.uuid import uuid

import router
from router.contrib.celery import shutdown
from router.contrib.celery.bindings import Binding
from router.contrib.celery.feed import Feed
from router.contrib.celery.messages import STOPPED, Message, is_report, read_report
from router.contrib.celery.publisher import Publisher
from router.contrib.celery.topology import Topology, refuse_arguments
from router.contrib.celery.worker import acks_early, is_unknown, needs_acks_late, pool_size
from router.contrib.names import MAX_WINDOW
from router.contrib.rates import GRACE, Rates

# Seconds of deliveries at once. A busy queue must leave the worker time for others, and the solo
# pool, which runs a task in its callback, acks only after our turn.
MAX_TURN = 0.01

log = logging.getLogger(__name__)


class _Consumer(NamedTuple):
    queue: str
    no_ack: bool
    callback: Callable[[Message], object]
    feeds: list[Feed]


class Channel(StdChannel):  # type: ignore[misc]
    """Its public methods are AMQP's, under the names that kombu calls."""

    def __init__(self, connection: Any, topology: Topology, publisher: Publisher) -> None:
        self.connection, self.channel_id = connection, id(self)
        self._topology, self._client, self.publisher = topology, topology.client, publisher
        self._feeds: dict[Binding, Feed] = {}
        self._consumers: dict[str, _Consumer] = {}
        self._unacked: dict[int, Message] = {}
        self._tags = itertools.count(1)
        self._running: list[Message] = []  # acked as they started, if the channel is paced
        self._prefetch = self._pool_size = 0
        self._limit = 0  # on the messages that it holds, or 0 for none
        self._rates: Rates | None = None
        self.is_paced = False  # one of its queues has a rate, so it fetches nothing ahead
        self._busy_since: float | None = None  # while it is full, or in a consumer's callback
        self._watcher: threading.Thread | None = None

    def exchange_declare(
        self,
        exchange: str,
        type: str = "direct",
        arguments: dict[str, Any] | None = None,
        **_: object,
    ) -> None:
        refuse_arguments(f"the exchange {exchange!r}", arguments)
        self._topology.declare_exchange(exchange, type)

    def exchange_delete(self, exchange: str, **_: object) -> None:
        """An exchange is only a part of some names."""

    def prepare_queue_arguments(self, arguments: dict[str, Any], **options: Any) -> Any:
        return to_rabbitmq_queue_arguments(arguments, **options)

    def queue_declare(
        self,
        queue: str = "",
        passive: bool = False,
        auto_delete: bool = False,
        exclusive: bool = False,
        arguments: dict[str, Any] | None = None,
        **_: object,
    ) -> Any:
        if not passive:
            queue = queue or f"amq.gen-{uuid()}"
            self._topology.declare_queue(queue, auto_delete or exclusive, arguments or {})
            return queue_declare_ok_t(queue, 0, 0)
        if not (groups := self._topology.groups_of(queue)):
            raise ChannelError(f"NOT_FOUND - no queue {queue!r}", reply_code=404)
        return queue_declare_ok_t(
            queue, sum(g.waiting + g.held_back for g in groups), groups[0].members
        )

    def queue_bind(self, queue: str, exchange: str, routing_key: str = "", **_: object) -> None:
        self._topology.bind(queue, exchange, routing_key)

    def queue_unbind(self, queue: str, exchange: str, routing_key: str = "", **_: object) -> None:
        self._drop_feeds([self._topology.unbind(queue, exchange, routing_key)])

    def queue_purge(self, queue: str, **_: object) -> int:
        return sum(self._client.purge(g.pattern, g.group) for g in self._topology.groups_of(queue))

    def queue_delete(self, queue: str, if_empty: bool = False, **_: object) -> int:
        declared = self._topology.queue(queue)
        self._drop_feeds(declared.bindings + (declared.found or []))
        return self._topology.delete_queue(queue, if_empty)

    def after_reply_message_received(self, queue: str) -> None:
        self.queue_delete(queue)

    def prepare_message(
        self,
        body: bytes | str,
        priority: int | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        headers: dict[str, Any] | None = None,
        properties: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        return {
            "body": body,
            "content_type": content_type,
            "content_encoding": content_encoding,
            "headers": headers or {},
            "properties": {"priority": priority or 0, **(properties or {})},
        }

    def basic_publish(
        self,
        message: dict[str, Any],
        exchange: str,
        routing_key: str,
        mandatory: bool = False,
        **_: object,
    ) -> None:
        self.publisher.publish(message, exchange, routing_key or "", mandatory)

    def basic_qos(self, prefetch_size: int = 0, prefetch_count: int = 0, *_: object) -> None:
        self._prefetch = min(prefetch_count, MAX_WINDOW)
        self._pool_size = pool_size() or self._pool_size  # it may have grown or shrunk
        self._fit_windows()
        self._client.wake()

    def basic_consume(
        self,
        queue: str,
        no_ack: bool,
        callback: Callable[[Message], object],
        consumer_tag: str,
        arguments: dict[str, Any] | None = None,
        **_: object,
    ) -> str:
        refuse_arguments(f"the consumer of {queue!r}", arguments)
        size, wake = pool_size(), self._client.wake

        def start() -> None:
            feeds = self._feeds_of(queue)
            if self._topology.queue(queue).has_turns and acks_early():
                raise ImproperlyConfigured(
                    needs_acks_late(f"a task of {queue!r} counts towards a limit")
                )
            if size and not no_ack:
                self._pool_size, self._rates = size, self._rates or Rates(self._client, wake)
                self._rates.ask()
            self._consumers[consumer_tag] = _Consumer(queue, no_ack, callback, feeds)
            self._set_limit()
            for feed in () if self.is_paced else feeds:  # or the first job would wait for the rest
                feed.open(self._limit or MAX_WINDOW)
            self._fit_windows()
            wake()

        self.connection.start_consumer(start)
        return consumer_tag

    def basic_cancel(self, consumer_tag: str, **_: object) -> None:
        consumer = self._consumers.pop(consumer_tag, None)
        if consumer and all(other.queue != consumer.queue for other in self._consumers.values()):
            for feed in consumer.feeds:
                feed.shut()

    def basic_get(self, queue: str, no_ack: bool = False) -> Message | None:
        for feed in self._feeds_of(queue):
            while job := feed.take_one(min(len(self._unacked), MAX_WINDOW - 1)):
                if message := self._accept(job, feed, queue, no_ack):
                    return message
        return None

    def message_to_python(self, message: Message) -> Message:
        return message

    def basic_ack(self, delivery_tag: int, multiple: bool = False) -> None:
        for tag in [t for t in self._unacked if t <= delivery_tag] if multiple else [delivery_tag]:
            self._settle(tag, self._ack)

    def basic_reject(self, delivery_tag: int, requeue: bool = False) -> None:
        self._settle(delivery_tag, self._requeue if requeue else self._reject)

    def basic_recover(self, requeue: bool = False) -> None:
        for tag in list(self._unacked):
            self._settle(tag, self._requeue)

    def close(self) -> None:
        """What is unsettled goes back. That costs a retry only of a task that had started."""
        if connection := self.connection:
            if self._feeds:  # or a task whose Ack is still waiting would go back too
                self._topology.retrying.finish()
            with suppress(router.Closed):
                for message in filter(Message.has_started, list(self._unacked.values())):
                    message.job.nack(reason=STOPPED)
            self.connection, self._consumers, self._unacked = None, {}, {}
            connection.channels.remove(self)
            self._drop_feeds(list(self._feeds))

    def is_full(self) -> bool:
        return 0 < self._limit <= len(self._unacked) + len(self._running)

    def note_end(self, message: Message) -> None:
        """Of a task that was acked early. Any thread may call this."""
        if message.is_running:
            message.is_running = False
            with suppress(router.Closed):
                self._client.wake()

    def deliver(self) -> int:
        """Pass on the jobs that are here, taking from each feed in turn. Return how many."""
        if self._rates:
            self._fit_windows()
        count, until = 0, time.monotonic() + MAX_TURN
        while taken := self._deliver_round(until):
            count += taken
            if time.monotonic() > until:
                self._client.wake()
                break
        self._busy_since = (self._busy_since or time.monotonic()) if self.is_full() else None
        return count

    def _set_limit(self) -> None:
        rates, feeds = self._rates, (f for each in self._consumers.values() for f in each.feeds)
        self.is_paced = rates is not None and any(feed.binding[:2] in rates for feed in feeds)
        most = min(self._pool_size, self._prefetch or MAX_WINDOW)
        self._limit = most if self.is_paced else self._prefetch
        if self._limit and not self._watcher:
            self._watcher = threading.Thread(target=self._rest_feeds_while_busy, daemon=True)
            self._watcher.start()

    def _fit_windows(self) -> None:
        """Each queue may fill the whole limit, since any one may be the only one with work."""
        self._set_limit()
        self._running = [message for message in self._running if message.is_running]
        for queue, _, _, feeds in list(self._consumers.values()):
            running = sum(message.queue == queue for message in self._running)
            for feed in feeds:
                feed.resize(max(0, (self._limit or MAX_WINDOW) - running))

    def _rest_feeds_while_busy(self) -> None:
        """This has a thread of its own, since the solo pool runs its tasks in the loop's."""
        while self.connection:
            time.sleep(GRACE)
            if (since := self._busy_since) and time.monotonic() - since >= GRACE:
                with suppress(router.RouterError):  # the loop will meet it too
                    self._client.wake()  # kombu 5.3's loop sleeps through the Acks of threads
                    for feed in list(self._feeds.values()):
                        feed.rest()

    def _deliver_round(self, until: float) -> int:
        count = 0
        for tag, (queue, no_ack, callback, feeds) in list(self._consumers.items()):
            for feed in feeds:
                while tag in self._consumers and (no_ack or not self.is_full()):
                    if shutdown.is_due() or not (job := feed.take()):
                        break
                    if message := self._accept(job, feed, queue, no_ack):
                        self._go_last(tag, feed)
                        count, self._busy_since = count + 1, time.monotonic()
                        callback(message)
                        if time.monotonic() > until:
                            return count
                        break
        return count

    def _go_last(self, tag: str, feed: Feed) -> None:
        """Or with room for one at a time, the first busy feed would starve the others."""
        consumer = self._consumers.pop(tag)
        feeds = [other for other in consumer.feeds if other is not feed]
        self._consumers[tag] = consumer._replace(feeds=[*feeds, feed])

    def _accept(self, job: router.Job, feed: Feed, queue: str, no_ack: bool) -> Message | None:
        try:
            if is_report(job.payload) and read_report(job.payload)[1]:
                self.publisher.settle_report(job, feed.binding.group)
                return None
            message = Message(job, self, next(self._tags), queue)
            has_expired = message.has_expired(self._topology.queue(queue).message_ttl)
        except (ValueError, KeyError, TypeError):
            job.reject("it is not a kombu message")
            return None
        has_turn = job.partition or self._topology.queue(queue).has_turns
        if has_turn and (task := message.headers.get("task")) and acks_early(task):
            job.reject(why := needs_acks_late(f"the task {task} has a partition or a limit"))
            log.error("%s. It is now a dead letter", why)
            return None
        is_wanted = feed.binding.takes(message.routing_key) and not has_expired
        if is_wanted and not no_ack:
            self._unacked[message.delivery_tag] = message
        elif has_expired:
            job.cancel("expired")
        else:
            job.ack()
        return message if is_wanted else None

    def _settle(self, tag: int, how: Callable[[Message], None]) -> None:
        was_full = self.is_full()
        if message := self._unacked.pop(tag, None):
            message.request = None  # they refer to each other
            how(message)
            if was_full:
                self._client.wake()

    def _ack(self, message: Message) -> None:
        if message.is_running and not message.dropped:
            self._running.append(message)
            self._fit_windows()  # first, or the Ack would bring a job that has to wait
        settle: Callable[[], None] = message.settle
        for retrying in (self._topology.retrying, *message.acked_after):
            settle = partial(retrying.after, settle)
        settle()

    def _reject(self, message: Message) -> None:
        unknown = is_unknown(name := message.headers.get("task")) and f"NotRegistered: {name!r}"
        message.job.reject(message.failure or unknown or "rejected", traceback=message.traceback)

    def _requeue(self, message: Message) -> None:
        """A Nack marks it as redelivered, and in the end makes a dead letter of it."""
        if self._topology.queue(message.queue).goes_with_consumer:
            message.job.release()  # rpc:// requeues a task's state each time that it reads it
        else:
            message.job.nack(
                reason=message.failure or "it was requeued", traceback=message.traceback
            )

    def _feeds_of(self, name: str) -> list[Feed]:
        queue, bindings = self._topology.queue(name), self._topology.bindings_to_read(name)
        for binding in bindings:
            if binding not in self._feeds:
                self._feeds[binding] = Feed(self._client, binding, queue)
        return [self._feeds[binding] for binding in bindings]

    def _drop_feeds(self, bindings: list[Binding]) -> None:
        dropped = [self._feeds.pop(binding) for binding in bindings if binding in self._feeds]
        for consumer in self._consumers.values():
            consumer.feeds[:] = [feed for feed in consumer.feeds if feed not in dropped]
        for feed in dropped:
            feed.close()
