"""What the engine and the store give each other, as plain data.

Job and Changes are packed as arrays, so a field that is added at their end needs no migration.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from hashlib import blake2b
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_intdigest

JOB_BYTES = 256  # what a job is charged, beside its message and its names
KEY_BYTES = 64  # what a group is charged for a key that it remembers
INLINE_BYTES = 4_096  # a longer message is stored apart from its job, as a body
KEPT_FAILURES = 5  # of each job
LONG_AGO = 1.0

# Two ids that are no group's. One counts the dead letters of plain subscriptions, and the other
# those of groups that have been deleted, and as its history the batches that have ended.
PLAIN_LETTERS, ORPHANS = 0, 1

Time = float | int  # a 0 is packed in one byte, and stays so when it is read and packed again


class State(IntEnum):
    """Where a job is. One that a member holds keeps its state, since only memory knows of that."""

    # These wait to be handed out. Within a priority, the later ones go first.
    NEW = 1
    ADMITTED = 2  # it has come from behind the other jobs of its partition
    DELAYED = 3
    RETURNED = 4  # a retry, or given back by a member
    SUSPECT = 5  # it was held by a connection that broke

    LENT = 6  # to a worker that keeps no connection. Its due time is the deadline
    BEHIND = 7  # its partition has as many jobs in the line as it may have
    EARLY = 8  # it is delayed, and then has its partition or a batch to wait for
    STEP = 9  # it waits for a batch to end
    DEAD = 10  # the last state that takes room
    DAMAGED = 11  # it failed a checksum, and is kept for `--copy-to` to try again

    # These have ended. All but the last leave history, if there is room for it.
    DONE = 12
    CANCELLED = 13
    FAILURE = 14  # no job, but the record of an attempt that failed
    GONE = 15


# Looking up an enum's member is slow, and these are on every job's path.
NEW, ADMITTED, DELAYED, RETURNED, SUSPECT, LENT, BEHIND, EARLY, STEP = list(State)[:9]
DEAD, DAMAGED, DONE, CANCELLED, FAILURE, GONE = list(State)[9:]
FINISHED = DONE, CANCELLED
HISTORY = *FINISHED, FAILURE


def lane_of(state: int, priority: int = 0) -> int:
    """A group's jobs are ordered in lanes: one for each state, and for each priority that waits."""
    return (priority if state <= SUSPECT else 10) * 16 + state


def state_of(lane: int) -> int:
    return lane % 16


def digest(data: bytes | memoryview, seed: int = 0) -> int:
    """A checksum of 63 bits, to fit a BIGINT. XXH3 is several times as fast as CRC-32."""
    return xxh3_64_intdigest(data, seed) >> 1


class Body(Struct, array_like=True, frozen=True, gc=False):
    """Where a long message is. It is stored once, for all the groups that get it."""

    id: int
    digest: int
    length: int
    start: int = 0  # older formats put a whole publish into one body


class Loan(Struct, array_like=True, frozen=True, gc=False):
    secret: int  # that its worker must give to settle it
    since: float


class Origin(Struct, array_like=True, frozen=True, gc=False):
    """The subscription that a job died in, which the dead letter may outlast."""

    subscription: int
    pattern: bytes
    group: bytes
    message_id: bytes = b""  # if that was a plain one. Its letters have ids of their own


class Job(Struct, array_like=True, gc=False):
    """One group's copy of a message. It is known by its `group` and its `id`."""

    group: int
    id: bytes
    number: int  # what workers call it. A new one makes their old Acks void
    turn: int  # its place in its lane, among jobs with the same due time
    state: State
    queue: bytes
    published_at: float
    size: int  # what it is charged
    message: bytes  # with its headers. Memory may fill it in from its body
    has_headers: bool = False
    priority: int = 0
    key: bytes = b""
    partition: bytes = b""
    due: Time = 0
    body: Body | None = None
    attempt: int = 1
    ended_at: Time = 0  # when its last attempt ended, or it was cancelled
    worker: bytes = b""  # that had that attempt
    reason: bytes = b""  # of its last failure
    failed_by: int = 0  # the member that had that failure
    loan: Loan | None = None
    lapsed: tuple[int, ...] = ()  # the secrets of its last loans that timed out
    origin: Origin | None = None
    has_lost_result: bool = False  # as older formats could
    result: bytes = b""  # or a failure's traceback. Older formats have put it into the body
    has_payload: bool = False  # though it has ended
    started_at: Time = 0  # its last attempt
    expires_at: Time = 0  # after which it is not handed out
    stopped: bytes = b""  # why it was made to expire, while a worker may have held it
    failures: int = 0
    batch: bytes = b""
    after: bytes = b""  # the batch that it waits for, or has waited for
    is_extra: bool = False  # its batch counts an older group's copy


