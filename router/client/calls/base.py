"""Sending, publishing and subscribing."""

from collections.abc import AsyncIterable, Iterable
from functools import partial
from typing import Any, Literal, Protocol, TypeVar, Unpack, cast, overload

from router.client.arguments import (
    Address,
    Duration,
    Headers,
    Moment,
    Payload,
    PolicyOptions,
    PublishOptions,
    Timeout,
    seconds,
    to_address,
    to_bytes,
    to_message,
    to_policy,
)
from router.client.calls.jobs import AboutJobs
from router.client.consuming.consumer import Consumer, ConsumerOptions
from router.client.errors import Unavailable
from router.client.pending import Pending
from router.client.sending.requests import Reply
from router.client.sending.send_queues import Destination, apart, release
from router.client.sending.sends import (
    Bulk,
    NewJob,
    Send,
    WithOptions,
    job_encoder,
    job_prefix,
)
from router.client.session import Session
from router.client.twins import Awaited, Procedure, call
from router.wire import frames
from router.wire.limits import MAX_SECONDS, MAX_WINDOW, check_count, check_retry_timeout
from router.wire.names import DEAD_LETTERS, check_name, check_pattern, check_queue
from router.wire.policy import pack_changes

A = TypeVar("A", covariant=True)
B = TypeVar("B", covariant=True)


class PublishMethod(Protocol[A, B]):
    """The type of `publish`, which can give False only if it is optional."""

    @overload
    def __call__(
        self,
        queue: str,
        payload: Payload,
        *,
        optional: Literal[False] = False,
        **options: Unpack[PublishOptions],
    ) -> A: ...
    @overload
    def __call__(
        self, queue: str, payload: Payload, *, optional: bool, **options: Unpack[PublishOptions]
    ) -> B: ...


