"""Reading the answers to questions about the server."""

import json
from typing import Any, NamedTuple

from router.wire import frames
from router.wire.headers import read_headers, unpack_message
from router.wire.ids import RouterId


class Peer(NamedTuple):
    """A connected client: its id, its name or None, and whether that name is shared."""

    id: RouterId
    name: str | None
    shared: bool


class DeadLetterInfo(NamedTuple):
    """A copy of a dead letter, which stays where it is. `number` rises with each death.

    Its times are in seconds since 1970, as `time.time()` gives them.
    """

    number: int
    queue: str
    pattern: str
    group: str | None
    attempt: int
    reason: str
    payload: bytes
    id: str
    headers: dict[str, str]
    published_at: float
    died_at: float


def read_peers(_: int, detail: bytes) -> list[Peer]:
    return [Peer(RouterId.parse(p["id"]), p["name"], p["shared"]) for p in json.loads(detail)]


def read_dead_letter(
    number: int,
    attempt: int,
    _: int,
    id: bytes,
    published_at: int,
    died_at: int,
    has_headers: int,
    *rest: Any,
) -> DeadLetterInfo:
    """Read the fields of a DeadLetterWith frame that follow its subscriber."""
    queue, pattern, group, reason = (text.decode(errors="replace") for text in rest[:4])
    headers, payload = unpack_message(rest[4], bool(has_headers))
    facts = id.hex(), read_headers(headers), published_at / 1e6, died_at / 1e6
    return DeadLetterInfo(number, queue, pattern, group or None, attempt, reason, payload, *facts)


def read_dead_letters(_: int, detail: bytes) -> list[DeadLetterInfo]:
    letters, rest = [], memoryview(detail)
    while rest:
        end = 4 + int.from_bytes(rest[:4])
        letters.append(read_dead_letter(*frames.DEAD_LETTER_WITH.unpack(rest[4:end])[1:]))
        rest = rest[end:]
    return letters
