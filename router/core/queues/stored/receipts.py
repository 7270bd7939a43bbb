"""What became of each client's latest publishes, so that one that is resent is not stored twice."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from router.store.records import ReceiptRow

MAX_RECEIPTS = 32_768

Key = tuple[bytes, int]  # a client's id, and one of its streams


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
        self._uncommitted: dict[ReceiptRow, list[Callable[[bool], None]]] = {}

    def find(self, key: Key, serial: int) -> ReceiptRow | None:
        row = self._rows.get(key)
        return row if row and row.serial == serial else None

    def add(self, key: Key, serial: int, count: int, now: float) -> ReceiptRow:
        """It takes the place of an earlier row, so the store's table never has to be cleaned."""
        if replaced := self._rows.pop(key, None):
            id = replaced.id
        elif len(self._rows) >= MAX_RECEIPTS:
            _, expired = self._rows.popitem(last=False)
            id, self.horizon = expired.id, max(self.horizon, expired.made_at)
        else:
            id = self._free_ids.pop() if self._free_ids else len(self._rows)
        made_at = int(now * 1000)
        row = self._rows[key] = ReceiptRow(id, *key, serial, count, made_at, self.horizon)
        return row

    def await_commit(self, row: ReceiptRow) -> None:
        self._uncommitted.setdefault(row, [])

    def when_committed(self, row: ReceiptRow, then: Callable[[bool], None]) -> None:
        """Call `then` with whether its publish was committed, at once if that is known."""
        if row in self._uncommitted:
            self._uncommitted[row].append(then)
        else:
            then(True)

    def finish(self, row: ReceiptRow, committed: bool) -> None:
        key = row.client, row.stream
        if not committed and self._rows.get(key) is row:
            self._free_ids.append(self._rows.pop(key).id)
        for then in self._uncommitted.pop(row, ()):
            then(committed)
