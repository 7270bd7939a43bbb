"""The core's state as plain data. It holds no payload and no secret."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from statistics import median
from typing import Any

from router.core.connections.connection import Connection
from router.core.queues.registry import MAX_GROUPS
from router.core.queues.stored.group import Group
from router.core.queues.subscription import Subscription
from router.core.region import PAGE_BYTES, SLOT_BYTES
from router.core.status.diagnostics import describe_trouble, is_full, is_starved
from router.core.status.state import State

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


def snapshot(state: State, query: Query) -> dict[str, Any]:
    counters, pool, queues = state.counters, state.queues.pool, state.queues
    now = state.scheduler.now
    marks = "".join([_mark(state, connection) for connection in state.slots.holders])
    trouble = describe_trouble(state, stalled=_find(marks, "s"))
    return {
        "health": "draining" if state.draining else "trouble" if trouble else "ok",
        "trouble": trouble,
        "region": {
            "bytes": len(state.region.view),
            "used_bytes": state.slots.used * SLOT_BYTES + pool.used * PAGE_BYTES,
            "slot_bytes": SLOT_BYTES,
            "page_bytes": PAGE_BYTES,
            "pages": pool.total,
            "pages_used": pool.used,
            "shared_pages": pool.shared,
            "shared_pages_used": pool.shared - pool.shared_free,
        },
        "messages": {
            "accepted": counters.accepted,
            "busy": counters.busy,
            "unavailable": counters.unavailable,
            "refused": counters.refused,
            "published": counters.published,
            "written": counters.written,
            "copies": counters.copies,
            "acked": counters.acked,
            "retries": counters.retries,
            "dead": counters.dead,
        },
        "discards": {reason.value: count for reason, count in counters.discards.items()},
        "disconnects": {cause.value: count for cause, count in counters.disconnects.items()},
        "recent_disconnects": [
            {
                "age": round(now - end.at, 3),
                "client": end.client,
                "peer": end.peer,
                "cause": end.cause.value,
                "detail": end.detail,
            }
            for end in counters.recent_disconnects
        ],
        "slots": _slots(state, marks, query),
        "subscriptions": _subscriptions(state, query),
        "dead_letters": {
            "count": len(queues.dead_letters),
            "bytes": queues.dead_letters.backlog.size,
            "limit_bytes": queues.dead_letters.plain_limit,
        },
        "store": _store(state),
    }


def _store(state: State) -> dict[str, Any]:
    journal, commits = state.queues.journal, state.counters.commits
    return {
        "used_bytes": journal.used,
        "limit_bytes": journal.limit,
        "disk_free_bytes": journal.disk_free,
        "read_ahead_bytes": state.queues.cache.used,
        "commits": sum(commits.counts),
        "commit_seconds": commits.total,
        "commit_buckets": dict(
            zip(map(str, commits.BOUNDS), accumulate(commits.counts), strict=True)
        ),
        "recent_commit_seconds": median(commits.recent) if commits.recent else None,
    }


def _mark(state: State, connection: Connection | None) -> str:
    if connection is None:
        return "."
    if connection.cause:
        return "c"
    return "s" if connection.output.stalled or is_starved(state, connection.output) else "a"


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


def _slots(state: State, marks: str, query: Query) -> dict[str, Any]:
    table = state.slots
    order: Iterator[int] = chain.from_iterable(_find(marks, mark) for mark in _STATES)
    matching = len(marks)
    if wanted := query.filter.strip().casefold():
        found = [slot for slot in order if _matches(state, slot, marks[slot], wanted)]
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
        "rows": [_slot(state, slot, marks_of_all[slot]) for slot in islice(order, start, stop)],
    }


def _matches(state: State, slot: int, mark: str, wanted: str) -> bool:
    """A number picks one slot; anything else a state, or a part of a name, an id or a peer."""
    if wanted.isdecimal() or wanted in _STATES.values():
        return wanted in (str(slot), _STATES[mark])
    connection = state.slots.holders[slot]
    return connection is not None and wanted in connection.search_text


def _slot(state: State, slot: int, mark: str) -> dict[str, Any]:
    table = state.slots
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
        "age": round(state.scheduler.now - connection.opened_at, 3),
        "waiting": connection.output.waiting,
        "bytes_in": connection.bytes_in,
        "bytes_out": connection.output.bytes_out,
    }


def _subscriptions(state: State, query: Query) -> dict[str, Any]:
    everything = state.queues.subscriptions.values()
    paging, start, stop = _paging(len(everything), query.queue_page, query.rows)
    worst = heapq.nlargest(stop, everything, key=lambda s: (is_full(state, s), len(s)))
    return {
        "total": len(everything),
        "limit": state.queues.pool.owned + MAX_GROUPS,
        "subscribers": state.subscribing.count,
        "full": sum(is_full(state, s) for s in everything),
        "backlog": sum(len(s) for s in everything),
        **paging,
        "rows": [_subscription(state, s) for s in worst[start:]],
    }


def _subscription(state: State, subscription: Subscription[Any]) -> dict[str, Any]:
    age = subscription.oldest_age()
    alone = None if subscription.group else next(iter(subscription.members))
    return {
        "pattern": subscription.pattern.decode(),
        "kind": subscription.kind,
        "group": subscription.group.decode() or None,
        "client": str(alone.connection) if alone else None,
        "full": is_full(state, subscription),
        "backlog": len(subscription),
        "bytes": subscription.size(),
        "oldest": None if age is None else round(age, 3),
        "members": len(subscription.members),
        "window": sum(member.window for member in subscription.members),
        "in_flight": subscription.in_flight(),
        "delayed": subscription.delayed(),
        "acked": subscription.acked,
        "retries": subscription.retries,
        "died": subscription.died,
        "dead": subscription.backlog.dead if isinstance(subscription, Group) else subscription.died,
    }
