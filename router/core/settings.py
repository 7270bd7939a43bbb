"""The settings that the core obeys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from router.core.region import PAGE_BYTES
from router.wire.errors import OutOfRange
from router.wire.ids import MAX_GENERATION, MAX_SLOT
from router.wire.limits import MAX_WINDOW, check_count, check_range, check_retry_timeout
from router.wire.names import check_name, check_pattern, check_token

MIN_QUEUE_MEMORY = 2 * PAGE_BYTES  # one subscription's own page, and a shared one
MIN_STORE_SIZE = 2**20
MAX_RETRIES = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    slots: int = 1_024
    queue_memory: int = 256 * 2**20
    store_size: int = 10 * 2**30
    max_queued: int | None = None
    first_generation: int | None = None
    groups: Sequence[str] = ()
    subscriber_window_size: int = 128
    subscriber_retry_timeout: float = 10.0
    max_subscriber_retries: int = 3
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_count("slots", self.slots, 1, MAX_SLOT)
        check_count("queue_memory", self.queue_memory, 0, 2**80)
        if 0 < self.queue_memory < MIN_QUEUE_MEMORY:
            raise OutOfRange(
                "queue_memory",
                f"is {self.queue_memory:,} bytes; it must be at least "
                f"{MIN_QUEUE_MEMORY:,}, or 0 for no queues",
            )
        check_range("store_size", self.store_size, MIN_STORE_SIZE, 2**62, " bytes")
        if self.max_queued is not None:
            check_count("max_queued", self.max_queued, 1, 2**32)
        if self.first_generation is not None:
            check_count("first_generation", self.first_generation, 1, MAX_GENERATION)
        check_count("subscriber_window_size", self.subscriber_window_size, 1, MAX_WINDOW)
        check_retry_timeout("subscriber_retry_timeout", self.subscriber_retry_timeout)
        check_count("max_subscriber_retries", self.max_subscriber_retries, 0, MAX_RETRIES)
        if self.token is not None:
            check_token(self.token)
        if isinstance(self.groups, str):
            raise TypeError(f"groups must be a list, such as [{self.groups!r}]")
        object.__setattr__(self, "groups", tuple(self.groups))
        if self.declared_groups() and not self.queue_memory:
            raise ValueError("this server has no queues, and so no groups: its --queue-memory is 0")

    @property
    def read_ahead_memory(self) -> int:
        """The bytes that all groups together may have read ahead from the store."""
        return max(4 * 2**20, self.queue_memory // 8)

    def declared_groups(self) -> list[tuple[bytes, bytes]]:
        """The pattern and the name of each group that exists from the start."""
        groups = {}
        for declaration in self.groups:
            pattern, equals, name = declaration.rpartition("=")
            if not equals:
                raise ValueError(f"the group {declaration!r} is not PATTERN=NAME")
            groups[check_pattern(pattern.strip()), check_name(name.strip(), "group name")] = True
        return list(groups)
