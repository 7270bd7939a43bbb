"""The two questions with many fields, filled in as the Python client fills them."""

from itertools import count

from router.client.sending.sends import NewJob, WithOptions, job_encoder
from router.wire import frames
from router.wire.headers import pack_headers
from router.wire.options import NO_OPTIONS
from router.wire.vocabulary import Resend
from tests.support.raw import pack_bundle

_serials = count(1)


def publish(
    tag,
    queue,
    *payloads,
    delay=0,
    priority=0,
    headers=None,
    stream=0,
    serial=None,
    resend=Resend.NO,
    sent_after=0,
):
    """It has a serial of its own, unless one is given. Every message gets the same `headers`."""
    serial = next(_serials) if serial is None else serial
    messages = [pack_headers(headers) + payload for payload in payloads] if headers else payloads
    options = round(delay * 1000), priority, frames.HAS_HEADERS if headers else 0
    receipt = stream, serial, resend, sent_after
    return frames.PUBLISH.pack(tag, *receipt, *options, queue, pack_bundle(messages))


def publish_jobs(tag, queue, *jobs, serial=None, resend=Resend.NO):
    encode = job_encoder(NewJob(b""), 2**26)
    messages = [m if type(m) is WithOptions else NO_OPTIONS.pack() + m for m in map(encode, jobs)]
    receipt = 0, next(_serials) if serial is None else serial, resend, 2**62
    return frames.PUBLISH.pack(
        tag, *receipt, 0, 0, frames.HAS_OPTIONS, queue, pack_bundle(messages)
    )


def subscribe(tag, pattern, group=b"", window=0, timeout=0, mode=0):
    return frames.SUBSCRIBE.pack(tag, mode, window, round(timeout * 1000), pattern, group, b"")
