"""Those who take messages, and what each of them holds."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import islice, takewhile
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, structs

from router.core.queues.messages import Envelope
from router.core.trim import trim
from router.store.records import SUSPECT, Job
from router.wire.bundles import fitting
from router.wire.limits import MAX_WINDOW_BYTES

HUNG_SECONDS = 60  # of silence from a client that holds a job

_SIZE = attrgetter("size")


class Rights(Protocol):
    """What a client's account allows."""

    name: str
    is_admin: bool

    def may_write(self, queue: bytes) -> bool: ...

    def may_use(self, pattern: bytes, group: bytes) -> bool: ...


class Program(Protocol):
    """The program that a consumer belongs to."""

    client_id: bytes  # the same when it comes back after a break
    bytes_in: int  # rises whenever it is heard from
    label: bytes  # its name, or else its host and process
    was_kicked: bool  # before that break, so it can reclaim nothing

    @property
    def account(self) -> Rights: ...

    @property
    def id(self) -> object:
        """Its address, for an operator."""


class Run(NamedTuple):
    """Consecutive messages of a subscription that is not stored, which are handed out together."""

    first: int  # the first one's number
    attempt: int
    envelope: Envelope
    lengths: tuple[int, ...]
    payloads: bytes | memoryview  # end to end. Unless it is large, it is good only during `take`
    source: Any  # where its subscription keeps them


class Receiver:
    """Whatever takes messages. As it is, it takes none."""

    __slots__ = ("client", "tag")

    def __init__(self, client: Program, tag: int) -> None:
        """`tag` tells it from its client's other consumers, and is the same when it comes back."""
        self.client, self.tag = client, tag

    def room(self) -> int:
        """The bytes of messages that it can take now. A single message may be larger.

        With 0 it is passed over, until it asks its subscription to `offer` or `serve` it again.
        """
        return 0

    def take(self, run: Run) -> bool:
        """Return False if it cannot take these now."""
        return False

    def take_jobs(self, jobs: Sequence[Job]) -> int:
        """Return how many of the first it has taken. They may change once this has returned."""
        return 0

    def stop_job(self, number: int, is_cancelled: bool) -> None:
        """A job that it holds is no longer wanted. Unless it `is_cancelled`, it may finish."""

    def dismiss(self) -> None:
        """Its group has been deleted."""


class Ending(Enum):
    """How a member leaves."""

    CLEAN = auto()
    BROKEN = auto()  # its client went without a word
    REPLACED = auto()  # its client has connected again, and may reclaim what it held


class Lease(Struct, gc=False):
    """That a member holds a job until a deadline. A run of plain messages shares one."""

    job: Job
    deadline: float
    size: int  # of its message, which counts towards the member's window
    weight: int = 0  # towards the server's limit
    since: float = 0.0
    is_reclaimed: bool = False
    progress: bytes = b""

    @property
    def is_suspect(self) -> bool:
        """A job that was reclaimed is no suspect: its worker is alive."""
        return self.job.state == SUSPECT and not self.is_reclaimed


class Member:
    """Its window starts at 0, so that no job can overtake the news that it has joined."""

    __slots__ = (
        "client",
        "consumer",
        "heard",
        "id",
        "retry_timeout",
        "suspect",
        "timed_out",
        "unacked",
        "unacked_bytes",
        "window",
    )

    def __init__(self, id: int, consumer: Receiver, retry_timeout: float) -> None:
        self.id, self.consumer, self.client = id, consumer, consumer.client
        self.retry_timeout = retry_timeout
        self.window = 0
        self.unacked: dict[int, Lease] = {}  # by number, earliest deadline first
        self.unacked_bytes = 0
        self.suspect = -1  # the number of the last that it was given
        # Each is a time, with the bytes that its client had sent by then. Settling a
        # message clears both.
        self.heard: tuple[float, int] | None = None  # the last tick that found new bytes
        self.timed_out: tuple[float, int] | None = None  # when it last let a message time out

    def remove(self, number: int) -> Lease:
        lease = self.unacked.pop(number)
        self.unacked_bytes -= lease.size
        self.heard = self.timed_out = None
        if not self.unacked:
            self.unacked.clear()  # which frees its table
        return lease

    def remove_all(self, numbers: Sequence[int]) -> None:
        """At least one. This is much quicker than one by one."""
        self.unacked_bytes -= sum(map(_SIZE, map(self.unacked.pop, numbers[1:])))
        self.remove(numbers[0])
        trim(self.unacked)

    def room_for(self, jobs: Sequence[Job]) -> int:
        """How many of the first fit into its window's bytes. One always does, if it holds none."""
        sizes, room = [len(job.message) for job in jobs], MAX_WINDOW_BYTES - self.unacked_bytes
        count = fitting(sizes, room, 0) or int(not self.unacked_bytes)
        return count if count < len(jobs) else self.window - len(self.unacked)

    def is_silent(self) -> bool:
        """Whether it has let a job time out, and has not been heard from since."""
        return self.timed_out is not None and self.timed_out[1] == self.client.bytes_in

    def hold(self, numbers: range, now: float) -> None:
        unacked, deadline = self.unacked, now + self.retry_timeout
        for number in numbers:
            if lease := unacked.pop(number, None):
                unacked[number] = structs.replace(lease, deadline=deadline)

    def overdue(self, now: float, most: int) -> list[int]:
        late = takewhile(lambda item: item[1].deadline <= now, self.unacked.items())
        return [number for number, _ in islice(late, most)]

    def has_suspect(self) -> bool:
        return self.suspect in self.unacked and self.unacked[self.suspect].is_suspect

    def tick(self, now: float) -> None:
        """To be called while it holds messages."""
        trim(self.unacked)
        if not self.heard or self.heard[1] != self.client.bytes_in:
            self.heard = now, self.client.bytes_in

    def hung_for(self, now: float) -> float | None:
        """If it is hung, the seconds since it was last seen at work. A long job is not hung."""
        if self.timed_out:
            return now - self.timed_out[0] + self.retry_timeout
        silence = now - self.heard[0] if self.heard else 0
        return silence if silence >= HUNG_SECONDS else None

    def note_timeout(self, now: float) -> None:
        self.timed_out = now, self.client.bytes_in
