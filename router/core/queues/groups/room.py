"""How much of the store is taken.

A job is charged, when it is accepted, for all that it must ever store. So to finish one never needs
room. History takes only what is spare, and the store keeps it within that.
"""

from collections.abc import Callable

HISTORY_SHARE = 8  # it may take one part in this many
KEPT_FOR_EMPTY = 16  # likewise, what is kept for groups that are empty


class Room:
    def __init__(self, limit: int, disk_free: int, history: int) -> None:
        self.limit, self.disk_free, self.history = limit, disk_free, history
        self._before_last_part = limit - limit // KEPT_FOR_EMPTY
        self.used = 0  # by jobs, dead letters and keys
        self.unwritten = 0  # of that
        self.dead = self.dead_size = 0

    def free(self) -> int:
        """The bytes that are free in the store or on its disk, whichever is less."""
        in_store, on_disk = self.limit - self.used, self.disk_free - self.unwritten
        free = in_store if in_store < on_disk else on_disk
        return free if free > 0 else 0

    def for_group(
        self, size: int, is_empty: Callable[[], bool], is_follow_up: bool, granted: bool
    ) -> int:
        """A group may grow while it holds less than is still free, so a stuck one stops at half.

        Many stuck ones could halve the rest to nothing, so the last part is for empty groups.

        A follow-up may go a little past both limits. Only finished jobs make room, and none would
        finish if every worker waited to publish to its own full group.
        """
        free = self.free()
        if (size < free or granted) and (self.used <= self._before_last_part or is_empty()):
            return free
        whole = self.used + free
        return free if is_follow_up and size < whole * 9 // 16 and free > whole // 32 else 0

    def history_limit(self) -> int:
        """When room is short, it may take half of what is left, so no publisher lacks any."""
        left = min(self.limit - self.used, self.disk_free + self.history)
        return max(0, min(self.limit // HISTORY_SHARE, left // 2))

    def is_short_of_disk(self) -> bool:
        return self.disk_free < self.limit - self.used
