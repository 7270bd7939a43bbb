"""One running server: its listeners, its clock and its orderly end."""

import logging
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from importlib.metadata import version
from random import Random
from typing import Any

import gevent
from gevent.event import Event
from gevent.pool import Group

from router.core.broker import Broker
from router.core.connections.connection import Connection
from router.core.connections.slots import GenerationsUsedUp
from router.core.counters import Cause, Log
from router.core.region import region_bytes
from router.core.status.snapshot import Query, snapshot
from router.server import liveness, preflight
from router.server.closing import LingeringClose, hang_up, unsent
from router.server.committer import Committer
from router.server.config import ServerConfig
from router.server.flusher import Flusher
from router.server.listener import Listener
from router.server.log import BoundedLog
from router.server.preflight import StartError
from router.server.transport import Transport
from router.store.database import StoreError
from router.store.location import open_store
from router.store.records import NOTHING_STORED, Contents, Outcome, Transaction
from router.store.sqlite import TEMPORARY
from router.wire import frames, tcp
from router.wire.tcp import Endpoint
from router.wire.units import format_size, plural

EXIT_FAILURE = 3
EXIT_PROTOCOL_ERROR = 4
LAST_ANSWERS_SECONDS = 1
HISTORY_SECONDS = 300
CHARTED = ("accepted", "busy", "unavailable", "retries")

_EXIT_AFTER = {Cause.CLOSED: 0, Cause.SHUTDOWN: 0, Cause.PROTOCOL_ERROR: EXIT_PROTOCOL_ERROR}


