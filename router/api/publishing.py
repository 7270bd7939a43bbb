"""Publishing one job, and many at once."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Any

from router.api.call import ApiError, Call
from router.api.fields import read_object
from router.api.shapes import NEW_JOB
from router.core.queues.messages import Publish, Result
from router.wire.bundles import fitting
from router.wire.errors import BadValue, Code, Refusal
from router.wire.headers import pack_headers
from router.wire.limits import MAX_BUNDLE_BYTES
from router.wire.names import check_label, check_queue
from router.wire.options import NO_OPTIONS, Ids, JobOptions
from router.wire.vocabulary import Status

Message = tuple[JobOptions, bytes]


def publish(
    call: Call, queue: str, body: bytes, idempotency_key: str | None = None, **given: Any
) -> Any:
    """Publish the body as one job. 202 means that it is on disk."""
    if idempotency_key is not None:
        key = check_label(idempotency_key.strip().removeprefix('"').removesuffix('"'), "key")
        if given.setdefault("key", key) != key:
            raise BadValue("the parameter key and the header Idempotency-Key differ")
    message = _message(call, payload_base64=body, **given)
    ((id, is_duplicate),) = _publish_all(call, check_queue(queue), [message])
    return {"id": id, "duplicate": is_duplicate}


def publish_batch(call: Call, queue: str, body: list[Any], **defaults: Any) -> Any:
    """Publish many jobs in order. The query gives the options that a job leaves out.

    If it stops midway, the answer is 422, with `accepted` and the `ids` of the first jobs.
    """
    messages, ids = list[Message](), list[str]()
    for index, job in enumerate(body):
        try:
            own = read_object(NEW_JOB, {"payload": job} if isinstance(job, str) else job)
            given = {name: value for name, value in own.items() if value is not None}
            messages.append(_message(call, **defaults | given))
        except Refusal as refusal:
            why = f"the job at index {index}: {refusal}"
            raise ApiError(refusal.code.name.lower(), why, index=index) from None
    try:
        for id, _ in _publish_all(call, check_queue(queue), messages):
            ids.append(id)
    except ApiError as error:
        code, why = error.body["code"], error.body["error"]
        if not ids:
            raise ApiError(code, why, accepted=0, ids=ids) from None
        why = f"only the jobs before index {len(ids)} were accepted: {why}"
        raise ApiError("partly_accepted", why, cause=code, accepted=len(ids), ids=ids) from None
    return {"accepted": len(ids), "ids": ids}


def _message(
    call: Call,
    headers: dict[str, str] | None = None,
    payload: str | None = None,
    payload_base64: bytes | None = None,
    delay: float | datetime = 0.0,
    expires: float | datetime | None = None,
    **rest: Any,
) -> Message:
    if (payload is None) == (payload_base64 is None):
        raise BadValue("a job has either payload or payload_base64")
    data, limit = payload_base64 or (payload or "").encode(), call.broker.settings.max_payload
    if len(data) > limit:
        raise Refusal(Code.TOO_LARGE, f"a payload is {len(data):,} bytes; the limit is {limit:,}")
    if not (headers or delay or rest) and expires is None:
        return NO_OPTIONS, data
    if expires == 0:
        raise BadValue("expires is 0, so the job could never run; for no limit, leave it out")
    rest["delay"], rest["due_at"] = _times(delay)
    rest["expires"], rest["expires_at"] = _times(expires or 0.0)
    options = JobOptions(bool(headers), **rest)
    call.broker.access.count_permitted(call, [options])
    options.check(call.broker.scheduler.wall)
    return options, pack_headers(headers) + data if headers else data


def _times(moment: float | datetime) -> tuple[float, float]:
    return (0.0, max(1.0, moment.timestamp())) if isinstance(moment, datetime) else (moment, 0.0)


def _publish_all(call: Call, queue: bytes, messages: list[Message]) -> Iterator[tuple[str, bool]]:
    """The engine takes a frame's worth at a time. Give each id, and whether it is a duplicate."""
    start, sizes = 0, [len(data) + len(options.key) for options, data in messages]
    while start < len(messages):
        count = fitting(sizes[start:], MAX_BUNDLE_BYTES) or 1
        options, datas = zip(*messages[start : start + count], strict=True)
        has_options = any(each is not NO_OPTIONS for each in options)
        request = Publish(
            queue, tuple(map(len, datas)), memoryview(b"".join(datas)), options * has_options
        )
        try:
            result = call.ask(partial(call.engine.publishing.publish, request))
        except Refusal as refusal:
            call.note_refusal(refusal)
            result = Result.refused(refusal)
        if result.status is not Status.ACCEPTED:
            raise ApiError.of_answer(result.status, result.count, result.why)
        ids = Ids.unpack(result.ids)
        for n in range(result.count):
            yield f"{ids.duplicates.get(n, ids.first + n):032x}", n in ids.duplicates
        start += result.count
