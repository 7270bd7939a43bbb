"""Requests, from the call until the reply."""

from collections import OrderedDict
from collections.abc import Callable

from router.client.channel import Channel
from router.client.errors import Busy, NoReply, RemoteError
from router.client.options import Payload
from router.client.sending.pending_send import Destination, Encoding, PendingSend
from router.client.sending.send_queues import SendQueues
from router.wire import frames
from router.wire.headers import read_headers, split_headers
from router.wire.limits import MAX_CALLS


class Reply(bytes):
    """The payload that a request was answered with. It is bytes, with `headers` too."""

    _headers = b""

    @classmethod
    def _read(cls, body: memoryview, has_headers: bool) -> "Reply":
        if not has_headers:
            return cls(body)
        headers, payload = split_headers(body)
        reply = cls(payload)
        reply._headers = bytes(headers)
        return reply

    @property
    def headers(self) -> dict[str, str]:
        """The headers that it was sent with."""
        return read_headers(self._headers)


class Request(PendingSend):
    """Its value is the reply."""

    def __init__(
        self,
        destination: Destination,
        encoding: Encoding,
        timeout: float,
        on_change: Callable[["Request"], None],
    ) -> None:
        """`on_change` is called when it is delivered, when it fails and when it is abandoned."""
        super().__init__(destination, encoding, timeout, on_change)
        self._on_change = on_change

    def all_accepted(self) -> None:
        self._on_change(self)

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._on_change(self)


class PendingRequests:
    """The server lets a connection have 256 at once. Any more wait here, in order."""

    def __init__(self, channel: Channel, sends: SendQueues) -> None:
        self._channel, self._sends = channel, sends
        self._active: dict[int, Request] = {}  # being sent, or awaiting their replies
        self._waiting: OrderedDict[Request, None] = OrderedDict()

    def start(
        self, destination: Destination, encoding: Encoding, payload: Payload, timeout: float
    ) -> Request:
        request = Request(destination, encoding, timeout, self._changed)
        request.stage(payload)
        request.begin(self._channel.now)
        if len(self._active) < MAX_CALLS and not self._waiting:
            self._send(request)
        else:
            self._waiting[request] = None
        return request

    def replied(self, tag: int, body: memoryview, has_headers: bool = False) -> None:
        if request := self._active.get(tag):
            request.succeed(Reply._read(body, has_headers))
            del self._active[tag]
            self._send_waiting()

    def callee_left(self, tag: int) -> None:
        if request := self._active.pop(tag, None):
            request.fail(NoReply(f"{request.destination.label} went away, or declined to reply"))
            self._send_waiting()

    def callee_failed(self, tag: int, why: bytes) -> None:
        if request := self._active.pop(tag, None):
            reason = why.decode(errors="replace")
            request.fail(RemoteError(f"{request.destination.label} failed: {reason}", reason))
            self._send_waiting()

    def tick(self) -> None:
        for request in list(filter(self._is_overdue, self._active.values())):
            if request.accepted:
                why = f"did not reply within {request.timeout:g} s"
                request.fail(NoReply(f"{request.destination.label} {why}"))
            else:
                self._channel.withdraw_upload(request.destination.tag)
        for request in list(filter(self._is_overdue, self._waiting)):
            why = f"is busy: {MAX_CALLS} requests already await their replies"
            request.fail(Busy(f"{request.destination.label} {why}"))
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
        self._active[request.destination.tag] = request
        self._sends.add(request)

    def _send_waiting(self) -> None:
        while self._waiting and len(self._active) < MAX_CALLS:
            if self._is_overdue(next(iter(self._waiting))):
                return  # the next tick fails it
            self._send(self._waiting.popitem(last=False)[0])

    def _changed(self, request: Request) -> None:
        tag = request.destination.tag
        if request.error or (request.abandoned and (request.accepted or tag not in self._active)):
            self._waiting.pop(request, None)
            if self._active.pop(tag, None) and request.accepted:
                self._channel.tell(frames.CANCEL.pack(tag))
        elif request.abandoned:
            self._sends.abandon(request)