class Server:
    """Made, run and stopped in one thread, on that thread's hub."""

    def __init__(self, address: str, config: ServerConfig, sink: Log) -> None:
        """Allocate and listen. Raises ValueError for bad settings, and else StartError."""
        self._config = config
        self._version = version("slot-router")
        self._started = time.monotonic()
        self._stopping, self._skip_drain = Event(), False
        self._exit_code, self._aborted = 0, False
        self._greenlets = Group()
        self._sockets: dict[socket.socket, Connection | None] = {}
        self._on_vanished: dict[socket.socket, Callable[[str], None]] = {}
        self._evictable: dict[Transport, None] = {}
        self._lingering = LingeringClose()
        self._history: deque[tuple[float, list[int]]] = deque(maxlen=HISTORY_SECONDS + 1)
        self.admin_endpoint: Endpoint | None = None
        with ExitStack() as resources:
            self._log = BoundedLog(sink)
            resources.callback(self._log.close)
            preflight.check_memory(config)
            preflight.reserve_descriptors(config.slots, "--slots")
            self._listener = self._listen(address, "--listen", resources)
            self.endpoint = self._listener.endpoint
            admin = config.admin and self._listen(config.admin, "--admin", resources)
            self._store_location: str | None = None
            self._open_core(Endpoint.parse(address).port, resources)
            if admin:
                self._serve_admin(admin, resources)
            self._resources = resources.pop_all()

    def run(self) -> int:
        """Serve until stopped, and return the exit code."""
        # The hub would print what escapes a greenlet or a callback, which can block, and go on.
        gevent.get_hub().print_exception = self._on_fault  # type: ignore[method-assign, assignment]
        with self._resources:
            # A hub outlives its thread, and would keep the whole server alive.
            self._resources.callback(delattr, gevent.get_hub(), "print_exception")
            size = format_size(len(self._broker.region.view))
            slots = plural(self._config.slots, "slot")
            self._log(logging.INFO, f"listening on {self.endpoint}: {slots}, a region of {size}")
            if self._store_location:
                self._log(logging.INFO, self._describe_store())
            if self.admin_endpoint:
                self._log(logging.INFO, f"status page at http://{self.admin_endpoint}/")
            self._greenlets.spawn(self._keep_time)
            if liveness.is_supported():
                self._greenlets.spawn(liveness.watch, self._on_vanished)
            self._listener.start(self._on_accept)
            self._stopping.wait()
            self._listener.close()
            self._drain()
            self._greenlets.kill()
            self._finish_commits()
            self._log(logging.INFO, "stopped")
        return self._exit_code

    def stop(self) -> None:
        """Begin to shut down. Asked a second time, stop draining."""
        self._skip_drain = self._stopping.is_set()
        self._stopping.set()

    def snapshot(self, **query: Any) -> dict[str, Any]:
        """The status as plain data. `query` takes the fields of `Query`."""
        settings = asdict(self._config) | {"token": self._config.token is not None}
        settings["groups"] = list(self._config.groups)
        settings["first_generation"] = str(self._broker.slots.first_generation)
        settings["store"] = self._store_location
        status = snapshot(self._broker, Query(**query))
        status["store"]["location"] = self._store_location
        return {
            "version": self._version,
            "uptime": round(time.monotonic() - self._started, 3),
            **status,
            "history": self._rates(),
            "log_lines_dropped": self._log.dropped,
            "settings": {"listen": str(self.endpoint), **settings},
        }

    def _summary(self) -> dict[str, Any]:
        """The snapshot, cut to fit one frame."""
        summary = self.snapshot(rows=10, unused=False)
        del summary["history"], summary["slots"]["map"], summary["settings"]["groups"]
        return summary

    def _open_core(self, port: int, resources: ExitStack) -> None:
        """Load the store, and start the core on it. A server without queues has no store."""
        stored = NOTHING_STORED
        if self._config.queue_memory:
            try:
                store = resources.enter_context(closing(open_store(self._config.store, port)))
                stored, self._store_location = store.load(), store.location
            except StoreError as error:
                raise StartError(str(error)) from None
            self._committer = Committer(store, self._committed, self._store_failed)
            resources.callback(self._committer.close)
        self._broker = self._allocate(stored)
        resources.callback(self._broker.region.release)
        self._flusher = Flusher(self._broker, self._commit)
        resources.callback(self._flusher.close)

    def _commit(self, transaction: Transaction) -> None:
        if not self._aborted:
            self._committer.submit(transaction)

    def _committed(self, outcome: Outcome) -> None:
        self._flusher.committed(outcome)

    def _store_failed(self, error: StoreError) -> None:
        self._abort(f"{error}; stopping, and answering nothing that was not committed")

    def _describe_store(self) -> str:
        if self._store_location == TEMPORARY:
            return "the store is temporary: groups and their jobs end with this process"
        groups = self._broker.queues.groups.values()
        held = f"{plural(len(groups), 'group')}, {plural(sum(map(len, groups)), 'message')}"
        return f"the store is in {self._store_location}: {held}"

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
                self._summary,
            )
        except (OSError, OverflowError, MemoryError):
            size = format_size(region_bytes(config.slots, config.queue_memory))
            raise StartError(
                f"cannot allocate a region of {size}; {preflight.SHRINK_HINT}"
            ) from None

    def _listen(self, address: str, option: str, resources: ExitStack) -> Listener:
        may_be_open = self._config.token is not None or self._config.allow_anonymous
        endpoint = Endpoint.parse(address)
        try:
            listener = Listener(endpoint, may_be_open, self._log)
        except OSError as error:
            why = f"cannot listen on {endpoint}: {error.strerror}; {option} sets another address"
            raise StartError(why) from None
        resources.callback(listener.close)
        return listener

    def _serve_admin(self, listener: Listener, resources: ExitStack) -> None:
        from router.server.http import AdminServer  # Flask is loaded only when it is wanted

        admin = AdminServer(listener, self.snapshot, self._config.token, self._log)
        resources.callback(admin.close)
        self.admin_endpoint = listener.endpoint

    def _on_accept(self, sock: socket.socket, peer: str) -> None:
        if self._config.once:
            self._listener.close()
        self._greenlets.spawn(self._serve, sock, peer)

    def _serve(self, sock: socket.socket, peer: str) -> None:
        self._sockets[sock] = None
        try:
            with suppress(OSError):  # if it is gone already, the first write will say so
                tcp.tune(sock)
                liveness.probe_often(sock)
            if self._evictable and self._broker.slots.is_full():
                next(iter(self._evictable)).evict()
            connection = self._broker.open(peer, time.monotonic())
            if connection is None:
                with suppress(OSError):
                    sock.send(frames.PROTOCOL_ERROR.pack(frames.Reason.NO_SLOT))
            else:
                transport = Transport(self._flusher, self._evictable, connection, sock)
                self._sockets[sock], self._on_vanished[sock] = connection, transport.vanished
                transport.serve()
            if not connection or connection.cause not in (Cause.VANISHED, Cause.REPLACED):
                self._lingering.close(sock)
            if connection and self._config.once:
                self._finish_once(connection)
        except GenerationsUsedUp as error:
            self._abort(f"{error}; restart with a lower --first-generation")
        finally:
            del self._sockets[sock]
            self._on_vanished.pop(sock, None)
            hang_up(sock)

    def _finish_once(self, connection: Connection) -> None:
        assert connection.cause is not None
        self._exit_code = _EXIT_AFTER.get(connection.cause, EXIT_FAILURE)
        self._stopping.set()

    def _on_fault(self, _: object, kind: object, error: BaseException, trace: object) -> None:
        """After a fault of our own the core may be half changed, and cannot be trusted."""
        self._abort("internal error: " + "".join(traceback.format_exception(error)))

    def _abort(self, why: str) -> None:
        self._log(logging.ERROR, why)
        self._exit_code, self._skip_drain, self._aborted = EXIT_FAILURE, True, True
        self._stopping.set()

    def _keep_time(self) -> None:
        counters = self._broker.counters
        while True:
            now = time.monotonic()
            self._broker.tick(now, time.time())
            self._flusher.flush()
            if not self._history or int(now) != int(self._history[-1][0]):
                self._history.append((now, [getattr(counters, name) for name in CHARTED]))
            gevent.sleep(self._broker.scheduler.tick_interval)

    def _rates(self) -> dict[str, list[float]]:
        """For each charted counter, its rate in each of the last seconds, oldest first."""
        steps = list(zip(self._history, list(self._history)[1:], strict=False))
        return {
            name: [
                (new[i] - old[i]) / max(1, round(to - since)) for (since, old), (to, new) in steps
            ]
            for i, name in enumerate(CHARTED)
        }

    def _drain(self) -> None:
        deadline = time.monotonic() + self._config.drain_timeout
        self._broker.drain()
        self._flusher.flush()
        while not self._skip_drain and time.monotonic() < deadline:
            if self._broker.drained() and not self._direct_in_transit():
                break
            gevent.sleep(0.02)
        self._broker.refuse_publishes()
        deadline = max(deadline, time.monotonic() + LAST_ANSWERS_SECONDS)
        while self._broker.owes_answers() and not self._skip_drain and time.monotonic() < deadline:
            gevent.sleep(0.002)
        for subscription in self._broker.queues.subscriptions.values():
            if not subscription.group and (left := len(subscription)):
                self._log(logging.WARNING, f"left {plural(left, 'message')} in {subscription}")
        if left := sum(c.output.unwritten_direct for c in self._broker.slots):
            self._log(logging.WARNING, f"left {plural(left, 'direct message')} unwritten")
        if left := self._direct_in_transit():
            self._log(logging.WARNING, f"left {plural(left, 'client')} with messages unread")

    def _direct_in_transit(self) -> int:
        """How many clients have direct messages that have not reached their machines."""
        return sum(
            connection.output.has_direct_in_transit(unsent(sock))
            for sock, connection in self._sockets.items()
            if connection
        )

    def _finish_commits(self) -> None:
        """Store the last Acks, unless the core cannot be trusted or the disk has no room."""
        journal = self._broker.journal
        while not (journal.is_idle() or journal.is_stuck or self._aborted):
            journal.sync()
            self._flusher.flush()
            gevent.sleep(0.001)
