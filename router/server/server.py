"""One running server: its listeners, whether it leads or stands by, and its orderly end."""

import logging
import socket
import traceback
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import gevent
from gevent.event import Event

from router.core.accounts import Account, Accounts
from router.core.connections.connection import Connection
from router.core.connections.slots import GenerationsUsedUp
from router.core.counters import Cause, Log
from router.net.tcp import Endpoint
from router.server import preflight
from router.server.config import ServerConfig, load_accounts
from router.server.election import Election, Opened, Risks, try_to_lead
from router.server.log import BoundedLog
from router.server.pacing import Pacer
from router.server.preflight import StartError
from router.server.runtime import Runtime
from router.server.sockets.flusher import Flusher
from router.server.sockets.listener import Listener
from router.server.sockets.tls import MAX_HANDSHAKES, Tls
from router.server.status.source import StatusSource
from router.server.watching import Watched
from router.store.database import SessionLost, StoreError
from router.store.location import open_local, shared_store
from router.store.sqlite.database import TEMPORARY
from router.store.store import Store
from router.units import format_size, plural
from router.wire.names import hash_token

if TYPE_CHECKING:
    from router.server.http.api_server import ApiServer

EXIT_FAILURE = 3
EXIT_PROTOCOL_ERROR = 4

_EXIT_AFTER = {Cause.CLOSED: 0, Cause.SHUTDOWN: 0, Cause.PROTOCOL_ERROR: EXIT_PROTOCOL_ERROR}


