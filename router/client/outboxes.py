"""Getting messages accepted, in order, however often the answer is Busy."""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from router.client.errors import Busy, NoReply, Refused, RouterError, Unavailable
from router.client.exchange import Asked, Exchange
from router.client.transfers import Request, Transfer
from router.wire import frames
from router.wire.frames import Malformed, Status
from router.wire.limits import MAX_CALLS


@dataclass(slots=True)
class Outbox:
    """The transfers to one destination. Only the first is sent, so none overtakes another."""

    transfers: deque[Transfer] = field(default_factory=deque)
    refusal: str | None = None  # why it was Busy, if nothing has been accepted since
    progress_at: float = 0.0


class Outboxes:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.bulk: set[Transfer] = set()  # those that a caller is still filling
        self.calls: dict[int, Request] = {}  # delivered, and awaiting their replies
        self._outboxes: dict[Hashable, Outbox] = {}
        self._refused: dict[int, Transfer] = {}  # awaiting a Room frame
        self._requests = 0  # sent and not yet delivered
        self._over_limit: dict[Transfer, None] = {}  # requests that wait for others to end

    def flush(self, transfer: Transfer) -> None:
        if transfer.outbox or transfer.error or not transfer.staged:
            return
        transfer.done, transfer.since = False, self.exchange.now
        outbox = self._outboxes.setdefault(transfer.key, Outbox())
        outbox.transfers.append(transfer)
        transfer.outbox = outbox
        if len(outbox.transfers) == 1:
            self._send(transfer)

    def abandon(self, transfer: Transfer) -> None:
        self.bulk.discard(transfer)
        transfer.abandoned = True
        if transfer.outstanding and self.exchange.withdraw(transfer.tag):
            self._returned(transfer)
        if not transfer.outstanding:  # or else its answer will end it
            self._end(transfer, None)

    def room(self, tag: int) -> None:
        if transfer := self._refused.pop(tag, None):
            self._send(transfer)

    def replied(self, tag: int, payload: memoryview) -> None:
        if request := self.calls.pop(tag, None):
            request.succeed(bytes(payload))
            self._admit_request()

    def callee_left(self, tag: int) -> None:
        if request := self.calls.pop(tag, None):
            request.fail(NoReply(f"{request.label} went away, or declined to reply"))
            self._admit_request()

    def lost(self) -> None:
        """Fail whatever had reached the connection, and all that is queued behind it.

        It trusts nothing, since Ctrl-C may have cut a step short.
        """
        ended: list[Transfer] = [*self.calls.values()]
        for key, outbox in list(self._outboxes.items()):
            if not (outbox.transfers and self.exchange.is_parked(outbox.transfers[0].tag)):
                ended += self._outboxes.pop(key).transfers
        self.calls, self._refused, self._over_limit = {}, {}, {}
        parked = [outbox.transfers[0] for outbox in self._outboxes.values()]
        self._requests = sum(isinstance(transfer, Request) for transfer in parked)
        for transfer in ended:
            transfer.outbox, transfer.outstanding = None, False
            transfer.fail(self.exchange.unknown_outcome())

    def expire(self, until: float) -> None:
        """While there is no connection, fail those that have waited for one long enough."""
        for transfer in [t for box in self._outboxes.values() for t in reversed(box.transfers)]:
            endless = transfer.timeout == math.inf
            patience = self.exchange.options.timeout if endless else transfer.timeout
            if transfer.since + patience <= until:
                self.exchange.withdraw(transfer.tag)
                self._returned(transfer)
                self._end(transfer, self.exchange.not_connected())

    def tick(self) -> None:
        now = self.exchange.now
        for transfer in list(self.bulk):
            self.flush(transfer)  # hold nothing back for a slow iterable
        for outbox in [outbox for outbox in self._outboxes.values() if outbox.refusal]:
            for transfer in list(reversed(outbox.transfers)):
                self._give_up_if_due(transfer)
        for request in [r for r in self.calls.values() if now - r.since >= r.timeout]:
            why = f"{request.label} did not reply within {request.timeout:g} s"
            self._end(request, NoReply(why))

    def _send(self, transfer: Transfer) -> None:
        if isinstance(transfer, Request):
            if self._requests + len(self.calls) >= MAX_CALLS:
                assert transfer.outbox is not None
                transfer.outbox.refusal = f"{MAX_CALLS} requests already await their replies"
                self._over_limit[transfer] = None
                return
            self._requests += 1
        transfer.outstanding = True
        asked = Asked(partial(self._answered, transfer))  # or else `lost` or `expire` ends it
        self.exchange.ask(transfer.tag, transfer.frame(), asked, math.inf)

    def _returned(self, transfer: Transfer) -> None:
        if transfer.outstanding:
            transfer.outstanding = False
            self._requests -= isinstance(transfer, Request)

    def _answered(self, transfer: Transfer, status: int, count: int, detail: bytes) -> None:
        outbox = transfer.outbox
        assert outbox is not None
        self._returned(transfer)
        if status == Status.ACCEPTED:
            if not 0 < count <= len(transfer.staged):
                raise Malformed(f"an Answer accepts {count} of {len(transfer.staged)} messages")
            del transfer.staged[:count]
            transfer.accepted += count
            outbox.refusal, outbox.progress_at = None, self.exchange.now
            if transfer.abandoned:
                self._end(transfer, None, cancel=isinstance(transfer, Request))
            elif transfer.staged:
                self._send(transfer)
            else:
                transfer.all_accepted()
                self._leave_outbox(transfer)
        elif status == Status.BUSY:
            outbox.refusal = detail.decode(errors="replace")
            self._refused[transfer.tag] = transfer
            transfer.refusals += 1
            self._give_up_if_due(transfer)
            self._admit_request()
        else:
            kind = Unavailable if status == Status.UNAVAILABLE else Refused
            why = f"{transfer.label} is {kind.__name__.lower()}: {detail.decode(errors='replace')}"
            self._end(transfer, kind(why))

    def _give_up_if_due(self, transfer: Transfer) -> None:
        outbox = transfer.outbox
        if outbox and not transfer.outstanding:
            waited = self.exchange.now - max(transfer.since, outbox.progress_at)
            if transfer.abandoned or waited >= transfer.timeout:
                self._end(transfer, Busy(f"{transfer.label} is busy: {outbox.refusal}"))

    def _end(self, transfer: Transfer, error: RouterError | None, cancel: bool = False) -> None:
        """End it early, and have the server forget its place in a line or its call."""
        tag = transfer.tag
        if self._refused.pop(tag, None) or self.calls.pop(tag, None) or cancel:
            self.exchange.tell(frames.CANCEL.pack(tag))
        self._over_limit.pop(transfer, None)
        transfer.staged.clear()
        if error:
            transfer.fail(error)
        self._leave_outbox(transfer)
        self._admit_request()

    def _leave_outbox(self, transfer: Transfer) -> None:
        outbox, transfer.outbox = transfer.outbox, None
        if outbox is None:
            return
        if outbox.transfers[0] is transfer:
            outbox.transfers.popleft()
            if outbox.transfers:
                self._send(outbox.transfers[0])
            else:
                del self._outboxes[transfer.key]
        elif outbox.transfers[-1] is transfer:
            outbox.transfers.pop()
        else:
            outbox.transfers.remove(transfer)

    def _admit_request(self) -> None:
        if self._over_limit and self._requests + len(self.calls) < MAX_CALLS:
            request = next(iter(self._over_limit))
            del self._over_limit[request]
            self._send(request)
