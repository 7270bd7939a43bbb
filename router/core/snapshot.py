"""The core's state as plain data. It holds no payload and no secret."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from router.core.broker import Broker
from router.core.connection import Connection
from router.core.region import PAGE_BYTES, SLOT_BYTES
from router.core.subscription import Subscription
from router.core.trouble import describe_trouble, is_full, is_starved

MAX_ROWS = 200
_STATES = {"s": "stalled", "c": "closing", "a": "active", ".": "free"}  # worst first


@dataclass(frozen=True, kw_only=True)
class Query:
    """Which rows of the two long tables are wanted. Pages count from 1."""

    page: int = 1
    filter: str = ""
    unused: bool = True  # whether to list slots that never had a connection
    queue_page: int = 1
    rows: int = 100


def snapshot(broker: Broker, query: Query) -> dict[str, Any]:
    ledger, pool, queues = broker.ledger, broker.queues.pool, broker.queues
    now = broker.agenda.now
    marks = "".join([_mark(broker, connection) for connection in broker.slots.holders])
    trouble = describe_trouble(broker, stalled=_find(marks, "s"))
    return {
        "health": "draining" if broker.draining else "trouble" if trouble else "ok",
        "trouble": trouble,
        "region": {
            "bytes": len(broker.region.view),
            "used_bytes": broker.slots.used * SLOT_BYTES + pool.used * PAGE_BYTES,
            "slot_bytes": SLOT_BYTES,
            "page_bytes": PAGE_BYTES,
            "pages": pool.total,
            "pages_used": pool.used,
            "shared_pages": pool.shared,
            "shared_pages_used": pool.shared - pool.shared_free,
        },
        "messages": {
            "accepted": ledger.accepted,
            "busy": ledger.busy,
            "unavailable": ledger.unavailable,
            "refused": ledger.refused,
            "published": ledger.published,
            "written": ledger.written,
            "copies": ledger.copies,
            "acked": ledger.acked,
            "retries": ledger.retries,
            "dead": ledger.dead,
        },
        "discards": {reason.value: count for reason, count in ledger.discards.items()},
        "disconnects": {cause.value: count for cause, count in ledger.disconnects.items()},
        "recent_disconnects": [
            {
                "age": round(now - end.at, 3),
                "client": end.client,
                "peer": end.peer,
                "cause": end.cause.value,
                "detail": end.detail,
            }
            for end in ledger.recent_disconnects
        ],
        "slots": _slots(broker, marks, query),
        "subscriptions": _subscriptions(broker, query),
        "dead_letters": {
            "count": len(queues.dead_letters),
            "bytes": len(queues.dead_letters.backlog.pages) * PAGE_BYTES,
            "limit_bytes": pool.for_dead_letters * PAGE_BYTES,
        },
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


def _paging(matching: int, page: int, rows: int) -> tuple[dict[str, int], int, int]:
    """What to tell the reader, and where the page starts and stops."""
    rows = max(0, min(rows, MAX_ROWS))
    pages = max(1, -(-matching // rows)) if rows else 1
    page = max(1, min(page, pages))
    return {"matching": matching, "page": page, "pages": pages}, (page - 1) * rows, page * rows


def _slots(broker: Broker, marks: str, query: Query) -> dict[str, Any]:
    table = broker.slots
    order: Iterator[int] = chain.from_iterable(_find(marks, mark) for mark in _STATES)
    matching = len(marks)
    if wanted := query.filter.strip().casefold():
        found = [slot for slot in order if _matches(broker, slot, marks[slot], wanted)]
        order, matching = iter(found), len(found)
    elif query.unused:
        order, matching = chain(order, range(len(marks), table.total)), table.total
    paging, start, stop = _paging(matching, query.page, query.rows)
    marks_of_all = marks.ljust(table.total, ".")
    return {
        "total": table.total,
        "used": table.used,
        "stalled": marks.count("s"),
        "closing": marks.count("c"),
        "map": marks_of_all,
        **paging,
        "rows": [_slot(broker, slot, marks_of_all[slot]) for slot in islice(order, start, stop)],
    }


def _matches(broker: Broker, slot: int, mark: str, wanted: str) -> bool:
    """A number picks one slot; anything else a state, or a part of a name, an id or a peer."""
    if wanted.isdecimal() or wanted in _STATES.values():
        return wanted in (str(slot), _STATES[mark])
    connection = broker.slots.holders[slot]
    return connection is not None and wanted in connection.search_text


def _slot(broker: Broker, slot: int, mark: str) -> dict[str, Any]:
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
        return row | dict.fromkeys(("name", "peer", "age", "waiting", "bytes_in", "bytes_out"))
    return row | {
        "name": connection.name.decode() or None,
        "peer": connection.peer,
        "age": round(broker.agenda.now - connection.opened_at, 3),
        "waiting": connection.output.waiting,
        "bytes_in": connection.bytes_in,
        "bytes_out": connection.output.bytes_out,
    }


def _subscriptions(broker: Broker, query: Query) -> dict[str, Any]:
    everything = broker.queues.subscriptions.values()
    paging, start, stop = _paging(len(everything), query.queue_page, query.rows)
    worst = heapq.nlargest(stop, everything, key=lambda s: (is_full(broker, s), len(s)))
    return {
        "total": len(everything),
        "limit": broker.queues.pool.guaranteed,
        "subscribers": broker.queues.subscribers,
        "full": sum(is_full(broker, s) for s in everything),
        "backlog": sum(len(s) for s in everything),
        **paging,
        "rows": [_subscription(broker, s) for s in worst[start:]],
    }


def _subscription(broker: Broker, subscription: Subscription) -> dict[str, Any]:
    age = subscription.oldest_age()
    alone = None if subscription.group else next(iter(subscription.members))
    return {
        "pattern": subscription.pattern.decode(),
        "kind": subscription.kind,
        "group": subscription.group.decode() or None,
        "client": str(alone.connection) if alone else None,
        "full": is_full(broker, subscription),
        "backlog": len(subscription),
        "bytes": len(subscription.backlog.pages) * PAGE_BYTES,
        "oldest": None if age is None else round(age, 3),
        "members": len(subscription.members),
        "window": sum(member.window for member in subscription.members),
        "in_flight": subscription.in_flight(),
        "delayed": len(subscription.delayed),
        "acked": subscription.acked,
        "retries": subscription.retries,
        "dead": subscription.dead,
    }
