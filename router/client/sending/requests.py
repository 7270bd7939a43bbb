"""Requests, from the call until the reply."""

from collections import OrderedDict
from collections.abc import Callable

from router.client.connection.channel import Channel
from router.client.errors import Busy, Closed, NoReply, RemoteError
from router.client.sending.send_queues import SendQueues
from router.client.sending.sends import Send
from router.wire import frames
from router.wire.headers import read_headers, split_headers
from router.wire.limits import MAX_CALLS


class Reply(bytes):
    """The payload that a request was answered with. It is bytes, with `headers` too."""

    _headers = b""

    @classmethod
    def _with_headers(cls, body: memoryview) -> "Reply":
        headers, payload = split_headers(body)
        reply = cls(payload)
        reply._headers = bytes(headers)
        return reply

    @property
    def headers(self) -> dict[str, str]:
        """The headers that it was sent with."""
        return read_headers(self._headers)


class Request(Send):
    """Its value is the reply."""

    label: str
    tag: int
    head: bytes  # of its frame
    on_failure: Callable[["Request"], None]

    def complete(self) -> None:
        if self.is_abandoned:
            self.abandon()

    def is_too_late(self, now: float) -> bool:
        return now > self.since + self.timeout

    def abandon(self) -> None:
        super().abandon()
        if not self.done and (self.accepted or not self.queue):
            self.fail(Closed("the call was abandoned"))

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self.on_failure(self)


class Requests:
    """The server lets a connection have 256 at once. Any more wait here, in order."""

    def __init__(self, channel: Channel, sends: SendQueues) -> None:
        self._channel, self._sends = channel, sends
        self._active: dict[int, Request] = {}  # being sent, or awaiting their replies
        self._waiting: OrderedDict[Request, None] = OrderedDict()

    def start(self, layout: frames.Layout, to: bytes, message: bytes, timeout: float) -> Request:
        request, tag = Request([message], timeout), next(self._channel.tags)
        request.label, request.tag, request.since = to.decode(), tag, self._channel.now
        request.head = layout.pack(tag, to, b"", more=len(message))
        request.on_failure = self._failed
        if len(self._active) < MAX_CALLS and not self._waiting:
            self._send(request)
        else:
            self._waiting[request] = None
        return request

    def replied(self, tag: int, body: memoryview, has_headers: bool = False) -> None:
        if request := self._active.get(tag):
            request.succeed(Reply._with_headers(body) if has_headers else Reply(body))
            del self._active[tag]
            self._send_waiting()

    def callee_left(self, tag: int) -> None:
        if request := self._active.pop(tag, None):
            request.fail(NoReply(f"{request.label} went away, or declined to reply"))
            self._send_waiting()

    def callee_failed(self, tag: int, why: bytes) -> None:
        if request := self._active.pop(tag, None):
            reason = why.decode(errors="replace")
            request.fail(RemoteError(f"{request.label} failed: {reason}", reason))
            self._send_waiting()

    def tick(self) -> None:
        for request in list(filter(self._is_overdue, self._active.values())):
            if request.accepted:
                why = f"did not reply within {request.timeout:g} s"
                request.fail(NoReply(f"{request.label} {why}"))
            else:
                self._channel.withdraw_upload(request.tag)
        for request in list(filter(self._is_overdue, self._waiting)):
            why = f"is busy: {MAX_CALLS} requests already await their replies"
            request.fail(Busy(f"{request.label} {why}"))
        self._send_waiting()

    def expire(self, until: float) -> None:
        for request in [r for r in self._waiting if r.since + r.timeout <= until]:
            request.fail(self._channel.not_connected())

    def lost(self) -> None:
        for request in list(self._active.values()):
            request.fail(self._channel.unknown_outcome())

    def _is_overdue(self, request: Request) -> bool:
        return self._channel.now - request.since >= request.timeout

    def _send(self, request: Request) -> None:
        self._active[request.tag] = request
        self._sends.add_single(request.label, request.tag, request.head, request)

    def _send_waiting(self) -> None:
        while self._waiting and len(self._active) < MAX_CALLS:
            if self._is_overdue(next(iter(self._waiting))):
                return  # the next tick fails it
            self._send(self._waiting.popitem(last=False)[0])

    def _failed(self, request: Request) -> None:
        self._waiting.pop(request, None)
        if request.queue:
            request.queue.forget(request)
        if self._active.pop(request.tag, None) and request.accepted:
            self._channel.tell(frames.CANCEL.pack(request.tag))
