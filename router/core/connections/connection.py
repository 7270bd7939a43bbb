"""One generation of one slot."""

from collections.abc import Callable
from functools import partial

from router.core.connections.output import Output
from router.core.counters import Cause
from router.core.region import RECEIVE_BUFFER_BYTES, Region
from router.core.wait_queue import Waiter, WaitQueue
from router.wire import frames
from router.wire.errors import Code, Refusal
from router.wire.frames import Feature, Status
from router.wire.headers import split_headers
from router.wire.ids import RouterId
from router.wire.limits import MAX_PAYLOAD, MAX_WAITS
from router.wire.names import searchable

MAX_ANSWERS_OWED = 256


class Connection:
    """All that the core knows of a client. Once closed it is inert: nothing can reach it."""

    __slots__ = (
        "_base",
        "_last_frame",
        "_max_owed",
        "_on_answer",
        "_region",
        "_takes_codes",
        "answers_owed",
        "at_eof",
        "authenticated",
        "bytes_in",
        "cause",
        "client_id",
        "detail",
        "end",
        "extended",
        "host",
        "id",
        "name",
        "opened_at",
        "output",
        "packed_id",
        "peer",
        "pid",
        "search_text",
        "shared",
        "stamp",
        "start",
        "takes_headers",
        "takes_large",
        "takes_services",
        "waiters",
        "was_kicked",
    )

    def __init__(self, id: RouterId, peer: str, region: Region, output: Output, now: float) -> None:
        self.id, self.peer, self.output, self.opened_at = id, peer, output, now
        self.packed_id = id.pack()
        self.stamp = bytes([frames.DELIVER.type]) + self.packed_id  # turns its Sends into Delivers
        self._region = region
        # Offsets in the region: the input from `start` to `end` has yet to be handled.
        self._base = self.start = self.end = region.receive_buffer_start(id.slot)
        self.at_eof = False
        self.bytes_in = 0

        self.authenticated = False  # it gave the token, or the server has none
        self.extended = False  # its Hello was accepted
        self.client_id = b""  # the same on all of a client's connections; never to be shown
        self.name = b""
        self.shared = self.takes_headers = self.takes_large = self.takes_services = False
        self._takes_codes = False
        self.host, self.pid = "", 0  # as the client says
        self.was_kicked = False  # on its last connection, so it can reclaim nothing
        self.search_text = f"{id} {peer}"  # what the status page's filter looks in
        self.cause: Cause | None = None  # set from the moment that it is closing
        self.detail = ""
        self.waiters: dict[int, Waiter] = {}  # for each tag that was answered Busy
        self.answers_owed = 0
        self._last_frame = b""
        self._max_owed = 1  # so that its answers keep their order
        self._on_answer: Callable[[], None] | None = None

    def receive_buffer(self) -> memoryview:
        """Where to receive. The view is good until `received`."""
        if self.start > self._base:
            left = self.end - self.start
            if left:
                self._region.memory.move(self._base, self.start, left)
            self.start, self.end = self._base, self._base + left
        return self._region.view[self.end : self._base + RECEIVE_BUFFER_BYTES]

    def received(self, count: int) -> None:
        """Note that `count` bytes were put in `receive_buffer()`. Zero is the end of the stream."""
        self.end += count
        self.bytes_in += count
        self.at_eof = not count

    def consume(self, count: int) -> None:
        self.start += count

    def authenticate(self) -> None:
        self.authenticated = True

    def introduce(self, features: Feature, host: str, pid: int) -> None:
        """Note what its Hello says, whether or not that is accepted."""
        self._takes_codes, self.host, self.pid = Feature.CODES in features, host, pid

    def accept_hello(
        self, name: bytes, shared: bool, credit: int, features: Feature, client_id: bytes
    ) -> None:
        self.client_id = client_id
        self.extended = self.authenticated = True
        self.takes_headers = Feature.HEADERS in features
        self.takes_large = Feature.LARGE in features
        self.takes_services = Feature.SERVICES in features
        self.output.set_credit(credit)
        if Feature.ANY_ORDER in features:
            self._max_owed = MAX_ANSWERS_OWED
        if name:
            self.name, self.shared = name, shared
        self.search_text = searchable(f"{self} {self.peer} {self.process or ''}")

    def note_kicked(self) -> None:
        self.was_kicked = True

    @property
    def process(self) -> str | None:
        return f"{self.host} pid {self.pid}".strip() if self.pid else None

    def payload_limit(self, max_payload: int) -> int:
        """The largest that it may send. A client that takes no large messages sends none."""
        return max_payload if self.takes_large else MAX_PAYLOAD

    def can_take(self, message: memoryview, has_headers: bool) -> bool:
        """Whether a message is not too large for it, in the form in which it would be sent."""
        if has_headers and not self.takes_headers:
            message = split_headers(message)[1]
        return self.takes_large or len(message) <= MAX_PAYLOAD

    def check_size(self, message: memoryview, has_headers: bool) -> None:
        if not self.can_take(message, has_headers):
            why = f"client {self} takes no message over {MAX_PAYLOAD:,} bytes"
            raise Refusal(Code.TOO_LARGE, why)

    def is_same_client(self, other: "Connection") -> bool:
        return other is self or other.client_id == self.client_id != b""

    def set_cause(self, cause: Cause, detail: str) -> None:
        self.cause, self.detail = cause, detail

    def answer(
        self, tag: int, status: Status = Status.ACCEPTED, count: int = 0, detail: bytes = b""
    ) -> None:
        self.output.answer(frames.ANSWER.head(len(detail), tag, status, count) + detail)

    def refuse(self, tag: int, refusal: Refusal) -> None:
        self.answer(tag, Status.REFUSED, refusal.code * self._takes_codes, str(refusal).encode())

    def owe_answer(self) -> None:
        """Note a question that will be answered by `answer_owed`, once the store has done."""
        self.answers_owed += 1

    def answer_owed(
        self, tag: int, status: Status = Status.ACCEPTED, count: int = 0, detail: bytes = b""
    ) -> None:
        self.answer(tag, status, count, detail)
        self.end_owed()

    def end_owed(self) -> None:
        self.answers_owed -= 1
        if self._last_frame:
            self.end_with(self._last_frame)
        if self._on_answer:
            on_answer, self._on_answer = self._on_answer, None
            on_answer()

    def end_with(self, frame: bytes) -> None:
        """Have `frame` written last, after the answers that are owed."""
        self._last_frame = frame
        if not self.answers_owed:
            self.output.end_with(frame)

    def must_await_answer(self) -> bool:
        """Whether its next frame has to wait until an answer that is owed has been given."""
        return self.answers_owed >= self._max_owed

    def call_on_answer(self, callback: Callable[[], None]) -> None:
        self._on_answer = callback

    def wait(
        self,
        tag: int,
        queue: WaitQueue,
        need: int,
        fits: Callable[[], bool],
        grants: frozenset[WaitQueue] = frozenset(),
    ) -> None:
        """Have a Room frame sent for `tag` when it is granted room."""
        if len(self.waiters) >= MAX_WAITS:
            raise Refusal(Code.LIMIT, f"{MAX_WAITS} batches wait for room, which is the limit")
        room = partial(self.output.answer, frames.ROOM.pack(tag))
        self.waiters[tag] = queue.join(need, fits, room, grants)

    def grants(self, tag: int) -> frozenset[WaitQueue]:
        """The wait queues that have granted `tag` room since it was last accepted."""
        waiter = self.waiters.get(tag)
        if waiter is None or waiter.granted_at is None:
            return frozenset()
        return waiter.earlier_grants | {waiter.queue}

    def stop_waiting(self, tag: int) -> bool:
        """Give up the place of `tag` in its wait queue. Return whether it had been granted room."""
        waiter = self.waiters.pop(tag, None)
        if waiter is None:
            return False
        waiter.leave()
        return waiter.granted_at is not None

    def __str__(self) -> str:
        return f"{self.name.decode()} ({self.id})" if self.name else str(self.id)
