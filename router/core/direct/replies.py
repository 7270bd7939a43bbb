"""How a callee ends a request: with a reply, a failure, or by declining."""

from functools import partial

from router.core.connections.connection import Connection
from router.core.counters import Counters, Discard, Incident
from router.core.direct.requests import PendingRequests
from router.core.scheduler import Scheduler
from router.core.wait_queue import WaitQueue
from router.wire import frames
from router.wire.bundles import check_message
from router.wire.limits import MAX_PAYLOAD
from router.wire.vocabulary import Status


class Replies:
    """A handler for each frame, named after it.

    A callee serves many callers, so one of them must not be able to hold it up. A reply that does
    not fit its caller's send buffer waits in the memory for large messages. When the caller's share
    of that is full, the callee waits only for as long as the caller goes on reading.
    """

    def __init__(
        self, requests: PendingRequests, max_payload: int, scheduler: Scheduler, counters: Counters
    ) -> None:
        self._requests, self._max_payload = requests, max_payload
        self._scheduler, self._counters = scheduler, counters
        self._waiters = WaitQueue(scheduler)

    def needs_flush(
        self, source: Connection, tag: int, caller_id: bytes, call: int, payload: memoryview
    ) -> bool:
        """Whether it might miss the send buffer only for lack of a write."""
        caller = self._requests.find_caller(source, (caller_id, call))
        if caller is None or not caller.output.can_flush():
            return False
        return not caller.output.has_buffer_for(frames.RETURN.head_size + len(payload), False)

    def reply(
        self,
        source: Connection,
        tag: int,
        caller_id: bytes,
        call: int,
        body: memoryview,
        has_headers: bool = False,
    ) -> None:
        check_message(body, has_headers, self._max_payload)
        source.stop_waiting(tag)
        key = caller_id, call
        caller = self._requests.find_caller(source, key)
        if caller is None:
            return self._unavailable(source, tag, key, b"nobody awaits this reply")
        layout = frames.RETURN_WITH if has_headers else frames.RETURN
        head, output = layout.head(len(body), call), caller.output
        if len(body) <= MAX_PAYLOAD and output.has_buffer_for(len(head) + len(body), False):
            output.deliver_reply(head, body)
        elif not output.queue_reply(head, body, partial(self._dropped, caller, call)):
            if output.outbox.is_stalled():
                output.outbox.note_stalled()
                self._dropped(caller, call)
                return self._unavailable(source, tag, key, b"the caller is not reading")
            source.wait(tag, self._waiters, 0, lambda: False)
            self._scheduler.after_tick(self._waiters.wake_all)
            self._counters.busy += 1
            return source.answer(tag, Status.BUSY, 0, f"client {caller} is full".encode())
        self._requests.answered(source, key)
        self._counters.accepted += 1
        return source.answer(tag, Status.ACCEPTED, 1)

    def decline(self, source: Connection, caller_id: bytes, call: int) -> None:
        if caller := self._requests.answered(source, (caller_id, call)):
            caller.output.answer(frames.ENDED.pack(call))

    def fail(self, source: Connection, caller_id: bytes, call: int, why: bytes) -> None:
        if caller := self._requests.answered(source, (caller_id, call)):
            caller.output.answer(frames.FAILED.pack(call, why))

    def _dropped(self, caller: Connection, call: int) -> None:
        incident = Incident(self._scheduler.now, f"client {caller}")
        self._counters.last_discards[Discard.CALLER_STALLED] = incident
        caller.output.answer(frames.ENDED.pack(call))

    def _unavailable(
        self, source: Connection, tag: int, key: tuple[bytes, int], why: bytes
    ) -> None:
        self._requests.answered(source, key)
        self._counters.unavailable += 1
        source.answer(tag, Status.UNAVAILABLE, 0, why)
