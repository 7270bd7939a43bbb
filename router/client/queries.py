"""Reading the answers to questions about the server."""

import json
from typing import NamedTuple

from router.wire import frames
from router.wire.ids import RouterId


class Peer(NamedTuple):
    """A connected client: its id, its name or None, and whether that name is shared."""

    id: RouterId
    name: str | None
    shared: bool


class DeadLetterInfo(NamedTuple):
    """A copy of a dead letter, which stays where it is. `number` rises with each death."""

    number: int
    queue: str
    pattern: str
    group: str | None
    attempt: int
    reason: str
    payload: bytes


def read_peers(_: int, detail: bytes) -> list[Peer]:
    return [Peer(RouterId.parse(p["id"]), p["name"], p["shared"]) for p in json.loads(detail)]


def read_dead_letter(number: int, attempt: int, _: int, *rest: bytes) -> DeadLetterInfo:
    """Read the fields of a DeadLetter frame that follow its subscriber."""
    *texts, payload = rest
    queue, pattern, group, reason = (text.decode(errors="replace") for text in texts)
    return DeadLetterInfo(number, queue, pattern, group or None, attempt, reason, bytes(payload))


def read_dead_letters(_: int, detail: bytes) -> list[DeadLetterInfo]:
    letters, rest = [], memoryview(detail)
    while rest:
        end = 4 + int.from_bytes(rest[:4])
        letters.append(read_dead_letter(*frames.DEAD_LETTER.unpack(rest[4:end])[1:]))
        rest = rest[end:]
    return letters
