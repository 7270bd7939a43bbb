"""What goes into the store and what comes out, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

ROW_BYTES = 160  # about what a row and its index entries take beside its messages

Position = tuple[float, int]  # of a batch in its lane: its due time, and then its id


class GroupRow(NamedTuple):
    """A group and its totals. They are stored, so that a start need not count a large backlog."""

    id: int  # random, so that a group that is made again is another one
    pattern: bytes
    name: bytes
    next_number: int = 0
    messages: int = 0
    size: int = 0  # bytes
    dead: int = 0  # its dead letters that are kept
    dead_size: int = 0
    delayed: int = 0  # its messages that fall due after `delayed_after`
    delayed_after: float = 0.0
    policy: bytes = b""  # as on the wire
    paused: int = 0


class Envelope(NamedTuple):
    """What the messages of one publish share, and keep through retries and requeues."""

    queue: bytes
    id: int  # of the first message, in 128 bits. Each of the others has the next
    published_at: float
    priority: int = 0
    has_headers: bool = False

    def from_index(self, index: int) -> "Envelope":
        """That of a later message."""
        return Envelope(self.queue, self.id + index, *self[2:]) if index else self


class DeadLetterMetadata(NamedTuple):
    origin: int  # the id of the subscription that it died in
    number: int  # the number that it had there
    died_at: float
    pattern: bytes
    group: bytes
    reason: bytes


class BatchRow(NamedTuple):
    """Messages with consecutive numbers that are alike in all but their payloads.

    A row never changes. To retry a message is to copy it to a new row, and settle it in the old.
    """

    id: int
    group_id: int
    lane: int
    due: float  # wall-clock time, or 0 for at once
    first: int  # the first message's number
    attempt: int
    failed_by: int  # the member that had the last attempt, or 0
    envelope: Envelope
    lengths: tuple[int, ...]
    death: DeadLetterMetadata | None = None

    @property
    def position(self) -> Position:
        return self.due, self.id

    @property
    def size(self) -> int:
        lengths, texts = self.lengths, sum(map(len, self.death[3:])) if self.death else 0
        return ROW_BYTES + len(self.envelope.queue) + texts + 4 * len(lengths) + sum(lengths)


class ReceiptRow(NamedTuple):
    """That a client's publish was accepted. Times are in milliseconds."""

    id: int
    client: bytes
    stream: int
    serial: int
    accepted: int
    made_at: int
    horizon: int  # when the newest receipt that has expired was made


class Found(NamedTuple):
    row: BatchRow
    payloads: bytes | memoryview | None  # None if the row fails its checksum
    unsettled: int  # a bit for each message, lowest first


class Unread(NamedTuple):
    """The first batch of a lane that has not been read."""

    due: float
    published_at: float


class Copy(NamedTuple):
    """A new row, whose payloads are taken from a row that is already stored."""

    row: BatchRow
    source_id: int
    offset: int  # in the source's payloads


class Reader(Protocol):
    def read_lane(
        self, group_id: int, lane: int, after: Position, now: float, size: int, end_id: int = ...
    ) -> tuple[list[Found], Unread | None]:
        """About `size` bytes of the batches that are due, and the batch that follows them.

        Those with an id from `end_id` on are left out.
        """

    def read_from(self, group_id: int, first: int, size: int) -> list[Found]:
        """About `size` bytes of the batches that begin at number `first` or later, by number."""

    def find(self, group_id: int, numbers: range) -> list[Found]:
        """The sound batches that have any of `numbers`, without their payloads."""

    def find_dead_letters(self, origin: int, numbers: range) -> list[Found]:
        """As `find`, for the dead letters that had those numbers in a group."""

    def count_due(self, group_id: int, after: float, now: float) -> tuple[int, float, float]:
        """How many messages fell due after a time; up to when it counted; when the next is due."""


Query = Callable[[Reader], Any]


@dataclass(slots=True)
class Transaction:
    """Writes that are committed together, and then queries that see them."""

    groups: list[GroupRow] = field(default_factory=list)
    published: list[tuple[BatchRow, bytes | memoryview]] = field(default_factory=list)
    receipts: dict[int, ReceiptRow] = field(default_factory=dict)  # of those, by id
    copies: list[Copy] = field(default_factory=list)
    unsettled: dict[int, int] = field(default_factory=dict)  # by batch; with none left it goes
    damaged: list[int] = field(default_factory=list)  # batches whose bytes are to be kept aside
    deleted_groups: list[int] = field(default_factory=list)
    queries: list[Query] = field(default_factory=list)
    read_limit: int = 2**62  # bytes, after which the rest of the queries are left out
    sync: bool = False  # see this commit and the earlier ones through to the disk itself
    tidy: bool = False  # also spend a moment on giving space back

    def has_writes(self) -> bool:
        return bool(self.groups or self.deleted_groups)  # every other write changes a group too


class Outcome(NamedTuple):
    committed: bool  # False if the disk had no room: then no write was made
    results: list[Any]  # of the first queries, and perhaps of all
    commit_seconds: float | None  # None unless there was something to sync
    disk_free: int
    untidy: bool  # there is more space to give back


class Contents(NamedTuple):
    """All that a start needs to know."""

    store_id: int  # random
    groups: list[tuple[GroupRow, dict[int, Unread]]]  # each with its lanes that are not empty
    receipts: list[ReceiptRow]
    next_batch_id: int
    disk_free: int


NOTHING_STORED = Contents(0, [], [], 1, 0)