class Server:
    """Made, run and stopped in one thread, on that thread's hub."""

    def __init__(self, address: str, config: ServerConfig, sink: Log) -> None:
        """Allocate and listen. Raises ValueError for bad settings, and else StartError."""
        self._config = config
        self.pacer = Pacer()
        self._changed = Event()  # it is to stop, or to lead or stand by
        self._is_stopping = self._skip_drain = self.is_standby = False
        self._exit_code = 0
        self._election: Election | None = None
        self._loss = ""  # why it last lost a shared store
        self.store_location: str | None = None
        self.admin_endpoint: Endpoint | None = None
        self.http_endpoint: Endpoint | None = None
        self._api: ApiServer | None = None
        with ExitStack() as resources:
            self._log = BoundedLog(sink)
            resources.callback(self._log.close)
            self._risks = Risks(self._log)
            self._status = StatusSource(self, config, self._log, self.pacer)
            preflight.check_memory(config)
            handshakes = MAX_HANDSHAKES if config.tls_cert else 0
            for_http = preflight.MAX_HTTP_CONNECTIONS if config.http else 0
            preflight.reserve_descriptors(config.slots, "--slots", TLS=handshakes, HTTP=for_http)
            files = config.tls_cert, config.tls_key, config.tls_client_ca
            self._tls = Tls(*files, self._log) if any(file is not None for file in files) else None
            self._watched: list[Watched[Any]] = [self._tls.contexts] if self._tls else []
            self.accounts = Accounts.read(config.token)
            if config.accounts is not None:
                load = partial(load_accounts, config.token, config.accounts)
                watched = Watched(
                    "accounts", [config.accounts], load, self._log, self._set_accounts
                )
                self._watched.append(watched)
                self.accounts = watched.value
            self._listener = self._listen(address, "--listen", resources)
            self.endpoint = self._listener.endpoint
            admin = config.admin and self._listen(config.admin, "--admin", resources)
            http = config.http and self._listen(config.http, "--http", resources)
            try:
                # A server without queues has no store.
                self._connect = shared_store(config.store) if config.queue_memory else None
                opened = self._open(Endpoint.parse(address).port) if config.queue_memory else None
            except StoreError as error:
                raise StartError(str(error)) from None
            self.runtime = self._new_runtime(opened)
            resources.callback(lambda: self.runtime.close())
            if admin:
                self._serve_admin(admin, resources)
            if http:
                self._serve_api(http, resources)
            self._resources = resources.pop_all()

    def run(self) -> int:
        """Serve until stopped, and return the exit code."""
        # The hub would print what escapes a greenlet or a callback, which can block, and go on.
        gevent.get_hub().print_exception = self._on_fault  # type: ignore[method-assign, assignment]
        with self._resources:
            # A hub outlives its thread, and would keep the whole server alive.
            self._resources.callback(delattr, gevent.get_hub(), "print_exception")
            size = format_size(len(self.runtime.broker.region.view))
            slots = plural(self._config.slots, "slot")
            self._log(logging.INFO, f"listening on {self.endpoint}: {slots}, a region of {size}")
            self._log_store()
            scheme = "https" if self._tls else "http"
            if self.http_endpoint:
                self._log(logging.INFO, f"HTTP API at {scheme}://{self.http_endpoint}/v1/")
            if self.admin_endpoint:
                self._log(logging.INFO, f"status page at {scheme}://{self.admin_endpoint}/")
            for watched in self._watched:
                self._resources.callback(gevent.spawn(watched.watch).kill)
            self.runtime.start()
            self._listener.start(self._on_accept)
            while not self._is_stopping:
                try:
                    self._stand_by() if self.is_standby else self._lead()
                except (StoreError, StartError) as error:
                    self._abort(str(error))
            self._listener.close()
            self.runtime.drain(lambda: self._skip_drain)
            self.runtime.finish()
            self._log(logging.INFO, "stopped")
        return self._exit_code

    def stop(self) -> None:
        """Begin to shut down. Asked a second time, stop draining."""
        self._skip_drain, self._is_stopping = self._is_stopping, True
        self._changed.set()

    def reload(self) -> None:
        """Read the certificate and the accounts again, without waiting to notice a change."""
        for watched in self._watched:
            watched.reload()

    def snapshot(self, **query: Any) -> dict[str, Any]:
        """The status as plain data. `query` takes the fields of `Query`."""
        with self.pacer.turn():
            return self._status.snapshot(**query)

    def summary(self) -> dict[str, Any]:
        return self._status.summary()

    def store_problem(self) -> str:
        return self._election.problem() if self._election else self._loss

    def driver(self) -> Flusher | None:
        return None if self.is_standby else self.runtime.flusher

    def on_store_error(self, error: StoreError) -> None:
        if isinstance(error, SessionLost):
            self._log(logging.WARNING, f"{error}; dropping every client, and leading no more")
            self._loss = str(error)
            self._changed.set()
        else:
            self._abort(f"{error}; stopping, and answering nothing that was not committed")

    def on_disconnect(self, connection: Connection) -> None:
        if self._config.once:
            assert connection.cause is not None
            self._exit_code = _EXIT_AFTER.get(connection.cause, EXIT_FAILURE)
            self._is_stopping = True
            self._changed.set()

    def _open(self, port: int) -> Opened | None:
        """The store, unless another router leads."""
        if self._connect:
            shared = self._connect()
            self.store_location = shared.location
            if not (opened := try_to_lead(shared, self._risks, self._log)):
                shared.close()
            return opened
        with ExitStack() as undo:
            store = undo.enter_context(closing(Store(open_local(self._config.store, port))))
            self.store_location = store.location
            stored = store.load(partial(self._log, logging.INFO))
            undo.pop_all()
        return store, stored

    def _lead(self) -> None:
        self._changed.wait()
        self._changed.clear()
        if not self._is_stopping:
            self._switch(None)

    def _stand_by(self) -> None:
        assert self._connect is not None
        terms = self._connect, self._risks, self._log, self._changed.set
        self._election = election = Election(*terms, self._loss)
        self._changed.wait()
        opened, self._election = election.finish(), None
        self._changed.clear()
        if opened:
            self._switch(opened)
            self._log_store()

    def _switch(self, opened: Opened | None) -> None:
        """Taking over is an ordinary start, with nothing kept from before."""
        old, self.runtime = self.runtime, self._new_runtime(opened)
        self.runtime.start()
        if self._api:
            self._api.drop_all()
        old.finish()
        old.close()

    def _new_runtime(self, opened: Opened | None) -> Runtime:
        is_standby = self._connect is not None and opened is None
        config = replace(self._config, groups=()) if is_standby else self._config
        runtime = Runtime(config, opened, self._tls, self._log, self)
        self.is_standby = is_standby
        return runtime

    def _log_store(self) -> None:
        if self.store_location == TEMPORARY:
            self._log(
                logging.INFO, "the store is temporary: groups and their jobs end with this process"
            )
        elif self.store_location and not self.is_standby:
            groups = self.runtime.broker.engine.groups.values()
            held = f"{plural(len(groups), 'group')}, {plural(sum(map(len, groups)), 'message')}"
            role = "leading; " if self._connect else ""
            self._log(logging.INFO, f"{role}the store is in {self.store_location}: {held}")

    def _listen(self, address: str, option: str, resources: ExitStack) -> Listener:
        may_be_open = self.accounts.need_token or self._config.allow_anonymous
        endpoint = Endpoint.parse(address)
        try:
            listener = Listener(endpoint, may_be_open, self._log)
        except OSError as error:
            why = f"cannot listen on {endpoint}: {error.strerror}; {option} sets another address"
            raise StartError(why) from None
        resources.callback(listener.close)
        return listener

    def _serve_admin(self, listener: Listener, resources: ExitStack) -> None:
        from router.server.status.http import AdminServer  # Flask is loaded only when it is wanted

        find = self._find_account if self.accounts.need_token else None
        admin = AdminServer(listener, self._status, self.pacer, find, self._log, self._tls)
        resources.callback(admin.close)
        self.admin_endpoint = listener.endpoint

    def _serve_api(self, listener: Listener, resources: ExitStack) -> None:
        from router.server.http.api_server import ApiServer

        self._api = ApiServer(listener, self, self._config.http_memory, self._log, self._tls)
        resources.callback(self._api.drop_all)
        self.http_endpoint = listener.endpoint

    def _find_account(self, token: bytes) -> Account | None:
        return self.accounts.find(hash_token(token))

    def _set_accounts(self, accounts: Accounts) -> None:
        self.accounts = accounts
        self.runtime.set_accounts(accounts)
        if self._api:
            self._api.set_accounts(accounts)

    def _on_accept(self, sock: socket.socket, peer: str) -> None:
        if self._config.once and not self.is_standby:
            self._listener.close()
        self.runtime.accept(sock, peer, self.is_standby)

    def _on_fault(self, _: object, kind: object, error: BaseException, trace: object) -> None:
        """After a fault of our own the core may be half changed, and cannot be trusted."""
        if isinstance(error, GenerationsUsedUp):
            self._abort(f"{error}; restart with a lower --first-generation")
        else:
            self._abort("internal error: " + "".join(traceback.format_exception(error)))

    def _abort(self, why: str) -> None:
        self._log(logging.ERROR, why)
        self.runtime.mark_broken()
        self._exit_code, self._skip_drain, self._is_stopping = EXIT_FAILURE, True, True
        self._changed.set()
