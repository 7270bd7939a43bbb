"""A client's consumers, and the frames that are for them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from router.client.answers import read_dead_letter
from router.client.connection.channel import Channel
from router.client.consuming.consumer import Consumer, ConsumerOptions
from router.client.consuming.jobs import BaseJob, Delivery
from router.client.consuming.sessions import GroupSession
from router.client.consuming.settlements import Settlements
from router.client.errors import Refused
from router.client.pending import Flag
from router.wire.bundles import Bundle, slices
from router.wire.headers import pack_headers, unpack_message
from router.wire.options import split_keys


class Consumers:
    def __init__(self, channel: Channel, driver: Any) -> None:
        self._channel, self._driver = channel, driver
        self.settlements = Settlements(channel)
        self.news = Flag()  # one of them may have something new to take
        self.watches: dict[Callable[[], None], None] = {}  # to be called at each tick
        self._by_tag: dict[int, Consumer[Any]] = {}

    def __iter__(self) -> Iterator[Consumer[Any]]:
        return iter(list(self._by_tag.values()))

    def __len__(self) -> int:
        return len(self._by_tag)

    def has_group(self) -> bool:
        return any(consumer.options.group for consumer in self)

    def open(
        self,
        job_type: type[BaseJob],
        options: ConsumerOptions,
        max_hold: float,
        starts_shut: bool = False,
        drops_stopped: bool = True,
    ) -> Consumer[Any]:
        consumer = Consumer(
            self._channel, self._driver, self.settlements, job_type, options, max_hold
        )
        self._by_tag[consumer.tag], consumer.drops_stopped = consumer, drops_stopped
        consumer.add_listener(self.news.set)
        if starts_shut:
            consumer.resize(0)
        consumer.subscribe()
        return consumer

    def jobs(
        self,
        tag: int,
        first: int,
        attempt: int,
        id: bytes,
        published_at: int,
        has_headers: int,
        queue: bytes,
        data: memoryview,
        keys: Sequence[bytes] = (),
        partition: bytes = b"",
    ) -> None:
        if (consumer := self._by_tag.get(tag)) and consumer.live:
            bundle = Bundle(data)
            headers: Sequence[bytes] = ()
            payloads: Iterable[bytes] = bundle
            if has_headers:
                messages = slices(bundle.lengths, bundle.payloads)
                headers, payloads = zip(*(unpack_message(m, True) for m in messages), strict=True)
            delivery = Delivery(
                self._driver,
                consumer.session,
                self._channel.heard_before,
                queue,
                attempt,
                first,
                id,
                published_at,
                headers,
                keys,
                partition,
            )
            consumer.deliver(delivery, payloads)

    def named_jobs(self, *fields: Any) -> None:
        *start, size, queue, partition, rest = fields
        self.jobs(*start, queue, rest[size:], split_keys(bytes(rest[:size])), partition)  # type: ignore[call-arg]

    def dead_letter(self, tag: int, *fields: Any) -> None:
        if consumer := self._live(tag):
            letter = read_dead_letter(*fields)
            number, attempt, _, id, published_at, _, _, queue, *_ = fields
            facts = self._channel.now, queue, attempt, number, id, published_at
            headers = [pack_headers(letter.headers)[2:]]
            delivery = Delivery(self._driver, consumer.session, *facts, headers, death=letter)
            consumer.deliver(delivery, [letter.payload])

    def jobs_lost(self, tag: int, first: int, count: int) -> None:
        if (consumer := self._by_tag.get(tag)) and isinstance(consumer.session, GroupSession):
            consumer.session.lose(range(first, first + count))

    def stop_job(self, tag: int, number: int, is_cancelled: int) -> None:
        if (consumer := self._by_tag.get(tag)) and isinstance(consumer.session, GroupSession):
            consumer.session.stop_job(number, bool(is_cancelled))

    def group_deleted(self, tag: int) -> None:
        if consumer := self._live(tag):
            why = f"the group {consumer.options.group.decode()} was deleted"
            consumer.end(partial(Refused, code="no_group"), why)

    def shortest_retry_timeout(self) -> float:
        return min((c.session.retry_timeout for c in self if c.live), default=math.inf)

    def tick(self) -> None:
        for consumer in self:
            consumer.tick()
            if consumer.ended:
                del self._by_tag[consumer.tag]
        self.settlements.tick()
        for watch in list(self.watches):
            watch()

    def resume(self, is_same_store: bool) -> None:
        """The server waits only briefly for a Reclaim, so those go ahead of the Acks."""
        for consumer in self:
            if consumer.opening.done and not consumer.ended:
                consumer.subscribe()
                if is_same_store and isinstance(consumer.session, GroupSession):
                    consumer.session.reclaim()
        self.settlements.resume()

    def lost(self) -> None:
        for consumer in self:
            consumer.lost()

    def close(self, error: BaseException | None) -> None:
        for consumer in self:
            consumer.close(error)
        self.settlements.sync()

    def _live(self, tag: int) -> Consumer[Any] | None:
        consumer = self._by_tag.get(tag)
        return consumer if consumer and consumer.live else None
