"""The seam between the core and the server: bytes and time go in, bytes and steps come out."""

import logging
from enum import Enum, auto
from functools import partial
from random import Random

from router.core.accounts import Accounts
from router.core.audit import Audit
from router.core.connections.connection import MAX_ANSWERS_OWED, Connection
from router.core.connections.directory import Directory
from router.core.connections.inbound import Inbound
from router.core.connections.output import Output
from router.core.connections.slots import SlotTable
from router.core.counters import Cause, Counters, Discard, Disconnect, Incident, Log, RefusalCause
from router.core.direct.messages import DirectMessages
from router.core.direct.replies import Replies
from router.core.direct.sends import route_sends
from router.core.large_memory import LargeMemory
from router.core.protocol.access import Access
from router.core.protocol.commands import Commands
from router.core.protocol.handlers import MAY_BE_LARGE, list_handlers
from router.core.protocol.handshake import Handshake, HandshakeError
from router.core.protocol.job_calls import JobCalls
from router.core.protocol.named_commands import NamedCommands
from router.core.protocol.publishing import publish, recall_large
from router.core.protocol.queries import Queries, Summarize
from router.core.protocol.subscribing import Subscribing
from router.core.queues.engine import Engine
from router.core.queues.member import Ending
from router.core.queues.memory.plain import Plain
from router.core.queues.subscription import Context
from router.core.region import Region
from router.core.scheduler import Scheduler, Verb, run
from router.core.settings import Settings
from router.core.shares import Shares
from router.store.records import Contents
from router.wire import frames
from router.wire.errors import Code, Malformed, Refusal
from router.wire.frames import Reason
from router.wire.ids import RouterId
from router.wire.limits import MAX_BODY, MAX_CLIENT_BODY, MIN_SEND_BODY
from router.wire.policy import Policy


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
    Cause.REVOKED: Ending.REPLACED,  # it may have another token by now
}
_SEND = frames.SEND.type


