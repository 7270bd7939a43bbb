"""The simulated clients: the real state machine, or a base client, on a wire of two buffers."""

from contextlib import suppress
from functools import partial

from router.client.calls import base
from router.client.connection.dialer import Dial
from router.client.connection.options import Options
from router.client.consuming.inbox import BaseMessage
from router.client.consuming.jobs import BaseDeadLetter, BaseJob
from router.client.errors import Closed, ConnectionLost, Refused, RouterError
from router.client.sending.sends import NewJob
from router.client.session import Session, Shell
from router.core.broker import CLOSE, MORE, READ
from router.core.counters import Cause
from router.net.tcp import Endpoint
from router.wire.ids import RouterId
from tests.support import raw

KERNEL_BYTES = 20_000  # what a wire holds on the way to its client


class Wire:
    """One connection. `serve` does what the server's greenlet would."""

    def __init__(self, world, connection):
        self.world, self.connection = world, connection
        self.up, self.down = bytearray(), bytearray()
        self.half_closed = self.broken = self.ended = False

    def serve(self, most):
        broker, connection = self.world.broker, self.connection
        if connection.output.closed:  # the core has ended it
            self.broken = True
            return self.end(Cause.IO_ERROR)
        for _ in range(most):
            broker.scheduler.set_time(self.world.now)
            if (step := broker.advance(connection)) is not MORE:
                break
        if step is READ and (self.up or self.half_closed):
            buffer = connection.receive_buffer()
            size = min(len(buffer), len(self.up), most)
            buffer[:size] = self.up[:size]
            del self.up[:size]
            connection.received(size)
        elif data := connection.output.next_bytes():
            self.write(data, most)
        elif step is CLOSE:
            self.end(Cause.CLOSED)

    def write(self, data, most):
        size = min(len(data), most, KERNEL_BYTES - len(self.down))
        self.down += data[:size]
        self.connection.output.sent(size)

    def end(self, cause):
        self.world.broker.close(self.connection, cause)
        self.world.wires.remove(self)
        self.ended = True


class Actor:
    def __init__(self, world):
        self.world, self.wire, self.stalled = world, None, False

    def dial(self):
        if connection := self.world.broker.open("peer", self.world.now):
            self.wire = Wire(self.world, connection)
            self.world.wires.append(self.wire)
            self.connected()

    def cut(self, cause=None):
        """The server finds out later, perhaps after reading some of what was on its way."""
        if self.wire:
            self.wire.broken, self.wire = True, None
            self.lost(cause)

    def half_close(self):
        if self.wire:
            self.wire.half_closed = True

    def read(self, most):
        wire = self.wire
        if wire and wire.down:
            data = bytes(wire.down[:most])
            del wire.down[:most]
            self.receive(data)
        elif wire and wire.ended:
            self.wire = None
            self.lost(None)


class BaseClient(Actor):
    def connected(self):
        self._incoming, self._unanswered = bytearray(), []

    def lost(self, cause):
        pass

    def send(self, ids):
        if self.wire and not self.wire.half_closed and len(self.wire.up) < 100_000:
            for id in ids:
                (payload,) = self.world.model.make(1, str(id), self.wire, self.world.now)
                self.wire.up += raw.send(id.pack(), payload)
                self._unanswered.append(payload)

    def receive(self, data):
        self._incoming += data
        for frame in raw.split(self._incoming):
            del self._incoming[: len(frame)]
            if frame[4] == 6:
                self.world.model.delivered(frame[17:], self.wire, "", RouterId.unpack(frame[5:17]))
            elif frame[4] != 1:
                assert frame in (raw.ACCEPTED, raw.BUSY, raw.UNAVAILABLE), frame
                self.world.model.answered([self._unanswered.pop(0)], frame == raw.ACCEPTED)


class Message(BaseMessage):
    def __init__(self, actor, *rest):
        super().__init__(actor, *rest)
        actor.world.model.delivered(self.payload, actor.wire, actor.name, self.sender, self.headers)


class Job(BaseJob):
    def __init__(self, delivery, number, payload):
        super().__init__(delivery, number, payload)
        delivery.driver.world.model.handed_out(self, delivery.driver.world.now)


