"""A core with its store and its connections. A router that loses a shared store makes another."""

import logging
import math
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from random import Random
from typing import Any, Protocol

import gevent
import gevent.pool

from router.core.accounts import Accounts
from router.core.broker import Broker
from router.core.connections.connection import Connection
from router.core.counters import Cause, Log
from router.core.queues.groups.group import Group
from router.core.region import region_bytes
from router.net import tcp
from router.server import preflight
from router.server.committer import Committer
from router.server.config import ServerConfig
from router.server.election import Opened
from router.server.history import History
from router.server.pacing import Pacer
from router.server.preflight import StartError
from router.server.sockets import liveness
from router.server.sockets.closing import LingeringClose, hang_up, unsent
from router.server.sockets.flusher import Flusher
from router.server.sockets.tls import Tls
from router.server.sockets.transport import Transport
from router.store.database import SessionLost, StoreError
from router.store.records import Contents, Outcome, Transaction
from router.units import format_size, plural
from router.wire import frames

LAST_ANSWERS_SECONDS = 1
NOTICE_SECONDS = 0.3  # how long a worker that was signalled with us has to shut its window


class Owner(Protocol):
    """What happens that the server has to decide about."""

    @property
    def accounts(self) -> Accounts: ...

    @property
    def pacer(self) -> Pacer: ...

    def summary(self) -> dict[str, Any]: ...

    def on_store_error(self, error: StoreError) -> None: ...

    def on_disconnect(self, connection: Connection) -> None: ...


