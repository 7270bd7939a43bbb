"""The public calls, as both shells start them. Each checks its arguments and returns at once."""

import json
from typing import Any

from router.client.errors import Refused
from router.client.exchange import Question
from router.client.feeds import Feed, Terms
from router.client.inbox import BaseMessage
from router.client.inquiries import DeadLetterInfo, Peer, read_dead_letters, read_peers
from router.client.jobs import BaseJob
from router.client.options import Address, Payload, Timeout, seconds, to_address
from router.client.pending import Pending
from router.client.session import Session
from router.client.transfers import Request, Transfer
from router.wire import frames
from router.wire.limits import MAX_WINDOW, check_count, check_retry_timeout
from router.wire.names import DEAD_LETTERS, check_name, check_pattern, check_queue


def send(session: Session, to: Address, payload: Payload, timeout: Timeout) -> Transfer:
    return _to_client(session, to, timeout).start(payload)


def send_many(session: Session, to: Address, timeout: Timeout) -> Transfer:
    return _bulk(session, _to_client(session, to, timeout))


def publish(
    session: Session, queue: str, payload: Payload, timeout: Timeout, optional: bool
) -> Transfer:
    return _to_queue(session, queue, timeout, optional).start(payload)


def publish_many(session: Session, queue: str, timeout: Timeout) -> Transfer:
    return _bulk(session, _to_queue(session, queue, timeout, optional=False))


def request(session: Session, to: Address, payload: Payload, timeout: Timeout) -> Transfer:
    limit = session.options.resolve(timeout)
    return Request(session.outboxes, frames.REQUEST, (to_address(to),), str(to), limit).start(
        payload
    )


def reply(session: Session, message: BaseMessage, payload: Payload) -> Pending[Any]:
    if message._call is None:
        return _to_client(session, message.sender, ..., optional=True).start(payload)
    if message._epoch is not session.exchange.epoch:
        return Pending[int]().succeed(0)  # the caller was told that we went away
    call, limit = (message._sender, message._call), session.options.timeout
    return Transfer(session.outboxes, frames.REPLY, call, "the caller", limit, True).start(payload)


def decline(session: Session, message: BaseMessage) -> None:
    if message._call is not None and message._epoch is session.exchange.epoch:
        session.exchange.tell(frames.DECLINE.pack(message._sender, message._call))


def requeue(session: Session, letter: BaseJob, timeout: Timeout) -> Transfer:
    member = letter._delivery.membership
    if letter._settled or not member.is_current():
        raise Refused("this dead letter is no longer held: it was settled, or the connection ended")
    held, limit = (member.tag, letter._number), session.options.resolve(timeout)
    label = f"the home of this dead letter on {letter.queue}"
    return Transfer(session.outboxes, frames.REQUEUE, held, label, limit).start(b"")


def subscribe(
    session: Session,
    pattern: str,
    group: str | None,
    lossy: bool,
    window: int | None,
    retry_timeout: float | None,
    max_hold: float | None,
) -> Feed[Any]:
    if lossy and group is not None:
        raise ValueError("a subscription is either lossy or in a group, not both")
    if retry_timeout is not None:
        check_retry_timeout("the retry timeout", retry_timeout)
    terms = Terms(
        bool(lossy),
        _window(window),
        round((retry_timeout or 0) * 1000),
        check_pattern(pattern),
        b"" if group is None else check_name(group, "group name"),
    )
    return _open(session, session.shell.job, terms, seconds(max_hold, "max_hold"))


def dead_letters(session: Session, window: int | None) -> Feed[Any]:
    terms = Terms(False, _window(window), 0, DEAD_LETTERS, DEAD_LETTERS)
    return _open(session, session.shell.dead_letter, terms, 0)


def list_dead_letters(session: Session, first: int) -> Pending[list[DeadLetterInfo]]:
    return Question(session.exchange, read_dead_letters, frames.LIST_DEAD, first)


def delete_group(session: Session, pattern: str, group: str, if_empty: bool) -> Pending[int]:
    fields = (bool(if_empty), check_pattern(pattern), check_name(group, "group name"))
    return Question(session.exchange, lambda count, _: count, frames.DELETE_GROUP, *fields)


def peers(session: Session, found: list[Peer]) -> Pending[list[Peer]]:
    """The next page of peers, after those already `found`."""
    first_slot = found[-1].id.slot + 1 if found else 0
    return Question(session.exchange, read_peers, frames.PEERS, first_slot)


def stats(session: Session) -> Pending[dict[str, Any]]:
    return Question(session.exchange, lambda _, detail: dict(json.loads(detail)), frames.STATS)


def ping(session: Session) -> Pending[None]:
    return Question(session.exchange, lambda *_: None, frames.PING)


def _to_client(session: Session, to: Address, timeout: Timeout, optional: bool = False) -> Transfer:
    address, limit = (to_address(to),), session.options.resolve(timeout)
    return Transfer(session.outboxes, frames.SEND_BATCH, address, str(to), limit, optional)


def _to_queue(session: Session, queue: str, timeout: Timeout, optional: bool) -> Transfer:
    name, limit = (check_queue(queue),), session.options.resolve(timeout)
    return Transfer(session.outboxes, frames.PUBLISH, name, queue, limit, optional)


def _bulk(session: Session, transfer: Transfer) -> Transfer:
    session.outboxes.bulk.add(transfer)
    return transfer


def _window(window: int | None) -> int:
    if window is not None:
        check_count("the window", window, 1, MAX_WINDOW)
    return window or 0


def _open(session: Session, job_type: type[BaseJob], terms: Terms, max_hold: float) -> Feed[Any]:
    feed = Feed(session.exchange, session.feeds_by_tag, job_type, terms, max_hold)
    session.feeds.append(feed)
    feed.subscribe()
    return feed
