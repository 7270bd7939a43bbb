"""Letting steps go when their batches have ended, and refusing those that never could."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

from router.core.queues.groups.backlog import Backlog
from router.core.queues.groups.group import Group
from router.core.queues.groups.journal import Journal
from router.core.scheduler import Verb, run
from router.store import scans
from router.store.records import BEHIND, NEW, STEP, Job
from router.wire.errors import BadValue
from router.wire.options import JobOptions

AT_ONCE = 128
MAX_TOUCHED = 16_384  # beyond which it forgets which they are, and goes through them all
MAX_LINKS = 1_000  # between the batches that wait, step by step, for those of a publish

Graph = dict[bytes, set[bytes]]  # for a batch, the batches that have a step after it


class Steps:
    """Memory has no batches. It asks the store about one when a job of that has ended."""

    def __init__(self, journal: Journal, groups: Mapping[int, Group]) -> None:
        self._journal, self._groups = journal, groups
        self.backlogs: set[Backlog] = set()  # that have any
        self._touched: dict[bytes, scans.Cursor] = {}
        self._walked_to: bytes | None = None  # while it is going through them all
        self._walks_again = self._is_running = False
        self._watchers: dict[object, set[bytes]] = {}

    def touch(self, batches: Iterable[bytes]) -> None:
        if self.backlogs:
            self._touched |= dict.fromkeys(filter(None, batches), scans.FIRST_STEP)
            if len(self._touched) > MAX_TOUCHED:
                self._touched = {}
                self.start_over()
            self._start()

    def start_over(self) -> None:
        self._walks_again = self._walked_to is not None
        self._walked_to = self._walked_to or b""
        self._start()

    def _start(self) -> None:
        if not self._is_running and (self._touched or self._walked_to is not None):
            self._is_running = True
            self._journal.scheduler.defer(lambda: run(self._run()))

    def _run(self) -> Verb[None]:
        ask = self._journal.ask
        while self.backlogs and (self._touched or self._walked_to is not None):
            yield from self._journal.await_room()
            if (after := self._walked_to) is not None and len(self._touched) < AT_ONCE:
                names = yield from ask(partial(scans.awaited_after, after=after))
                self._touched |= dict.fromkeys(names, scans.FIRST_STEP)
                self._walked_to = names[-1] if names else b"" if self._walks_again else None
                self._walks_again &= bool(names)
            wanted = {
                name: self._touched.pop(name) for name in list(islice(self._touched, AT_ONCE))
            }
            found = yield from ask(partial(scans.steps_to_go, wanted=wanted))
            for name, cursor in wanted.items():
                jobs, following = found.get(name, ([], cursor))
                if following := following if self._let_go(jobs) else cursor:
                    self._touched.setdefault(name, following)
        self._touched, self._walked_to, self._is_running = {}, None, False

    def _let_go(self, found: list[Job]) -> bool:
        """Return False if one has to be looked at again."""
        is_whole = True
        for job in sorted(map(self._journal.current, found), key=lambda job: job.turn):
            if job.state == STEP and (group := self._groups.get(job.group)):
                if job.number in group.backlog.sought:
                    is_whole = False
                else:
                    group.backlog.move(job, BEHIND if job.partition else NEW)
                    self._journal.next.sync = True  # with the Acks that it has waited for
        return is_whole

    # Circles.

    @contextmanager
    def watching(self) -> Iterator[set[bytes]]:
        """Give the batches that gain a step meanwhile, which would make a check stale."""
        self._watchers[key := object()] = set()
        try:
            yield self._watchers[key]
        finally:
            del self._watchers[key]

    def note_links(self, options: Sequence[JobOptions]) -> None:
        for awaited in self._watchers.values():
            awaited.update(each.after for each in options if each.batch)

    def read_graph(self, options: Sequence[JobOptions]) -> Verb[Graph]:
        """All that waits for the batches that these would put a step into."""
        batches = {each.batch for each in options if each.batch and each.after}
        query = partial(scans.waiting_for, batches=batches, most=MAX_LINKS)
        if (graph := (yield from self._journal.ask(query))) is None:
            why = f"over {MAX_LINKS:,} batches wait for this step's, one through another"
            raise BadValue(f"{why}; publish the earlier steps first")
        return graph


def count_open(options: Sequence[JobOptions], graph: Graph) -> int:
    """How many of the first close no circle. Raises BadValue if that is none."""
    for count, each in enumerate(options):
        if each.batch and each.after and each.batch not in graph.get(each.after, ()):
            seen, left = set[bytes](), {each.batch}
            while left:
                seen |= left
                left = {it for name in left for it in graph.get(name, ())} - seen
            if each.after in seen and count:
                return count
            if each.after in seen:
                batch, after = each.batch.decode(), each.after.decode()
                raise BadValue(
                    f"the step would close a circle, since {after} already waits for {batch}"
                )
            graph.setdefault(each.after, set()).add(each.batch)
    return len(options)
