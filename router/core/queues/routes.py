"""Who gets each queue's messages: the subscriptions whose patterns match its name."""

from itertools import takewhile
from operator import eq
from typing import Generic, TypeVar

from msgspec import Struct

from router.core.queues.groups.group import Group
from router.core.queues.memory.paged import PagedSubscription, Tap
from router.core.queues.subscription import Subscription
from router.core.trim import trim
from router.wire.names import check_queue

T = TypeVar("T")
RECENT_QUEUES = 256  # whose routes are kept


class _Node(Generic[T]):
    """The words of `edge` lead to it from its parent. Its items' patterns end here."""

    __slots__ = ("children", "edge", "items")

    def __init__(self, edge: bytes) -> None:
        self.edge = edge
        self.children: dict[bytes, _Node[T]] = {}  # by the first word of their edges
        self.items: dict[T, None] = {}

    def follow(self, words: list[bytes], at: int) -> int:
        """Match its edge to a queue's words from `at` on. Return where it ends, or 0."""
        for wanted in self.edge.split(b"."):
            if at == len(words):
                return 0
            if wanted == b">":
                return len(words)
            if wanted != words[at] and wanted != b"*":
                return 0
            at += 1
        return at

    def split(self, count: int) -> None:
        """Keep the first `count` words of its edge, and hand all else down to a new child."""
        *kept, rest = self.edge.split(b".", count)
        child = _Node[T](rest)
        child.children, child.items = self.children, self.items
        self.edge, self.items = b".".join(kept), {}
        self.children = {rest.partition(b".")[0]: child}

    def absorb_only_child(self) -> None:
        (child,) = self.children.values()
        self.edge = self.edge + b"." + child.edge
        self.children = child.children
        self.items = child.items


class PatternIndex(Generic[T]):
    """A radix tree of words, so it has at most two nodes for each pattern, however long.

    A look-up follows only the patterns that match so far. Nothing is kept for a queue, so names
    are free.
    """

    def __init__(self) -> None:
        self.root = _Node[T](b"")

    def add(self, pattern: bytes, item: T) -> None:
        node, words = self.root, pattern.split(b".")
        while words:
            node = node.children.setdefault(words[0], _Node(b".".join(words)))
            edge = node.edge.split(b".")
            common = sum(takewhile(bool, map(eq, edge, words)))
            if common < len(edge):
                node.split(common)
            del words[:common]
        node.items[item] = None

    def remove(self, pattern: bytes, item: T) -> None:
        parent, node, word, words = self.root, self.root, b"", pattern.split(b".")
        while words:
            parent, node, word = node, node.children[words[0]], words[0]
            del words[: node.edge.count(b".") + 1]
        del node.items[item]
        trim(node.items)
        if not (node.items or node.children):
            del parent.children[word]
            trim(parent.children)
            node = parent
        if node is not self.root and not node.items and len(node.children) == 1:
            node.absorb_only_child()

    def match(self, queue: bytes) -> list[T]:
        words = queue.split(b".")
        found: list[T] = []
        reached = [(self.root, 0)]
        while reached:
            node, at = reached.pop()
            if at == len(words):
                found += node.items
                continue
            for word in (words[at], b"*", b">"):
                if (child := node.children.get(word)) and (end := child.follow(words, at)):
                    reached.append((child, end))
        return found


class Route(Struct, frozen=True):
    groups: tuple[Group, ...]  # the oldest first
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
        groups = [each for each in found if isinstance(each, Group)]
        paged = [each for each in found if isinstance(each, PagedSubscription)]
        route = self[queue] = Route(
            tuple(sorted(groups, key=lambda group: group.row.age_rank)),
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
