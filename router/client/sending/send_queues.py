"""All that waits to be accepted, in a queue for each destination."""

import re
from typing import Any

from router.client.arguments import Headers, Moment, Payload, Timeout, to_bytes
from router.client.connection.channel import Channel
from router.client.errors import Closed, RouterError
from router.client.sending.publish_queue import PublishQueue, Soon
from router.client.sending.send_queue import DirectQueue, SendQueue
from router.client.sending.sends import Bulk, NewJob, Send, WithOptions, job_prefix
from router.wire import frames
from router.wire.names import check_queue
from router.wire.options import HANDLE

UNORDERED_QUEUES = 61

_HANDLE = re.compile(r"([0-9]{1,19})/([0-9]{1,19})/(.+)")

# A frame type, and the name of a queue or a client. Then, for a publish, its flags and a number
# that keeps it apart from those with which it has no order to keep.
Destination = tuple[frames.Layout, bytes, int, int]


class SendQueues:
    def __init__(self, channel: Channel, soon: Soon) -> None:
        self._channel, self._soon = channel, soon
        self._streams = [0]  # reusing them keeps the server's receipts for us few
        self._queues: dict[Destination, SendQueue] = {}  # that have been used since the last tick
        self._active: dict[int, SendQueue] = {}  # by tag
        self._bulk: dict[Bulk, Destination] = {}  # those that a caller is still filling
        self._is_closed = False

    def __bool__(self) -> bool:
        """Whether any call is waiting."""
        return bool(self._active)

    def add(self, to: Destination, send: Send) -> Send:
        return (self._queues.get(to) or self._make(to)).add(send)

    def add_single(self, label: str, tag: int, head: bytes, send: Send) -> Send:
        """For a message with a frame of its own. `label` names its destination in errors."""
        return SendQueue(self._channel, self._active, label, tag, head).add(send)

    def begin_bulk(self, to: Destination, send: Bulk) -> None:
        self._bulk[send] = to

    def flush(self, send: Bulk) -> Bulk:
        """Queue what has been added, unless it is queued already."""
        if send.done and not send.error and self._is_closed:
            send.fail(Closed("the client is closed"))
        elif send.done and send.unaccepted and not (send.error or send.is_abandoned):
            send.since = self._channel.now
            self.add(self._bulk[send], send)
        return send

    def end_bulk(self, send: Bulk) -> None:
        self._bulk.pop(send, None)
        send.abandon()

    def room(self, tag: int) -> None:
        if queue := self._active.get(tag):
            queue.room()

    def tick(self) -> None:
        self._queues = {to: it for to, it in self._queues.items() if it.tag in self._active}
        for send in list(self._bulk):
            self.flush(send)  # what a slow iterable has given so far must not wait for the rest
        for queue in list(self._active.values()):
            queue.tick()

    def resume(self) -> None:
        for queue in list(self._active.values()):
            queue.resume()

    def expire(self, until: float) -> None:
        for queue in list(self._active.values()):
            queue.expire(until)

    def lost(self) -> None:
        for queue in list(self._active.values()):
            queue.lost()

    def close(self) -> None:
        self._is_closed = True
        for queue in list(self._active.values()):
            queue.close()

    def fail_all(self, error: RouterError) -> None:
        """Fail every call, and keep no queue."""
        active, self._active, self._queues, self._streams = self._active, {}, {}, [0]
        for queue in list(active.values()):
            queue.fail_all(error)

    def _make(self, to: Destination) -> SendQueue:
        layout, name, flags, _ = to
        terms = self._channel, self._active, name
        if layout is frames.PUBLISH:
            self._queues[to] = PublishQueue(*terms, flags, self._streams, self._soon)
        else:
            self._queues[to] = DirectQueue(*terms, layout)
        return self._queues[to]


def release(
    driver: Any, handle: str, payload: Payload, delay: Moment, headers: Headers, timeout: Timeout
) -> Send:
    """Begin to put a job back with a new payload, which travels as a publish does."""
    if not (parts := _HANDLE.fullmatch(handle)):
        raise ValueError(f"{handle!r:.60} is not a job's handle")
    session, prefix = driver.own_session(), job_prefix(NewJob(b"", delay=delay, headers=headers))
    message = to_bytes(payload, session.channel.server.max_payload)
    message += HANDLE.pack(int(parts[1]), int(parts[2]))
    to = frames.PUBLISH, check_queue(parts[3]), frames.IS_RELEASE, apart(handle)
    send = Send(
        [WithOptions(prefix + message) if prefix else message], session.options.resolve(timeout)
    )
    driver.start(session.sends.add, to, send)
    return send


def apart(reason: object) -> int:
    """Jobs with different delays have no order to keep, so several frames can share a commit."""
    return 1 + hash(reason) % UNORDERED_QUEUES
