"""One generation of one slot."""

from collections.abc import Callable
from functools import partial

from router.core.accounts import NOBODY, Account
from router.core.connections.output import Output
from router.core.counters import Cause
from router.core.region import RECEIVE_BUFFER_BYTES, Region
from router.core.wait_queue import Waiter, WaitQueue
from router.wire import frames
from router.wire.errors import Code, Refusal
from router.wire.ids import RouterId
from router.wire.limits import MAX_WAITS
from router.wire.text import searchable
from router.wire.vocabulary import Status

MAX_ANSWERS_OWED = 256  # beyond which its input is left unread

NO_GRANTS = frozenset[WaitQueue]()


class Connection:
    """All that the core knows of a client. Once closed it is inert: nothing can reach it."""

    __slots__ = (
        "_base",
        "_last_frame",
        "_on_answer",
        "_region",
        "account",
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
        "label",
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
        "token_hash",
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
        self.account, self.token_hash = NOBODY, ""
        self.extended = False  # its Hello was accepted
        self.client_id = b""  # the same on all of a client's connections; never to be shown
        self.name = b""
        self.shared = False
        self.label = b""  # what a job's history calls it
        self.host, self.pid = "", 0  # as the client says
        self.was_kicked = False  # on its last connection, so it can reclaim nothing
        self.search_text = f"{id} {peer}"  # what the status page's filter looks in
        self.cause: Cause | None = None  # set from the moment that it is closing
        self.detail = ""
        self.waiters: dict[int, Waiter] = {}  # for each tag that was answered Busy
        self.answers_owed = 0  # `answer` or `refuse` must follow each, at once or after a commit
        self._last_frame = b""
        self._on_answer: Callable[[], None] | None = None

    def receive_buffer(self) -> memoryview:
        """Where to receive. The view is good until `received`."""
        if self.start == self.end:
            self.start = self.end = self._base
        elif self.start > self._base:
            self._region.memory.move(self._base, self.start, left := self.end - self.start)
            self.start, self.end = self._base, self._base + left
        return self._region.view[self.end : self._base + RECEIVE_BUFFER_BYTES]

    def received(self, count: int) -> None:
        """Note that `count` bytes were put in `receive_buffer()`. Zero is the end of the stream."""
        self.end += count
        self.bytes_in += count
        self.at_eof = not count

    def authenticate(self, account: Account, token_hash: str) -> None:
        self.authenticated, self.account, self.token_hash = True, account, token_hash

    def accept_hello(
        self, client_id: bytes, name: bytes, shared: bool, credit: int, host: str, pid: int
    ) -> None:
        self.extended = True
        self.client_id, self.name, self.shared = client_id, name, shared and bool(name)
        self.host, self.pid = host, pid
        self.label = name or (self.process or self.peer).encode()
        self.output.set_credit(credit)
        self.search_text = searchable(
            f"{self} {self.peer} {self.process or ''} {self.account.name}"
        )

    def note_kicked(self) -> None:
        self.was_kicked = True

    @property
    def process(self) -> str | None:
        return f"{self.host} pid {self.pid}".strip() if self.pid else None

    def set_cause(self, cause: Cause, detail: str) -> None:
        self.cause, self.detail = cause, detail

    def answer(
        self, tag: int, status: Status = Status.ACCEPTED, count: int = 0, detail: bytes = b""
    ) -> None:
        self.output.answer(frames.ANSWER.head(len(detail), tag, status, count) + detail)
        self.end_owed()

    def refuse(self, tag: int, refusal: Refusal) -> None:
        self.answer(tag, Status.REFUSED, refusal.code, str(refusal).encode())

    def end_owed(self) -> None:
        """For a question whose answer takes another way."""
        self.answers_owed -= 1
        if self._last_frame:
            self.end_with(self._last_frame)
        if self._on_answer:
            on_answer, self._on_answer = self._on_answer, None
            on_answer()

    def pause(self) -> Callable[[], None]:
        """Have its input left unread, until what this returns is called."""

        def resume() -> None:
            self.answers_owed -= MAX_ANSWERS_OWED - 1
            self.end_owed()

        self.answers_owed += MAX_ANSWERS_OWED
        return resume

    def end_with(self, frame: bytes) -> None:
        """Have `frame` written last, after the answers that are owed."""
        self._last_frame = frame
        if not self.answers_owed:
            self.output.end_with(frame)

    def call_on_answer(self, callback: Callable[[], None]) -> None:
        self._on_answer = callback

    def wait(
        self,
        tag: int,
        queue: WaitQueue,
        need: int,
        fits: Callable[[], bool],
        grants: frozenset[WaitQueue] = NO_GRANTS,
    ) -> None:
        """Have a Room frame sent for `tag` when it is granted room."""
        if len(self.waiters) >= MAX_WAITS:
            raise Refusal(Code.LIMIT, f"{MAX_WAITS} bundles wait for room, which is the limit")
        room = partial(self.output.answer, frames.ROOM.pack(tag))
        self.waiters[tag] = queue.join(need, fits, room, grants)

    def stop_waiting(self, tag: int) -> frozenset[WaitQueue]:
        """Give up the place of `tag`. Return the wait queues that have granted it room."""
        if (waiter := self.waiters.pop(tag, None)) is None:
            return NO_GRANTS
        waiter.leave()
        return NO_GRANTS if waiter.granted_at is None else waiter.earlier_grants | {waiter.queue}

    def __str__(self) -> str:
        return f"{self.name.decode()} ({self.id})" if self.name else str(self.id)