class Client(Actor):
    def __init__(self, world, name, shared, token):
        super().__init__(world)
        self.name, self._options = (
            name,
            Options(
                (Endpoint("", 0),),
                name.encode(),
                shared,
                timeout=3_600 if world.only_restarts else 5,
                lazy=True,
                token=token.encode(),
            ),
        )
        self.restart()

    def restart(self):
        """A crash: nothing is said, and nothing is remembered."""
        if self.wire:
            self.wire.broken, self.wire = True, None
        self.session = Session(self._options, Shell(self, Message, Job, BaseDeadLetter))
        self.session.channel.now, self.calls = self.world.now, base.BaseClient(self)
        self.sends, self.holding, self._groups, self.procedures = [], [], {}, {}

    def clock(self):
        return self.world.now

    def step(self, action, *arguments):
        return action(*arguments)

    start = step

    def own_session(self):
        return self.session

    def connected(self):
        self.session.connected(Dial(self._options.endpoints[0], 0))

    def lost(self, cause):
        self.session.lost(cause)

    def receive(self, data):
        try:
            self.session.receive(data)
        except Refused as error:  # its name is still taken; any other error is a fault
            self.cut(error)

    def is_back(self):
        """Whether it has a live connection, and has reclaimed its jobs on it."""
        consumers = self.session.consumers
        is_online = self.wire and not self.wire.ended and self.session.channel.epoch
        return is_online and not any(consumer._reclaiming for consumer in consumers)

    def tick(self):
        try:
            self.session.tick()
        except RouterError as error:
            self.cut(error)

    def flush(self):
        """After each step: write, and tell the model of every call that has ended."""
        outgoing = self.session.channel.outgoing
        if outgoing and self.wire and not self.wire.half_closed:
            self.wire.up += outgoing
        self.session.channel.written(len(outgoing))
        for entry in [entry for entry in self.sends if entry[0].done]:
            self.sends.remove(entry)
            self.world.model.concluded(*entry)
            self.session.sends.end_bulk(entry[0])
        for procedure, pending in list(self.procedures.items()):
            if pending.done:
                del self.procedures[procedure]
                if not pending.error:
                    self.perform(procedure)

    def perform(self, procedure):
        """Take one of the operator's calls a step further."""
        with suppress(StopIteration, RouterError, TimeoutError):
            self.procedures[procedure] = next(procedure)

    def pour(self, to, count, timeout, **options):
        if len(self.sends) < 6:
            payloads = self.world.model.make(count, to, self.wire, self.world.now, options)
            self._pour(self.calls.send_many, to, payloads, payloads, timeout=timeout, **options)

    def publish(self, queue, timeout, options):
        """There is a job for each of `options`."""
        if len(self.sends) < 6:
            is_apart = len(options) == 1 and options[0].get("delay")  # it has a stream of its own
            sender = self.wire and (self.wire, bool(is_apart))
            make = partial(self.world.model.make, 1, queue, sender, self.world.now, published=True)
            jobs = [NewJob(*make(options=each), **each) for each in options]
            payloads = [job.payload for job in jobs]
            if len(jobs) > 1:
                return self._pour(self.calls.publish_many, queue, jobs, payloads, timeout=timeout)
            send = self.calls.publish(queue, *payloads, timeout=timeout, **options[0])
            self.sends.append((send, payloads))

    def _pour(self, call, to, messages, payloads, **options):
        """All at once, so that the messages of a later call cannot get in between."""
        send = next(procedure := call(to, source := iter(messages), **options))
        while send.has_more:
            send.fill(source)
        send.procedure = procedure  # which would end the call if it were dropped
        self.sends.append((send, payloads))

    def cancel(self, id, running):
        def procedure():
            if (yield from self.calls.cancel(id, running=running)):
                rules = self.world.model.rules
                (rules.stopped if running else rules.cancelled).add(int(id, 16))

        self.world.model.may_be_cancelled.add(id)
        self.perform(procedure())

    def rewrite(self, job, delay):
        """Put it back with the same payload. The Ack that follows must leave it alone."""

        def procedure():
            terms = {"delay": delay, "headers": job.headers, "timeout": None}
            yield from self.calls.release(job.handle, job.payload, **terms)
            job.ack()

        self.world.model.requeued.add(int.from_bytes(job.payload[:4]))
        self.perform(procedure())

    def request(self, to, timeout, **options):
        if len(self.sends) < 6:
            payloads = self.world.model.make(
                1, to, self.wire, self.world.now, options, is_request=True
            )
            request = self.calls.request(to, payloads[0], timeout=timeout, **options)
            request.add_listener(partial(self.world.model.request_ended, request))
            self.sends.append((request, payloads))

    def take_message(self):
        try:
            message = self.session.inbox.take()
        except Closed:  # it was stopped, and has finished
            return self.restart()
        if message and message.is_request and message.payload[3] % 5 == 0:
            message.fail(message.payload[:4].hex())
        elif message and message.is_request:
            message.reply(message.payload[::-1], headers=message.headers)
        return message

    def take_job(self, consumer):
        try:
            job = consumer.take()
        except (Closed, Refused, ConnectionLost):
            return None
        if job and consumer.options.lossy:
            self.ack(job)
        elif job:
            self.holding.append(job)
            self.world.model.started(job, consumer.options.group)
        return job

    def ack(self, job):
        if isinstance(job, Job):
            self.world.model.done.add((self.group_of(job._delivery), job.payload[:4]))
        else:
            self.world.model.done.add(((job.group or "").encode(), job.payload[:4]))
        has_result = isinstance(job, Job) and self.group_of(job._delivery) and job._number % 7 == 0
        job.ack(job.payload[:3_000] if has_result else None)

    def group_of(self, delivery):
        """The group that a delivery came from, even after its consumer has moved on."""
        if delivery.session not in self._groups:
            (consumer,) = [c for c in self.session.consumers if c.session is delivery.session]
            self._groups[delivery.session] = consumer.options.group
        return self._groups[delivery.session]