class Runtime:
    def __init__(
        self, config: ServerConfig, opened: Opened | None, tls: Tls | None, log: Log, owner: Owner
    ) -> None:
        """It takes over the store, and closes it even if this raises StartError."""
        self._config, self._tls, self._log, self._owner = config, tls, log, owner
        self.started_at = time.monotonic()
        self._store = opened[0] if opened else None
        stored = opened[1] if opened else Contents()
        self._is_broken = False  # its core or its store cannot be trusted, so nothing is committed
        self._greenlets = gevent.pool.Group()
        self._streams: dict[Any, Connection] = {}
        self._on_vanished: dict[socket.socket, Callable[[str], None]] = {}
        self._evictable: dict[Transport, None] = {}
        self._lingering = LingeringClose()
        self._asking: list[Callable[[object], None]] = []  # for the status
        with ExitStack() as resources:
            if self._store:
                resources.callback(self._store.close)
                self._committer = Committer(self._store, self._committed, self._store_failed)
                resources.callback(self._committer.close)
            self.broker = self._allocate(stored)
            resources.callback(self.broker.region.release)
            self.history = History(self.broker, owner.pacer)
            is_shared = self._store and self._store.lease_until < math.inf
            self.flusher = Flusher(
                self.broker, self._commit, self._may_write if is_shared else None
            )
            resources.callback(self.flusher.close)
            self._resources = resources.pop_all()

    def start(self) -> None:
        self._greenlets.spawn(self._keep_time)
        self._greenlets.spawn(self.history.record)
        if self._config.admin:
            self._greenlets.spawn(self.history.record_groups)
        if liveness.is_supported():
            self._greenlets.spawn(liveness.watch, self._on_vanished)

    def accept(self, sock: socket.socket, peer: str, is_standby: bool) -> None:
        self._greenlets.spawn(self._serve, sock, peer, is_standby)

    def set_accounts(self, accounts: Accounts) -> None:
        self.broker.set_accounts(accounts)
        self.flusher.flush()

    def mark_broken(self) -> None:
        self._is_broken = True

    def drain(self, is_hurried: Callable[[], bool]) -> None:
        def may_go_on() -> bool:
            return not (is_hurried() or self._is_broken) and time.monotonic() < deadline

        def awaits_ack() -> bool:
            """Whether a worker that may be stopping too still holds a job.

            It will not be there to repeat its Ack after the next start. We know such a worker by
            its shut window, and until it has had time to shut that, any worker may be one.
            """
            is_early = time.monotonic() < began + NOTICE_SECONDS
            members = (member for group in engine.groups.values() for member in group.members)
            return any(member.unacked and (is_early or not member.window) for member in members)

        began, engine = time.monotonic(), self.broker.engine
        deadline = began + self._config.drain_timeout
        self.broker.drain()
        self.flusher.flush()
        while may_go_on():
            if self.broker.drained() and not (self._direct_in_transit() or awaits_ack()):
                break
            gevent.sleep(0.02)
        engine.refuse_publishes()
        deadline = max(deadline, time.monotonic() + LAST_ANSWERS_SECONDS)
        while self.broker.owes_answers() and may_go_on():
            gevent.sleep(0.002)
        for subscription in engine.subscriptions.values():
            if not isinstance(subscription, Group) and (left := len(subscription)):
                self._log(logging.WARNING, f"left {plural(left, 'message')} in {subscription}")
        if left := sum(c.output.unwritten_direct for c in self.broker.slots):
            self._log(logging.WARNING, f"left {plural(left, 'direct message')} unwritten")
        if left := self._direct_in_transit():
            self._log(logging.WARNING, f"left {plural(left, 'client')} with messages unread")

    def finish(self) -> None:
        """End every connection, and store the last Acks if that can be done."""
        self._greenlets.kill()
        journal = self.broker.engine.journal
        self.broker.engine.note_stop()
        while self._store and not (journal.is_idle() or journal.error or self._is_broken):
            journal.sync()
            self.flusher.flush()
            gevent.sleep(0.001)

    def close(self) -> None:
        if self._store and self._is_broken:
            self._store.interrupt()  # its thread may be waiting for a database that is cut off
        self._resources.close()

    def _allocate(self, stored: Contents) -> Broker:
        config = self._config
        try:
            return Broker(
                config,
                config.first_generation or time.time_ns(),
                (time.monotonic(), time.time()),
                stored,
                Random(),
                self._log,
                self._summarize,
                self._owner.accounts,
            )
        except (OSError, OverflowError, MemoryError):
            size = format_size(region_bytes(config.slots, config.queue_memory))
            raise StartError(
                f"cannot allocate a region of {size}; {preflight.SHRINK_HINT}"
            ) from None

    def _summarize(self, then: Callable[[object], None]) -> None:
        if not self._asking:
            self._greenlets.spawn(self._answer_stats)
        self._asking.append(then)

    def _answer_stats(self) -> None:
        """Those who have asked by the time that a turn begins share one summary."""
        while self._asking:
            with self._owner.pacer.turn():
                count, summary = len(self._asking), self._owner.summary()
                for then in self._owner.pacer.pace(self._asking[:count]):
                    then(summary)
                del self._asking[:count]
            self.flusher.flush()

    def _commit(self, transaction: Transaction) -> None:
        if self._store and not self._is_broken:
            self._committer.submit(transaction)

    def _committed(self, outcome: Outcome) -> None:
        self.flusher.committed(outcome)

    def _store_failed(self, error: StoreError) -> None:
        if not self._is_broken:
            self.mark_broken()
            self._owner.on_store_error(error)

    def _may_write(self) -> bool:
        """Past its lease another router may lead, and so this one must hand out nothing more."""
        assert self._store is not None
        if time.monotonic() > self._store.lease_until:
            self._store_failed(
                SessionLost(f"the store {self._store.location} has not answered in time")
            )
        return not self._is_broken

    def _serve(self, sock: socket.socket, peer: str, is_standby: bool) -> None:
        try:
            with suppress(OSError):  # if it is gone already, the first write will say so
                tcp.tune(sock)
                liveness.probe_often(sock)
            stream: Any = self._tls.accept(sock, peer) if self._tls else sock
            if stream is None:
                return None
            connection = None if is_standby else self._open(peer)
            if connection is None:
                reason = frames.Reason.STANDBY if is_standby else frames.Reason.NO_SLOT
                with suppress(OSError):
                    stream.send(frames.PROTOCOL_ERROR.pack(reason))
                return self._lingering.close(stream)
            transport = Transport(self.flusher, self._evictable, connection, stream)
            self._streams[stream], self._on_vanished[sock] = connection, transport.vanished
            try:
                transport.serve()
                if connection.cause not in (Cause.VANISHED, Cause.REPLACED):
                    self._lingering.close(stream)
            finally:
                del self._streams[stream], self._on_vanished[sock]
            return self._owner.on_disconnect(connection)
        finally:
            hang_up(sock)

    def _open(self, peer: str) -> Connection | None:
        if self._evictable and self.broker.slots.is_full():
            next(iter(self._evictable)).evict()
        return self.broker.open(peer, time.monotonic())

    def _keep_time(self) -> None:
        while True:
            self.broker.tick(time.monotonic(), time.time())
            self.flusher.flush()
            gevent.sleep(self.broker.scheduler.tick_interval)

    def _direct_in_transit(self) -> int:
        """How many clients have direct messages that have not reached their machines."""
        return sum(
            connection.output.has_direct_in_transit(unsent(stream))
            for stream, connection in self._streams.items()
        )
