"""The public calls, as both shells start them. Each checks its arguments and returns at once."""

import re
from typing import Any

from router.client.arguments import (
    Address,
    Duration,
    Headers,
    Moment,
    Payload,
    PolicyOptions,
    Timeout,
    seconds,
    to_address,
    to_bytes,
    to_policy,
)
from router.client.connection.channel import Question
from router.client.consuming.consumer import Consumer, ConsumerOptions
from router.client.consuming.inbox import BaseMessage
from router.client.consuming.jobs import BaseJob
from router.client.errors import Busy, Refused, Unavailable
from router.client.pending import Pending
from router.client.sending.pending_send import Destination, DirectEncoding, PendingSend
from router.client.sending.publishes import PLAIN_JOB, JobEncoding, NewJob, PendingPublish
from router.client.sending.single_send import SingleSend
from router.client.session import Session
from router.wire import frames
from router.wire.headers import pack_headers
from router.wire.limits import (
    MAX_SECONDS,
    MAX_WINDOW,
    check_count,
    check_retry_timeout,
)
from router.wire.names import DEAD_LETTERS, check_name, check_pattern, check_queue
from router.wire.options import HANDLE
from router.wire.policy import pack_changes
from router.wire.text import cut_text

# Jobs with different delays have no order to keep, so several frames of them can share a commit.
DELAYED_STREAMS = 61

_HANDLE = re.compile(r"([0-9]{1,19})/([0-9]{1,19})/(.+)")


def send(
    session: Session, to: Address, payload: Payload, timeout: Timeout, headers: Headers = None
) -> PendingSend:
    limit, encoding = session.options.resolve(timeout), _encoding(session, headers)
    return session.sends.send(_to_client(to, headers), encoding, payload, limit)


def send_many(
    session: Session, to: Address, timeout: Timeout, headers: Headers = None
) -> PendingSend:
    limit, encoding = session.options.resolve(timeout), _encoding(session, headers)
    return session.sends.start_bulk(_to_client(to, headers), encoding, limit)


def publish(
    session: Session, queue: str, job: NewJob, timeout: Timeout, optional: bool, follow_up: bool
) -> PendingSend:
    encoding, sends = JobEncoding(job, session.channel.server.max_payload), session.sends
    is_unordered = job.delay and job.key is None
    stream = 1 + hash(job.delay) % DELAYED_STREAMS if is_unordered else 0
    terms = (
        _to_queue(queue, frames.IS_FOLLOW_UP * bool(follow_up), stream),
        encoding,
        session.options.resolve(timeout),
        sends.abandon,
    )
    return sends.start(PendingPublish(*terms, bool(optional)), job.payload)


def release(
    session: Session,
    handle: str,
    payload: Payload,
    delay: Moment,
    headers: Headers,
    timeout: Timeout,
) -> PendingSend:
    if not (parts := _HANDLE.fullmatch(handle)):
        raise ValueError(f"{handle!r:.60} is not a job's handle")
    limit, job = session.channel.server.max_payload, NewJob(b"", delay=delay, headers=headers)
    message = to_bytes(payload, limit) + HANDLE.pack(int(parts[1]), int(parts[2]))
    queue = _to_queue(parts[3], frames.IS_RELEASE, 1 + hash(handle) % DELAYED_STREAMS)
    encoding = JobEncoding(job, limit + HANDLE.size)
    terms = queue, encoding, session.options.resolve(timeout), session.sends.abandon
    return session.sends.start(PendingPublish(*terms, is_optional=False), message)


def publish_many(
    session: Session, queue: str, timeout: Timeout, defaults: NewJob = PLAIN_JOB
) -> PendingSend:
    encoding = JobEncoding(defaults, session.channel.server.max_payload)
    return session.sends.start_bulk(_to_queue(queue), encoding, session.options.resolve(timeout))


def request(
    session: Session, to: Address, payload: Payload, timeout: Timeout, headers: Headers = None
) -> SingleSend:
    limit, tag = session.options.resolve(timeout), next(session.channel.tags)
    layout, address = frames.REQUEST_WITH if headers else frames.REQUEST, to_address(to)
    message = _encoding(session, headers).apply(payload)
    head = layout.pack(tag, address, b"", more=len(message))
    return session.requests.start(tag, (head, message), str(to), limit)


