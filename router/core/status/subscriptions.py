"""The table of subscriptions, and each group's figures for the metrics."""

import heapq
from collections import Counter
from typing import Any

from router.core.broker import Broker
from router.core.connections.connection import Connection
from router.core.queues.groups.group import Group
from router.core.queues.subscription import Subscription
from router.core.settings import MAX_GROUPS
from router.core.status.diagnostics import (
    RANKS,
    Condition,
    Conditions,
    Facts,
    Pace,
    describe,
    group_name,
    kind_of,
)
from router.core.status.query import Query, paging, words_of
from router.core.status.slots import is_known_by
from router.wire.text import searchable


def list_subscriptions(broker: Broker, conditions: Conditions, query: Query, pace: Pace) -> Facts:
    def place(each: Subscription) -> tuple[Any, ...]:
        state, is_inexact = conditions[each][0], exact and exact not in _names(each)
        if query.by_name:
            return is_inexact, RANKS[state], each.pattern, group_name(each) or "", each.id
        return is_inexact, state is not Condition.FULL, -len(each), RANKS[state]

    exact = searchable(query.queue_filter).strip()
    found, counts = list(conditions), Counter(its[0] for its in conditions.values())
    for word in words_of(query.queue_filter):
        takers = _takers(broker, query.queue_filter, word)
        found = [s for s in pace(found) if s in takers or word in conditions[s] or _has(s, word)]
    pages, rows = paging(len(found), query.queue_page, query.rows)
    chosen = heapq.nsmallest(rows.stop, pace(found), place)[rows]
    return {
        "total": len(conditions),
        "limit": broker.engine.pool.owned + MAX_GROUPS,
        "subscribers": broker.engine.members.used,
        "full": counts[Condition.FULL],
        "states": {condition.value: counts[condition] for condition in Condition},
        "backlog": sum(map(len, pace(conditions))),
        **pages,
        "rows": [describe(each, conditions[each]) for each in pace(chosen)],
    }


def measure_groups(conditions: Conditions, most: int, pace: Pace) -> list[Facts]:
    """If there are more than `most`, it takes those in trouble, and then the oldest backlogs."""

    def place(group: Group) -> tuple[int, float]:
        rank = min(RANKS[conditions[group][0]], RANKS[Condition.DEAD])
        return rank, -(group.oldest_age() or 0)

    groups = [each for each in conditions if isinstance(each, Group)]
    if len(groups) > most:
        groups = heapq.nsmallest(most, pace(groups), place)
    return [measure(group, conditions[group]) for group in pace(groups)]


def measure(group: Group, conditions: tuple[Condition, ...]) -> Facts:
    return describe(group, conditions) | {
        "published": group.backlog.published,
        "cancelled": group.backlog.cancelled,
        "expired": group.backlog.expired,
        "failed": group.retries + group.died,
        "waits": group.figures.waits.read(),
        "runs": group.figures.runs.read(),
    }


def _takers(broker: Broker, filter: str, word: str) -> set[Subscription]:
    """Those whose patterns match the word as a queue's name, as typed or in small letters."""
    names = {word, *(typed for typed in filter.split() if searchable(typed) == word)}
    match = broker.engine.routes.index.match
    return {each for name in names for each in match(name.encode(errors="replace"))}


def _names(subscription: Subscription) -> set[str]:
    clients = (member.client for member in subscription.members)
    members = (each.name.decode() for each in clients if isinstance(each, Connection))
    names = subscription.pattern.decode(), group_name(subscription) or "", *members
    return set(map(searchable, names))


def _has(subscription: Subscription, word: str) -> bool:
    """In its names, or in those of its members. A few words of the page's own match any."""
    names = searchable(f"{group_name(subscription) or ''} {subscription.pattern.decode()}")
    clients = (member.client for member in subscription.members)
    return (
        word in names
        or word in (kind_of(subscription), "on", "letters")
        or any(isinstance(each, Connection) and is_known_by(each, word) for each in clients)
    )