class Broker:
    def __init__(
        self,
        settings: Settings,
        first_generation: int,
        clocks: tuple[float, float],
        stored: Contents,
        random: Random,
        log: Log,
        summarize: Summarize = lambda then: then({}),
        accounts: Accounts | None = None,
    ) -> None:
        """`clocks` are as for `tick`, and `summarize` gives the answer to Stats."""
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
        policy = Policy(settings.max_subscriber_retries)
        context = Context(scheduler, counters, large, policy)
        self.engine = engine = Engine(settings, self.region, context, stored, random)

        limit = settings.max_payload
        self._identity = {"store": str(stored.store_id), "run": str(random.getrandbits(63))}
        self._directory = Directory()
        self.audit = audit = Audit(counters, scheduler)
        self.access = Access(self._directory, engine, audit)
        self.jobs = JobCalls(engine, audit)
        accounts = accounts or Accounts.read(settings.token)
        self.slot_shares = shares = Shares("slots", settings.slots, counters, scheduler)
        self._handshake = Handshake(
            accounts, self._directory, shares, self._describe, self._replace
        )
        recall = partial(recall_large, engine, self.access)
        self._inbound = Inbound(limit, large, scheduler, counters, self.handle_whole, recall)
        self._direct = DirectMessages(self._directory, limit, scheduler, counters)
        self.requests = self._direct.requests
        self._subscribing = Subscribing(engine, audit)
        self._named = NamedCommands(
            engine, self.jobs, self.access, audit, self._handshake.change_token
        )
        self._handlers = list_handlers(
            self._handshake,
            self._inbound,
            self._direct,
            Replies(self.requests, limit, scheduler, counters),
            partial(publish, engine, self.access, limit),
            self._subscribing,
            Commands(engine, audit),
            self._named.run,
            Queries(self.slots, scheduler, summarize),
            self._kick,
        )

    def open(self, peer: str, now: float) -> Connection | None:
        """Give a new connection the lowest free slot, if any. May raise GenerationsUsedUp."""
        self.scheduler.set_time(now)
        if self.slots.is_full():
            self._record(peer, None, Cause.NO_SLOT, f"all {self.slots.total:,} slots are taken")
            return None
        connection = self.slots.take(partial(self._new_connection, peer))
        self._handshake.begin(connection)
        return connection

    def advance(self, connection: Connection) -> Step:
        """Handle the next frame that `connection` has buffered, or the next run of Sends."""
        if connection.cause:
            return PAUSE if connection.answers_owed else CLOSE
        if connection.answers_owed >= MAX_ANSWERS_OWED:
            return PAUSE
        view, output, at = self.region.view, connection.output, connection.start
        if output.stalled and output.answers_full():
            return WAIT
        left = connection.end - at
        if left > 4:
            length, type = frames.START.unpack_from(view, at)
        else:
            length, type = frames.LENGTH.unpack_from(view, at)[0] if left == 4 else 0, 0
        if length > MAX_BODY and (
            length > MAX_CLIENT_BODY or type == _SEND or not connection.extended
        ):
            self._fail(connection, Reason.TOO_LONG, f"a frame declares {length:,} bytes")
        elif left < 4 + length:
            if not connection.at_eof:
                return READ
            if left:
                self._fail(connection, Reason.TRUNCATED, "the stream ended inside a frame")
            else:
                self._begin_close(connection, Cause.CLOSED)
        elif output.answers and output.answers_full():
            return FLUSH
        elif type == _SEND and length >= MIN_SEND_BODY and connection.authenticated:
            is_admin = connection.account.is_admin
            find = (
                self._directory.routes.get if is_admin else partial(self.access.route, connection)
            )
            if not route_sends(connection, self.region.memory, find, self.dirty, self.counters):
                return FLUSH
        elif self._handle(connection, view[at + 4 : (end := at + 4 + length)]):
            connection.start = end
        else:
            return FLUSH
        if connection.start < connection.end or connection.at_eof or connection.cause:
            return MORE
        return MORE if output.stalled else READ

    def tick(self, now: float, wall: float) -> None:
        """Let time pass. To be called every `scheduler.tick_interval`; it may add tasks."""
        self.scheduler.set_clocks(now, wall)
        self.scheduler.tick()
        self._inbound.tick()
        self.audit.tick()
        self.engine.tick()

    def set_accounts(self, accounts: Accounts) -> None:
        for connection in self._handshake.set_accounts(accounts, self.slots):
            self.close(connection, Cause.REVOKED, "its token or one of its grants has gone")
            connection.output.hang_up()
        self.engine.dead_letters.start_over()  # an account may now see more of them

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
        if connection.extended:
            self.slot_shares.give_back(connection.account)
        self._record(connection.peer, connection, connection.cause, connection.detail)

    def drain(self) -> None:
        """Go on delivering what is not stored, and take no more of it."""
        self.draining = True
        self._directory.close()
        self.engine.drain()
        for connection in self.slots:
            for waiter in connection.waiters.values():
                waiter.grant(self.scheduler.now)

    def drained(self) -> bool:
        """Whether nothing is left in memory that anyone is there to receive or to answer."""
        return not (
            any(len(it) for it in self.engine.subscriptions.values() if isinstance(it, Plain))
            or any(connection.output.unwritten_direct for connection in self.slots)
            or self.requests
        )

    def owes_answers(self) -> bool:
        return not self.engine.journal.error and any(c.answers_owed for c in self.slots)

    def _describe(self) -> dict[str, object]:
        time = int(self.scheduler.wall * 1000)
        return {**self._identity, "time": time, "max_payload": self.settings.max_payload}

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
        self.audit.record(source, "kick", client=str(target))
        source.answer(tag)

    def _new_connection(self, peer: str, id: RouterId) -> Connection:
        region, scheduler, max_queued = self.region, self.scheduler, self.settings.max_queued
        marks = self.dirty, self.unhurried
        output = Output(
            region, id.slot, max_queued, *marks, self.large_memory, scheduler, self.counters
        )
        return Connection(id, peer, region, output, scheduler.now)

    def handle_whole(self, connection: Connection, body: memoryview) -> None:
        """For a message's frame that did not come through the connection's buffer."""
        if not body or body[0] not in MAY_BE_LARGE:
            raise Malformed("only a message can be sent in parts")
        self._handle(connection, body, may_wait=False)

    def _handle(self, connection: Connection, body: memoryview, may_wait: bool = True) -> bool:
        """Return False, having changed nothing, if the frame must wait for a flush."""
        handler = self._handlers.get(body[0] if body else 0)
        if not (handler and (connection.extended or handler.layout is frames.HELLO)):
            self._fail_unknown(connection, body)
            return True
        is_owed = False
        try:
            fields = handler.layout.unpack(body)
            needs_flush = handler.needs_flush
            if needs_flush and self.dirty and may_wait and needs_flush(connection, *fields):
                return False
            if is_owed := handler.layout.is_answered:
                connection.answers_owed += 1
            if not connection.account.is_admin:
                self.access.check(connection, body[0], *fields)
            if verb := handler.handle(connection, *fields):
                run(self._or_refuse(verb, connection, body[0], fields[0]) if is_owed else verb)
        except Refusal as refusal:
            if is_owed:  # a statement that is forbidden is only logged
                self._refuse(connection, body[0], fields[0], refusal)
        except Malformed as error:
            if is_owed:
                connection.end_owed()
            self._fail(connection, Reason.BAD_FRAME, str(error))
        except HandshakeError as error:
            connection.refuse(0, error.refusal)
            self._begin_close(connection, error.cause, str(error))
        return True

    def _fail_unknown(self, connection: Connection, body: memoryview) -> None:
        if not connection.authenticated:
            self._fail(connection, Reason.NO_TOKEN, "it sent a frame before the token")
        elif body:
            why = f"a frame of type {body[0]} is not allowed or too short"
            self._fail(connection, Reason.BAD_FRAME, why)
        else:
            self._fail(connection, Reason.BAD_FRAME, "a frame is empty")

    def _or_refuse(self, verb: Verb[None], source: Connection, type: int, tag: int) -> Verb[None]:
        try:
            yield from verb
        except Refusal as refusal:
            self._refuse(source, type, tag, refusal)

    def _refuse(self, source: Connection, type: int, tag: int, refusal: Refusal) -> None:
        self.counters.refused += 1
        source.stop_waiting(tag)
        source.refuse(tag, refusal)
        if type in (frames.PUBLISH.type, frames.LARGE.type):
            self.counters.note_refusal(RefusalCause.RULE, self.scheduler.now, refusal)

    def _fail(self, connection: Connection, reason: Reason, detail: str) -> None:
        cause = Cause.NO_TOKEN if reason is Reason.NO_TOKEN else Cause.PROTOCOL_ERROR
        self._begin_close(connection, cause, detail)
        connection.end_with(frames.PROTOCOL_ERROR.pack(reason))

    def _begin_close(self, connection: Connection, cause: Cause, detail: str = "") -> None:
        """From here on, nothing new can reach `connection`."""
        connection.set_cause(cause, detail)
        self._subscribing.disconnect(connection, _ENDINGS.get(cause, Ending.BROKEN))
        self._named.disconnect(connection)
        self._direct.disconnect(connection)
        self._inbound.disconnect(connection)
        self.audit.disconnect(connection)

    def _record(self, peer: str, connection: Connection | None, cause: Cause, detail: str) -> None:
        client = str(connection) if connection else None
        self.counters.count_disconnect(Disconnect(self.scheduler.now, client, peer, cause, detail))
        is_refusal = cause in (Cause.NO_TOKEN, Cause.BAD_HELLO, Cause.NO_SLOT)
        if is_refusal and not self.audit.may_log_refusal("connections"):
            return
        if cause not in (Cause.CLOSED, Cause.IO_ERROR, Cause.REPLACED, Cause.SHUTDOWN):
            who = f"client {client} at {peer}" if client else peer
            self.counters.log(logging.WARNING, f"disconnected {who}: {cause}: {detail}")
