"""The table of slots."""

from collections.abc import Iterator
from itertools import chain, islice

from router.core.broker import Broker
from router.core.connections.connection import Connection
from router.core.status.diagnostics import Facts, Pace, is_starved
from router.core.status.query import Query, paging, words_of
from router.wire.text import searchable

_OF_A_CLIENT = "name", "account", "peer", "process", "age", "waiting", "bytes_in", "bytes_out"
_STATES = {"s": "stalled", "c": "closing", "a": "active", ".": "free"}  # worst first


def list_slots(broker: Broker, query: Query, pace: Pace) -> Facts:
    table = broker.slots
    marks = "".join([_mark(broker, connection) for connection in pace(table.holders)])
    order: Iterator[int] = chain.from_iterable(_find(marks, mark) for mark in _STATES)
    matching = len(marks)
    if words := words_of(query.filter):
        found = [slot for slot in pace(order) if _matches(broker, slot, marks[slot], words)]
        found.sort(key=lambda slot: not _is_named(table.holders[slot], words))
        order, matching = iter(found), len(found)
    elif query.unused:
        order, matching = chain(order, range(len(marks), table.total)), table.total
    pages, rows = paging(matching, query.page, query.rows)
    shown = list(islice(order, rows.start, rows.stop))
    marks = marks.ljust(table.total, ".")
    return {
        "total": table.total,
        "used": table.used,
        "stalled": marks.count("s"),
        "closing": marks.count("c"),
        "map": marks,
        **pages,
        "rows": [_slot(broker, slot, marks[slot]) for slot in shown],
    }


def _mark(broker: Broker, connection: Connection | None) -> str:
    if connection is None:
        return "."
    if connection.cause:
        return "c"
    return "s" if connection.output.stalled or is_starved(broker, connection.output) else "a"


def _find(marks: str, mark: str) -> Iterator[int]:
    slot = -1
    while (slot := marks.find(mark, slot + 1)) >= 0:
        yield slot


def _matches(broker: Broker, slot: int, mark: str, words: list[str]) -> bool:
    if words in ([str(slot)], ["slot", str(slot)], [_STATES[mark]]):
        return True
    connection = broker.slots.holders[slot]
    return connection is not None and all(is_known_by(connection, word) for word in words)


def _is_named(connection: Connection | None, words: list[str]) -> bool:
    return connection is not None and words == [searchable(connection.name.decode())]


def is_known_by(connection: Connection, word: str) -> bool:
    """A number is a port, a process id, a generation or a part of a name. Most ids contain it."""
    if word not in connection.search_text or not word.isdecimal():
        return word in connection.search_text
    port, generation = connection.peer.rpartition(":")[2], connection.id.generation
    return word in (port, str(connection.pid), str(generation)) or word.encode() in connection.name


def _slot(broker: Broker, slot: int, mark: str) -> Facts:
    table = broker.slots
    was_used = slot < len(table.holders)
    generation = table.generations[slot] if was_used else 0
    row = {
        "slot": slot,
        "generation": str(generation),  # it does not fit a JavaScript number
        "state": _STATES[mark],
        "reused": max(0, generation - table.first_generation),
    }
    connection = table.holders[slot] if was_used else None
    if connection is None:
        return row | dict.fromkeys(_OF_A_CLIENT)
    return row | {
        "name": connection.name.decode() or None,
        "account": connection.account.name or None,
        "peer": connection.peer,
        "process": connection.process,
        "age": round(broker.scheduler.now - connection.opened_at, 3),
        "waiting": connection.output.waiting,
        "bytes_in": connection.bytes_in,
        "bytes_out": connection.output.bytes_out,
    }
