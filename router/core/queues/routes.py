"""Who gets each queue's messages."""

from msgspec import Struct

from router.core.queues.memory.lossy import Tap
from router.core.queues.memory.paged import PagedSubscription
from router.core.queues.patterns import PatternIndex
from router.core.queues.stored.group import Group
from router.core.queues.subscription import Subscription
from router.wire.names import check_queue

RECENT_QUEUES = 256  # whose routes are kept


class Route(Struct, frozen=True):
    groups: tuple[Group, ...]
    paged: tuple[PagedSubscription, ...]  # plain and lossy subscriptions
    taps: tuple[Tap, ...]  # which do not count as receivers


class Routes(dict[bytes, Route]):
    """Any queue may be looked up. One whose name is bad raises BadValue."""

    def __init__(self, groups: dict[tuple[bytes, bytes], Group]) -> None:
        self._groups = groups
        self.index: PatternIndex[Subscription] = PatternIndex()

    def __missing__(self, queue: bytes) -> Route:
        found = dict.fromkeys(map(self._receiver, self.index.match(check_queue(queue))))
        if len(self) >= RECENT_QUEUES:
            self.clear()
        paged = [each for each in found if isinstance(each, PagedSubscription)]
        route = self[queue] = Route(
            tuple(each for each in found if isinstance(each, Group)),
            tuple(each for each in paged if not isinstance(each, Tap)),
            tuple(each for each in paged if isinstance(each, Tap)),
        )
        return route

    def add(self, subscription: Subscription) -> None:
        self.index.add(subscription.pattern, subscription)
        self.clear()

    def remove(self, subscription: Subscription) -> None:
        self.index.remove(subscription.pattern, subscription)
        self.clear()

    def is_taken(self, queue: bytes) -> bool:
        return bool(self[queue].groups or self[queue].paged)

    def _receiver(self, match: Subscription) -> Subscription:
        """A group that goes `into` another is replaced by that one."""
        if isinstance(match, Group) and (into := match.policy.into):
            return self._groups.get((into.encode(), match.name), match)
        return match
