"""The fields of each request and each answer."""

import re
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from router.api.fields import Field, count, number, object_of, read_seconds, seconds, shaped
from router.units import parse_rate
from router.wire.errors import BadValue
from router.wire.limits import (
    MAX_BUNDLE,
    MAX_DELAY,
    MAX_NUMBER,
    MAX_PRIORITY,
    MAX_RETRIES,
    MAX_SECONDS,
    MAX_TEXT,
    MAX_WAIT,
    MIN_RETRY_TIMEOUT,
)
from router.wire.names import check_batch, check_label, check_name, check_pattern, check_queue
from router.wire.policy import MAX_BACKOFF_STEPS, MAX_CONCURRENCY, MAX_PER_PARTITION
from router.wire.vocabulary import JobState

MAX_TAKEN = 256

_SPACED_OFFSET = re.compile(r"(:[\d.]+) (?=\d)")  # in a query, a + that is not escaped is a space
_NAME: Any = Annotated[str, Meta(min_length=1, max_length=MAX_TEXT)]
_NUMBER, _TOTAL, _DURATION = number(), count(0, 2**63 - 1), number(0, MAX_DELAY)


def _read_moment(text: str) -> float | datetime:
    if ":" not in text:
        return read_seconds(text)
    moment = datetime.fromisoformat(_SPACED_OFFSET.sub(r"\1+", text.strip().upper()))
    if moment.utcoffset() is None:
        raise BadValue(f"the time {moment} has no time zone; end it with Z or an offset")
    return moment


def _label(name: str, help: str) -> Field:
    return Field(name, _NAME, help, partial(check_label, what=name))


def _list(type: Any, most: int) -> Any:
    return Annotated[list[type], Meta(max_length=most)]


def _always(**types: Any) -> list[Field]:
    return [Field(name, type, is_required=True) for name, type in types.items()]


OPTIONS = (
    Field(
        "delay", _DURATION | str, "Seconds, a time such as 10min, or a date and time.", _read_moment
    ),
    Field("priority", count(0, MAX_PRIORITY), "Higher ones go first."),
    _label("key", "A second job with it is a duplicate."),
    Field("replace", bool, "Publish even so, and stop the job that has the key."),
    _label("partition", "Its jobs run in order."),
    Field("expires", _DURATION | str, "As delay. After that, it is not handed out.", _read_moment),
    Field("batch", _NAME, "The name of a batch, which counts it.", check_batch),
    Field("after", _NAME, "It waits until no job of this batch is unfinished.", check_batch),
)
HEADER = Field(
    "header",
    _list(Annotated[str, Meta(extra_json_schema={"pattern": "^[^=]+="})], 256),
    "NAME=VALUE. It may be repeated.",
)
_PAYLOAD = Field("payload", str, "If it is UTF-8 text."), Field("payload_base64", bytes, "If not.")
NEW_JOB = *_PAYLOAD, *OPTIONS, Field("headers", dict[str, str], "Text by name.")
# Its handler reads the jobs, so as to say which one is wrong.
MANY_JOBS = Field(
    "the body",
    _list(shaped({"anyOf": [object_of(*NEW_JOB, nullable=True), {"type": "string"}]}), MAX_BUNDLE),
)
GROUP = (
    Field("pattern", _NAME, "The group's pattern.", check_pattern, is_required=True),
    Field("group", _NAME, "Its name.", partial(check_name, what="group name"), is_required=True),
)
WAIT = seconds("wait", 0, MAX_WAIT, "How long to wait. By default it does not.")
RUNNING = Field("running", bool, "Also stop what is in flight.")
BATCH = Field("batch", _NAME, "The batch's name.", is_required=True)
CURSOR = Field("cursor", count(0, MAX_NUMBER), "As the last page gave it.")
PURGE = (
    *GROUP,
    Field("queue", _NAME, "Only its jobs.", check_queue),
    _label("partition", "Only its jobs."),
)
_LEASE_HELP = "How long each job stays yours, from the take or from its last hold."
TAKE = (
    *GROUP,
    seconds("retry_timeout", MIN_RETRY_TIMEOUT, MAX_SECONDS, _LEASE_HELP)._replace(
        is_required=True
    ),
    Field("count", count(1, MAX_TAKEN), "The most jobs to take: 1 by default."),
    WAIT,
)
RETRY_DELAY = seconds("delay", 0, MAX_SECONDS, "How long until it is handed out again.")
REASON = Field("reason", str, "Why it failed. The first 255 bytes are kept.")
PROGRESS = Field("progress", str, "How far it has got. The first 255 bytes are kept.")
_STEPS = _list(number(0, MAX_SECONDS), MAX_BACKOFF_STEPS)
POLICY = (
    Field("retries", count(0, MAX_RETRIES), "How often a job is sent again before it dies."),
    Field("backoff", _STEPS, "The delays of retries.", read_seconds),
    seconds("expires", 0.001, MAX_SECONDS, "How long the group lasts without use."),
    seconds("keep", 0, MAX_DELAY, "How long a finished job is remembered."),
    Field(
        "rate", _NUMBER | str, "The most jobs to hand out: a second, or as in 600/min.", parse_rate
    ),
    Field("concurrency", count(1, MAX_CONCURRENCY), "The most jobs in flight."),
    Field("per_partition", count(1, MAX_PER_PARTITION), "The most of one partition in the line."),
    Field("into", str, "The pattern of a group of the same name, which gets its jobs instead."),
    Field("partition_rate", _NUMBER | str, "As rate, for each partition on its own.", parse_rate),
    Field("keep_payloads", bool, "Whether a finished job's payload is remembered."),
)

