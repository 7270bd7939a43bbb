"""The server's findings in plain words, worst first, each with the command that helps."""

import re
import shlex
from collections.abc import Callable, Iterator

from router.units import format_duration, format_size, plural
from router_admin.source import Facts

MOST_BYTES = 16_384  # of all the lines, so that the answer to Stats fits in a frame

_COMMAND = re.compile(r"(.*`routerctl )(?:--server \S+ )?(.*`)", re.DOTALL)
_HOLDING_BACK = "is holding jobs back, because so many have failed"
_LIMITS = {
    "partition": "wait behind others of their partitions",
    "batch": "wait for batches to end",
    "key": "wait for running jobs with their keys",
    "concurrency": "are held back by its concurrency",
    "rate": "are held back by its rate",
}
_UNAVAILABLE = {
    "no_subscription": "no subscription takes them",
    "no_group": "a delay, a key or a partition needs a group",
}
_LOSSES = {
    "receiver_left": ("it left before it had read them", "peers"),
    "caller_stalled": ("it is not reading its replies", "peers"),
    "subscription_ended": ("a plain subscriber left, where a group would keep them", "groups"),
    "lossy_overflow": ("a lossy subscriber is behind", "stats"),
    "dead_letters_full": ("the dead letters of plain subscriptions are full", "dead"),
}


def explain(snapshot: Facts, server: str | None = None) -> Facts:
    """The core's snapshot, with `health` and `trouble` in place of its findings."""
    status, lines, size = dict(snapshot), list[str](), 0
    found = status.pop("findings")
    for line in _lines(found, status):
        if (size := size + len(line.encode())) > MOST_BYTES:
            lines.append(_line("… and more", "groups"))
            break
        lines.append(line)
    health = "draining" if found["draining"] else "trouble" if lines else "ok"
    trouble = [aimed_at(server, line) for line in lines]
    return {"health": health, "leading": True, "trouble": trouble, **status}


def explain_standby(problem: str) -> Facts:
    line = f"This router sees no leader, and without one no job moves: {problem}"
    trouble = [line] if problem else []
    return {"health": "trouble" if problem else "standby", "leading": False, "trouble": trouble}


def aimed_at(server: str | None, line: str) -> str:
    """Make the command at the end of a line go to that server, or else to the usual one."""
    option = f"--server {shlex.quote(server)} " if server else ""
    return f"{parts[1]}{option}{parts[2]}" if (parts := _COMMAND.fullmatch(line)) else line


def _lines(found: Facts, status: Facts) -> Iterator[str]:
    if found["draining"]:
        yield "The server is shutting down: it hands out no job, and takes only what it can store"
    yield from _of_the_store(found)
    yield from _each(found["full"], _full, "full subscription")
    if found["refusing"]["worst"] and not found["blocked"]:
        yield _room(found["refusing"], found["short_of_disk"], status["store"])
    yield from _refusals(found["refusals"])
    yield from (f"A call was refused at a limit: {why}" for why in found["limits"])
    for reason, (why, verb) in _LOSSES.items():
        if where := found["discards"].get(reason):
            yield _line(f"Messages to {where} were discarded: {why}", verb)
    if found["crowding"]:
        hosts = ", ".join(f"{count:,} by {host}" for host, count in found["crowding"])
        yield (
            f"All {status['slots']['total']:,} slots are taken ({hosts}): new clients are refused, "
            "routerctl among them. End some, or raise --slots"
        )
    yield from _each(found["schedules"], _schedule, "late schedule", "schedules")
    yield from _each(found["failing"], _failing, "failing subscription")
    yield from _each(found["hung"], _hung, "hung worker", "peers")
    yield from _each(found["paused"], _paused, "paused group")
    yield from _each(found["unresponsive"], _unresponsive, "unresponsive client", "peers")
    yield from _each(found["stalled"], _stalled, "stalled client", "peers")
    yield from _each(found["neglected"], _neglected, "idle group")
    yield from _each(found["dead"], _dead, "group", "dead")
    if count := found["other_dead"]:
        yield _line(f"{plural(count, 'dead letter')} outside any group to look at", "dead")


def _of_the_store(found: Facts) -> Iterator[str]:
    if "disk" in (why := found["blocked"]):
        text = f"{why.capitalize()}: groups get Busy until it has room again. Free some, or"
        yield _line(f"{text} find a backlog to purge", "groups")
    elif why:
        yield f"{why.capitalize()}: groups get Busy until it lets go"
    if found["damage"]:
        lost = (
            f" {plural(found['damaged'], 'job')} cannot be delivered." if found["damaged"] else ""
        )
        yield (
            f"The store is damaged: {found['damage']}.{lost} To save all that is sound, stop the "
            "server and copy it: `slot-router --store OLD --copy-to NEW`"
        )
    if seconds := found["slow_commits"]:
        time = f"{seconds:,.1f} s"
        how = f"a commit has taken {time} so far" if found["commit_hangs"] else f"one took {time}"
        yield (
            f"The store's disk is slow or hangs: each publish waits for a commit, and {how}. Look "
            "at the disk and, in PostgreSQL, for a transaction that has been open for long"
        )


