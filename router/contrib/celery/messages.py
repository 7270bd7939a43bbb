"""A kombu message as a job: one line of JSON, and then its body untouched."""

import time
from datetime import UTC, datetime
from typing import Any

import kombu
from amqp import Message as AmqpMessage
from kombu.serialization import prepare_accept_content
from kombu.utils.json import dumps, loads

import router
from router import describe_error
from router.contrib import keys
from router.contrib.names import MAX_DELAY

HELD = "slotrouter_job"  # the property through which a pool's process knows its task's job
SUCCESSOR_OF = "slotrouter_heir_of"  # on a replacement: the key and the partition that it takes
STOPPED = "its worker stopped while it ran"


def encode(message: dict[str, Any], exchange: str, routing_key: str) -> bytes:
    facts = {name: value for name, value in message.items() if name != "body"}
    facts["delivery_info"] = {"exchange": exchange, "routing_key": routing_key}
    body = message["body"]
    try:
        line: bytes = dumps(facts).encode()
    except TypeError:  # kombu makes a property of any keyword, and AMQP ignores those it lacks
        known = {name for name, _ in AmqpMessage.PROPERTIES}
        facts["properties"] = {k: v for k, v in facts["properties"].items() if k in known}
        line = dumps(facts).encode()
    return b"\n".join((line, body.encode() if isinstance(body, str) else body))


def request_of(payload: bytes, accept: list[str]) -> dict[str, Any]:
    """A task as its worker would see it, without its arguments."""
    line, _, body = (read_report(payload)[1] if is_report(payload) else payload).partition(b"\n")
    facts = loads(line)
    message = kombu.Message(body=body, accept=prepare_accept_content(accept), **facts)
    embedded = message.payload[2] if isinstance(message.payload, list | tuple) else {}
    return {**facts["properties"], **facts["headers"], **embedded}


def report(why: str, traceback: str, payload: bytes) -> bytes:
    """A task that was acked when it started has no job left to die when it fails.

    So it is published again with its reason in front, and the worker that gets this rejects it.
    """
    line: bytes = dumps(
        f"{why[:255]}\0{traceback[-8_192:]}".encode(errors="replace").decode()
    ).encode()
    return b"\n".join((line, payload))


def is_report(payload: bytes) -> bool:
    return payload.startswith(b'"')


def read_report(payload: bytes) -> tuple[str, bytes]:
    """The reason, with a NUL and the traceback after it; and the task."""
    line, _, task = payload.partition(b"\n")
    return loads(line), task


def unreported_failure(job: router.JobInfo) -> str | None:
    """The reason in a report that has yet to die. One that has it as its own was requeued since."""
    if not (job.payload and is_report(job.payload)):
        return None
    why, _ = read_report(job.payload)
    return None if job.reason and why.startswith(job.reason) else why.partition("\0")[0]


def delay_of(message: dict[str, Any]) -> float:
    """Until a task's ETA. The worker waits out whatever is left, as it would with any broker."""
    return min(max(0, _time(message["headers"], "eta") - time.time()), MAX_DELAY)


def expiry_of(message: dict[str, Any]) -> datetime | None:
    """Past the longest that the router allows, the worker still checks it."""
    at = _time(message["headers"], "expires")
    return datetime.fromtimestamp(at, UTC) if 0 < at < time.time() + MAX_DELAY else None


def is_task(headers: dict[str, Any]) -> bool:
    return "task" in headers


def is_event(message: dict[str, Any]) -> bool:
    """Whether it is an event, or a worker's reply to a control command."""
    headers, is_transient = message["headers"], message["properties"].get("delivery_mode") == 1
    return is_transient and not is_task(headers) and ("hostname" in headers or "ticket" in headers)


def _time(headers: dict[str, Any], name: str) -> float:
    if not (is_task(headers) and headers.get(name)):
        return 0
    moment = datetime.fromisoformat(headers[name])
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()  # as the worker reads it


class Message(kombu.Message):  # type: ignore[misc]
    """Raises ValueError, KeyError or TypeError for a job that kombu did not publish."""

    def __init__(self, job: router.Job, channel: object, tag: int, queue: str) -> None:
        line, _, body = job.payload.partition(b"\n")
        facts = loads(line)
        facts["delivery_info"]["redelivered"] = job.attempt > 1
        if is_task(facts["headers"]):
            held = {
                name: getattr(job, name) for name in ("id", "handle", "queue", "key", "partition")
            }
            facts["properties"][HELD] = held | {"first_task_id": job.headers.get(keys.TASK_ID, "")}
        super().__init__(body=body, channel=channel, delivery_tag=tag, **facts)
        self.routing_key: str = facts["delivery_info"]["routing_key"]
        self.job, self.queue = job, queue
        self.request: Any = None  # Celery's, once a worker has received it as a task
        self.acked_after: list[Any] = []  # each RetryPolicy by which the loop publishes for it
        self.acks_early = self.is_running = False  # the second is kept only under a rate
        self.dropped: str | None = None  # why it will never start
        self.failure: str | None = None
        self.traceback, self.is_for_a_thread = "", False
        if self.errors and is_task(self.headers):
            self.failure = describe_error(self.errors[0][1])

    def decode(self) -> Any:
        """Celery acks a task that it cannot read."""
        try:
            return super().decode()
        except Exception as error:
            self.failure = describe_error(error) if is_task(self.headers) else None
            raise

    def settle(self) -> None:
        """After Celery's Ack, which says only that it is not to be sent again."""
        if self.dropped:
            self.job.cancel(self.dropped)
        elif self.acks_early or not self.failure:
            keys.ack(self.job)
        elif self.failure == STOPPED:  # the gevent pool ends a task as if it had returned
            self.job.nack(reason=STOPPED)
        else:
            self.job.reject(self.failure, traceback=self.traceback)

    def has_started(self) -> bool:
        return bool(self.request and self.request.time_start)

    def has_expired(self, queue_ttl: float | None) -> bool:
        """An expired task is delivered all the same, so that its worker records it as revoked."""
        own = None if is_task(self.headers) else self.properties.get("expiration")
        ttls = queue_ttl, None if own is None else float(own) / 1000
        age = time.time() - max(self.job.published_at, _time(self.headers, "eta"))
        return any(ttl is not None and age > ttl for ttl in ttls)
