"""kombu's transport: one client for each of its connections."""

import socket
import time
from contextlib import suppress
from importlib.metadata import version
from typing import Any, ClassVar

from kombu.transport import base
from kombu.utils.url import parse_url

import router
from router.contrib.celery.channel import Channel
from router.contrib.celery.topology import EXCHANGE_TYPES, Topology

FULL_PAUSE = 0.005


class Connection:
    def __init__(self, owner: Any, client: router.Client) -> None:
        self.client = owner  # kombu's own Connection, which it looks for under this name
        self.channels: list[Channel] = []
        self.hub: Any = None
        self._topology = Topology(client, owner.virtual_host)
        self.bell, self._ringer = socket.socketpair()  # readable when there may be a message
        self.bell.setblocking(False)
        self._ringer.setblocking(False)

    def channel(self) -> Channel:
        self.channels.append(channel := Channel(self, self._topology, self._ring))
        return channel

    def drain_events(self, timeout: float | None = None) -> None:
        """Pass on what has come, or else what comes next. Raises TimeoutError."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._deliver():
            if any(channel.is_full() for channel in self.channels) and timeout:
                # A worker without an event loop makes its Acks only between two of these calls.
                return self._wait(FULL_PAUSE)
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError("no message came")
            self._wait(deadline and max(0, deadline - time.monotonic()))
        return None

    def on_bell(self) -> None:
        with suppress(BlockingIOError):
            self.bell.recv(4_096)
        self._deliver()

    def close(self) -> None:
        if self.hub:
            self.hub.remove(self.bell)
        for channel in list(self.channels):
            channel.close()
        self._topology.client.close()
        self.bell.close()
        self._ringer.close()

    def _deliver(self) -> int:
        return sum(channel.deliver() for channel in list(self.channels))

    def _wait(self, seconds: float | None) -> None:
        self.bell.settimeout(seconds)
        with suppress(TimeoutError, BlockingIOError):
            self.bell.recv(4_096)
        self.bell.setblocking(False)

    def _ring(self) -> None:
        with suppress(OSError):  # it is ringing already, or closed
            self._ringer.send(b"!")


class Transport(base.Transport):  # type: ignore[misc]
    """Its `transport_options` are passed to `router.connect`, where that has such a parameter."""

    default_port = 9003
    driver_type = driver_name = "slotrouter"
    connection_errors = (*base.Transport.connection_errors, router.RouterError)
    implements = base.Transport.implements.extend(asynchronous=True, exchange_type=EXCHANGE_TYPES)
    default_connection_params: ClassVar = {"hostname": "localhost", "port": default_port}
    scheme = ""

    def establish_connection(self) -> Connection:
        """kombu goes through its URLs until one answers. From then on the client fails over."""
        owner = self.client
        given = {
            k: v for k, v in owner.transport_options.items() if k in ("timeout", "tls", "tls_ca")
        }
        options = {"token": owner.password, "timeout": 30} | given
        first = self._address(owner.hostname, owner.port)
        client = router.connect(first, **options)
        urls = [parse_url(url) for url in owner.alt]
        if others := [a for u in urls if (a := self._address(u["hostname"], u["port"])) != first]:
            client.close()
            client = router.connect(",".join([first, *others]), **options)
        return Connection(owner, client)

    def close_connection(self, connection: Connection) -> None:
        connection.close()

    def create_channel(self, connection: Connection) -> Channel:
        return connection.channel()

    def drain_events(self, connection: Connection, timeout: float | None = None) -> None:
        connection.drain_events(timeout)

    def register_with_event_loop(self, connection: Connection, loop: Any) -> None:
        connection.hub = loop
        loop.add_reader(connection.bell, connection.on_bell)

    def driver_version(self) -> str:
        return version("slot-router")

    def _address(self, host: str | None, port: int | None) -> str:
        host = f"[{host}]" if host and ":" in host else host or "localhost"
        return f"{self.scheme}{host}:{port or self.default_port}"


class TlsTransport(Transport):
    scheme = "tls://"