def stop(job: Job, reason: bytes) -> Job:
    """A job that has expired may finish, but is never handed out again. That is just as needed."""
    job.stopped, job.expires_at = reason, LONG_AGO
    return job


def first_wait(job: Job) -> State:
    """Where it goes once it is due."""
    return STEP if job.after else BEHIND if job.partition else NEW


def failure_id(id: bytes, failure: int) -> bytes:
    """A job's failures are numbered from 0, and a later one takes the place of an earlier."""
    return (int.from_bytes(id) ^ 1 << 127 ^ failure % KEPT_FAILURES << 64).to_bytes(16)


Position = tuple[float, int]  # in a lane
position: Callable[[Job], Position] = attrgetter("due", "turn")
START: Position = 0, -1


def charge(length: int, *names: bytes) -> int:
    """All the room that a job will ever need, but for the entry of its key."""
    return JOB_BYTES + length + sum(map(len, names))


class GroupRow(Struct, array_like=True):
    id: int  # random, so that a group that is made again is another one
    pattern: bytes
    name: bytes
    policy: bytes = b""  # as on the wire
    keep: float = 0.0  # its history and its keys are stored for this long
    paused: int = 0
    deleted: int = 0  # the row stays until its jobs have been swept away
    age_rank: int = 0  # lower for a group that was made earlier
    open_until: float = 0.0  # if it has a rate, it has handed out nothing after this time


class Totals(Struct):
    """What the tables have of one group. It is stored, so that a start need not count."""

    lanes: dict[int, tuple[int, int]] = {}  # the jobs and the bytes in each
    keys: int = 0
    oldest: float = math.inf  # none of its history or its keys ended before this

    @property
    def history(self) -> int:
        return sum(size for lane, (_, size) in self.lanes.items() if state_of(lane) in HISTORY)


class KeyRow(Struct, array_like=True, gc=False):
    """The newest job that a group was given with some key.

    If a group has a rate for each partition, such an entry also says when one last started a job.
    """

    name: bytes
    group: int
    id: bytes
    state: int
    ended_at: float  # or 0, while it waits or runs


def key_name(queue: bytes, key: bytes) -> bytes:
    """A hash, so a long key takes no more room. Its start is the same in every queue."""
    return key_prefix(key) + blake2b(queue + b" " + key, digest_size=10).digest()


def pace_name(partition: bytes) -> bytes:
    return key_name(b"", partition)


def tally_name(batch: bytes) -> bytes:
    return blake2b(batch, digest_size=16).digest()


def key_prefix(key: bytes) -> bytes:
    return blake2b(key, digest_size=6).digest()


def newness(id: bytes) -> bytes:
    """Greater for a job that was published later. The first half of an id is random."""
    return id[8:]


class Tally(Struct, gc=False):
    """The counts of a batch, or a change to them. Any other of its jobs counts as cancelled."""

    total: int = 0
    unfinished: int = 0
    done: int = 0
    dead: int = 0
    first: int = 2**62  # the serial of its first job, since its name may have been used before
    changed_at: float = 0.0

    def count(self, state: int, jobs: int) -> None:
        """These two counts follow the rows."""
        self.unfinished += jobs * (state < DEAD)
        self.dead += jobs * (state == DEAD)

    def note(self, job: Job, is_new: bool, was_stored: bool) -> None:
        """These outlast the rows. A job that is neither new nor stored has been noted before."""
        if is_new:
            self.total, self.first = self.total + 1, min(self.first, serial_of(job))
        self.done += job.state == DONE and (is_new or was_stored)
        self.changed_at = max(self.changed_at, float(job.ended_at))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.total + other.total,
            max(0, self.unfinished + other.unfinished),
            self.done + other.done,
            max(0, self.dead + other.dead),
            min(self.first, other.first),
            max(self.changed_at, other.changed_at),
        )

    def counts(self) -> dict[str, int]:
        counts = {"unfinished": self.unfinished, "done": self.done, "dead": self.dead}
        return counts | {"cancelled": max(0, self.total - sum(counts.values()))}

    def has_ended(self) -> bool:
        """It is then history. A dead letter may yet be requeued."""
        return not (self.unfinished or self.dead)


