"""The settings that the core obeys."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from router.core.region import PAGE_BYTES
from router.wire.errors import OutOfRange
from router.wire.ids import MAX_GENERATION, MAX_SLOT
from router.wire.limits import (
    DEFAULT_LARGE_PAYLOAD,
    MAX_LARGE_PAYLOAD,
    MAX_OVERHEAD,
    MAX_PAYLOAD,
    MAX_RETRIES,
    MAX_WINDOW,
    check_count,
    check_range,
    check_retry_timeout,
)
from router.wire.names import check_name, check_pattern, check_token

MIN_QUEUE_MEMORY = 2 * PAGE_BYTES  # one subscription's own page, and a shared one
MIN_STORE_SIZE = 2**20
MAX_GROUPS = 10_000
PLAIN_RETRY_TIMEOUT = 10.0
GROUP_RETRY_TIMEOUT = 1_800.0  # so that a job may hold the GIL, block a loop or wait in a pool


@dataclass(frozen=True, kw_only=True)
class Settings:
    slots: int = 1_024
    queue_memory: int = 256 * 2**20
    store_size: int = 10 * 2**30
    max_payload: int = DEFAULT_LARGE_PAYLOAD
    max_queued: int | None = None
    first_generation: int | None = None
    groups: Sequence[str] = ()
    subscriber_window_size: int = 128
    subscriber_retry_timeout: float | None = None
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
        check_range("max_payload", self.max_payload, MAX_PAYLOAD, MAX_LARGE_PAYLOAD, " bytes")
        if self.max_queued is not None:
            check_count("max_queued", self.max_queued, 1, 2**32)
        if self.first_generation is not None:
            check_count("first_generation", self.first_generation, 1, MAX_GENERATION)
        check_count("subscriber_window_size", self.subscriber_window_size, 1, MAX_WINDOW)
        if self.subscriber_retry_timeout is not None:
            check_retry_timeout("subscriber_retry_timeout", self.subscriber_retry_timeout)
        check_count("max_subscriber_retries", self.max_subscriber_retries, 0, MAX_RETRIES)
        if self.token is not None:
            check_token(self.token)
        if isinstance(self.groups, str):
            raise TypeError(f"groups must be a list, such as [{self.groups!r}]")
        object.__setattr__(self, "groups", tuple(self.groups))
        check_count("the count of groups", len(self.groups), 0, MAX_GROUPS)
        if self.declared_groups() and not self.queue_memory:
            raise ValueError("this server has no queues, and so no groups: its --queue-memory is 0")

    @property
    def read_ahead_memory(self) -> int:
        """The bytes that all groups together may have read ahead from the store."""
        return max(4 * 2**20, self.queue_memory // 8)

    @property
    def large_memory(self) -> int:
        """The bytes for messages that travel in parts."""
        return max(4 * (self.max_payload + MAX_OVERHEAD), self.queue_memory // 4)

    def retry_timeout(self, in_group: bool) -> float:
        """For a member that asks for none."""
        default = GROUP_RETRY_TIMEOUT if in_group else PLAIN_RETRY_TIMEOUT
        return self.subscriber_retry_timeout or default

    def declared_groups(self) -> list[tuple[bytes, bytes]]:
        """The pattern and the name of each group that exists from the start."""
        groups = {}
        for declaration in self.groups:
            pattern, equals, name = declaration.rpartition("=")
            if not equals:
                raise ValueError(f"the group {declaration!r} is not PATTERN=NAME")
            groups[check_pattern(pattern.strip()), check_name(name.strip(), "group name")] = True
        return list(groups)