def reply(
    session: Session, message: BaseMessage, payload: Payload, headers: Headers = None
) -> Pending[Any]:
    """To a plain message it is a send, and may raise Busy. To a request it never raises that."""
    channel, limit = session.channel, session.options.timeout
    if message._call is None:
        destination, encoding = _to_client(message.sender, headers), _encoding(session, headers)
        return session.sends.send(destination, encoding, payload, limit, (Unavailable,))
    if message._epoch is not channel.epoch:
        return Pending[int]().succeed(0)  # the caller was told that we went away
    layout, tag = frames.REPLY_WITH if headers else frames.REPLY, next(channel.tags)
    body = _encoding(session, headers).apply(payload)
    frame = layout.head(len(body), tag, message._sender, message._call), body
    return session.sends.add_single(
        SingleSend(channel, tag, frame, "the caller", limit, (Unavailable, Busy))
    )


def decline(session: Session, message: BaseMessage) -> None:
    if message._call is not None and message._epoch is session.channel.epoch:
        session.channel.tell(frames.DECLINE.pack(message._sender, message._call))


def fail(session: Session, message: BaseMessage, reason: object) -> None:
    if message._call is not None and message._epoch is session.channel.epoch:
        session.channel.tell(frames.FAIL.pack(message._sender, message._call, cut_text(reason)))


def requeue(session: Session, letter: BaseJob, timeout: Timeout) -> SingleSend:
    holder = letter._delivery.session
    if letter._settled or not holder.is_current():
        why = "this dead letter is no longer held: it was settled, or the connection ended"
        raise Refused(why, "not_held")
    label = f"the home of this dead letter on {letter.queue}"
    limit, tag = session.options.resolve(timeout), next(session.channel.tags)
    frame = frames.REQUEUE.pack(tag, holder.tag, letter._number), b""
    return session.sends.add_single(SingleSend(session.channel, tag, frame, label, limit))


def subscribe(
    session: Session,
    pattern: str,
    group: str | None,
    lossy: bool,
    window: int | None,
    retry_timeout: Duration | None,
    max_hold: Duration | None,
    tap: bool = False,
    given: PolicyOptions | None = None,
) -> Consumer[Any]:
    if (lossy or tap) and group is not None:
        raise ValueError("a subscription is either lossy or in a group, not both")
    if (policy := to_policy(**given or {})) and group is None:
        raise ValueError(f"{', '.join(policy)} can be set only in a group's policy: give a group")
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
        pack_changes(policy),
    )
    return session.consumers.open(
        session.shell.job, options, seconds(max_hold, "max_hold"), starts_shut
    )


def resize(session: Session, consumer: Consumer[Any], window: int) -> Pending[None]:
    check_count("the window", window, 0, MAX_WINDOW)
    return consumer.resize(window)


def dead_letters(session: Session, window: int | None) -> Consumer[Any]:
    options = ConsumerOptions(False, False, _window(window), 0, DEAD_LETTERS, DEAD_LETTERS, b"")
    return session.consumers.open(session.shell.dead_letter, options, MAX_SECONDS)


def sync(session: Session) -> Pending[None]:
    """Done when the Acks so far are stored."""
    for consumer in session.consumers:
        consumer.session.send_acks()
    return Question(session.channel, lambda *_: None, frames.SYNC)


def _encoding(session: Session, headers: Headers) -> DirectEncoding:
    return DirectEncoding(
        pack_headers(headers) if headers else b"", session.channel.server.max_payload
    )


def _to_client(to: Address, headers: Headers) -> Destination:
    layout, address = frames.SEND_WITH if headers else frames.SEND_BATCH, to_address(to)
    return Destination(layout, (address,), address.decode())


def _to_queue(queue: str, flags: int = 0, stream: int = 0) -> Destination:
    name = check_queue(queue)
    return Destination(frames.PUBLISH, (flags, name, stream), name.decode())


def _window(window: int | None) -> int:
    if window is not None:
        check_count("the window", window, 1, MAX_WINDOW)
    return window or 0
