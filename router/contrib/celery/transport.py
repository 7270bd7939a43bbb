"""kombu's transport: one client for each of its connections."""

import math
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, ClassVar

from celery.app.defaults import DEFAULTS
from kombu.transport import base
from kombu.utils.url import parse_url

import router
from router.contrib.celery.background import RetryPolicy
from router.contrib.celery.channel import Channel
from router.contrib.celery.publisher import Publisher
from router.contrib.celery.topology import EXCHANGE_TYPES, Topology
from router.contrib.celery.worker import is_in_loop, is_in_task
from router.contrib.follow_ups import persist

FULL_PAUSE = 0.005
TIMEOUT = 30
CELERYS_TIMEOUT = DEFAULTS["broker_connection_timeout"]
FIRST_DIAL_TIMEOUT = 5  # of `router.connect`, when it is given none
TLS_OPTIONS = "tls", "tls_ca", "tls_cert", "tls_key"


class Connection:
    def __init__(self, owner: Any, client: router.Client, timeout: float | None) -> None:
        self.client = owner  # kombu's own Connection, which it looks for under this name
        self.channels: list[Channel] = []
        self._router, self._retrying = client, RetryPolicy(timeout or TIMEOUT)
        self.topology = Topology(client, owner.virtual_host, self._retrying)
        self._publisher = Publisher(self.topology, self._retrying)
        self._hub: Any = None
        self._is_for_follow_ups = is_in_task() or is_in_loop()

    def channel(self) -> Channel:
        self.channels.append(channel := Channel(self, self.topology, self._publisher))
        return channel

    def start_consumer(self, start: Callable[[], None]) -> None:
        """With `rpc://`, whoever publishes a group of tasks also starts to consume its results."""
        if self._is_for_follow_ups:
            self._retrying.run(start)
        else:
            start()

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
        self._publisher.finish()
        self.topology.close()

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
        owner, options = self.client, self._options()
        first = self._address(owner.hostname, owner.port)
        urls = [self._address(url["hostname"], url["port"]) for url in map(parse_url, owner.alt)]
        every = ",".join(dict.fromkeys([first, *urls]))
        timeout = owner.transport_options.get("timeout", TIMEOUT)
        if is_in_task():
            client = persist(lambda: router.connect(every, timeout=timeout, **options))
        elif is_in_loop():
            client = router.connect(every, timeout=timeout, lazy=True, **options)
        else:
            timeout = self._callers_timeout()
            # With a timeout, the client would go on dialling, and that is for kombu to decide.
            is_short = timeout is not None and timeout < FIRST_DIAL_TIMEOUT
            limit: dict[str, Any] = {"timeout": timeout} if is_short else {}
            router.connect(first, **options, **limit).close()
            client = router.connect(every, timeout=timeout, **options)
        return Connection(owner, client, timeout)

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

    def _options(self) -> dict[str, Any]:
        owner = self.client
        tls = {k: v for k, v in owner.transport_options.items() if k in TLS_OPTIONS}
        if owner.ssl or (tls and not self.scheme):
            raise ValueError(
                "for TLS, write slotrouters:// and put tls_ca or tls in broker_transport_options, "
                "in place of broker_use_ssl"
            )
        return {"token": owner.password, **tls}

    def _callers_timeout(self) -> float | None:
        """The shorter of the two that the program may have set.

        Celery's own default does not count, since it is shorter than a failover. A publish that
        gave up in one would be repeated by kombu, and its task might run twice.
        """
        owner = self.client
        timeout: float | None = owner.transport_options.get("timeout", TIMEOUT)
        if not owner.connect_timeout or owner.connect_timeout == CELERYS_TIMEOUT:
            return timeout
        return float(min(owner.connect_timeout, owner.transport_options.get("timeout") or math.inf))

    def _address(self, host: str | None, port: int | None) -> str:
        host = f"[{host}]" if host and ":" in host else host or "localhost"
        return f"{self.scheme}{host}:{port or self.default_port}"


class TlsTransport(Transport):
    scheme = "tls://"
