"""Finding a group's jobs in the store by their numbers, many to a query.

After a crash, a worker may repeat thousands of Acks, each for one job. A query for each would take
many commits, so those for the same stretch of numbers share one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from router.core.queues.stored.backlog import StoredBacklog
from router.core.queues.stored.batch import StoredBatch
from router.store.queries import Query
from router.store.records import JobRow
from router.wire.limits import MAX_BATCH

OnFound = Callable[[Iterable[StoredBatch]], None]


@dataclass(slots=True, eq=False)
class _Lookup:
    wanted: list[tuple[range, OnFound]] = field(default_factory=list)
    jobs: int = 0  # a bit for each number, from the start of its stretch
    has_begun: bool = False


class Lookups:
    def __init__(self, backlog: StoredBacklog) -> None:
        self._backlog = backlog
        self.pending: dict[int, list[_Lookup]] = {}  # by stretch

    def add(self, numbers: range, then: OnFound) -> None:
        """Call `then` with the rows that have these jobs."""
        stretch, index = divmod(numbers.start, MAX_BATCH)
        lookups = self.pending.setdefault(stretch, [])
        if not lookups or lookups[-1].has_begun:
            lookups.append(new := _Lookup())
            self._backlog.locate(partial(self._begin, new), partial(self._end, stretch, new))
        lookups[-1].wanted.append((numbers, then))
        lookups[-1].jobs |= (1 << len(numbers)) - 1 << index

    def sought_in(self, row: JobRow) -> int:
        """Its jobs that may turn out to be acked or reclaimed, and so must not be handed out."""
        here, index = divmod(row.first, MAX_BATCH)
        jobs = 0
        for step in range(3):
            for lookup in self.pending.get(here - 1 + step, ()):
                jobs |= lookup.jobs << step * MAX_BATCH
        return jobs >> MAX_BATCH + index

    def _begin(self, lookup: _Lookup) -> Query:
        lookup.has_begun, ranges = True, [numbers for numbers, _ in lookup.wanted]
        span = range(min(each.start for each in ranges), max(each.stop for each in ranges))
        return lambda store: store.find(self._backlog.id, span)

    def _end(self, stretch: int, lookup: _Lookup, located: Iterable[StoredBatch]) -> None:
        self.pending[stretch].remove(lookup)
        if not self.pending[stretch]:
            del self.pending[stretch]
        by_number, seen = self._by_number(located), set[int]()
        for numbers, then in lookup.wanted:
            found = _holding(numbers, by_number)
            if not seen.isdisjoint(numbers):  # an earlier caller may have moved it to a new row
                found = _holding(numbers, self._by_number(found))
            seen.update(numbers)
            then(found)

    def _by_number(self, found: Iterable[StoredBatch]) -> dict[int, list[StoredBatch]]:
        by_number = defaultdict(list)
        for batch in (each for source in found for each in source.with_branches()):
            for number in batch.numbers if batch.row.group_id == self._backlog.id else ():
                by_number[number].append(batch)
        return by_number


def _holding(numbers: range, by_number: dict[int, list[StoredBatch]]) -> Iterable[StoredBatch]:
    return dict.fromkeys(batch for number in numbers for batch in by_number.get(number, ()))
