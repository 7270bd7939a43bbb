"""A send queue for each destination that has messages waiting."""

from router.client.channel import Channel
from router.client.options import Payload
from router.client.sending.pending_send import Destination, PendingSend
from router.client.sending.send_queue import SendQueue, Soon


class SendQueues:
    def __init__(self, channel: Channel, soon: Soon) -> None:
        self._channel, self._soon = channel, soon
        self._queues: dict[Destination, SendQueue] = {}
        self._by_tag: dict[int, SendQueue] = {}
        self._bulk: set[PendingSend] = set()  # those that a caller is still filling

    def send(
        self, destination: Destination, payload: Payload, timeout: float, optional: bool = False
    ) -> PendingSend:
        send = PendingSend(destination, timeout, self.abandon, optional)
        send.stage(payload)
        return self.flush(send)

    def start_bulk(self, destination: Destination, timeout: float) -> PendingSend:
        """The caller fills it and flushes it in turn, and abandons it at the end."""
        self._bulk.add(send := PendingSend(destination, timeout, self.abandon))
        return send

    def flush(self, send: PendingSend) -> PendingSend:
        """Queue what is staged, unless it is queued already."""
        if send.done and send.staged and not send.error:
            send.begin(self._channel.now)
            self.add(send)
        return send

    def add(self, send: PendingSend) -> None:
        queue = self._queues.get(send.destination)
        if queue is None:
            queue = SendQueue(self._channel, self._soon, send.destination, self._remove)
            self._queues[send.destination] = self._by_tag[queue.tag] = queue
        queue.add(send)

    def abandon(self, send: PendingSend) -> None:
        self._bulk.discard(send)
        if queue := self._queues.get(send.destination):
            queue.abandon(send)

    def room(self, tag: int) -> None:
        if queue := self._by_tag.get(tag):
            queue.room()

    def tick(self) -> None:
        for send in list(self._bulk):
            self.flush(send)  # or a slow iterable would hold back what it has already given
        for queue in list(self._queues.values()):
            queue.tick()

    def resume(self) -> None:
        for queue in list(self._queues.values()):
            queue.send_next()

    def expire(self, until: float) -> None:
        for queue in list(self._queues.values()):
            queue.expire(until)

    def lost(self) -> None:
        """Fail every call. No queue is kept, since Ctrl-C may have left one half changed."""
        queues, self._queues, self._by_tag = self._queues, {}, {}
        for queue in queues.values():
            queue.lost()

    def _remove(self, queue: SendQueue) -> None:
        if self._by_tag.pop(queue.tag, None):
            del self._queues[queue.destination]
