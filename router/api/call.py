"""One request, as its handler sees it: who asks, and how to wait for the engine."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar

import gevent
from gevent.event import AsyncResult

from router.core.accounts import Account, Accounts
from router.core.broker import Broker
from router.core.connections.output import Output
from router.core.counters import RefusalCause
from router.core.scheduler import Alarm, Verb, reporting, run
from router.core.shares import Shares
from router.wire.errors import Code, Refusal
from router.wire.vocabulary import Status

T = TypeVar("T")

# Clients repeat a 408, a 429 or a 5xx by themselves, so those are for calls that did nothing.
STATUSES = {
    "bad_value": 400,
    "bad_token": 401,
    "forbidden": 403,
    **dict.fromkeys(("not_found", "no_group", "no_queues", "unavailable", "unknown_job"), 404),
    "not_allowed": 405,
    "too_slow": 408,
    **dict.fromkeys(("not_held", "cancelled"), 409),
    "too_large": 413,
    "bad_encoding": 415,
    "partly_accepted": 422,
    **dict.fromkeys(("no_reply", "remote_error", "timed_out"), 424),
    **dict.fromkeys(("busy", "limit"), 429),
    "standby": 503,
}


class ApiError(Exception):
    def __init__(self, code: str, why: str, **more: object) -> None:
        super().__init__(why)
        self.status = STATUSES[code]
        self.body: dict[str, Any] = {"code": code, "error": why, **more}

    @classmethod
    def of(cls, refusal: Refusal) -> "ApiError":
        return cls(refusal.code.name.lower(), str(refusal))

    @classmethod
    def of_answer(cls, status: int, count: int, why: str) -> "ApiError":
        name = Code(count).name if status == Status.REFUSED else Status(status).name
        return cls(name.lower(), why)


class Driver(Protocol):
    """What runs the core."""

    broker: Broker

    def flush(self) -> None: ...

    def add(self, output: Output, write: Callable[[], None]) -> None: ...

    def remove(self, output: Output) -> None: ...


class Host(Protocol):
    """The server."""

    @property
    def accounts(self) -> Accounts: ...

    def driver(self) -> Driver | None:
        """None on a standby."""


class Line(Protocol):
    """The request's connection."""

    peer: str

    def admit(self, account: Account, token_hash: str) -> None:
        """The call is about to begin. It is to be ended if that token or grant goes."""

    def reserve(self, size: int) -> bool:
        """Count bytes that are kept for this request. False if there is no memory for them."""

    def read_body(self, limit: int) -> bytes: ...

    def waits(self, broker: Broker) -> Shares:
        """The limit on the long waits of all connections."""

    def watching(self, on_gone: Callable[[], object]) -> AbstractContextManager[None]:
        """`on_gone` is called if the caller hangs up meanwhile."""

    def is_gone(self) -> bool: ...

    def if_unsent(self, undo: Callable[[], object]) -> None:
        """Have `undo` called if the answer cannot be written."""


class Call:
    """It stands for a client towards the engine."""

    client_id, bytes_in, was_kicked = b"", 0, False

    def __init__(self, driver: Driver, line: Line, account: Account, token_hash: str) -> None:
        self.driver, self.broker, self.engine = driver, driver.broker, driver.broker.engine
        self.line, self.account, self.peer = line, account, line.peer
        self.token_hash = token_hash
        self.id, self.label = line.peer, f"{line.peer.rpartition(':')[0]} over HTTP".encode()

    def __str__(self) -> str:
        return self.label.decode()

    def note_refusal(self, error: Exception) -> None:
        """Of a publish, for the status."""
        self.broker.counters.note_refusal(RefusalCause.RULE, self.broker.scheduler.now, error)

    @contextmanager
    def waiting(self, on_gone: Callable[[], object]) -> Iterator[None]:
        """For a long wait, which `on_gone` must end. Raises Refusal if there are too many."""
        with self.line.waits(self.broker).holding(self.account), self.line.watching(on_gone):
            yield

    def run_waiting(
        self, begin: Callable[[Alarm, float], Verb[T]], wait: float
    ) -> tuple[T, Refusal | None]:
        """For a verb that sleeps on an alarm, which rings if the caller hangs up.

        If too many calls are waiting, it is run with no wait, and the refusal is returned too.
        """
        alarm, refusal = Alarm(self.broker.scheduler), None
        with ExitStack() as stack:
            try:
                if wait:
                    stack.enter_context(self.waiting(partial(self.act, alarm.ring)))
            except Refusal as error:
                wait, refusal = 0, error
            return self.run(begin(alarm, wait)), refusal

    def act(self, change: Callable[[], T]) -> T:
        """Call into the core, which must not be left half changed in silence."""
        self.broker.scheduler.set_time(monotonic())
        try:
            value = change()
            self.driver.flush()
        except Refusal:
            raise
        except Exception:
            gevent.get_hub().print_exception(None, *sys.exc_info())
            raise
        return value

    def ask(self, begin: Callable[[Callable[[Any], None]], object]) -> Any:
        """Wait for what `begin` gives to the function that it is given."""
        outcome: AsyncResult[Any] = AsyncResult()
        self.act(partial(begin, outcome.set))
        return outcome.get()

    def run(self, verb: Verb[T]) -> T:
        """Wait for its end."""

        def or_refusal() -> Verb[T | Refusal]:
            try:
                return (yield from verb)
            except Refusal as refusal:
                return refusal

        value: T | Refusal = self.ask(lambda then: run(reporting(or_refusal(), then)))
        if isinstance(value, Refusal):
            raise value
        return value
