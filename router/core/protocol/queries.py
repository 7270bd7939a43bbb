"""The questions about the server, and the answers that are too long for `Connection.answer`."""

import json
from collections.abc import Callable
from functools import partial
from itertools import islice

from router.core.connections.connection import Connection
from router.core.connections.outbound import Outbound
from router.core.connections.slots import SlotTable
from router.core.scheduler import Scheduler
from router.wire import frames
from router.wire.limits import MAX_SERVER_BODY
from router.wire.vocabulary import Status

UNCOUNTED = 1_024  # bytes in an answer to a client that is not reading
PEERS_PER_ANSWER = 64

Summarize = Callable[[Callable[[object], None]], None]  # gives the status to its argument, later


def answer_listing(source: Connection, tag: int, count: int, listing: bytes) -> None:
    """It carries messages, and so may be too large for one frame."""

    def on_end(is_written: bool) -> None:
        if is_written:
            source.end_owed()
        else:
            source.answer(tag, Status.BUSY, 0, b"the memory for large messages is in use")

    head = frames.ANSWER.head(len(listing), tag, Status.ACCEPTED, count)
    if len(head) + len(listing) <= (UNCOUNTED if source.output.stalled else MAX_SERVER_BODY):
        source.answer(tag, count=count, detail=listing)
    elif not source.output.send(Outbound(None, head, listing, on_end), may_drop=True):
        on_end(False)


def answer_json(source: Connection, tag: int, value: object) -> None:
    source.answer(tag, detail=json.dumps(value, ensure_ascii=False).encode())


class Queries:
    """A handler for each frame, named after it."""

    def __init__(self, slots: SlotTable, scheduler: Scheduler, summarize: Summarize) -> None:
        self._slots, self._scheduler, self._summarize = slots, scheduler, summarize

    def ping(self, source: Connection, tag: int) -> None:
        source.answer(tag)

    def heartbeat(self, source: Connection, tag: int) -> None:
        source.answer(tag, detail=int(self._scheduler.wall * 1000).to_bytes(8))

    def peers(self, source: Connection, tag: int, first_slot: int) -> None:
        holders = self._slots.holders[first_slot:]
        present = (c for c in holders if c and c.authenticated and not c.cause)
        rows = [
            {"id": str(c.id), "name": c.name.decode() or None, "shared": c.shared}
            | {"host": c.host or None, "pid": c.pid or None, "account": c.account.name or None}
            for c in islice(present, PEERS_PER_ANSWER)
        ]
        answer_json(source, tag, rows)

    def stats(self, source: Connection, tag: int) -> None:
        self._summarize(partial(answer_json, source, tag))