def _room(refusing: Facts, is_short_of_disk: bool, store: Facts) -> str:
    used = format_size(store["used_bytes"])
    if is_short_of_disk:
        free = format_size(store["disk_free_bytes"])
        limit = f"The store's disk is the limit: it has {free} free"
        remedy = "free some of the disk"
    else:
        size = format_size(store["limit_bytes"])
        limit, remedy = f"--store-size is the limit: {used} of {size} is used", "raise it"
    count = len(refusing["worst"]) + refusing["more"]
    largest = ", ".join(f"{g['title']} ({format_size(g['bytes'])})" for g in refusing["worst"])
    return _line(
        f"{limit}, so {plural(count, 'group')} can take no more. For room, {remedy}, or work off "
        f"or purge the jobs and dead letters of {largest}",
        "groups",
    )


def _refusals(last: dict[str, str]) -> Iterator[str]:
    for cause, why in _UNAVAILABLE.items():
        if queue := last.get(cause):
            text = f"Publishes to {queue} are Unavailable: {why}. If that name is right, keep them"
            yield _line(text, "declare-group", queue, "workers")
    if "store_behind" in last:
        yield "Publishers get Busy, because they send more than the store's disk can write"
    if "large_memory" in last:
        yield "Large messages get Busy, because their memory is in use. --queue-memory raises it"
    if error := last.get("rule"):
        yield f"A publish was refused ({error})"


def _each(
    found: Facts, describe: Callable[[Facts], str], noun: str, verb: str = "groups"
) -> Iterator[str]:
    yield from map(describe, found["worst"])
    if found["more"]:
        yield _line(f"… and {plural(found['more'], 'more ' + noun)}", verb)


def _line(text: str, verb: str, *words: str) -> str:
    if any(word.startswith("-") for word in words):
        words = "--", *words
    return f"{text}: `{' '.join(['routerctl', verb, *map(shlex.quote, words)])}`"


def _about(subscription: Facts, text: str, verb: str) -> str:
    """A line whose command is about a group. For a plain subscription, look for its client."""
    if subscription["group"]:
        return _line(text, verb, subscription["pattern"], subscription["group"])
    return _line(text, "peers")


def _kick(text: str, client: Facts) -> str:
    return _line(f"{text}. If it is hung", "kick", client["id"])


def _see_dead(text: str, group: Facts) -> str:
    pattern, name = shlex.quote(group["pattern"]), shlex.quote(group["group"])
    return _line(text, f"dead --pattern {pattern} --group {name}")


def _full(subscription: Facts) -> str:
    who = f"group {subscription['group']}" if subscription["group"] else subscription["title"]
    text, verb = f"Busy on {subscription['busy_queue']}: {who} is full", "peek"
    if subscription.get("mostly_dead"):
        return _see_dead(f"{text} of dead letters", subscription)
    if subscription["group"] and not subscription["backlog"]:
        text += " of finished jobs with keys. To forget them sooner"
        return _about(subscription, text, "declare-group --keep 1h")
    if 2 * subscription["delayed"] > subscription["backlog"]:
        text += f": {subscription['delayed']:,} of its jobs are delayed, and not due yet"
        return _about(subscription, text, "jobs --state delayed")
    held_by = subscription.get("held_by", {})
    if subscription["paused"]:
        why, verb = "is paused", "resume"
    elif not subscription["members"]:
        why = "has no members"
    elif subscription["failing"]:
        why = _HOLDING_BACK
    elif subscription["held_back"] > subscription["waiting"]:
        limit = max(held_by, key=held_by.get)
        why = f"{held_by[limit]:,} of its jobs {_LIMITS[limit]}"
    else:
        members = plural(subscription["members"], "member")
        why = f"has {members} holding {subscription['in_flight']:,} unsettled"
    return _about(subscription, f"{text}, {why}{_oldest(subscription)}", verb)


def _schedule(schedule: Facts) -> str:
    text = f"The schedule {schedule['name']} on {schedule['queue']} is late: {schedule['why']}"
    return _line(text, "schedules")


def _failing(subscription: Facts) -> str:
    return _about(subscription, f"The {subscription['title']} {_HOLDING_BACK}", "peek")


def _hung(group: Facts) -> str:
    client, time = group["hung_client"], format_duration(group["hung_client"]["for"] or 0)
    text = f"Client {client['name']} has settled no job of {group['title']} for {time}"
    return _kick(f"{text}, with {group['waiting'] + group['held_back']:,} waiting", client)


def _paused(group: Facts) -> str:
    text = f"The {group['title']} is paused, with {group['waiting'] + group['held_back']:,} waiting"
    return _about(group, text, "resume")


def _neglected(group: Facts) -> str:
    held = plural(group["backlog"], "message")
    return _about(
        group, f"Nobody works on {group['title']}: it holds {held}{_oldest(group)}", "peek"
    )


def _dead(group: Facts) -> str:
    return _see_dead(
        f"{plural(group['dead'], 'dead letter')} of {group['title']} to look at", group
    )


def _unresponsive(client: Facts) -> str:
    calls = plural(client["abandoned"], "call")
    return _kick(
        f"Client {client['name']} has let {calls} time out, and has taken none since", client
    )


def _stalled(client: Facts) -> str:
    if client["starved"]:
        text = f"Busy on client {client['name']}: it is not taking its messages fast enough"
    else:
        waiting = format_size(client["waiting"])
        text = f"Client {client['name']} is stalled: {waiting} wait for it to read"
    return _kick(text, client)


def _oldest(subscription: Facts) -> str:
    age = subscription["oldest"]
    return "" if age is None else f", and its oldest message is {format_duration(age)} old"
