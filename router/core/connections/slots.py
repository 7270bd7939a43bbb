"""Who holds which slot."""

import heapq
from collections.abc import Callable, Iterator

from router.core.connections.connection import Connection
from router.wire.ids import MAX_GENERATION, RouterId


class GenerationsUsedUp(Exception):
    """A slot would need a generation past 2**64 - 1."""


class SlotTable:
    """The lists grow to the most slots ever held at once; the slots beyond are yet unused."""

    def __init__(self, total: int, first_generation: int) -> None:
        self.total = total
        self.first_generation = first_generation
        self.holders: list[Connection | None] = []
        self.generations: list[int] = []
        self._freed: list[int] = []  # a heap

    def __iter__(self) -> Iterator[Connection]:
        return filter(None, self.holders)

    @property
    def used(self) -> int:
        return len(self.holders) - len(self._freed)

    def is_full(self) -> bool:
        return self.used == self.total

    def take(self, make: Callable[[RouterId], Connection]) -> Connection:
        """Make a connection for the next generation of the lowest free slot."""
        if self._freed:
            slot = self._freed[0]
            if self.generations[slot] == MAX_GENERATION:
                raise GenerationsUsedUp(f"slot {slot} has used up its generations")
            heapq.heappop(self._freed)
            self.generations[slot] += 1
        else:
            slot = len(self.holders)
            self.holders.append(None)
            self.generations.append(self.first_generation)
        connection = self.holders[slot] = make(RouterId(slot, self.generations[slot]))
        return connection

    def free(self, slot: int) -> None:
        self.holders[slot] = None
        heapq.heappush(self._freed, slot)
