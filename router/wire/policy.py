"""A group's policy: how it retries, what it remembers, how fast it goes, and whether it expires."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from msgspec import MsgspecError, msgpack

from router.wire.errors import BadValue, Malformed
from router.wire.limits import MAX_DELAY, MAX_RETRIES, MAX_SECONDS, check_count, check_range
from router.wire.names import check_pattern

DEFAULT_BACKOFF = (1.0, 10.0, 60.0)
MAX_BACKOFF_STEPS = 32
MAX_CONCURRENCY = 262_144
MAX_PER_PARTITION = 1_000
MAX_RATE = 1_000_000

Changes = Mapping[str, Any]  # new values by name, where None puts one back to its default


class Policy(NamedTuple):
    """Times are in seconds. The default for `retries` is the server's own."""

    retries: int
    backoff: tuple[float, ...] = DEFAULT_BACKOFF  # before each retry; the last one repeats
    expires: float | None = None  # the time without a member after which the group is deleted
    keep: float = 86_400.0  # for which it remembers a job that is done or cancelled
    rate: float | None = None  # jobs a second
    concurrency: int | None = None
    per_partition: int = 1
    into: str | None = None  # the pattern of a group of the same name, which gets its jobs instead
    partition_rate: float | None = None
    keep_payloads: bool = False

    def changed(self, changes: Changes) -> Self:
        return self._replace(**changes)

    def delay_after(self, attempt: int) -> float:
        return self.backoff[min(attempt, len(self.backoff)) - 1]


def merge(stored: Changes, changes: Changes) -> Changes:
    return {name: value for name, value in {**stored, **changes}.items() if value is not None}


def pack_changes(changes: Changes) -> bytes:
    return msgpack.encode(changes) if changes else b""


def unpack_changes(packed: bytes | memoryview) -> Changes:
    try:
        changes = msgpack.decode(packed, type=dict[str, Any]) if packed else {}
    except (MsgspecError, ValueError, RecursionError):
        raise Malformed("a policy is not a map in MessagePack") from None
    return {name: tuple(it) if isinstance(it, list) else it for name, it in changes.items()}


def check_changes(changes: Changes) -> Changes:
    """Raises BadValue, or TypeError."""
    for name, value in changes.items():
        if name not in Policy._fields:
            raise BadValue(f"a policy has no value {name!r:.60}")
        if value is not None:
            _check(name, value)
    return changes


def _check(name: str, value: Any) -> None:
    if name == "retries":
        check_count("the number of retries", value, 0, MAX_RETRIES)
    elif name == "backoff":
        check_count("the number of steps in the backoff", len(value), 1, MAX_BACKOFF_STEPS)
        for seconds in value:
            check_range("a step of the backoff", seconds, 0, MAX_SECONDS, " s")
    elif name == "expires":
        check_range(name, value, 0.001, MAX_SECONDS, " s")
    elif name == "keep":
        check_range(name, value, 0, MAX_DELAY, " s")
    elif name == "into":
        if not isinstance(value, str):
            raise TypeError(f"into must be a str, not {type(value).__name__}")
        check_pattern(value)
    elif name == "keep_payloads":
        if not isinstance(value, bool):
            raise TypeError(f"keep_payloads must be True or False, not {value!r:.60}")
    elif name in ("rate", "partition_rate"):
        check_range("the rate", value, 0, MAX_RATE, " a second")
        if value * MAX_DELAY < 1:
            raise BadValue("the rate is under one a year; to hand out nothing, pause the group")
    else:
        check_count(name, value, 1, MAX_CONCURRENCY if name == "concurrency" else MAX_PER_PARTITION)
