"""Looking up one job, waiting for it, and cancelling it."""

from collections.abc import Callable
from functools import partial

from router.core.queues.keys import Keys, awaits_reclaims
from router.core.queues.places import Place, places_of
from router.core.queues.registry import Registry
from router.core.queues.stored.storage import Located
from router.core.scheduler import Task
from router.core.trim import trim
from router.store.queries import Reader
from router.store.records import Found, key_name
from router.wire.names import Wanted
from router.wire.vocabulary import JobState

Facts = dict[str, object]
Choose = Callable[[list[Place]], list[Place]]  # those that the caller means, and may touch


class JobCommands:
    def __init__(self, registry: Registry, keys: Keys) -> None:
        self._registry, self._keys, self._storage = registry, keys, registry.storage
        self._transactions, self._scheduler = registry.transactions, registry.storage.scheduler

    def look_up(
        self,
        wanted: Wanted,
        choose: Choose,
        wait: float,
        with_payload: bool,
        then: Callable[[Facts | None], None],
    ) -> Task:
        """As the oldest group has it, of those that `choose` leaves.

        It waits for up to `wait` seconds for the job to be done, dead or cancelled. Call what it
        returns to end that wait early.
        """
        deadline, watched = self._scheduler.now + wait, list[int]()

        def ask() -> None:
            self._stop_watching(watched, ask)
            self._find(wanted, with_payload, answer)

        def answer(places: list[Place], located: Located) -> None:
            place, now = next(iter(choose(places)), None), self._scheduler.wall
            if place and self._scheduler.now < deadline and not place.state(now).is_final:
                watched.append(place.id)
                self._storage.watchers.setdefault(place.id, {})[ask] = None
                self._scheduler.call_at(deadline, ask)
            else:
                then(place and place.describe(located[place.found], now))

        def withdraw() -> None:
            nonlocal deadline
            deadline = self._scheduler.now
            if watched:
                self._scheduler.defer(ask)

        ask()
        return withdraw

    def cancel(self, wanted: Wanted, choose: Choose, then: Callable[[bool, int], None]) -> None:
        """`then` is given whether no group will hand it out again, and in how many it waited."""

        def ask() -> None:
            self._find(wanted, False, answer)

        def answer(found: list[Place], _: Located) -> None:
            places, now = choose(found), self._scheduler.wall
            if awaits_reclaims(places) or any(each.may_come_back() for each in found):
                return self._scheduler.after_tick(ask)
            taken = [each for each in places if each.can_be_cancelled()]
            states = {each.state(now) for each in found if each not in taken}
            for each in taken:
                each.group.cancel(each.batch, each.numbers)
            is_over = states <= {JobState.DONE, JobState.CANCELLED}
            is_cancelled = is_over and bool(places) and bool(taken or JobState.CANCELLED in states)
            if is_cancelled or taken:
                return self._transactions.after_removals(partial(then, is_cancelled, len(taken)))
            return then(False, 0)

        ask()

    def _stop_watching(self, watched: list[int], task: Task) -> None:
        watchers = self._storage.watchers
        self._scheduler.cancel(task)
        while watched:
            del watchers[id := watched.pop()][task]
            if not watchers[id]:
                del watchers[id]
                trim(watchers)

    def _find(
        self, wanted: Wanted, with_payload: bool, then: Callable[[list[Place], Located], None]
    ) -> None:
        id, queue, key = wanted

        def query(store: Reader) -> tuple[int, list[Found]]:
            low, rows = store.find_keys(queue, [key])[0] if key else (id, store.find_job(id))
            return low, store.with_payloads(rows, only_results=not with_payload)

        def found(result: tuple[int, list[Found]]) -> None:
            def known(located: Located) -> None:
                if key:
                    places = self._keys.places(queue, key, *result)
                else:
                    places = places_of(id, located, self._registry.groups_by_id)
                names = [key_name(each.batch.row.envelope.queue, each.key) for each in places]
                if self._keys.uncommitted.isdisjoint([key_name(queue, key), *names]):
                    then(places, located)
                else:  # a publish with its key may replace it, or may yet fail
                    self._find(wanted, with_payload, then)

            self._storage.with_known(known, result[1])

        self._transactions.ask(query, found)
