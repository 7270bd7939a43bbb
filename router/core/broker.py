"""The seam between the core and the server: bytes and time go in, bytes and steps come out."""

import logging
from collections.abc import Callable
from enum import Enum, auto

from router.core.agenda import PASS_EFFORT, Agenda
from router.core.connection import Connection
from router.core.direct import Direct, WriteFirst
from router.core.greeting import Dismissed, Greeting
from router.core.ledger import Cause, Disconnect, Ledger, Log
from router.core.output import Output
from router.core.pages import Pool
from router.core.publishing import Publishing
from router.core.queues import Queues
from router.core.region import INPUT_BYTES, Region
from router.core.sends import route_sends
from router.core.settings import Settings
from router.core.slots import Directory, SlotTable
from router.wire import frames
from router.wire.frames import Layout, Malformed, Reason, Status
from router.wire.limits import MAX_BODY, MAX_CLIENT_BODY, MIN_SEND_BODY


class Step(Enum):
    """What the server is to do for a connection, once it has written what is dirty."""

    READ = auto()
    AGAIN = auto()  # advance it again next turn, without waiting for input
    WAIT = auto()  # its answers have no room: advance it again when it has taken some
    CLOSE = auto()  # write what it is owed, then close it


READ, AGAIN, WAIT, CLOSE = Step
_SEND = frames.SEND.type


