"""The blocking client."""

import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from router.client.answers import JobInfo
from router.client.arguments import Duration, seconds
from router.client.blocking.driver import BlockingDriver, log_later
from router.client.blocking.messages import DeadLetter, Job, Message, Subscription
from router.client.calls.base import BaseClient, PublishMethod
from router.client.calls.jobs import FindMethod
from router.client.connection import options
from router.client.consuming.consumer import Consumer
from router.client.errors import Closed
from router.client.sending.sends import JobId
from router.client.session import Shell
from router.client.twins import Blocking
from router.wire.ids import RouterId

P = ParamSpec("P")
J = TypeVar("J", bound=Job)


def _connecting(read: Callable[P, options.Options]) -> Callable[P, "Client"]:
    return wraps(read)(lambda *a, **k: Client(read(*a, **k)))


def _subscribing(
    begin: Callable[Concatenate[Any, P], Consumer[Any]], _: type[J]
) -> Callable[Concatenate["Client", P], Subscription[J]]:
    @wraps(begin)
    def method(self: "Client", /, *a: P.args, **k: P.kwargs) -> Subscription[J]:
        consumer = begin(self, *a, **k)
        self._driver.finish(consumer.opening).result()
        return Subscription(self, self._driver, consumer)

    return method


connect = _connecting(options.connect)


class Client(BaseClient, Blocking):
    """A connection that looks after itself. Threads, greenlets and forked children may share it.

    Calls that send return on Accepted. They wait out Busy for `timeout` seconds without progress
    (None is for ever), then raise Busy. They raise Unavailable at once, and ConnectionLost when
    the outcome is unknown. A publish also waits out an outage, and is then resent safely; nothing
    else is ever sent twice.
    """

    _driver: BlockingDriver
    publish: PublishMethod[JobId, JobId | Literal[False]]  # type: ignore[assignment]
    find_jobs: FindMethod[list[JobInfo], Iterator[JobInfo]]  # type: ignore[assignment]
    subscribe = _subscribing(BaseClient._subscribe, Job)
    dead_letters = _subscribing(BaseClient._dead_letters, DeadLetter)

    def __init__(self, options: options.Options) -> None:
        self._driver = BlockingDriver(
            options, lambda driver: Shell(driver, Message, Job, DeadLetter, log_later)
        )
        weakref.finalize(self, self._driver.drop).atexit = False

    @property
    def id(self) -> RouterId:
        """This connection's address. It changes when the client reconnects."""
        session = self._driver.own_session()
        if not session.first_connection.done:
            self.ping()
        return session.id

    def receive(self, timeout: Duration | None = None) -> Message:
        """Take the next direct message or request. Raises TimeoutError after `timeout`."""
        inbox = self._driver.own_session().inbox
        message: Message = self._driver.wait(inbox, inbox.take, seconds(timeout))
        return message

    def __iter__(self) -> Iterator[Message]:
        """Take direct messages and requests until the client is stopped or closed."""
        while True:
            try:
                message = self.receive()
            except Closed:
                return
            yield message

    def wait(self, timeout: Duration | None = None) -> bool:
        """Wait until any subscription has had news since the last call, and return whether so.

        It lets one thread serve several: `poll` each until it gives None, and then wait again.
        """
        return self._driver.wait_for_news(seconds(timeout))

    def wake(self) -> None:
        """Have `wait` return True, as if there were news."""
        self._driver.step(self._driver.own_session().consumers.news.set)

    def fileno(self) -> int:
        """For an event loop: a descriptor that is readable when `wait(0)` should be called.

        It stays the same over reconnections. It needs Linux or macOS, and no monkey-patching.
        """
        return self._driver.fileno()

    def close(self) -> None:
        """See pending Acks through, return unsettled jobs, and disconnect. Exiting does so too."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._driver.close(error)
