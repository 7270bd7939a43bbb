"""Which member holds which of a group's jobs. Their payloads stay in the store."""

from dataclasses import dataclass
from itertools import groupby

from router.core.connections.connection import Connection
from router.core.counters import Counters
from router.core.queues.member import Member
from router.core.queues.stored.backlog import StoredBacklog
from router.core.queues.stored.batch import StoredBatch
from router.core.queues.stored.lane import LaneKind, kind_of
from router.core.trim import trim
from router.store.records import BatchRow


@dataclass(frozen=True, slots=True, eq=False)
class Lease:
    """What the jobs that went out in one frame have in common."""

    member: Member
    batch: StoredBatch
    attempt: int
    reclaimed: bool = False  # so it did not crash its worker, whatever lane it is from

    def is_suspect(self) -> bool:
        return kind_of(self.batch.row.lane) == LaneKind.SUSPECT and not self.reclaimed

    def is_held_by(self, client: Connection, attempt: int) -> bool:
        return attempt == self.attempt and client.is_same_client(self.member.connection)


class Leases:
    def __init__(self, counters: Counters, backlog: StoredBacklog) -> None:
        self._counters, self._backlog = counters, backlog
        self.by_number: dict[int, Lease] = {}  # oldest first
        self._suspects: dict[Member, int] = {}
        self.weight = 0  # what it counts for towards the server's limit

    def __len__(self) -> int:
        return len(self.by_number)

    def find(self, numbers: range) -> list[tuple[Lease, range]]:
        """Those of `numbers` that are in flight, in runs with one lease each."""
        leases = list(map(self.by_number.get, numbers))
        if leases and leases.count(leases[0]) == len(leases):
            return [(leases[0], numbers)] if leases[0] else []
        runs = ((lease, list(run)) for lease, run in groupby(numbers, self.by_number.get))
        return [(lease, range(run[0], run[-1] + 1)) for lease, run in runs if lease]

    def suspect_of(self, member: Member) -> list[int]:
        return [self._suspects[member]] if member in self._suspects else []

    def oldest_row(self) -> BatchRow | None:
        return next((lease.batch.row for lease in self.by_number.values()), None)

    def add(self, lease: Lease, run: range, now: float) -> None:
        batch, numbers = lease.batch, list(run)
        self._weigh(len(run) + (0 if batch.has_in_flight() else _weight(batch)))
        self.by_number.update(dict.fromkeys(numbers, lease))
        lease.member.add(numbers, sum(batch.lengths(run)), now)
        if lease.is_suspect():
            self._suspects[lease.member] = run.start
        self._backlog.take(batch, batch.bits(run))

    def transfer(self, lease: Lease, run: range, heir: Member, now: float) -> None:
        self._remove(lease, run)
        self.by_number.update(dict.fromkeys(run, Lease(heir, lease.batch, lease.attempt, True)))
        heir.add(run, sum(lease.batch.lengths(run)), now)

    def settle(self, lease: Lease, run: range) -> None:
        """End the lease on `run`, and remove those jobs from their batch."""
        batch = lease.batch
        self._remove(lease, run)
        self._backlog.settle(batch, batch.bits(run))
        self._weigh(-len(run) - (0 if batch.has_in_flight() else _weight(batch)))

    def clear(self) -> None:
        self._weigh(-self.weight)
        self.by_number, self._suspects = {}, {}

    def _remove(self, lease: Lease, run: range) -> None:
        by_number = self.by_number
        for number in lease.member.remove(run):
            del by_number[number]
        trim(by_number)
        if self._suspects.get(lease.member, -1) in run:
            del self._suspects[lease.member]

    def _weigh(self, change: int) -> None:
        self.weight += change
        self._counters.in_flight += change


def _weight(batch: StoredBatch) -> int:
    """One job in flight keeps the lengths of its whole batch in memory, so those count too."""
    return len(batch.row.lengths) // 32
