"""Who holds which slot, and how each can be reached."""

import heapq
from collections import deque

from router.core.connection import Connection
from router.core.output import Output
from router.wire import frames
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

    @property
    def used(self) -> int:
        return len(self.holders) - len(self._freed)

    def take(self) -> RouterId | None:
        """The next generation of the lowest free slot. The caller fills in `holders`."""
        if self._freed:
            slot = self._freed[0]
            if self.generations[slot] == MAX_GENERATION:
                raise GenerationsUsedUp(f"slot {slot} has used up its generations")
            heapq.heappop(self._freed)
            self.generations[slot] += 1
        elif (slot := len(self.holders)) < self.total:
            self.holders.append(None)
            self.generations.append(self.first_generation)
        else:
            return None
        return RouterId(slot, self.generations[slot])

    def free(self, slot: int) -> None:
        self.holders[slot] = None
        heapq.heappush(self._freed, slot)


class Directory:
    """The connections that take messages. One look-up checks slot, generation and state."""

    def __init__(self) -> None:
        self.routes: dict[bytes, Output] = {}  # by the first 13 bytes of a Send's body
        self._by_id: dict[bytes, Connection] = {}  # by the id's text form
        self._by_name: dict[bytes, deque[Connection]] = {}  # the next to take a message is first
        self._open = True

    def add(self, connection: Connection) -> None:
        if self._open:
            self.routes[_route(connection)] = connection.output
            self._by_id[str(connection.id).encode()] = connection

    def name_is_free(self, name: bytes, shared: bool) -> bool:
        holders = self._by_name.get(name)
        return not holders or (shared and holders[0].shared)

    def add_name(self, connection: Connection) -> None:
        if self._open:
            self._by_name.setdefault(connection.name, deque()).append(connection)

    def find(self, address: bytes) -> deque[Connection]:
        """The holders of a name or of an id in text form; a name never looks like an id."""
        if connection := self._by_id.get(address):
            return deque((connection,))
        return self._by_name.get(address) or deque()

    def remove(self, connection: Connection) -> None:
        self.routes.pop(_route(connection), None)
        self._by_id.pop(str(connection.id).encode(), None)
        if holders := self._by_name.get(connection.name):
            holders.remove(connection)
            if not holders:
                del self._by_name[connection.name]

    def close(self) -> None:
        """Make everyone Unavailable, for good."""
        self._open = False
        self.routes.clear()
        self._by_id.clear()
        self._by_name.clear()


def _route(connection: Connection) -> bytes:
    return bytes([frames.SEND.type]) + connection.packed_id
