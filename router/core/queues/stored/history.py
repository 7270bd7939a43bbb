"""What a group remembers of the jobs that are done or cancelled, and forgetting it again."""

import math
from collections.abc import Callable
from functools import partial

from router.core.queues.stored.backlog import StoredBacklog
from router.core.queues.stored.batch import StoredBatch
from router.core.queues.stored.storage import Located, Storage
from router.core.queues.stored.transactions import Read
from router.store.queries import Query
from router.store.records import (
    HAS_KEYS,
    HAS_RESULT,
    HISTORY,
    NO_BODY,
    Body,
    Found,
    JobRow,
    State,
    Unread,
)

SPARE_SHARE = 8  # results, and jobs with no key, may take one part in this many of the store
LOOK_SECONDS = 1.0
STEP_BYTES = 2**20


class History:
    """Each kind of it has a lane of its own, in which the oldest row comes first."""

    def __init__(self, storage: Storage, backlog: StoredBacklog, forgetting: "Forgetting") -> None:
        self._ledger, self._scheduler = storage.ledger, storage.scheduler
        self._forgetting, self.backlog = forgetting, backlog
        self.oldest: dict[int, float] = {}  # by lane: no row of it finished before this time

    def start_reading(self, lanes: dict[int, Unread]) -> None:
        for lane, first in lanes.items():
            if lane & 15 in HISTORY:
                self.note(lane, first.due)

    def remember(
        self,
        source: StoredBatch,
        numbers: range,
        state: State,
        attempt: int,
        worker: bytes,
        result: bytes = b"",
        is_needed: bool = False,
        reason: bytes = b"",
    ) -> StoredBatch | None:
        """For jobs that have yet to be removed from `source`.

        On a full disk the removal does not wait for the new row, unless that `is_needed`. A done
        job's key needs it, or the key would come free.
        """
        row, keep = source.row, self.backlog.policy.keep
        if not (keep or is_needed):
            return None
        index, count, id = numbers.start - row.first, len(numbers), self._ledger.new_id()
        lengths, body = ((len(result),), Body.of(id, result)) if result else ((0,) * count, NO_BODY)
        envelope, keys = row.envelope.from_index(index), row.keys[index : index + count]
        when = id, row.group_id, state, self._scheduler.wall, numbers.start
        names = keys, row.partition, reason or row.reason, worker
        new = JobRow(*when, envelope, lengths, body, 0, attempt, 0, None, *names)
        is_needed = is_needed or (bool(keys) and state == State.DONE)
        self.note(lane := new.lane, new.due)
        if result and is_needed:  # a full disk may take the result off it
            self.note(lane & ~HAS_RESULT, new.due)
        return self.backlog.branch_off(source, new, is_needed, result)

    def has(self, row: JobRow) -> bool:
        """A row can outlast its time by a moment."""
        return row.due + self.backlog.policy.keep > self._scheduler.wall

    def note(self, lane: int, finished_at: float) -> None:
        if finished_at < self.oldest.get(lane, math.inf):
            self.oldest[lane] = finished_at
            self._forgetting.histories[self] = None

    def drop_result(self, batch: StoredBatch) -> None:
        row = batch.row.without_result()._replace(id=self._ledger.new_id())
        self.note(row.lane, row.due)
        self.backlog.branch_off(batch, row, is_needed=bool(row.keys))
        self.backlog.remove(batch, batch.unsettled)


Drop = Callable[[History, int, Located], None]  # is given a lane, and the oldest rows of it


class Forgetting:
    """It drops what is past its time, and what there is no room for, a step at a time."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._transactions = storage, storage.transactions
        self._scheduler, self._counters = storage.scheduler, storage.counters
        self.histories: dict[History, None] = {}  # that may have rows
        self._steps = 0  # that wait for the store
        self._looked_at = -math.inf

    def tick(self) -> None:
        if not self._steps and self._scheduler.now - self._looked_at >= LOOK_SECONDS:
            self._looked_at = self._scheduler.now
            self.histories = {
                each: None
                for each in self.histories
                if each.oldest and not each.backlog.totals.deleted
            }
            for history in self.histories:
                for lane in history.oldest:
                    self._expire(history, lane)
            self._make_room()

    def _expire(self, history: History, lane: int) -> None:
        until = self._scheduler.wall - history.backlog.policy.keep
        if history.oldest.get(lane, math.inf) <= until:
            self._step(history, lane, until, self._drop_expired)

    def _drop_expired(self, history: History, lane: int, located: Located) -> None:
        for batch in located:
            if history.has(batch.row):  # its `keep` has been raised meanwhile
                history.note(lane, batch.row.due)
            else:
                history.backlog.remove(batch, batch.unsettled)
        if located and not self._transactions.obstacle:
            self._expire(history, lane)

    def _excess(self) -> int:
        """When room is short, it may take half of what is left, so no publisher lacks any."""
        transactions, spare = self._transactions, self._storage.ledger.history
        left = min(transactions.limit - transactions.used, transactions.disk_free + spare)
        return spare - max(0, min(transactions.limit // SPARE_SHARE, left // 2))

    def _make_room(self) -> None:
        spare = (
            (not lane & HAS_RESULT, time, lane, history)
            for history in (self.histories if self._excess() > 0 else ())
            for lane, time in history.oldest.items()
            if (lane & HAS_RESULT or not lane & HAS_KEYS) and not history.backlog.totals.deleted
        )
        if first := min(spare, key=lambda each: each[:2], default=None):
            self._step(first[3], first[2], math.inf, self._drop_spare)

    def _drop_spare(self, history: History, lane: int, located: Located) -> None:
        for batch in located:
            if batch.unsettled and self._excess() <= 0:
                history.note(lane, batch.row.due)
            elif batch.unsettled and lane & HAS_RESULT:
                self._counters.results_dropped += 1
                history.drop_result(batch)
            else:
                self._counters.history_dropped += batch.unsettled.bit_count()
                history.backlog.remove(batch, batch.unsettled)
        if not self._transactions.obstacle:
            self._make_room()

    def _step(self, history: History, lane: int, until: float, drop: Drop) -> None:
        self._steps += 1
        begin = partial(self._begin, history, lane, until)
        self._transactions.read(Read(begin, partial(self._end, history, lane, drop)))

    def _begin(self, history: History, lane: int, until: float) -> Query:
        history.oldest.pop(lane, None)  # to be noted again, from the result and from newer rows
        place = history.backlog.id, lane, (0.0, 0), until, STEP_BYTES
        return lambda store: store.read_lane(*place, with_payloads=False)

    def _end(
        self, history: History, lane: int, drop: Drop, result: tuple[list[Found], Unread | None]
    ) -> None:
        self._steps -= 1
        rows, following = result
        if self._transactions.obstacle:  # the store may lack some rows
            history.note(lane, 0.0)
        elif following:
            history.note(lane, following.due)
        if not history.backlog.totals.deleted:
            self._storage.with_known(partial(drop, history, lane), rows)
