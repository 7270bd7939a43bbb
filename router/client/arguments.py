"""Checking what a caller passes, before anything is sent."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from enum import Enum
from functools import lru_cache
from types import EllipsisType
from typing import Any, TypeAlias, TypedDict, TypeVar

from router.units import parse_rate
from router.wire.headers import pack_headers
from router.wire.ids import ID_TEXT, RouterId
from router.wire.limits import MAX_DELAY, MAX_SECONDS, check_payload, check_range
from router.wire.names import check_batch, check_job_id, check_label, check_name
from router.wire.options import JobOptions
from router.wire.policy import Changes, Policy, check_changes

Payload: TypeAlias = bytes | bytearray | memoryview | str
Address: TypeAlias = RouterId | str
File: TypeAlias = str | os.PathLike[str]
Headers: TypeAlias = Mapping[str, str] | None
Duration: TypeAlias = float | timedelta  # a number is seconds
Moment: TypeAlias = Duration | datetime  # from now, or else a time with a time zone
Timeout: TypeAlias = Duration | EllipsisType | None  # `...` is the timeout given to `connect`


class Default(Enum):
    DEFAULT = "DEFAULT"

    def __repr__(self) -> str:
        return "router.DEFAULT"


DEFAULT = Default.DEFAULT  # as a value of a group's policy, it puts that back to its default

T = TypeVar("T")
Setting: TypeAlias = T | Default | None  # None leaves it as it is


class PolicyOptions(TypedDict, total=False):
    retries: Setting[int]
    backoff: Setting[Sequence[Duration] | Duration]
    expires: Setting[Duration]
    keep: Setting[Duration]
    rate: Setting[str | float]
    concurrency: Setting[int]
    per_partition: Setting[int]
    into: Setting[str]
    partition_rate: Setting[str | float]
    keep_payloads: Setting[bool]


class PublishOptions(TypedDict, total=False):
    """What `publish` takes beside its queue and its payload."""

    timeout: Timeout
    delay: Moment
    priority: int
    headers: Headers
    key: str | None
    replace: bool | str
    partition: str | None
    follow_up: bool
    expires: Moment | None
    batch: str | None
    after: str | None


def seconds(timeout: Duration | None, what: str = "the timeout") -> float:
    """A limit on waiting, where None is for ever."""
    return math.inf if timeout is None else to_seconds(what, timeout, math.inf)


def to_seconds(what: str, duration: Duration, most: float) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    check_range(what, value, 0, most, " s")
    return value


def to_delay(delay: Moment, most: float, what: str = "the delay") -> float:
    """Seconds from now."""
    if isinstance(delay, datetime):
        delay = max(0.0, round(_timestamp(delay) - time.time(), 3))
    return to_seconds(what, delay, most)


def to_job_options(
    has_headers: bool,
    key: str | None = None,
    replace: bool | str | None = None,
    partition: str | None = None,
    delay: Moment | None = None,
    priority: int | None = None,
    expires: Moment | None = None,
    batch: str | None = None,
    after: str | None = None,
) -> JobOptions:
    options = JobOptions(
        has_headers,
        priority or 0,
        *(_to_times("the delay", delay) if delay else (0.0, 0.0)),
        b"" if partition is None else check_label(partition, "partition"),
        b"" if key is None else check_label(key, "key"),
        bool(replace),
        check_job_id(replace) if isinstance(replace, str) else 0,
        *((0.0, 0.0) if expires is None else _to_times("expires", expires)),
        b"" if batch is None else check_batch(batch),
        b"" if after is None else check_batch(after),
    )
    if expires is not None and not (options.expires or options.expires_at):
        raise ValueError("expires is 0, so the job could never run; for no limit, give None")
    options.check_combination()
    return options


def _to_times(what: str, moment: Moment) -> tuple[float, float]:
    """Seconds from now, or else since 1970."""
    after = to_delay(moment, MAX_DELAY, what)
    return (0.0, max(1.0, _timestamp(moment))) if isinstance(moment, datetime) else (after, 0.0)


def to_policy(**given: Any) -> Changes:
    if unknown := given.keys() - Policy._fields:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    readers: dict[str, Callable[[Any], object]] = {
        "backoff": _read_backoff,
        "expires": lambda value: to_seconds("expires", value, MAX_SECONDS),
        "keep": lambda value: to_seconds("keep", value, MAX_DELAY),
        "rate": _read_rate,
        "partition_rate": _read_rate,
    }
    return check_changes(
        {
            name: None if value is DEFAULT else readers[name](value) if name in readers else value
            for name, value in given.items()
            if value is not None
        }
    )


def _read_rate(rate: str | float) -> float:
    return parse_rate(rate) if isinstance(rate, str) else rate


def _read_backoff(backoff: Sequence[Duration] | Duration) -> tuple[float, ...]:
    if not (steps := backoff if isinstance(backoff, Sequence) else [backoff]):
        raise ValueError("the backoff is empty; give [0] for retries at once")
    return tuple(to_seconds("a step of the backoff", step, MAX_SECONDS) for step in steps)


def _timestamp(moment: datetime) -> float:
    if moment.utcoffset() is None:
        raise ValueError(f"the time {moment} has no time zone; give it one, such as datetime.UTC")
    return moment.timestamp()


def to_bytes(payload: Payload, limit: int, what: str = "payload") -> bytes:
    if type(payload) is not bytes:
        if not isinstance(payload, Payload):
            raise TypeError(f"a {what} must be bytes or str, not {type(payload).__name__}")
        payload = payload.encode() if isinstance(payload, str) else bytes(payload)
    if len(payload) > limit:
        check_payload(len(payload), limit)
    return payload


def to_message(payload: Payload, headers: Headers, limit: int) -> bytes:
    return pack_headers(headers) + to_bytes(payload, limit) if headers else to_bytes(payload, limit)


def to_address(to: Address) -> bytes:
    """The wire form of a name, an id, or an id's text."""
    if isinstance(to, RouterId):
        return str(to).encode()
    return _read_address(to) if isinstance(to, str) else check_name(to)


@lru_cache(maxsize=256)
def _read_address(to: str) -> bytes:
    return str(RouterId.parse(to)).encode() if ID_TEXT.fullmatch(to.strip()) else check_name(to)
