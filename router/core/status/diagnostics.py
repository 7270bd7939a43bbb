"""What is wrong right now, in plain words and worst first."""

import heapq
from collections.abc import Iterable, Iterator

from router.core.connections.output import Output
from router.core.queues.subscription import Subscription
from router.core.region import PAGE_BYTES
from router.core.status.state import State
from router.wire.units import format_duration, format_size, plural

MOST_OF_A_KIND = 3
RECENT_SECONDS = 5  # what caused Busy this lately is still named
NEGLECT_SECONDS = 60  # a group may be without members for this long before it is named


def is_full(state: State, subscription: Subscription) -> bool:
    if not subscription.last_refusal or not len(subscription):
        return False
    at, _, need = subscription.last_refusal
    no_room = not (subscription.has_room(need) or state.queues.pool.unreserved)
    return no_room or state.scheduler.now - at < RECENT_SECONDS


def is_starved(state: State, output: Output) -> bool:
    """Whether senders get Busy because this client has no room for their messages."""
    if output.starved_at is None:
        return False
    return bool(output.credit_waiters) or state.scheduler.now - output.starved_at < RECENT_SECONDS


def describe_trouble(state: State, stalled: Iterator[int]) -> list[str]:
    subscriptions = state.queues.subscriptions.values()
    full, paused, neglected = [], [], []
    for subscription in subscriptions:
        if is_full(state, subscription):
            full.append(subscription)
        elif subscription.members and subscription.is_paused():
            paused.append(subscription)
        elif not subscription.members and (subscription.oldest_age() or 0) > NEGLECT_SECONDS:
            neglected.append(subscription)
    clients = [connection for slot in stalled if (connection := state.slots.holders[slot])]

    lines = [_busy(subscription) for subscription in _largest(full)]
    lines += _more(len(full), "full subscription")
    if full and (hog := _largest(subscriptions)[0]) not in full:
        size = format_size(len(hog.backlog.pages) * PAGE_BYTES)
        lines.append(f"The shared room is used up, most of all by {hog}, with {size}")
    lines += [f"The {subscription} {_paused(subscription)}" for subscription in _largest(paused)]
    lines += _more(len(paused), "paused subscription")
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


def _largest(subscriptions: Iterable[Subscription]) -> list[Subscription]:
    return heapq.nlargest(MOST_OF_A_KIND, subscriptions, key=lambda s: len(s.backlog.pages))


def _more(count: int, noun: str) -> list[str]:
    rest = count - MOST_OF_A_KIND
    return [f"… and {plural(rest, 'more ' + noun)}"] if rest > 0 else []


def _busy(subscription: Subscription) -> str:
    assert subscription.last_refusal is not None
    queue = subscription.last_refusal[1].decode()
    if not subscription.members:
        why = "has no members"
    elif subscription.is_paused():
        why = _paused(subscription)
    else:
        members = plural(len(subscription.members), "member")
        why = f"has {members} holding {subscription.in_flight():,} unsettled"
    who = f"group {subscription.group.decode()}" if subscription.group else str(subscription)
    return f"Busy on {queue}: {who} is full, {why}, {_oldest(subscription)}"


def _paused(subscription: Subscription) -> str:
    waiting = len(subscription.redeliveries) + len(subscription.delayed)
    return f"has paused with {waiting:,} messages awaiting a retry"


def _oldest(subscription: Subscription) -> str:
    return f"and its oldest message is {format_duration(subscription.oldest_age() or 0)} old"
