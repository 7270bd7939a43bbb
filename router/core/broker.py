"""The seam between the core and the server: bytes and time go in, bytes and steps come out."""

import logging
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from random import Random
from typing import Any, NamedTuple

from router.core.connections.connection import Connection
from router.core.connections.directory import Directory
from router.core.connections.handshake import Handshake, HandshakeError
from router.core.connections.output import Output
from router.core.connections.slots import SlotTable
from router.core.connections.uploads import Uploads
from router.core.counters import Cause, Counters, Discard, Disconnect, Incident, Log
from router.core.direct.messages import DirectMessages
from router.core.direct.replies import Replies
from router.core.direct.sends import route_sends
from router.core.large_memory import LargeMemory
from router.core.oncall.dead_letters import DeadLetterCommands
from router.core.oncall.groups import GroupCommands
from router.core.queues.member import Ending, Member
from router.core.queues.publishing import Publishing
from router.core.queues.reclaiming import Reclaiming
from router.core.queues.registry import Queues
from router.core.queues.subscribing import Subscribing
from router.core.region import Region
from router.core.scheduler import Scheduler
from router.core.settings import Settings
from router.core.status.queries import AdminQueries
from router.store.records import Contents
from router.wire import frames
from router.wire.errors import Code, Malformed, Refusal
from router.wire.frames import Layout, Reason
from router.wire.ids import RouterId
from router.wire.limits import MAX_BODY, MAX_CLIENT_BODY, MIN_SEND_BODY


class Step(Enum):
    """What the server is to do next for a connection."""

    MORE = auto()  # more input is buffered: advance again
    FLUSH = auto()  # write what is dirty, and then advance again
    READ = auto()
    WAIT = auto()  # its answers have no room: advance again when the client has read some
    PAUSE = auto()  # it waits for the store: advance again after `Connection.call_on_answer`
    CLOSE = auto()  # write what it is owed, then close it


MORE, FLUSH, READ, WAIT, PAUSE, CLOSE = Step
_ENDINGS = {
    Cause.SHUTDOWN: Ending.CLEAN,
    Cause.KICKED: Ending.CLEAN,
    Cause.REPLACED: Ending.REPLACED,
}
_MAY_BE_LARGE = {
    layout.type
    for layout in (
        *(frames.SEND_BATCH, frames.REQUEST, frames.REPLY, frames.PUBLISH),
        *(frames.SEND_WITH, frames.REQUEST_WITH, frames.REPLY_WITH, frames.PUBLISH_WITH),
    )
}
_HELLOS = frames.HELLO, frames.HELLO_WITH
_SEND = frames.SEND.type


class Handler(NamedTuple):
    """Both functions get the connection, and then the frame's fields."""

    layout: Layout
    handle: Callable[..., None]
    needs_flush: Callable[..., bool] | None = None


