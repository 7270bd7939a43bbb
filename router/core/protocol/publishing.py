"""Publish, and the Answer that the engine's result becomes."""

from collections.abc import Sequence
from functools import partial

from router.core.connections.connection import NO_GRANTS, Connection
from router.core.protocol.access import Access
from router.core.queues.engine import Engine
from router.core.queues.messages import Grants, Publish, Result
from router.core.queues.verbs import settling
from router.core.scheduler import Verb, reporting
from router.wire import frames
from router.wire.bundles import Bundle, check_message
from router.wire.errors import BadValue, Malformed, Refusal
from router.wire.limits import MAX_BUNDLE, MAX_BUNDLE_BYTES, MAX_NUMBER
from router.wire.options import HANDLE, Handle, JobOptions


def publish(
    engine: Engine,
    access: Access,
    max_payload: int,
    source: Connection,
    tag: int,
    stream: int,
    number: int,
    resend: int,
    sent_after: int,
    delay_ms: int,
    priority: int,
    flags: int,
    queue: bytes,
    data: memoryview,
) -> Verb[None] | None:
    if number > MAX_NUMBER:
        raise BadValue("a serial is at most 2^62")
    bundle, has_headers = Bundle(data), bool(flags & frames.HAS_HEADERS)
    options: Sequence[JobOptions] = ()
    longest = max_payload + HANDLE.size if flags & frames.IS_RELEASE else max_payload
    if flags & frames.HAS_OPTIONS:
        options = bundle.take_options(longest)
        if not source.account.is_admin:
            options = options[: access.count_permitted(source, options)]
            bundle.lengths = bundle.lengths[: len(options)]
    else:
        if has_headers or len(data) > MAX_BUNDLE_BYTES or len(bundle.lengths) > MAX_BUNDLE:
            bundle.check(has_headers, longest)
        if has_headers or priority or delay_ms:
            options = [JobOptions(has_headers, priority, delay_ms / 1000)] * len(bundle.lengths)
    grants = source.stop_waiting(tag) if source.waiters else NO_GRANTS
    then = partial(answer_result, source, tag, grants)
    if flags & frames.IS_RELEASE:  # of its first message alone. A repeat does nothing
        message, handle = Handle.split(bundle.payloads[: bundle.lengths[0]])
        check_message(message, bool(options and options[0].has_headers), max_payload)
        request = Publish(queue, (len(message),), message, options[:1], grants=grants)
        return reporting(settling.rewrite(engine, source, handle, request), then)
    name = source.client_id, stream
    if not (resend and engine.publishing.recall(name, number, queue, sent_after, resend, then)):
        request = Publish(
            queue, bundle.lengths, bundle.payloads, options, False, False, grants, name, number
        )
        if flags:
            request.is_optional = bool(flags & frames.IS_OPTIONAL)
            request.is_follow_up = bool(flags & frames.IS_FOLLOW_UP)
        engine.publishing.publish(request, then)
    return None


def recall_large(engine: Engine, access: Access, source: Connection, start: memoryview) -> bool:
    """If a large frame begins as a resend that has a receipt, answer it, and return True.

    It might else be Busy for lack of memory, which would tell its sender that it was not stored.
    """
    try:
        fields = frames.PUBLISH.unpack(start)
    except Malformed:
        return False
    tag, stream, number, resend, sent_after, _, _, flags, queue, _ = fields
    if start[0] != frames.PUBLISH.type or not resend or flags & frames.IS_RELEASE:
        return False
    access.check(source, frames.PUBLISH.type, *fields)
    then = partial(answer_result, source, tag, NO_GRANTS)
    name = source.client_id, stream
    return engine.publishing.recall(name, number, queue, sent_after, resend, then)


def answer_result(source: Connection, tag: int, grants: Grants, result: Result) -> None:
    """After Busy, the tag waits for its Room."""
    try:
        if result.wait and not source.cause:
            source.wait(tag, *result.wait, grants)
    except Refusal as refusal:
        source.refuse(tag, refusal)
    else:
        source.answer(tag, result.status, result.count, result.ids or result.why.encode())
