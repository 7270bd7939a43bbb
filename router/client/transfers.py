"""One call's messages, on their way to being accepted."""

from collections.abc import AsyncIterator, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from router.client.errors import Unavailable
from router.client.options import Payload, to_bytes
from router.client.pending import Pending
from router.wire import frames
from router.wire.batches import fitting, pack_batch
from router.wire.frames import Layout
from router.wire.limits import MAX_BATCH, MAX_BATCH_BYTES, MAX_PAYLOAD

if TYPE_CHECKING:
    from router.client.outboxes import Outbox, Outboxes

_FULL_BATCH = 60 * 1024  # short of the limit, so that a small payload that crosses it still fits
_WEIGHT = _FULL_BATCH // MAX_BATCH  # of a message apart from its bytes: empty ones fill a batch too


class Transfer(Pending[Any]):
    """Messages for one destination. Its value is the count accepted.

    A bulk call stages payloads without the shell's lock, since its iterable may be slow or use the
    client. So the list is only ever appended to by the caller, and cut from the front by the
    machine.
    """

    accepted = 0
    refusals = 0  # how often it was answered Busy
    since = 0.0  # when it was last flushed
    outbox: "Outbox | None" = None
    outstanding = False  # a batch of it awaits its answer
    abandoned = False
    bad_input: Exception | None = None

    def __init__(
        self,
        outboxes: "Outboxes",
        layout: Layout,
        destination: tuple[Any, ...],
        label: str,
        timeout: float,
        optional: bool = False,
    ) -> None:
        super().__init__()
        self._outboxes, self._layout, self._destination = outboxes, layout, destination
        self.label, self.timeout, self.optional = label, timeout, optional
        self.key: Hashable = (layout is frames.PUBLISH, destination)
        self.tag = next(outboxes.exchange.tags)
        self.staged: list[bytes] = []
        self.succeed(0)

    def start(self, payload: Payload) -> Self:
        self.staged.append(to_bytes(payload))
        return self.flush()

    def fill(self, payloads: Iterator[Payload]) -> bool:
        """Stage about a batch. Return whether there may be more; `finish` tells of any error."""
        size, stage = 0, self.staged.append
        try:
            for payload in payloads:
                if type(payload) is not bytes or len(payload) > MAX_PAYLOAD:
                    payload = to_bytes(payload)
                stage(payload)
                size += len(payload) + _WEIGHT
                if size >= _FULL_BATCH or self.error:
                    return True
        except Exception as error:
            self.bad_input = error
        return False

    async def fill_async(self, payloads: AsyncIterator[Payload]) -> bool:
        """As `fill`."""
        size = 0
        try:
            async for payload in payloads:
                self.staged.append(to_bytes(payload))
                size += len(self.staged[-1]) + _WEIGHT
                if size >= _FULL_BATCH or self.error:
                    return True
        except Exception as error:
            self.bad_input = error
        return False

    def flush(self) -> Self:
        """Be done again once all that is staged has been accepted."""
        self._outboxes.flush(self)
        return self

    def finish(self) -> int:
        """End a bulk call that has been flushed."""
        if self.bad_input:
            self.bad_input.accepted = self.accepted  # type: ignore[attr-defined]
            raise self.bad_input
        return self.accepted

    def abandon(self) -> None:
        self._outboxes.abandon(self)

    def frame(self) -> bytes:
        if self._layout in (frames.SEND_BATCH, frames.PUBLISH):
            batch = self.staged[:MAX_BATCH]
            if len(batch) > 1:
                del batch[fitting(list(map(len, batch)), MAX_BATCH_BYTES) :]
            return self._layout.pack(self.tag, *self._destination, pack_batch(batch))
        # The other frames carry one payload, or in the case of Requeue none.
        return self._layout.pack(self.tag, *self._destination, self.staged[0])

    def all_accepted(self) -> None:
        self.succeed(self.accepted)

    def fail(self, error: Exception) -> None:
        if self.optional and isinstance(error, Unavailable):
            self.succeed(self.accepted)
        else:
            error.accepted = self.accepted  # type: ignore[attr-defined]
            super().fail(error)


class Request(Transfer):
    """Its value is the reply."""

    def all_accepted(self) -> None:
        self._outboxes.calls[self.tag] = self


def iterate(payloads: Iterable[Payload]) -> Iterator[Payload]:
    if isinstance(payloads, str | bytes | bytearray | memoryview):
        raise TypeError("a bulk call takes an iterable of payloads, not one payload")
    return iter(payloads)