class BaseClient(AboutJobs):
    def __init__(self, driver: Any) -> None:
        self._driver = driver

    @property
    def name(self) -> str | None:
        """The name that this client holds."""
        return self._session().options.name.decode() or None

    @property
    def max_payload(self) -> int:
        """The server's limit on a payload, in bytes."""
        return int(self._driver.session.channel.server.max_payload)

    def stop(self) -> None:
        """Give up the name, and end the loop over messages after those that were accepted.

        Replies and all other calls still work. It is safe in a signal handler.
        """
        self._driver.session.stop_soon()

    @call
    def send(
        self, to: Address, payload: Payload, *, timeout: Timeout = ..., headers: Headers = None
    ) -> Pending[None]:
        """Send to a RouterId, its text form, or a name. A `str` payload is sent as UTF-8."""
        session = self._session()
        message = to_message(payload, headers, session.channel.server.max_payload)
        send = Send([message], session.options.resolve(timeout))
        self._driver.start(session.sends.add, _to_client(to, headers), send)
        return send

    @call
    def send_many(
        self,
        to: Address,
        payloads: Iterable[Payload] | AsyncIterable[Payload],
        *,
        timeout: Timeout = ...,
        headers: Headers = None,
    ) -> Procedure[int]:
        """Send in order, many at a time, and return the count. An error has `.accepted`.

        With asyncio, the iterable may be async.
        """
        encode = partial(to_message, headers=headers, limit=self.max_payload)
        encode(b"")  # which checks the headers
        return self._send_all(_to_client(to, headers), encode, payloads, timeout)

    @call
    def request(
        self, to: Address, payload: Payload, *, timeout: Timeout = ..., headers: Headers = None
    ) -> Pending[Reply]:
        """Send, and return the reply. NoReply means that it was delivered but not answered."""
        session, layout = self._session(), frames.REQUEST_WITH if headers else frames.REQUEST
        message = to_message(payload, headers, session.channel.server.max_payload)
        terms = layout, to_address(to), message, session.options.resolve(timeout)
        request: Pending[Reply] = self._driver.start(session.requests.start, *terms)
        return request

    @call
    def publish(
        self,
        queue: str,
        payload: Payload,
        *,
        timeout: Timeout = ...,
        optional: bool = False,
        delay: Moment = 0,
        priority: int = 0,
        headers: Headers = None,
        key: str | None = None,
        replace: bool | str = False,
        partition: str | None = None,
        follow_up: bool = False,
        expires: Moment | None = None,
        batch: str | None = None,
        after: str | None = None,
    ) -> Pending[Any]:
        """Publish to all matching subscriptions, and return the job's id.

        Args:
            optional: If no subscription matches, return False in place of raising Unavailable.
            delay: Seconds, a timedelta, or a datetime. A delayed message goes only to groups.
            priority: 0 to 9. A group hands out higher ones first.
            headers: Text by name, of up to 8 KiB in all.
            key: If a group has or remembers a job of this queue with this key, publish nothing.
            replace: Publish even so, and have that job never handed out again. With a job's id,
                only if that job has the key.
            partition: Jobs of one partition run in order, and by default one at a time.
            follow_up: A job cannot finish without this, so it may go a little past a full group.
            expires: As `delay`. After that time it is not handed out, and is cancelled.
            batch: The name of a batch, which counts it.
            after: The name of a batch. It waits until no job of that is unfinished.
        """
        session = self._driver.own_session()
        message = to_bytes(payload, session.channel.server.max_payload)
        has_none = key is partition is batch is after is None and expires is None
        if delay or priority or headers or replace or not has_none:
            given = key, replace, partition, delay, priority, headers, expires, batch, after
            prefix = job_prefix(NewJob(b"", *given))
            message = WithOptions(prefix + message) if prefix else message
        flags, order = frames.IS_FOLLOW_UP if follow_up else 0, delay and not key and apart(delay)
        send = Send(
            [message], session.options.resolve(timeout), None, (Unavailable,) if optional else ()
        )
        self._driver.start(
            session.sends.add, (frames.PUBLISH, check_queue(queue), flags, order or 0), send
        )
        return send

    @call
    def release(
        self,
        handle: str,
        payload: Payload,
        *,
        delay: Moment = 0,
        headers: Headers = None,
        timeout: Timeout = ...,
    ) -> Procedure[None]:
        """Put back a job that another process holds, by its `handle`, with a new payload.

        The holder should then ack it, which no longer touches the job.
        """
        yield from release(self._driver, handle, payload, delay, headers, timeout)

    @call
    def publish_many(
        self,
        queue: str,
        payloads: Iterable[Payload | NewJob] | AsyncIterable[Payload | NewJob],
        *,
        timeout: Timeout = ...,
        delay: Moment = 0,
        priority: int = 0,
        headers: Headers = None,
        partition: str | None = None,
        expires: Moment | None = None,
        batch: str | None = None,
        after: str | None = None,
        follow_up: bool = False,
    ) -> Procedure[int]:
        """Publish in order, many at a time, and return the count. An error has `.accepted`.

        A NewJob in place of a payload has options of its own. With asyncio, the iterable may be
        async.
        """
        defaults = NewJob(
            b"", None, False, partition, delay, priority, headers, expires, batch, after
        )
        to = frames.PUBLISH, check_queue(queue), frames.IS_FOLLOW_UP * bool(follow_up), 0
        return self._send_all(to, job_encoder(defaults, self.max_payload), payloads, timeout)

    def _subscribe(
        self,
        pattern: str,
        *,
        group: str | None = None,
        lossy: bool = False,
        tap: bool = False,
        window: int | None = None,
        retry_timeout: Duration | None = None,
        max_hold: Duration | None = 3600,
        drop_stopped: bool = True,
        **policy: Unpack[PolicyOptions],
    ) -> Consumer[Any]:
        """Subscribe to the queues that match. The subscription is live when this returns.

        Args:
            pattern: A queue's name, in which `*` stands for a word and a final `>` for the rest.
            group: Share the messages with this group, which collects them until it is deleted.
            lossy: Skip old messages when behind, and never slow a publisher. It needs no Acks.
            tap: Only watch. It is lossy, and never counts as a receiver.
            window: How many messages may be unsettled: by default 1 in a group, and else 128.
                A member of a group may begin with 0, and `resize` later.
            retry_timeout: Seconds after which a message that is not held is sent again: by
                default 30 minutes in a group, and else 10 seconds.
            max_hold: Seconds for which a message is held, from its taking or its last `hold`.
            drop_stopped: Drop a job that is cancelled or replaced before the program takes it.
            policy: The group's, as for `declare_group`. `expires` counts only if this makes it.
        """
        if (lossy or tap) and group is not None:
            raise ValueError("a subscription is either lossy or in a group, not both")
        if (changes := to_policy(**policy)) and group is None:
            raise ValueError(
                f"{', '.join(changes)} can be set only in a group's policy: give a group"
            )
        if retry_timeout is not None:
            retry_timeout = seconds(retry_timeout, "the retry timeout")
            check_retry_timeout("the retry timeout", retry_timeout)
        starts_shut = window == 0 and group is not None
        options = ConsumerOptions(
            bool(lossy or tap),
            bool(tap),
            1 if starts_shut else _window(window),
            round((retry_timeout or 0) * 1000),
            check_pattern(pattern),
            b"" if group is None else check_name(group, "group name"),
            pack_changes(changes),
        )
        session = self._session()
        terms = session.shell.job, options, seconds(max_hold, "max_hold"), starts_shut, drop_stopped
        return cast(Consumer[Any], self._driver.start(session.consumers.open, *terms))

    def _dead_letters(self, *, window: int | None = None) -> Consumer[Any]:
        """Join the group of dead letters, to requeue or to delete them."""
        options = ConsumerOptions(False, False, _window(window), 0, DEAD_LETTERS, DEAD_LETTERS, b"")
        session = self._session()
        terms = session.shell.dead_letter, options, MAX_SECONDS
        return cast(Consumer[Any], self._driver.start(session.consumers.open, *terms))

    def __repr__(self) -> str:
        session = self._driver.session
        return f"<Client {self.name or session.id} at {session.endpoint}>"

    def _session(self) -> Session:
        session: Session = self._driver.own_session()
        return session

    def _send_all(
        self, to: Destination, encode: Any, payloads: Any, timeout: Timeout
    ) -> Procedure[int]:
        if isinstance(payloads, Payload):
            raise TypeError("a bulk call takes an iterable of payloads, not one payload")
        is_async = isinstance(payloads, AsyncIterable) and isinstance(self, Awaited)
        source: Any = aiter(payloads) if is_async else iter(payloads)
        driver, session = self._driver, self._session()
        send = Bulk(encode, session.options.resolve(timeout))
        driver.start(session.sends.begin_bulk, to, send)
        try:
            while send.has_more:
                if is_async:
                    yield driver.unless_closed(send.fill_async(source))
                else:
                    send.fill(source)
                yield from driver.step(session.sends.flush, send)
            return send.finish()
        finally:
            driver.step(session.sends.end_bulk, send)


def _to_client(to: Address, headers: Headers) -> Destination:
    return frames.SEND_WITH if headers else frames.SEND_BUNDLE, to_address(to), 0, 0


def _window(window: int | None) -> int:
    if window is not None:
        check_count("the window", window, 1, MAX_WINDOW)
    return window or 0
