"""What the engine needs of those who take its messages."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from router.store.records import Death, Envelope
from router.wire.batches import slices


class Run(NamedTuple):
    """Messages with consecutive numbers, which are handed out together."""

    first: int  # the first one's number
    attempt: int
    envelope: Envelope
    lengths: tuple[int, ...]
    payloads: bytes | memoryview  # end to end. Unless it is large, it is good only during `take`
    death: Death | None  # of a dead letter, which is alone in its run
    source: Any  # where its subscription keeps them
    keys: tuple[bytes, ...] = ()  # of each, or none at all
    partition: bytes = b""

    def each(self) -> Iterator["Run"]:
        """A run for each message, which is good for as long as it is kept."""
        for index, payload in enumerate(slices(self.lengths, memoryview(self.payloads))):
            yield self._replace(
                first=self.first + index,
                envelope=self.envelope.from_index(index),
                lengths=(len(payload),),
                payloads=bytes(payload),
                keys=self.keys[index : index + 1],
            )


class Rights(Protocol):
    """What a client's account allows."""

    name: str
    is_admin: bool

    def may_write(self, queue: bytes) -> bool: ...

    def may_use(self, pattern: bytes, group: bytes) -> bool: ...


class Client(Protocol):
    """The program that a consumer belongs to."""

    client_id: bytes  # the same when it comes back after a break
    bytes_in: int  # rises whenever it is heard from
    label: bytes  # its name, or else its host and process
    was_kicked: bool  # before that break, so it can reclaim nothing

    @property
    def account(self) -> Rights: ...

    @property
    def id(self) -> object:
        """Its address, for an operator."""


class Absent:
    """Stands in for a client that is known only from the store."""

    client_id, bytes_in, was_kicked, id = b"", 0, False, None
    account: Any = None

    def __init__(self, label: bytes) -> None:
        self.label = label


class Consumer:
    """As it is, it takes nothing. It then stands in for a client that is no member just now."""

    __slots__ = ("client", "tag")

    def __init__(self, client: Client, tag: int) -> None:
        """`tag` tells it from its client's other consumers, and is the same when it comes back."""
        self.client, self.tag = client, tag

    def room(self) -> int:
        """The bytes of messages that it can take now. A single message may be larger.

        With 0 it is passed over, until it asks its subscription to `offer` or `serve` it again.
        """
        return 0

    def take(self, run: Run) -> bool:
        """Return False if it cannot take these now."""
        return False

    def dismiss(self) -> None:
        """Its group has been deleted."""