_TEXT, _TIME, _IDS = str | None, _NUMBER | None, _list(str, MAX_BUNDLE)
_JOB = (
    *_always(id=str, queue=str, published_at=_NUMBER, headers=dict[str, str]),
    *_always(attempt=_TOTAL | None, priority=_TOTAL | None, key=_TEXT, partition=_TEXT),
    *_PAYLOAD,
)
PUBLISHED = object_of(*_always(id=str, duplicate=bool))
ALL_PUBLISHED = object_of(*_always(accepted=_TOTAL, ids=_IDS))
_TAKEN = shaped(object_of(*_JOB, *_always(lease=str), nullable=True))
TAKEN = object_of(*_always(jobs=_list(_TAKEN, MAX_TAKEN)))
_FAILURE = object_of(
    *_always(attempt=_TOTAL, at=_NUMBER, worker=_TEXT, reason=_TEXT, traceback=_TEXT)
)
JOB = object_of(
    *_JOB,
    *_always(state=shaped({"type": "string", "enum": list(JobState)})),
    *_always(pattern=_TEXT, group=_TEXT, due_at=_TIME, finished_at=_TIME),
    *_always(reason=_TEXT, worker=_TEXT, progress=_TEXT, has_lost_result=bool),
    *_always(started_at=_TIME, expires_at=_TIME, batch=_TEXT, after=_TEXT),
    *_always(failures=list[shaped(_FAILURE)] | None),  # type: ignore[misc]
    Field("result", str, "If it is UTF-8 text."),
    Field("result_base64", bytes, "If not."),
    nullable=True,
)
CANCELLED = object_of(*_always(cancelled=bool))
RETRIED, PURGED = object_of(*_always(id=str)), object_of(*_always(purged=_TOTAL))
BATCH_INFO = object_of(
    *_always(name=str, unfinished=_TOTAL, done=_TOTAL, dead=_TOTAL, cancelled=_TOTAL)
)
BATCH_JOBS = object_of(*_always(jobs=list[shaped(JOB)], cursor=_TOTAL | None, total=_TOTAL | None))  # type: ignore[misc]
GROUP_INFO = object_of(
    *GROUP,
    *_always(waiting=_TOTAL, held_back=_TOTAL, in_flight=_TOTAL, delayed=_TOTAL, dead=_TOTAL),
    *_always(members=_TOTAL, paused=bool),
    *POLICY,
    nullable=True,
)
ERROR = object_of(
    *_always(code=str, error=str),
    Field("accepted", _TOTAL, "Of many jobs: how many of the first were accepted."),
    Field("ids", _IDS, "Their ids."),
    Field("cause", str, "With partly_accepted: the code of what stopped the rest."),
    Field("index", _TOTAL, "If one of many jobs is bad: its place, counted from 0."),
)
