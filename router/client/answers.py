"""Reading the answers to questions about the server."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from router.wire import frames
from router.wire.headers import read_headers, unpack_message
from router.wire.ids import RouterId


class Peer(NamedTuple):
    """A connected client: its id, its name or None, and whether that name is shared.

    `host` and `pid` are what it says of itself, or None.
    """

    id: RouterId
    name: str | None
    shared: bool
    host: str | None = None
    pid: int | None = None
    account: str | None = None


class GroupInfo(NamedTuple):
    """A group's counts of jobs, and its policy with the server's defaults filled in."""

    pattern: str
    group: str
    waiting: int
    in_flight: int
    delayed: int
    dead: int
    members: int
    paused: bool
    retries: int
    backoff: list[float]
    expires: float | None
    keep: float
    rate: float | None  # jobs a second
    concurrency: int | None
    per_partition: int
    held_back: int  # by one of those three limits. They are not counted in `waiting`
    into: str | None
    partition_rate: float | None
    keep_payloads: bool


class Failure(NamedTuple):
    """An attempt that has failed. `at` is in seconds since 1970."""

    attempt: int
    at: float
    worker: str | None
    reason: str | None
    traceback: str | None


class BatchInfo(NamedTuple):
    """How many of a batch's jobs are in each state. Purged and deleted ones count as cancelled."""

    name: str
    unfinished: int
    done: int
    dead: int
    cancelled: int


class JobInfo(NamedTuple):
    """What one group knows of a job. Its times are in seconds since 1970."""

    id: str
    queue: str
    attempt: int  # that it has now, had last, or will have next
    priority: int
    payload: bytes | None  # once it is done or cancelled, this and the headers need keep_payloads
    headers: dict[str, str]
    published_at: float
    due_at: float | None  # if it was delayed
    pattern: str
    group: str
    state: str  # waiting, delayed, in_flight, done, dead or cancelled
    key: str | None
    partition: str | None
    finished_at: float | None
    reason: str | None  # of its last failure, or why it was cancelled
    worker: str | None
    progress: str | None
    result: bytes | None
    started_at: float | None  # its last attempt
    expires_at: float | None
    batch: str | None
    after: str | None
    failures: list[Failure] | None  # its last five, oldest first. A list of jobs leaves them out


class ScheduleInfo(NamedTuple):
    """`problem` says why its latest time has had no job yet, if that is so.

    An account that may not read its queue is shown no priority, partition, headers or payload.
    """

    queue: str
    name: str
    cron: str | None
    every: float | None
    timezone: str
    last_at: float | None
    next_at: float
    problem: str | None
    priority: int | None
    partition: str | None
    replace: bool
    headers: dict[str, str]
    payload: bytes | None
    expires: float | None


class DeadLetterInfo(NamedTuple):
    """A copy of a dead letter, which stays where it is. `number` rises with each death.

    Its times are in seconds since 1970, as `time.time()` gives them.
    """

    number: int
    queue: str
    pattern: str
    group: str | None
    attempt: int
    reason: str
    payload: bytes
    id: str
    headers: dict[str, str]
    published_at: float
    died_at: float


class Swept(NamedTuple):
    """One step through the dead letters."""

    done: int
    following: int
    end: int
    homeless: int
    is_full: bool
    letters: list[DeadLetterInfo]

    @property
    def is_last(self) -> bool:
        return self.following >= self.end


def read_peers(_: int, detail: bytes) -> list[Peer]:
    rows = json.loads(detail)
    return [Peer(RouterId.parse(row["id"]), *map(row.get, Peer._fields[1:])) for row in rows]


def read_groups(_: int, detail: bytes) -> list[GroupInfo]:
    return [GroupInfo._make(row[name] for name in GroupInfo._fields) for row in json.loads(detail)]


def read_job(facts: dict[str, Any]) -> JobInfo:
    if facts["failures"]:
        facts["failures"] = [Failure(**each) for each in facts["failures"]]
    return JobInfo._make(facts[name] for name in JobInfo._fields)


def read_swept(count: int, detail: bytes) -> Swept:
    following, end, homeless, is_full = frames.SWEPT.unpack(next(_bodies(detail)))
    bodies = _bodies(detail[frames.SWEPT.head_size :])
    letters = [read_dead_letter(*frames.DEAD_LETTER.unpack(body)[1:]) for body in bodies]
    return Swept(count, following, end, homeless, bool(is_full), letters)


def read_dead_letter(
    number: int,
    attempt: int,
    _: int,
    id: bytes,
    published_at: int,
    died_at: int,
    has_headers: int,
    *rest: Any,
) -> DeadLetterInfo:
    """Read the fields of a DeadLetter frame that follow its subscriber."""
    queue, pattern, group, reason = (text.decode(errors="replace") for text in rest[:4])
    headers, payload = unpack_message(rest[4], bool(has_headers))
    facts = id.hex(), read_headers(headers), published_at / 1e6, died_at / 1e6
    return DeadLetterInfo(number, queue, pattern, group or None, attempt, reason, payload, *facts)


def _bodies(listing: bytes) -> Iterator[memoryview]:
    rest = memoryview(listing)
    while rest:
        end = 4 + int.from_bytes(rest[:4])
        yield rest[4:end]
        rest = rest[end:]
