"""kombu's transport: one client for each of its connections."""

import math
import time
from importlib.metadata import version
from typing import Any, ClassVar

from kombu.transport import base
from kombu.utils.url import parse_url

import router
from router.contrib.celery.channel import Channel
from router.contrib.celery.patience import is_in_task, patiently
from router.contrib.celery.topology import EXCHANGE_TYPES, Topology

FULL_PAUSE = 0.005


class Connection:
    def __init__(self, owner: Any, client: router.Client) -> None:
        self.client = owner  # kombu's own Connection, which it looks for under this name
        self.channels: list[Channel] = []
        self._router, self._topology = client, Topology(client, owner.virtual_host)
        self._hub: Any = None

    def channel(self) -> Channel:
        self.channels.append(channel := Channel(self, self._topology))
        return channel

    def drain_events(self, timeout: float | None = None) -> None:
        """Pass on what has come, or else what comes next. Raises TimeoutError."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._router.wait(0)
        while not self._deliver():
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("no message came")
            is_full = any(channel.is_full() for channel in self.channels)
            self._router.wait(FULL_PAUSE if is_full else left)
            if is_full and timeout:
                return  # a worker without an event loop makes its Acks only between these calls

    def join_event_loop(self, hub: Any) -> None:
        self._hub, self._descriptor = hub, self._router.fileno()
        hub.add_reader(self._descriptor, self._on_readable)
        self._router.wake()

    def close(self) -> None:
        if hub := self._hub:
            self._hub = None
            hub.remove(self._descriptor)
        for channel in list(self.channels):
            channel.close()
        self._topology.close()

    def _on_readable(self) -> None:
        if self._router.wait(0):
            self._deliver()

    def _deliver(self) -> int:
        return sum(channel.deliver() for channel in list(self.channels))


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
        has_tls_options = "tls" in given or "tls_ca" in given
        if owner.ssl or (has_tls_options and not self.scheme):
            raise ValueError(
                "for TLS, write slotrouters:// and put tls_ca or tls in broker_transport_options, "
                "in place of broker_use_ssl"
            )
        options = {"token": owner.password, "timeout": 30} | given
        first = self._address(owner.hostname, owner.port)
        urls = [self._address(url["hostname"], url["port"]) for url in map(parse_url, owner.alt)]
        every = ",".join(dict.fromkeys([first, *urls]))
        if every != first and not is_in_task():
            router.connect(first, **options).close()  # so that kombu knows which one is up
        client = patiently(lambda: router.connect(every, **options))
        return Connection(owner, client)

    def close_connection(self, connection: Connection) -> None:
        connection.close()

    def create_channel(self, connection: Connection) -> Channel:
        return connection.channel()

    def drain_events(self, connection: Connection, timeout: float | None = None) -> None:
        connection.drain_events(timeout)

    def register_with_event_loop(self, connection: Connection, loop: Any) -> None:
        connection.join_event_loop(loop)

    def driver_version(self) -> str:
        return version("slot-router")

    def _address(self, host: str | None, port: int | None) -> str:
        host = f"[{host}]" if host and ":" in host else host or "localhost"
        return f"{self.scheme}{host}:{port or self.default_port}"


class TlsTransport(Transport):
    scheme = "tls://"
