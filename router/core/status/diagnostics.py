"""What is wrong right now, in plain words and worst first."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

from router.core.connections.output import Output
from router.core.counters import Discard
from router.core.queues.subscription import Claim, Subscription
from router.core.status.state import State
from router.wire.limits import MAX_BATCH_BYTES
from router.wire.units import format_duration, format_size, plural

MOST_OF_A_KIND = 3
RECENT_SECONDS = 5  # what caused Busy this lately is still named
LOW_DISK = 2**20
NEGLECT_SECONDS = 60  # a group may be without members for this long before it is named


def is_full(state: State, subscription: Subscription[Any]) -> bool:
    if not subscription.last_busy or not subscription.size():
        return False
    at, _, need = subscription.last_busy
    has_room = subscription.room(Claim(1, False, need if need > MAX_BATCH_BYTES else 0)) >= need
    return not has_room or (len(subscription) > 0 and state.scheduler.now - at < RECENT_SECONDS)


def is_starved(state: State, output: Output) -> bool:
    """Whether senders get Busy because this client has no room for their messages."""
    if output.starved_at is None:
        return False
    return bool(output.credit_waiters) or state.scheduler.now - output.starved_at < RECENT_SECONDS


def describe_trouble(state: State, stalled: Iterator[int]) -> list[str]:
    subscriptions = state.queues.subscriptions.values()
    full, failing, neglected = [], [], []
    for subscription in subscriptions:
        if is_full(state, subscription):
            full.append(subscription)
        elif subscription.members and subscription.is_failing():
            failing.append(subscription)
        elif not subscription.members and (subscription.oldest_age() or 0) > NEGLECT_SECONDS:
            neglected.append(subscription)
    clients = [connection for slot in stalled if (connection := state.slots.holders[slot])]

    lines = _store(state) + [_busy(subscription) for subscription in _largest(full)]
    lines += _more(len(full), "full subscription")
    lines += [f"The {subscription} {_failing(subscription)}" for subscription in _largest(failing)]
    lines += _more(len(failing), "failing subscription")
    for client in clients[:MOST_OF_A_KIND]:
        if is_starved(state, client.output):
            lines.append(f"Busy on client {client}: it is not taking its messages fast enough")
        else:
            waiting = format_size(client.output.waiting)
            lines.append(f"Client {client} is stalled: {waiting} wait for it to read")
    lines += _more(len(clients), "stalled client")
    if state.slots.used == state.slots.total:
        lines.append(f"All {state.slots.total:,} slots are taken: new clients are refused")
    for group in _largest(neglected):
        lines.append(
            f"Nobody works on {group}: it holds {plural(len(group), 'message')}, {_oldest(group)}"
        )
    lines += _more(len(neglected), "idle group")
    if dead := len(state.queues.dead_letters):
        lines.append(f"{plural(dead, 'dead letter')} to look at: see `routerctl dead`")
    return lines


def _store(state: State) -> list[str]:
    journal, lines = state.queues.journal, []
    if journal.is_stuck or (state.queues.groups and journal.disk_free < LOW_DISK):
        lines.append("The store's disk is full: groups get Busy until it has room again")
    if lost := state.counters.discards[Discard.STORE_DAMAGED]:
        lines.append(
            f"The store is damaged: {plural(lost, 'message')} failed a checksum and cannot be "
            "delivered. The log says which"
        )
    return lines


def _largest(subscriptions: Iterable[Subscription[Any]]) -> list[Subscription[Any]]:
    return heapq.nlargest(MOST_OF_A_KIND, subscriptions, key=lambda s: s.size())


def _more(count: int, noun: str) -> list[str]:
    rest = count - MOST_OF_A_KIND
    return [f"… and {plural(rest, 'more ' + noun)}"] if rest > 0 else []


def _busy(subscription: Subscription[Any]) -> str:
    assert subscription.last_busy is not None
    queue = subscription.last_busy.queue.decode()
    if not subscription.members:
        why = "has no members"
    elif subscription.is_failing():
        why = _failing(subscription)
    else:
        members = plural(len(subscription.members), "member")
        why = f"has {members} holding {subscription.in_flight():,} unsettled"
    who = f"group {subscription.group.decode()}" if subscription.group else str(subscription)
    return f"Busy on {queue}: {who} is full, {why}, {_oldest(subscription)}"


def _failing(subscription: Subscription[Any]) -> str:
    return "is holding jobs back, because so many have failed"


def _oldest(subscription: Subscription[Any]) -> str:
    return f"and its oldest message is {format_duration(subscription.oldest_age() or 0)} old"