class Broker:
    def __init__(self, settings: Settings, first_generation: int, log: Log) -> None:
        self.settings = settings
        self.region = Region(settings.slots, settings.queue_memory)
        self.agenda = agenda = Agenda()
        self.ledger = ledger = Ledger(log)
        self.slots = SlotTable(settings.slots, first_generation)
        self.draining = False
        self._directory = Directory()
        self._direct = direct = Direct(self._directory, agenda, ledger)
        self.greeting = greeting = Greeting(settings, self.slots, self._directory, agenda)
        self.queues = queues = Queues(settings, Pool(self.region, agenda), agenda, ledger)
        self._publishing = publishing = Publishing(queues, agenda, ledger)

        handlers: dict[Layout, Callable[..., None]] = {
            frames.HELLO: greeting.hello,
            frames.PING: greeting.ping,
            frames.PEERS: greeting.peers,
            frames.STATS: greeting.stats,
            frames.SEND_BATCH: direct.send_batch,
            frames.REQUEST: direct.request,
            frames.REPLY: direct.reply,
            frames.DECLINE: direct.decline,
            frames.CREDIT: direct.credit,
            frames.CANCEL: direct.cancel,
            frames.PUBLISH: publishing.publish,
            frames.REQUEUE: publishing.requeue,
            frames.SUBSCRIBE: queues.subscribe,
            frames.UNSUBSCRIBE: queues.unsubscribe,
            frames.DELETE_GROUP: queues.delete_group,
            frames.LIST_DEAD: queues.list_dead,
            frames.ACK: queues.ack,
            frames.HOLD: queues.hold,
            frames.NACK: queues.nack,
            frames.RELEASE: queues.release,
            frames.REJECT: queues.reject,
        }
        self._handlers = {layout.type: (layout, handler) for layout, handler in handlers.items()}

    def open(self, peer: str, now: float) -> Connection | None:
        """Give a new connection the lowest free slot, if any. May raise GenerationsUsedUp."""
        self.agenda.set_time(now)
        id = self.slots.take()
        if id is None:
            self._record(peer, None, Cause.NO_SLOT, f"all {self.slots.total:,} slots are taken")
            return None
        region = self.region
        start = region.slot_start(id.slot) + INPUT_BYTES
        output = Output(region, start, self.settings.max_queued, self.agenda, self.ledger)
        connection = Connection(id, peer, region, output, self.agenda.now)
        self.slots.holders[id.slot] = connection
        output.answer(frames.REGISTER.pack(connection.packed_id))
        if not self.settings.token:
            connection.admitted = True
            self._directory.add(connection)
        return connection

    def advance(self, connection: Connection, now: float) -> Step:
        """Handle the input that `connection` has buffered, up to one pass's effort."""
        agenda, view, output = self.agenda, self.region.view, connection.output
        agenda.effort = 0
        while not connection.cause:
            at = connection.start
            left = connection.end - at
            if output.stalled and output.answers_full():
                return WAIT
            length = frames.LENGTH.unpack_from(view, at)[0] if left >= 4 else 0
            is_send = left > 4 and view[at + 4] == _SEND
            limit = MAX_CLIENT_BODY if connection.extended else MAX_BODY
            if length > limit or (is_send and length > MAX_BODY):
                self._fail(connection, Reason.TOO_LONG, f"a frame declares {length:,} bytes")
            elif left < 4 + length:
                if not connection.at_eof:
                    return READ
                if left:
                    self._fail(connection, Reason.TRUNCATED, "the stream ended inside a frame")
                else:
                    self._retire(connection, Cause.CLOSED)
            elif agenda.effort >= PASS_EFFORT or output.answers_full():
                return AGAIN
            elif is_send and length >= MIN_SEND_BODY and connection.admitted:
                routes = self._directory.routes
                if not route_sends(connection, self.region.memory, routes, agenda, self.ledger):
                    return AGAIN
                if connection.start == connection.end and not connection.at_eof:
                    return WAIT if output.stalled and output.answers_full() else READ
            else:
                agenda.set_time(now)
                agenda.effort += 5
                try:
                    self._handle(connection, view[at + 4 : at + 4 + length])
                except WriteFirst:
                    return AGAIN
                connection.start = at + 4 + length
        return CLOSE

    def dispatch(self, now: float) -> None:
        """Do some of `agenda.tasks`: hand out queue messages, and call those who wait for room."""
        self.agenda.set_time(now)
        self.agenda.run()

    def tick(self, now: float) -> None:
        """Let time pass. To be called every `agenda.scan_interval`, and followed by `dispatch`."""
        self.agenda.set_time(now)
        self.queues.tick()
        self._publishing.tick()
        for line in self.agenda.lines:
            line.nudge()

    def expel(self, connection: Connection) -> None:
        """End a connection that has taken too long to give the token."""
        if not connection.cause:
            self._fail(connection, Reason.NO_TOKEN, "it gave no token in time")

    def close(self, connection: Connection, cause: Cause = Cause.CLOSED, detail: str = "") -> None:
        """Free the slot, and discard what was not written. Closing twice is harmless."""
        if self.slots.holders[connection.id.slot] is not connection:
            return
        if not connection.cause:
            self._retire(connection, cause, detail)
        elif connection.cause is Cause.CLOSED:
            connection.cause, connection.detail = cause, detail
        assert connection.cause is not None
        connection.output.drop_all()
        self.slots.free(connection.id.slot)
        self._record(connection.peer, connection, connection.cause, connection.detail)

    def drain(self) -> None:
        """Answer every new message Unavailable, and go on delivering."""
        self.draining = True
        self._directory.close()
        self._publishing.open = False
        for line in list(self.agenda.lines):
            line.dismiss()

    def drained(self) -> bool:
        """Whether nothing is left that anyone is there to receive or to answer."""
        return not (
            any(s.members and len(s) for s in self.queues.subscriptions.values())
            or any(c and (c.output.waiting or c.calls) for c in self.slots.holders)
        )

    def _handle(self, connection: Connection, body: memoryview) -> None:
        layout, handler = self._handlers.get(body[0] if body else 0, (None, None))
        if not connection.admitted and layout is not frames.HELLO:
            return self._fail(connection, Reason.NO_TOKEN, "it sent a frame before the token")
        try:
            if not layout or not handler or not (connection.extended or layout is frames.HELLO):
                raise Malformed(
                    f"a frame of type {body[0]} is not allowed or too short"
                    if body
                    else "a frame is empty"
                )
            fields = layout.unpack(body)
            try:
                handler(connection, *fields)
            except ValueError as refusal:
                self.ledger.refused += 1
                connection.stop_waiting(fields[0])
                connection.answer(fields[0], Status.REFUSED, 0, str(refusal).encode())
        except Malformed as error:
            self._fail(connection, Reason.BAD_FRAME, str(error))
        except Dismissed as error:
            connection.answer(0, Status.REFUSED, 0, str(error).encode())
            self._retire(connection, error.cause, str(error))
        return None

    def _fail(self, connection: Connection, reason: Reason, detail: str) -> None:
        cause = Cause.NO_TOKEN if reason is Reason.NO_TOKEN else Cause.PROTOCOL_ERROR
        self._retire(connection, cause, detail)
        # A delivery that is under way belongs to this round, and the error to the next.
        connection.output.drop_unbegun()
        connection.output.answer(frames.PROTOCOL_ERROR.pack(reason))

    def _retire(self, connection: Connection, cause: Cause, detail: str = "") -> None:
        """From here on, nothing new can reach `connection`."""
        connection.cause, connection.detail = cause, detail
        self.queues.disconnect(connection, broken=cause is not Cause.SHUTDOWN)
        self._direct.disconnect(connection)

    def _record(self, peer: str, connection: Connection | None, cause: Cause, detail: str) -> None:
        self.ledger.disconnects[cause] += 1
        client = str(connection) if connection else None
        self.ledger.recent_disconnects.appendleft(
            Disconnect(self.agenda.now, client, peer, cause, detail)
        )
        if cause not in (Cause.CLOSED, Cause.IO_ERROR, Cause.SHUTDOWN):
            who = f"client {client} at {peer}" if client else peer
            self.ledger.log(logging.WARNING, f"disconnected {who}: {cause}: {detail}")
