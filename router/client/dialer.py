"""When and where to connect."""

import os
import random
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from router.client.errors import Refused, RouterError, TlsError, TlsFailed, Unreachable
from router.wire.tcp import Endpoint, TlsEndpoint

if TYPE_CHECKING:
    from ssl import SSLContext

    from router.client.tls import Cipher

T = TypeVar("T")

BRIEF_DIAL = 1.0  # seconds
HURRIED_PAUSE = 0.2  # between rounds, while a call is waiting
GREETING_BYTES = 17
HANDSHAKE_BYTES = 16_384  # read at a time, under TLS


class NoGreeting(TimeoutError):
    """The other end accepted the connection, and then said nothing."""


class Dial(NamedTuple):
    """A shell is to connect to one of the host's addresses, and read the first bytes from it."""

    endpoint: Endpoint
    timeout: float
    tls: "SSLContext | None" = None

    def new_cipher(self) -> "Cipher | None":
        """For one attempt, if the endpoint is a tls:// one."""
        if not isinstance(self.endpoint, TlsEndpoint):
            return None
        from router.client.tls import Cipher

        assert self.tls is not None
        return Cipher(self.tls, self.endpoint.host)

    def attempts(self, addresses: Sequence[T]) -> Iterator[tuple[T, float]]:
        """Each address, with the seconds to give it."""
        for later, address in zip(reversed(range(len(addresses))), addresses, strict=True):
            yield address, min(BRIEF_DIAL, self.timeout) if later else self.timeout

    def explain(self, error: OSError | None) -> Unreachable:
        if isinstance(error, TlsError):
            return TlsFailed(f"TLS with {self.endpoint} failed: {error.strerror}")
        if isinstance(error, NoGreeting):
            is_tls = isinstance(self.endpoint, TlsEndpoint)
            hint = "" if is_tls else f"; if it takes only TLS, write tls://{self.endpoint}"
            return Unreachable(
                f"{self.endpoint} sent no greeting within {self.timeout:g} s: it is not a Slot "
                f"Router (perhaps an HTTP server, such as the status page), or it is frozen{hint}"
            )
        why = describe(error)
        return Unreachable(
            f"no server answers at {self.endpoint} ({why}); start one with `slot-router`"
        )


class Dialer:
    """It tries each endpoint in turn. Between rounds it backs off with jitter, up to a second."""

    def __init__(
        self, endpoints: Sequence[Endpoint], timeout: float, tls: "SSLContext | None" = None
    ) -> None:
        self._endpoints, self._timeout, self._tls = endpoints, timeout, tls
        self.endpoint = endpoints[0]  # of the connection, or of the last one
        self.dial = Dial(self.endpoint, timeout)  # the latest
        self.is_dialling = False
        self.due_at = 0.0
        self._failures: list[RouterError] = []  # in this round
        self._rounds = 0
        self._started_at: float | None = None  # of the latest dial

    def start(self, now: float, is_connected: bool) -> Dial | None:
        """Where to connect, if it is time to. To replace a connection, the others come first."""
        if self.is_dialling or now < self.due_at:
            return None
        endpoints = self._endpoints
        index = endpoints.index(self.endpoint) + is_connected + len(self._failures)
        # One dial that hangs must not outlast the time to reclaim jobs. But a link or a server may
        # be that slow, so the very first is given the whole timeout, and so is every sixth round.
        is_first = len(endpoints) == 1 and self._started_at is None
        is_patient = is_first or (self._rounds % 6 == 5 and not is_connected)
        timeout = self._timeout if is_patient else min(BRIEF_DIAL, self._timeout)
        self._started_at = now
        self.is_dialling = True
        self.dial = Dial(endpoints[index % len(endpoints)], timeout, self._tls)
        return self.dial

    def reached(self) -> None:
        self.is_dialling = False

    def accepted(self, now: float) -> None:
        """The server that was reached has taken us."""
        self.endpoint, self._failures, self._rounds = self.dial.endpoint, [], 0
        self.due_at = now + 0.02  # so that a server that always hangs up is not dialled in a spin

    def failed(self, error: RouterError, hurry: bool) -> RouterError | None:
        """Once every endpoint has failed, return what to say of the round."""
        self.is_dialling = False
        self._failures.append(error)
        if len(self._failures) < len(self._endpoints):
            return None
        failures, self._failures, self._rounds = self._failures, [], self._rounds + 1
        pause = min(HURRIED_PAUSE if hurry else 1.0, 0.02 * 2 ** min(self._rounds, 6))
        self.due_at = (self._started_at or 0) + random.uniform(0.5, 1) * pause
        refusals = [failure for failure in failures if isinstance(failure, Refused)]
        if refusals or len(failures) == 1:
            return (refusals or failures)[0]
        return Unreachable("; ".join(map(str, failures)))


def describe(error: OSError | None) -> str:
    """The system's own words, which asyncio replaces with its own. None is the end of a stream."""
    if error is None:
        return "it closed the connection"
    if error.errno and error.errno > 0 and not isinstance(error, TlsError):
        return os.strerror(error.errno)
    return error.strerror or str(error) or "timed out"