class Broker:
    def __init__(
        self,
        settings: Settings,
        first_generation: int,
        clocks: tuple[float, float],
        stored: Contents,
        random: Random,
        log: Log,
        summary: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """`clocks` are as for `tick`, and `summary` gives the answer to Stats."""
        self.settings = settings
        self.region = Region(settings.slots, settings.queue_memory)
        self.scheduler = scheduler = Scheduler()
        scheduler.set_clocks(*clocks)
        self.counters = counters = Counters(log)
        self.slots = SlotTable(settings.slots, first_generation)
        self.dirty: dict[Output, None] = {}  # have something to write; the server empties it
        self.unhurried: dict[Output, None] = {}  # the same, but that can wait a few milliseconds
        self.draining = False
        self.large_memory = large = LargeMemory(settings.large_memory, scheduler)
        self._uploads = Uploads(
            settings.max_payload, large, scheduler, counters, self._handle_large
        )
        self._directory = Directory()
        self._handshake = Handshake(settings.token, self._directory, self._describe, self._replace)
        self._identity = {"store": str(stored.store_id), "run": str(random.getrandbits(63))}
        self._direct = direct = DirectMessages(
            self._directory, settings.max_payload, scheduler, counters
        )
        self.requests = direct.requests
        replies = Replies(direct.requests, settings.max_payload, scheduler, counters)
        self.queues = queues = Queues(
            settings, self.region, large, scheduler, counters, stored, random
        )
        self.journal = queues.journal  # the server runs its transactions
        self.subscribing = subscribing = Subscribing(settings, queues, scheduler, counters)
        self._publishing = publishing = Publishing(
            settings.max_payload, queues, subscribing, scheduler, counters
        )
        for pattern, name in settings.declared_groups():
            if (pattern, name) not in queues.groups:
                queues.create_group(pattern, name)
        admin = AdminQueries(self.slots, scheduler, summary)
        reclaiming = Reclaiming(queues, subscribing, counters)
        groups = GroupCommands(queues, subscribing, scheduler, counters)
        letters = DeadLetterCommands(queues, publishing, scheduler)

        handlers = [
            Handler(frames.HELLO, self._handshake.hello),
            Handler(frames.HELLO_WITH, self._handshake.hello_with),
            Handler(frames.PING, admin.ping),
            Handler(frames.PEERS, admin.peers),
            Handler(frames.STATS, admin.stats),
            Handler(frames.SEND_BATCH, direct.send_batch, direct.needs_flush),
            Handler(frames.REQUEST, direct.request, direct.needs_flush),
            Handler(frames.REPLY, replies.reply, replies.needs_flush),
            Handler(frames.DECLINE, replies.decline),
            Handler(frames.FAIL, replies.fail),
            Handler(frames.RESIGN, direct.resign),
            Handler(frames.CREDIT, direct.credit),
            Handler(frames.CANCEL, direct.cancel),
            Handler(frames.PUBLISH, publishing.publish),
            Handler(frames.REQUEUE, publishing.requeue),
            Handler(frames.SUBSCRIBE, subscribing.subscribe),
            Handler(frames.UNSUBSCRIBE, subscribing.unsubscribe),
            Handler(frames.DELETE_GROUP, groups.delete_group),
            Handler(frames.LIST_DEAD, letters.list_dead),
            Handler(frames.ACK, subscribing.ack),
            Handler(frames.HOLD, subscribing.hold),
            Handler(frames.NACK, subscribing.nack),
            Handler(frames.RELEASE, subscribing.release),
            Handler(frames.REJECT, subscribing.reject),
            Handler(frames.HEARTBEAT, admin.heartbeat),
            Handler(frames.PUBLISH_WITH, publishing.publish_with),
            Handler(frames.SUBSCRIBE_WITH, subscribing.subscribe_with),
            Handler(frames.ACK_JOBS, reclaiming.ack_jobs),
            Handler(frames.SETTLE_JOB, reclaiming.settle_job),
            Handler(frames.RECLAIM, reclaiming.reclaim),
            Handler(frames.RESIZE, reclaiming.resize),
            Handler(frames.SYNC, reclaiming.sync),
            Handler(frames.DECLARE_GROUP, groups.declare_group),
            Handler(frames.NACK_WITH, subscribing.nack),
            Handler(
                frames.SEND_WITH, partial(direct.send_batch, has_headers=True), direct.needs_flush
            ),
            Handler(
                frames.REQUEST_WITH, partial(direct.request, has_headers=True), direct.needs_flush
            ),
            Handler(
                frames.REPLY_WITH, partial(replies.reply, has_headers=True), replies.needs_flush
            ),
            Handler(frames.LARGE, self._uploads.large),
            Handler(frames.PART, self._uploads.part),
            Handler(frames.GROUPS, groups.groups),
            Handler(frames.PEEK, groups.peek),
            Handler(frames.PURGE, groups.purge),
            Handler(frames.PAUSE, groups.pause),
            Handler(frames.KICK, self._kick),
            Handler(frames.SWEEP_DEAD, letters.sweep_dead),
        ]
        self._handlers = {handler.layout.type: handler for handler in handlers}

    def open(self, peer: str, now: float) -> Connection | None:
        """Give a new connection the lowest free slot, if any. May raise GenerationsUsedUp."""
        self.scheduler.set_time(now)
        if self.slots.is_full():
            self._record(peer, None, Cause.NO_SLOT, f"all {self.slots.total:,} slots are taken")
            return None
        connection = self.slots.take(partial(self._new_connection, peer))
        self._handshake.begin(connection)
        return connection

    def advance(self, connection: Connection, now: float) -> Step:
        """Handle the next frame that `connection` has buffered, or the next run of Sends."""
        if connection.answers_owed and (connection.cause or connection.must_await_answer()):
            return PAUSE
        if connection.cause:
            return CLOSE
        view, output, at = self.region.view, connection.output, connection.start
        if output.stalled and output.answers_full():
            return WAIT
        left = connection.end - at
        length = frames.LENGTH.unpack_from(view, at)[0] if left >= 4 else 0
        is_send = left > 4 and view[at + 4] == _SEND
        if length > (MAX_CLIENT_BODY if connection.extended and not is_send else MAX_BODY):
            self._fail(connection, Reason.TOO_LONG, f"a frame declares {length:,} bytes")
        elif left < 4 + length:
            if not connection.at_eof:
                return READ
            if left:
                self._fail(connection, Reason.TRUNCATED, "the stream ended inside a frame")
            else:
                self._begin_close(connection, Cause.CLOSED)
        elif output.answers_full():
            return FLUSH
        elif is_send and length >= MIN_SEND_BODY and connection.authenticated:
            routes = self._directory.routes
            if not route_sends(connection, self.region.memory, routes, self.dirty, self.counters):
                return FLUSH
        else:
            self.scheduler.set_time(now)
            if not self._handle(connection, view[at + 4 : at + 4 + length]):
                return FLUSH
            connection.consume(4 + length)
        is_idle = connection.start == connection.end and not (connection.at_eof or connection.cause)
        return READ if is_idle and not output.stalled else MORE

    def tick(self, now: float, wall: float) -> None:
        """Let time pass. To be called every `scheduler.tick_interval`; it may add tasks."""
        self.scheduler.set_clocks(now, wall)
        self.scheduler.tick()
        self._uploads.tick()
        self.queues.tick()
        self.subscribing.tick()
        self._publishing.tick()

    def auth_timeout(self, connection: Connection) -> None:
        """End a connection that has taken too long to give the token."""
        if not connection.cause:
            self._fail(connection, Reason.NO_TOKEN, "it gave no token in time")

    def close(self, connection: Connection, cause: Cause = Cause.CLOSED, detail: str = "") -> None:
        """Free the slot, and discard what was not written. Closing twice is harmless."""
        if self.slots.holders[connection.id.slot] is not connection:
            return
        if not connection.cause:
            self._begin_close(connection, cause, detail)
        elif connection.cause is Cause.CLOSED:
            connection.set_cause(cause, detail)
        assert connection.cause is not None
        if connection.output.unwritten_direct:
            incident = Incident(self.scheduler.now, f"client {connection}")
            self.counters.last_discards[Discard.RECEIVER_LEFT] = incident
        connection.output.close()
        self.slots.free(connection.id.slot)
        self._record(connection.peer, connection, connection.cause, connection.detail)

    def drain(self) -> None:
        """Go on delivering what is not stored, and take no more of it."""
        self.draining = True
        self._directory.close()
        self._publishing.drain()
        self.queues.stop_groups()
        for connection in self.slots:
            for waiter in connection.waiters.values():
                waiter.grant(self.scheduler.now)

    def drained(self) -> bool:
        """Whether nothing is left in memory that anyone is there to receive or to answer."""
        return not (
            any(len(s) for s in self.queues.subscriptions.values() if s.kind == "plain")
            or any(connection.output.unwritten_direct for connection in self.slots)
            or self.requests
        )

    def busy_members(self) -> Iterator[Member]:
        """The group members that are holding jobs."""
        return (m for group in self.queues.groups.values() for m in group.members if m.unacked)

    def refuse_publishes(self) -> None:
        """After the drain, so that the last answers can be given."""
        self._publishing.close()

    def owes_answers(self) -> bool:
        return not self.journal.is_stuck and any(c.answers_owed for c in self.slots)

    def _describe(self, client: Connection) -> dict[str, object]:
        facts: dict[str, object] = {}
        if client.client_id:
            facts = {**self._identity, "time": int(self.scheduler.wall * 1000)}
        return facts | {"max_payload": self.settings.max_payload} if client.takes_large else facts

    def _replace(self, ghost: Connection) -> None:
        self.close(ghost, Cause.REPLACED, "the same client has connected again")
        ghost.output.hang_up()

    def _kick(self, source: Connection, tag: int, address: bytes) -> None:
        text = address.decode(errors="replace")
        # One that has resigned is not in the directory.
        holders = self._directory.find(address) or [
            c for c in self.slots if text.startswith(f"{c.id.slot}:") and str(c.id) == text
        ]
        if not holders:
            raise Refusal(Code.NO_CLIENT, f"there is no client {text}")
        if len(holders) > 1:
            why = f"{len(holders):,} clients share the name {text}; give the id of one"
            raise Refusal(Code.SHARED_NAME, why)
        if (target := holders[0]) is source:
            raise Refusal(Code.BAD_VALUE, "a client cannot kick itself")
        self._directory.remember_kick(target)
        self.close(target, Cause.KICKED, f"by client {source}")
        target.output.hang_up()
        source.answer(tag)

    def _new_connection(self, peer: str, id: RouterId) -> Connection:
        region, scheduler, max_queued = self.region, self.scheduler, self.settings.max_queued
        marks = self.dirty, self.unhurried
        output = Output(
            region, id.slot, max_queued, *marks, self.large_memory, scheduler, self.counters
        )
        return Connection(id, peer, region, output, scheduler.now)

    def _handle_large(self, connection: Connection, body: memoryview) -> None:
        if not body or body[0] not in _MAY_BE_LARGE:
            raise Malformed("only a message can be sent in parts")
        self._handle(connection, body, may_wait=False)

    def _handle(self, connection: Connection, body: memoryview, may_wait: bool = True) -> bool:
        """Return False, having changed nothing, if the frame must wait for a flush."""
        handler = self._handlers.get(body[0] if body else 0)
        is_allowed = connection.extended or (handler is not None and handler.layout in _HELLOS)
        if not (is_allowed or connection.authenticated):
            self._fail(connection, Reason.NO_TOKEN, "it sent a frame before the token")
            return True
        try:
            if handler is None or not is_allowed:
                raise Malformed(
                    f"a frame of type {body[0]} is not allowed or too short"
                    if body
                    else "a frame is empty"
                )
            fields = handler.layout.unpack(body)
            needs_flush = handler.needs_flush if self.dirty and may_wait else None
            if needs_flush and needs_flush(connection, *fields):
                return False
            handler.handle(connection, *fields)
        except Refusal as refusal:
            tag = fields[0]
            self.counters.refused += 1
            connection.stop_waiting(tag)
            connection.refuse(tag, refusal)
        except Malformed as error:
            self._fail(connection, Reason.BAD_FRAME, str(error))
        except HandshakeError as error:
            connection.refuse(0, error.refusal)
            self._begin_close(connection, error.cause, str(error))
        return True

    def _fail(self, connection: Connection, reason: Reason, detail: str) -> None:
        cause = Cause.NO_TOKEN if reason is Reason.NO_TOKEN else Cause.PROTOCOL_ERROR
        self._begin_close(connection, cause, detail)
        connection.end_with(frames.PROTOCOL_ERROR.pack(reason))

    def _begin_close(self, connection: Connection, cause: Cause, detail: str = "") -> None:
        """From here on, nothing new can reach `connection`."""
        connection.set_cause(cause, detail)
        self.subscribing.disconnect(connection, _ENDINGS.get(cause, Ending.BROKEN))
        self._direct.disconnect(connection)
        self._uploads.disconnect(connection)

    def _record(self, peer: str, connection: Connection | None, cause: Cause, detail: str) -> None:
        client = str(connection) if connection else None
        self.counters.count_disconnect(Disconnect(self.scheduler.now, client, peer, cause, detail))
        if cause not in (Cause.CLOSED, Cause.IO_ERROR, Cause.REPLACED, Cause.SHUTDOWN):
            who = f"client {client} at {peer}" if client else peer
            self.counters.log(logging.WARNING, f"disconnected {who}: {cause}: {detail}")
