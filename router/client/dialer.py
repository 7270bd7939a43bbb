"""When and where to connect."""

import os
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from router.client.errors import Refused, RouterError, Unreachable
from router.wire.tcp import Endpoint

T = TypeVar("T")

BRIEF_DIAL = 1.0  # seconds for an address that is not the only hope
GREETING_BYTES = 17


class NoGreeting(TimeoutError):
    """The other end accepted the connection, and then said nothing."""


class Dial(NamedTuple):
    """A shell is to connect to one of the host's addresses, and read the first bytes from it."""

    endpoint: Endpoint
    timeout: float

    def attempts(self, addresses: Sequence[T]) -> Iterator[tuple[T, float]]:
        """Each address, with the seconds to give it."""
        for later, address in zip(reversed(range(len(addresses))), addresses, strict=True):
            yield address, min(BRIEF_DIAL, self.timeout) if later else self.timeout

    def explain(self, error: OSError | None) -> Unreachable:
        if isinstance(error, NoGreeting):
            return Unreachable(
                f"{self.endpoint} sent no greeting within {self.timeout:g} s: it is not a Slot "
                "Router (perhaps an HTTP server, such as the status page), or it is frozen"
            )
        why = describe(error)
        return Unreachable(
            f"no server answers at {self.endpoint} ({why}); start one with `slot-router`"
        )


class Dialer:
    """It tries each endpoint in turn. Between rounds it backs off with jitter, up to a second."""

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        self._endpoints, self._timeout = endpoints, timeout
        self.endpoint = endpoints[0]  # of the connection, or of the last one
        self.dial = Dial(self.endpoint, timeout)  # the latest
        self.is_dialling = False
        self.due_at = 0.0
        self._failures: list[RouterError] = []  # in this round
        self._rounds = 0

    def start(self, now: float, is_connected: bool) -> Dial | None:
        """Where to connect, if it is time to. To replace a connection, the others come first."""
        if self.is_dialling or now < self.due_at:
            return None
        endpoints = self._endpoints
        index = endpoints.index(self.endpoint) + is_connected + len(self._failures)
        is_only_hope = len(endpoints) == 1 and not is_connected
        timeout = self._timeout if is_only_hope else min(BRIEF_DIAL, self._timeout)
        self.is_dialling, self.dial = True, Dial(endpoints[index % len(endpoints)], timeout)
        return self.dial

    def reached(self) -> None:
        self.is_dialling = False

    def accepted(self, now: float) -> None:
        """The server that was reached has taken us."""
        self.endpoint, self._failures, self._rounds = self.dial.endpoint, [], 0
        self.due_at = now + 0.02  # so that a server that always hangs up is not dialled in a spin

    def failed(self, now: float, error: RouterError) -> RouterError | None:
        """Once every endpoint has failed, return what to say of the round."""
        self.is_dialling = False
        self._failures.append(error)
        if len(self._failures) < len(self._endpoints):
            return None
        failures, self._failures, self._rounds = self._failures, [], min(self._rounds + 1, 6)
        self.due_at = now + random.uniform(0.5, 1) * min(1.0, 0.02 * 2**self._rounds)
        refusals = [failure for failure in failures if isinstance(failure, Refused)]
        if refusals or len(failures) == 1:
            return (refusals or failures)[0]
        return Unreachable("; ".join(map(str, failures)))


def describe(error: OSError | None) -> str:
    """The system's own words, which asyncio replaces with its own. None is the end of a stream."""
    if error is None:
        return "it closed the connection"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error) or "timed out"
