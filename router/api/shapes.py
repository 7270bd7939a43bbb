"""The fields of each request and each answer."""

import re
from datetime import datetime
from functools import partial
from typing import Any

from router.api.fields import (
    BASE64,
    DOUBLE,
    FLAG,
    HEADERS,
    NUMBER,
    TEXT,
    TOTAL,
    Field,
    Kind,
    count,
    list_of,
    name,
    object_of,
    seconds,
    with_defaults,
)
from router.units import parse_rate
from router.wire.errors import BadValue
from router.wire.headers import parse_header
from router.wire.limits import (
    MAX_BATCH,
    MAX_DELAY,
    MAX_PRIORITY,
    MAX_RETRIES,
    MAX_SECONDS,
    MAX_WAIT,
    MIN_RETRY_TIMEOUT,
)
from router.wire.names import check_label, check_name, check_pattern
from router.wire.policy import MAX_BACKOFF_STEPS, MAX_CONCURRENCY, MAX_PER_PARTITION
from router.wire.vocabulary import JobState

MAX_TAKEN = 256

_DURATION = seconds(0, MAX_DELAY)
_SPACED_OFFSET = re.compile(r"(:[\d.]+) (?=\d)")  # in a query, a + that is not escaped is a space


def _read_delay(name: str, value: Any) -> float | datetime:
    if not (isinstance(value, str) and ":" in value):
        return float(_DURATION.read(name, value))
    text = _SPACED_OFFSET.sub(r"\1+", value.strip().upper())
    if (moment := datetime.fromisoformat(text)).utcoffset() is None:
        raise BadValue(f"the time {moment} has no time zone; end it with Z or an offset")
    return moment


_DELAY = Kind(TEXT.schema, _read_delay, _DURATION.from_text)
_PAIR = Kind({"type": "string", "pattern": "^[^=]+="}, lambda _, text: parse_header(text))
_RATE = Kind(
    {"anyOf": [DOUBLE | {"exclusiveMinimum": 0}, {"type": "string"}]},
    lambda _, value: parse_rate(value) if isinstance(value, str) else value,
)

OPTIONS = (
    Field("delay", _DELAY, "Seconds, a time such as 10min, or a date and time."),
    Field("priority", count(0, MAX_PRIORITY), "Higher ones go first."),
    Field("key", name(partial(check_label, what="key")), "A second job with it is a duplicate."),
    Field("replace", FLAG, "Publish even so, and cancel the job that has the key."),
    Field("partition", name(partial(check_label, what="partition")), "Its jobs run in order."),
)
HEADER = Field("header", list_of(_PAIR, 256), "NAME=VALUE. It may be repeated.")
_PAYLOAD = (
    Field("payload", TEXT, "If it is UTF-8 text."),
    Field("payload_base64", BASE64, "If it is not."),
)
_JOB_OBJECT = with_defaults(
    [
        *_PAYLOAD,
        OPTIONS[0]._replace(
            kind=_DELAY._replace(schema={"anyOf": [_DURATION.schema, TEXT.schema]})
        ),
        *OPTIONS[1:],
        Field("headers", HEADERS, "Text by name."),
    ]
)
NEW_JOB = Kind(
    {"anyOf": [_JOB_OBJECT.schema, TEXT.schema]},
    lambda name, job: _JOB_OBJECT.read(name, {"payload": job} if isinstance(job, str) else job),
)
# Its handler reads the jobs, so as to say which one is wrong.
BATCH = list_of(NEW_JOB._replace(read=lambda _, job: job), MAX_BATCH)
GROUP = (
    Field("pattern", name(check_pattern), "The group's pattern.", is_required=True),
    Field("group", name(partial(check_name, what="group name")), "Its name.", is_required=True),
)
WAIT = Field("wait", seconds(0, MAX_WAIT), "How long to wait. By default it does not.")
TAKE = with_defaults(
    [
        *GROUP,
        Field(
            "retry_timeout",
            seconds(MIN_RETRY_TIMEOUT, MAX_SECONDS),
            "How long each job stays yours, from the take or from its last hold.",
            is_required=True,
        ),
        Field("count", count(1, MAX_TAKEN), "The most jobs to take: 1 by default."),
        WAIT,
    ]
)
RETRY_DELAY = Field("delay", seconds(0, MAX_SECONDS), "How long until it is handed out again.")
REASON = Field("reason", TEXT, "Why it failed. The first 255 bytes are kept.")
PROGRESS = Field("progress", TEXT, "How far it has got. The first 255 bytes are kept.")
_POLICY = (
    Field("retries", count(0, MAX_RETRIES), "How often a job is sent again before it dies."),
    Field("backoff", list_of(seconds(0, MAX_SECONDS), MAX_BACKOFF_STEPS), "The delays of retries."),
    Field("expires", seconds(0.001, MAX_SECONDS), "How long the group lasts without use."),
    Field("keep", _DURATION, "How long a finished job is remembered."),
    Field("rate", _RATE, "The most jobs to hand out: so many a second, or as in 600/min."),
    Field("concurrency", count(1, MAX_CONCURRENCY), "The most jobs in flight."),
    Field("per_partition", count(1, MAX_PER_PARTITION), "The most of one partition in the line."),
    Field("into", TEXT, "The pattern of a group of the same name, which gets its jobs instead."),
)
_OR_DEFAULT = [each._replace(kind=each.kind.or_null()) for each in _POLICY]
POLICY = object_of(_OR_DEFAULT)


