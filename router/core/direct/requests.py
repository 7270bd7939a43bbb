"""The requests that were delivered and await their replies."""

from router.core.connections.connection import Connection
from router.core.trim import trim
from router.wire.errors import Code, Refusal
from router.wire.limits import MAX_CALLS


class PendingRequests:
    """A request is known to its caller by a tag, and to its callee by the caller's id as well."""

    def __init__(self) -> None:
        self._made: dict[Connection, dict[int, Connection]] = {}  # the callee of each tag
        self._owed: dict[Connection, dict[tuple[bytes, int], Connection]] = {}  # each caller

    def __bool__(self) -> bool:
        return any(self._made.values())

    def check_new(self, caller: Connection, tag: int) -> None:
        made = self._made.get(caller, ())
        if tag in made:
            raise Refusal(
                Code.BAD_VALUE, f"the tag {tag} belongs to a request that awaits its reply"
            )
        if len(made) >= MAX_CALLS:
            raise Refusal(
                Code.LIMIT, f"{MAX_CALLS} requests await their replies, which is the limit"
            )

    def add(self, caller: Connection, tag: int, callee: Connection) -> None:
        self._made.setdefault(caller, {})[tag] = callee
        self._owed.setdefault(callee, {})[caller.packed_id, tag] = caller

    def find_caller(self, callee: Connection, caller_id: bytes, tag: int) -> Connection | None:
        owed = self._owed.get(callee)
        return owed.get((caller_id, tag)) if owed else None

    def remove(self, caller: Connection, tag: int) -> None:
        made = self._made.get(caller)
        if made and (callee := made.pop(tag, None)):
            owed = self._owed[callee]
            del owed[caller.packed_id, tag]
            trim(owed)

    def forget(self, connection: Connection) -> list[tuple[Connection, int]]:
        """Remove its requests both ways. Return the caller and the tag of each that it owed."""
        for tag in list(self._made.get(connection, ())):
            self.remove(connection, tag)
        unanswered = [(caller, tag) for (_, tag), caller in self._owed.get(connection, {}).items()]
        for caller, tag in unanswered:
            self.remove(caller, tag)
        self._made.pop(connection, None)
        self._owed.pop(connection, None)
        return unanswered
