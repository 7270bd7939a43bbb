"""A client's consumers, and the frames that are for them."""

import math
from collections.abc import Iterator
from typing import Any

from router.client.channel import Channel
from router.client.consuming.consumer import Consumer, ConsumerOptions
from router.client.consuming.jobs import BaseJob, Delivery
from router.client.errors import Refused
from router.client.queries import read_dead_letter
from router.wire.batches import Batch


class Consumers:
    def __init__(self, channel: Channel, driver: Any) -> None:
        self._channel, self._driver = channel, driver
        self._all: list[Consumer[Any]] = []
        self._by_tag: dict[int, Consumer[Any]] = {}

    def __iter__(self) -> Iterator[Consumer[Any]]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def open(
        self, job_type: type[BaseJob], options: ConsumerOptions, max_hold: float
    ) -> Consumer[Any]:
        consumer = Consumer(self._channel, self._driver, self._by_tag, job_type, options, max_hold)
        self._all.append(consumer)
        consumer.subscribe()
        return consumer

    def jobs(self, tag: int, first: int, attempt: int, queue: bytes, batch: memoryview) -> None:
        if consumer := self._by_tag.get(tag):
            delivery = Delivery(self._driver, consumer.session, queue.decode(), attempt)
            consumer.deliver(delivery, first, Batch(batch))

    def dead_letter(self, tag: int, *fields: Any) -> None:
        if consumer := self._by_tag.get(tag):
            letter = read_dead_letter(*fields)
            facts = letter.queue, letter.attempt, letter.pattern, letter.group or "", letter.reason
            delivery = Delivery(self._driver, consumer.session, *facts)
            consumer.deliver(delivery, letter.number, [letter.payload])

    def group_deleted(self, tag: int) -> None:
        if consumer := self._by_tag.get(tag):
            consumer.end(Refused, f"the group {consumer.options.group.decode()} was deleted")

    def shortest_retry_timeout(self) -> float:
        timeouts = (consumer.session.retry_timeout for consumer in self._all if consumer.live)
        return min(timeouts, default=math.inf)

    def tick(self) -> None:
        for consumer in self._all:
            consumer.tick()
        self._all = [consumer for consumer in self._all if not consumer.ended]

    def resubscribe(self) -> None:
        for consumer in self._all:
            if consumer.opening.done and not consumer.ended:
                consumer.subscribe()

    def lost(self) -> None:
        for consumer in self._all:
            consumer.lost()

    def close(self, error: BaseException | None) -> None:
        for consumer in self._all:
            consumer.close(error)
