"""How each connection can be reached: by its id, or by its name."""

from collections import deque

from router.core.connections.connection import Connection
from router.core.connections.output import Output
from router.wire import frames

MAX_KICKED = 1_024


class Directory:
    """The connections that take messages. One look-up checks slot, generation and state."""

    def __init__(self) -> None:
        self.routes: dict[bytes, Output] = {}  # by the first 13 bytes of a Send's body
        self._by_id: dict[bytes, Connection] = {}  # by the id's text form
        self._by_name: dict[bytes, deque[Connection]] = {}  # the next to take a message is first
        self.by_client_id: dict[bytes, Connection] = {}
        self._kicked: dict[bytes, None] = {}  # the ids of clients that have yet to come back
        self._open = True

    def add(self, connection: Connection) -> None:
        """Make it reachable by its id, and by its name if it has one by now."""
        if connection.client_id:
            self.by_client_id[connection.client_id] = connection
            if connection.client_id in self._kicked:
                del self._kicked[connection.client_id]
                connection.note_kicked()
        if self._open:
            self.routes[_route(connection)] = connection.output
            self._by_id[str(connection.id).encode()] = connection
            if connection.name:
                self._by_name.setdefault(connection.name, deque()).append(connection)

    def name_is_free(self, name: bytes, shared: bool) -> bool:
        holders = self._by_name.get(name)
        return not holders or (shared and holders[0].shared)

    def find(self, address: bytes) -> deque[Connection]:
        """The holders of a name or of an id in text form; a name never looks like an id."""
        if connection := self._by_id.get(address):
            return deque((connection,))
        return self._by_name.get(address) or deque()

    def forget_client(self, connection: Connection) -> None:
        self.by_client_id.pop(connection.client_id, None)

    def withdraw(self, connection: Connection) -> None:
        """Make it unreachable. Doing so twice is harmless."""
        self.routes.pop(_route(connection), None)
        self._by_id.pop(str(connection.id).encode(), None)
        if connection in (holders := self._by_name.get(connection.name, deque())):
            holders.remove(connection)
            if not holders:
                del self._by_name[connection.name]

    def remember_kick(self, connection: Connection) -> None:
        self._kicked[connection.client_id] = None
        if len(self._kicked) > MAX_KICKED:
            del self._kicked[next(iter(self._kicked))]

    def close(self) -> None:
        """Make everyone Unavailable, for good."""
        self._open = False
        self.routes.clear()
        self._by_id.clear()
        self._by_name.clear()


def _route(connection: Connection) -> bytes:
    return bytes([frames.SEND.type]) + connection.packed_id
