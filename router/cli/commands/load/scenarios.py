"""What the senders and the receivers of each scenario do."""

import math
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gevent

from router.cli.commands.load.audit import Load, Tally
from router.cli.commands.load.green import GreenClient
from router.client.connection.options import Options
from router.client.consuming.inbox import BaseMessage
from router.client.errors import NoReply, Unavailable
from router.client.sending.sends import Send

MAX_QUEUES = 16
SLOW_READER_PAUSE = 0.01


class Direct:
    """Each sender has one receiver, which it knows by name."""

    def __init__(self, plan: Load, options: Options) -> None:
        self.plan, self._options = plan, options
        self.audit = Tally(plan.senders, plan.size)
        self.unsent = plan.count or math.inf
        self.began = self.ends = math.inf
        self.winding_down = False
        self.reconnections = 0
        self.clients: set[GreenClient] = set()
        self._prefix = f"load-{secrets.token_hex(4)}"
        self._batch = min(plan.batch, max(1, 2**20 // plan.size[1]))

    def groups(self) -> set[str]:
        """The queues whose groups must be deleted afterwards."""
        return set()

    def connect_sender(self) -> GreenClient:
        return self._connect(self._options)

    def connect_receiver(self, index: int) -> GreenClient:
        return self._connect(replace(self._options, name=self._address(index).encode()))

    def send(self, index: int, client: GreenClient) -> None:
        stream, leave_at = self.audit.streams[index], self._next_churn()
        while self.unsent and (now := time.monotonic()) < self.ends:
            if now >= leave_at:
                self._leave(client)
                client, leave_at = self.connect_sender(), self._next_churn()
            dues = self._dues(index, stream.accepted, now)
            if not dues:
                gevent.sleep(min(self._due(index, stream.accepted), self.ends) - now)
                continue
            self.unsent -= len(dues)
            client.flush()
            payloads = self.audit.make(index, dues)
            send = self._send(client, index, payloads)
            self.unsent += len(dues) - send.accepted
            self.audit.count_accepted(index, send.accepted)
            self.audit.busy += send.refusals
            self._conclude(send, payloads)

    def receive(self, index: int, client: GreenClient) -> None:
        latest: dict[int, int] = {}
        leave_at = self._next_churn()
        while True:
            take = self._source(client)
            while True:
                self._handle(client, client.wait(take), latest)
                if index < self.plan.slow_readers and not self.winding_down:
                    client.flush()
                    gevent.sleep(SLOW_READER_PAUSE)
                if self.plan.churn and time.monotonic() >= leave_at and not self.winding_down:
                    break
            self._leave(client)
            for message in iter(client.session.inbox.take, None):
                self.audit.time(self.audit.check(message.payload, latest))
            client, leave_at = self.connect_receiver(index), self._next_churn()

    def _address(self, index: int) -> str:
        return f"{self._prefix}.{index % self.plan.receivers}"

    def _send(self, client: GreenClient, index: int, payloads: list[bytes]) -> Send:
        return client.send(client.calls.send_many(self._address(index), payloads, timeout=None))

    def _conclude(self, send: Send, payloads: list[bytes]) -> None:
        if isinstance(send.error, Unavailable) and self.plan.churn:
            self.audit.unavailable += 1
            gevent.sleep(0.001)
        else:
            send.result()

    def _source(self, client: GreenClient) -> Callable[[], Any]:
        return client.session.inbox.take

    def _handle(self, client: GreenClient, message: Any, latest: dict[int, int]) -> None:
        self.audit.time(self.audit.check(message.payload, latest))

    def _dues(self, index: int, number: int, now: float) -> list[float]:
        """When each of the messages that may be sent now was due."""
        most = int(min(self._batch, self.unsent))
        if not self.plan.rate:
            return [now] * most
        overdue = (now - self._due(index, number)) * self.plan.rate / self.plan.senders
        return [self._due(index, number + n) for n in range(min(most, math.floor(overdue) + 1))]

    def _due(self, index: int, number: int) -> float:
        assert self.plan.rate
        return self.began + (number * self.plan.senders + index) / self.plan.rate

    def _next_churn(self) -> float:
        rate = self.plan.churn / self.plan.clients
        return time.monotonic() + random.expovariate(rate) if rate else math.inf

    def _connect(self, options: Options) -> GreenClient:
        self.clients.add(client := GreenClient(options))
        return client

    def _leave(self, client: GreenClient) -> None:
        client.leave()
        self.clients.remove(client)
        self.reconnections += 1


class Queued(Direct):
    """Senders and receivers are spread over up to 16 queues, each with one group."""

    def groups(self) -> set[str]:
        return set(map(self._address, range(MAX_QUEUES)))

    def connect_receiver(self, index: int) -> GreenClient:
        client, queue = self._connect(self._options), self._address(index)
        consumer = client.calls._subscribe(
            queue, group="load", window=self.plan.batch, max_hold=None
        )
        client.wait(consumer.opening.if_done).result()
        return client

    def _address(self, index: int) -> str:
        return f"{self._prefix}.{index % min(self.plan.receivers, MAX_QUEUES)}"

    def _send(self, client: GreenClient, index: int, payloads: list[bytes]) -> Send:
        return client.send(client.calls.publish_many(self._address(index), payloads, timeout=None))

    def _source(self, client: GreenClient) -> Callable[[], Any]:
        return next(iter(client.session.consumers)).take

    def _handle(self, client: GreenClient, message: Any, latest: dict[int, int]) -> None:
        if self.plan.churn and self.plan.receivers > MAX_QUEUES:
            latest.clear()  # what a member leaves goes to another, which may have seen newer ones
        self.audit.time(self.audit.check(message.payload, latest, message.attempt))
        message.ack()


class Requested(Direct):
    """Receivers echo each request, and the latency is that of the round trip."""

    def __init__(self, plan: Load, options: Options) -> None:
        super().__init__(replace(plan, batch=1), options)

    def _send(self, client: GreenClient, index: int, payloads: list[bytes]) -> Send:
        return client.send(client.calls.request(self._address(index), payloads[0], timeout=None))

    def _conclude(self, send: Send, payloads: list[bytes]) -> None:
        (asked,) = payloads
        if isinstance(send.error, NoReply) and self.plan.churn:
            self.audit.unanswered += 1
        elif send.error:
            super()._conclude(send, payloads)
        elif send.value == asked:
            self.audit.time(self.audit.due_time(asked))
        else:
            self.audit.damaged += 1

    def _handle(self, client: GreenClient, message: BaseMessage, latest: dict[int, int]) -> None:
        self.audit.check(message.payload, latest)
        client.send(message.reply(message.payload)).result()


SCENARIOS = {"direct": Direct, "queue": Queued, "request": Requested}
