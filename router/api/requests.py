"""Calling a service. A reply needs an id to go to, so the call has a slot while it lasts."""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

import gevent
from gevent.event import AsyncResult

from router.api.call import ApiError, Call
from router.core.connections.output import Output
from router.wire import frames
from router.wire.frames import Assembly
from router.wire.headers import pack_headers, unpack_message
from router.wire.names import check_name
from router.wire.vocabulary import Status

DEFAULT_TIMEOUT = 5.0
FREE_SLOTS = 16  # one in this many is left for clients that connect


def request(
    call: Call, name: str, body: bytes, headers: Any = None, timeout: float = DEFAULT_TIMEOUT
) -> bytes:
    """Send the body to a service, and answer with its reply."""
    broker, slots = call.broker, call.broker.slots
    outcome: AsyncResult[Any] = AsyncResult()
    layout = frames.REQUEST_WITH if headers else frames.REQUEST
    message = pack_headers(headers) + body if headers else body
    frame = memoryview(layout.pack(1, check_name(name), message))[4:]
    has_room = slots.total - slots.used > slots.total // FREE_SLOTS
    with call.waiting(partial(outcome.set, ApiError("no_reply", "the caller has gone"))):
        if not (has_room and (connection := broker.open(call.peer, monotonic()))):
            raise ApiError("busy", "too few slots are free")
        call.driver.add(
            connection.output, _Reader(connection.output, call.line.reserve, outcome.set).read
        )
        try:
            broker.slot_shares.take(call.account)  # which closing gives back
            connection.authenticate(call.account, call.token_hash)
            connection.accept_hello(b"", b"", False, 0, "", 0)
            call.act(lambda: broker.handle_whole(connection, frame))
            value = outcome.get(timeout=timeout)
        except gevent.Timeout:
            value = ApiError("timed_out", f"{name} did not reply within {timeout:g} s")
        finally:
            broker.close(connection)
            call.driver.remove(connection.output)
            call.driver.flush()
    if isinstance(value, ApiError):
        raise value
    return bytes(value or b"")


class _Reader:
    """It reads the frames for the slot, as a client would."""

    def __init__(
        self, output: Output, reserve: Callable[[int], bool], end: Callable[[Any], None]
    ) -> None:
        self._output, self._reserve, self._end = output, reserve, end
        self._incoming = bytearray()
        self._large: Assembly | None = None

    def read(self) -> None:
        while data := self._output.next_bytes():
            self._incoming += data
            self._output.sent(len(data))
            while len(self._incoming) >= (end := 4 + int.from_bytes(self._incoming[:4])):
                body, self._incoming = self._incoming[4:end], self._incoming[end:]
                self._handle(memoryview(body))

    def _handle(self, body: memoryview) -> None:
        if (type := body[0]) == frames.LARGE.type:
            _, size, start = frames.LARGE.unpack(body)
            if self._reserve(size):
                self._large = Assembly(size)
                self._large.add(start)
            else:
                self._end(ApiError("no_reply", "it replied, but the memory for bodies is in use"))
        elif type == frames.PART.type and self._large and self._large.add(body[1:]):
            self._handle(self._large.body)
        elif type in (frames.RETURN.type, frames.RETURN_WITH.type):
            _, message = frames.RETURN.unpack(body)
            self._end(unpack_message(message, type == frames.RETURN_WITH.type)[1])
        elif type == frames.FAILED.type:
            _, why = frames.FAILED.unpack(body)
            self._end(ApiError("remote_error", why.decode(errors="replace")))
        elif type == frames.ENDED.type:
            self._end(ApiError("no_reply", "the service has left, or has declined"))
        elif type == frames.ANSWER.type:
            _, status, count, detail = frames.ANSWER.unpack(body)
            if status != Status.ACCEPTED:
                self._end(ApiError.of_answer(status, count, bytes(detail).decode()))