def _always(**kinds: Kind) -> list[Field]:
    return [Field(name, kind, name.replace("_", " "), True) for name, kind in kinds.items()]


_ANY_TEXT, _ANY_NUMBER, _IDS = TEXT.or_null(), NUMBER.or_null(), list_of(TEXT, MAX_BATCH)
_JOB = (
    *_always(id=TEXT, queue=TEXT, published_at=NUMBER, headers=HEADERS),
    *_always(attempt=TOTAL.or_null(), priority=TOTAL.or_null(), key=_ANY_TEXT, partition=_ANY_TEXT),
    _PAYLOAD[0]._replace(kind=_ANY_TEXT),
    _PAYLOAD[1],
)
PUBLISHED = object_of(_always(id=TEXT, duplicate=FLAG))
BATCH_PUBLISHED = object_of(_always(accepted=TOTAL, ids=_IDS))
TAKEN = object_of(_always(jobs=list_of(object_of([*_JOB, *_always(lease=TEXT)]), MAX_TAKEN)))
JOB = object_of(
    [
        *_JOB,
        *_always(state=TEXT._replace(schema=TEXT.schema | {"enum": list(JobState)})),
        *_always(pattern=_ANY_TEXT, group=_ANY_TEXT, due_at=_ANY_NUMBER, finished_at=_ANY_NUMBER),
        *_always(reason=_ANY_TEXT, worker=_ANY_TEXT, progress=_ANY_TEXT, has_lost_result=FLAG),
        Field("result", _ANY_TEXT, "If it is UTF-8 text."),
        Field("result_base64", BASE64, "If it is not."),
    ]
)
CANCELLED = object_of(_always(cancelled=FLAG))
GROUP_INFO = object_of(
    [
        *GROUP,
        *_always(waiting=TOTAL, held_back=TOTAL, in_flight=TOTAL, delayed=TOTAL, dead=TOTAL),
        *_always(members=TOTAL, paused=FLAG),
        *_OR_DEFAULT,
    ]
)
ERROR = object_of(
    [
        *_always(code=TEXT, error=TEXT),
        Field("accepted", TOTAL, "Of a batch: how many of its first jobs were accepted."),
        Field("ids", _IDS, "Their ids."),
        Field("cause", TEXT, "With partly_accepted: the code of what stopped the rest."),
        Field("index", TOTAL, "Of a batch with a bad job: that job's place, counted from 0."),
    ]
)
