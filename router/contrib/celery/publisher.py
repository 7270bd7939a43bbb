"""One connection's publishes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import EncodeError

import router
from router.contrib import keys
from router.contrib.celery import messages, sending
from router.contrib.celery.background import EventPublisher, RetryPolicy
from router.contrib.celery.topology import Topology
from router.contrib.celery.worker import Parent, held_for, is_in_loop, is_in_task, parent_of
from router.contrib.follow_ups import AS_FOLLOW_UP, persist
from router.contrib.keys import Naming
from router.contrib.names import MAX_PRIORITY, priority

LETTER_BYTES = 60_000  # of a message that is too large. Every server takes that much
LETTER_SECONDS = 0.5


class Unsendable(EncodeError, ValueError):  # type: ignore[misc]
    """Celery records an EncodeError as the task's failure, and does not try the publish again."""


class Publisher:
    def __init__(self, topology: Topology, retrying: RetryPolicy) -> None:
        self._topology, self._client, self._retrying = topology, topology.client, retrying
        self._events = EventPublisher(topology.client)

    def publish(self, message: dict[str, Any], exchange: str, key: str, mandatory: bool) -> None:
        """AMQP drops what no queue takes. That suits an event or a result, but a task raises."""
        names = self._topology.names
        queue, payload = names.destination(exchange, key), messages.encode(message, exchange, key)
        if messages.is_event(message):
            return self._events.publish(queue, payload)

        is_follow_up, headers = is_in_task() or is_in_loop(), message["headers"]
        send = self._sender(message, queue, payload, AS_FOLLOW_UP if is_follow_up else {})

        def publish() -> None:
            if not send(optional=True) and (mandatory or messages.is_task(headers)):
                self._topology.declare_again(queue)
                send(optional=False)

        for held in held_for(headers):
            held.acked_after.append(self._retrying)
        follow_up = partial(self._follow_up, publish, headers, payload)
        return self._retrying.run(follow_up if is_follow_up else publish)

    def report_failure(self, message: messages.Message, why: str) -> None:
        """It goes ahead of the backlog, and only to the queue that the task was taken from."""
        job, queue = message.job, self._topology.names.own_binding(message.queue).pattern
        payload = messages.report(why, message.traceback, job.payload)
        task = queue, payload, job.key, job.id, job.headers
        terms = {"priority": MAX_PRIORITY, **AS_FOLLOW_UP}
        self._retrying.later(partial(keys.publish_successor, self._client, *task, **terms))

    def settle_report(self, job: router.Job, group: str) -> None:
        """Make a dead letter of it. If that has been requeued, make a task of it again."""

        def settle() -> None:
            if not (found := self._client.job(job.id, group=group)):
                return job.ack()
            report, task = messages.read_report(job.payload)
            if why := messages.unreported_failure(found):
                return job.reject(why, traceback=report.partition("\0")[2])
            return job.release(payload=task)

        self._retrying.later(settle)

    def finish(self) -> None:
        self._events.finish()
        self._retrying.finish()

    def _sender(
        self, message: dict[str, Any], queue: str, payload: bytes, terms: dict[str, Any]
    ) -> Callable[..., object]:
        """A call that takes `optional`, and gives something false if no queue takes the message."""
        client, headers, properties = self._client, message["headers"], message["properties"]
        task_id = str(headers.get("id"))
        parent = parent_of(task_id, queue) if messages.is_task(headers) else None
        publish: Callable[..., object] = partial(client.publish, queue, payload)
        if named := Naming.read(task_id, properties):
            named, dropped = named.after(parent.key if parent else None), sending.dropped.get([])
            publish = partial(named.publish, client, queue, payload, lambda *it: dropped.append(it))

        # Only a worker can tell whoever waits for a task that it has expired.
        is_awaited = sending.stores_results.get(True) and not headers.get("ignore_result")

        def send(optional: bool) -> object:
            delay, rank = messages.delay_of(message), priority(properties["priority"])
            options = {"optional": optional, "delay": delay, "priority": rank, **terms}
            if parent and parent.is_retried_as(headers) and (why := self._why_stopped(parent)):
                parent.request.slotrouter_stopped = why
                return True
            if not (parent and parent.goes_on_as(headers, properties)):
                return publish(
                    **options, expires=None if is_awaited else messages.expiry_of(message)
                )
            tag = {keys.TASK_ID: parent.first_task_id}
            if not parent.acks_late:  # so its job is done already
                return keys.publish_successor(
                    client, queue, payload, parent.key, parent.id, tag, **options
                )
            client.release(parent.handle, payload, delay=delay, headers=tag, timeout=None)
            return True

        return send

    def _why_stopped(self, parent: Parent) -> str:
        """A pool's process is not told, so it asks. One that was acked early has only its key."""
        if parent.acks_late:
            job = self._client.job(parent.id)
            is_stopped = job and job.reason in ("cancelled", "replaced")
            return f"it was {job.reason}" if job and is_stopped else ""
        newest = parent.key and self._client.job(queue=parent.queue, key=parent.key)
        return "it was replaced" if newest and newest.id != parent.id else ""

    def _follow_up(
        self, attempt: Callable[[], None], headers: dict[str, Any], payload: bytes
    ) -> None:
        try:
            persist(attempt)
        except router.Closed:
            raise
        except SoftTimeLimitExceeded:
            reason = f"{_name(headers)} was still being published at a soft time limit"
            self._leave_letter(payload, reason)
            raise
        except (router.RouterError, ValueError, TypeError) as error:
            reason = f"{_name(headers)} cannot be published: {error}"
            fits = isinstance(error, router.Unavailable)
            self._leave_letter(payload if fits else payload[:LETTER_BYTES], reason)
            raise Unsendable(reason) from error

    def _leave_letter(self, payload: bytes, reason: str) -> None:
        """The task that sent it may be acked already, so the message itself is made to die."""
        pattern, group, _ = self._topology.names.unsendable()
        join = partial(self._client.subscribe, pattern, group=group)
        with persist(join) as jobs, suppress(TimeoutError):
            headers = {"why": reason[:255]}
            persist(lambda: self._client.publish(pattern, payload, headers=headers, **AS_FOLLOW_UP))
            while True:  # other workers may be doing the same, or have died doing it
                job = jobs.receive(LETTER_SECONDS)
                job.reject(job.headers.get("why", "rejected"))


def _name(headers: dict[str, Any]) -> str:
    return f"the task {headers['task']}" if messages.is_task(headers) else "a result or message"