def counted(jobs: Iterable[Job], joined: set[bytes]) -> Iterator[tuple[Job, bool]]:
    """The copies that batches count, each with whether it is new. A requeue may have made two."""
    left = set(joined)
    for job in jobs:
        if not job.is_extra:
            yield job, job.id in left
            left.discard(job.id)


def serial_of(job: Job) -> int:
    return int.from_bytes(newness(job.id))


class ReceiptRow(Struct, array_like=True, gc=False):
    """That a client's publish was accepted. Times are in milliseconds."""

    id: int
    client: bytes
    stream: int
    serial: int
    accepted: int
    made_at: int
    horizon: int  # when the newest receipt that has expired was made
    ids: bytes = b""  # as the publisher was told them


class ScheduleRow(NamedTuple):
    id: int
    queue: bytes
    name: bytes
    definition: bytes  # in MessagePack: its times, and the job that it publishes
    last_at: float  # the latest of its times that it has published for, or 0
    since: float  # its next time is the first after this
    job: bytes = b""  # the id of the last that it published


Jobs = dict[int, dict[bytes, Job]]  # by group, and then by id


class Changes(Struct, array_like=True):
    """What one commit has changed, or several."""

    next_number: int = 0
    is_clean: bool = False  # the server has stopped, and no worker holds a job
    jobs: Jobs = {}
    groups: dict[int, GroupRow] = {}
    unscheduled: set[int] = set()
    paces: dict[tuple[int, bytes], float] = {}  # by group and partition, when it started a job
    # The rest is what callers wait for. It is dropped if its commit fails, and they are told.
    published: dict[int, list[Job]] = {}  # by group, with the jobs that those replace
    bodies: set[int] = set()
    receipts: dict[int, ReceiptRow] = {}
    schedules: dict[int, ScheduleRow] = {}
    joined: set[bytes] = set()  # the ids of the jobs that are new in a batch


class Transaction(Struct):
    """A commit, and then queries that see it."""

    changes: Changes | None = None  # the store's own from now on, so nobody may change them
    packed: bytes = b""  # the same, for the log
    bodies: list[tuple[int, bytes]] = []
    queries: list[Callable[[Any], Any]] = []  # each is given the store's `Reads`
    sync: bool = False  # see this commit and the earlier ones through to the disk itself
    tidy: bool = False  # also spend a moment on folding, checking and giving room back
    now: float = 0.0
    history_limit: int = 0  # bytes
    read_limit: int = 2**62  # bytes, after which the rest of the queries are left out


class Kept(IntEnum):
    """How much of a commit the disk had room for. Each includes those before it."""

    NOTHING = 0
    ENDINGS = 1  # jobs that have ended, without their history; and deleted groups and schedules
    SETTINGS = 2  # those of groups, and the paces of their partitions
    ALL = 3


class Outcome(Struct):
    kept: Kept = Kept.ALL
    error: str = ""  # why not all
    results: list[Any] = []  # of the first queries, and perhaps of all
    commit_seconds: float | None = None  # None unless there was something to sync
    disk_free: int = 0
    history: int = 0  # bytes
    totals: dict[int, Totals] = {}  # that have changed
    batches: set[bytes] = set()  # whose stored counts have changed
    is_folded: bool = False  # so those include this commit
    is_untidy: bool = False  # there is more tidying to do
    history_dropped: int = 0  # jobs that were forgotten before their time
    results_dropped: int = 0
    damage: str = ""  # what has been found, if anything
    lost: int = 0  # jobs, to that


class Contents(Struct):
    """All that a start needs to know."""

    store_id: int = 0  # random
    next_number: int = 0
    is_clean: bool = False
    groups: list[GroupRow] = []
    totals: dict[int, Totals] = {}
    loans: list[Job] = []
    receipts: list[ReceiptRow] = []
    schedules: list[ScheduleRow] = []
    next_expiry: float = math.inf
    disk_free: int = 0
    damage: str = ""
    lost: int = 0
