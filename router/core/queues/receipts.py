"""What became of each client's latest publishes, so that one that is resent is not stored twice."""

from collections import OrderedDict
from collections.abc import Iterable

from router.core.queues.messages import Result, Stream
from router.store.records import ReceiptRow

MAX_RECEIPTS = 32_768


class Receipts:
    """A client has one publish outstanding on each of its streams, so a stream needs one receipt.

    When there are too many, the oldest expires. `horizon` says how far back they all still reach.
    """

    def __init__(self, stored: Iterable[ReceiptRow]) -> None:
        rows = sorted(stored, key=lambda row: row.made_at)
        self._rows = OrderedDict(((row.client, row.stream), row) for row in rows)
        self.horizon = max((row.horizon for row in rows), default=0)
        used = {row.id for row in self._rows.values()}
        self._free_ids = [id for id in range(max(used, default=0)) if id not in used]

    def find(self, stream: Stream, serial: int) -> ReceiptRow | None:
        row = self._rows.get(stream)
        return row if row and row.serial == serial else None

    def add(self, stream: Stream, serial: int, result: Result, now: float) -> ReceiptRow:
        """It takes the place of an earlier row, so the store's table never has to be cleaned."""
        if replaced := self._rows.pop(stream, None):
            id = replaced.id
        elif len(self._rows) >= MAX_RECEIPTS:
            _, expired = self._rows.popitem(last=False)
            id, self.horizon = expired.id, max(self.horizon, expired.made_at)
        else:
            id = self._free_ids.pop() if self._free_ids else len(self._rows)
        row = ReceiptRow(
            id, *stream, serial, result.count, int(now * 1000), self.horizon, result.ids
        )
        self._rows[stream] = row
        return row

    def withdraw(self, stream: Stream, serial: int) -> None:
        """Its commit has failed."""
        if self.find(stream, serial):
            self._free_ids.append(self._rows.pop(stream).id)
