"""One call's messages, on their way to being accepted."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from router.client.arguments import Headers, Moment, Payload, to_bytes, to_job_options
from router.client.pending import Pending
from router.wire.headers import pack_headers
from router.wire.limits import MAX_BUNDLE, MAX_PAYLOAD
from router.wire.options import NO_OPTIONS

_FULL = 60 * 1024  # short of a frame's limit, so that a small payload that crosses it still fits
_WEIGHT = _FULL // MAX_BUNDLE  # of a message apart from its bytes: empty ones fill a frame too

Harmless = tuple[type[Exception], ...]  # errors that only make a call return False


class JobId(str):
    """A job's id, as 32 hexadecimal digits.

    Attributes:
        duplicate: Its key was taken, so nothing was published, and this is the earlier job's id.
    """

    duplicate = False


class NewJob(NamedTuple):
    """A payload with options of its own, for `publish_many`. What it leaves out is the call's."""

    payload: Payload
    key: str | None = None
    replace: bool | str | None = None
    partition: str | None = None
    delay: Moment | None = None
    priority: int | None = None
    headers: Headers = None
    expires: Moment | None = None
    batch: str | None = None
    after: str | None = None

    def check(self) -> None:
        """Raise the ValueError or the TypeError that its options would give a publish."""
        job_prefix(self)


class WithOptions(bytes):
    """A message that begins with its options."""

    __slots__ = ()


def job_prefix(job: NewJob) -> bytes:
    """What goes in front of its payload, which is nothing if it has no options."""
    options = to_job_options(bool(headers := job.headers), *job[1:6], *job[7:])
    if options == NO_OPTIONS:
        return b""
    return options.pack() + pack_headers(headers) if headers else options.pack()


def job_encoder(defaults: NewJob, limit: int) -> Callable[[Payload | NewJob], bytes]:
    """It makes a message of each payload."""

    def encode(payload: Payload | NewJob) -> bytes:
        prefix = usual
        if isinstance(payload, NewJob):
            given = zip(payload, defaults, strict=True)
            job = NewJob._make([default if its is None else its for its, default in given])
            prefix, payload = job_prefix(job), job.payload
        message = to_bytes(payload, limit)
        return WithOptions(prefix + message) if prefix else message

    usual = job_prefix(defaults)
    return encode


class Send(Pending[Any]):
    accepted = 0
    refusals = 0  # how often it was answered Busy
    since = 0.0  # when it last joined its queue
    is_abandoned = False
    queue: Any = None

    def __init__(
        self, messages: list[bytes], timeout: float, value: Any = None, harmless: Harmless = ()
    ) -> None:
        """`value` is its outcome if all goes well. A publish's queue puts the job's id there."""
        self.unaccepted, self.timeout = messages, timeout
        self.value, self.harmless = value, harmless

    def complete(self) -> None:
        """All its messages have been accepted."""
        self.succeed(self.value)

    def is_too_late(self, now: float) -> bool:
        """Whether it is of no use to send it any more."""
        return False

    def abandon(self) -> None:
        self.is_abandoned = True
        if self.queue:
            self.queue.abandon(self)

    def fail(self, error: Exception) -> None:
        self.unaccepted.clear()
        if isinstance(error, self.harmless):
            self.succeed(False)
        else:
            error.accepted = self.accepted  # type: ignore[attr-defined]
            super().fail(error)


class Bulk(Send):
    """The send of a bulk call, which is filled and flushed in turn.

    It is filled without the shell's lock, since its iterable may be slow or use the client. That is
    safe because the caller only appends to the list, and the session only cuts from its front.
    """

    done = True  # until something is added, there is nothing to wait for
    has_more = True
    bad_input: Exception | None = None

    def __init__(self, encode: Callable[[Any], bytes], timeout: float) -> None:
        super().__init__([], timeout)
        self._encode = encode

    def fill(self, payloads: Iterator[Any]) -> None:
        """Add about a frame's worth."""
        size, add, encode = 0, self.unaccepted.append, self._encode
        as_it_is = -1 if encode(b"") else MAX_PAYLOAD  # the longest that needs no encoding
        try:
            for payload in payloads:
                if type(payload) is not bytes or len(payload) > as_it_is:
                    payload = encode(payload)
                add(payload)
                size += len(payload) + _WEIGHT
                if size >= _FULL or self.error:
                    return
        except Exception as error:
            self.bad_input = error
        self.has_more = False

    async def fill_async(self, payloads: AsyncIterator[Any]) -> None:
        size = 0
        try:
            async for payload in payloads:
                self.unaccepted.append(message := self._encode(payload))
                size += len(message) + _WEIGHT
                if size >= _FULL or self.error:
                    return
        except Exception as error:
            self.bad_input = error
        self.has_more = False

    def finish(self) -> int:
        """End the call, whose last messages have been accepted."""
        if self.bad_input:
            self.bad_input.accepted = self.accepted  # type: ignore[attr-defined]
            raise self.bad_input
        return self.accepted
