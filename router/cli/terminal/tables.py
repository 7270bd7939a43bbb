"""Tables for people. It is imported late, because rich takes a while to load."""

import json
import os
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from router.cli.parsing import say
from router.cli.terminal.stdout import write
from router.client.answers import DeadLetterInfo, GroupInfo, JobInfo, Peer, ScheduleInfo
from router.store.database import UNKNOWN_DISK
from router.units import format_duration, format_rate, format_size
from router.wire.text import printable

MAX_LISTED = 1_000
PREVIEW_CHARACTERS = 60
_ANY_WIDTH = 4_000
_HEALTH_STYLES = {
    "ok": "bold green",
    "trouble": "bold red",
    "draining": "bold yellow",
}


def show(*parts: RenderableType) -> None:
    """Print with no markup, since names are anyone's text, and in a pipe with no wrapping."""
    console = _console()
    with console.capture() as capture:
        for part in parts:
            # The terminal wraps a line of text, so that a command in it can be copied whole.
            console.print(part, soft_wrap=isinstance(part, Text))
    write("".join(line.rstrip() + "\n" for line in capture.get().splitlines()).encode())


def table(heads: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A head that starts with `>` is aligned to the right."""
    columns = [
        Column(
            head.lstrip(">"),
            justify="right" if head[:1] == ">" else "left",
            overflow="fold",
            no_wrap=head == "ID" or head[:1] == ">",  # an id is copied, and a number read whole
        )
        for head in heads
    ]
    made = Table(*columns, box=None, pad_edge=False, show_header=any(c.header for c in columns))
    for row in rows:
        made.add_row(*map(_cell, row))
    return made


def print_peers(peers: list[Peer]) -> None:
    if not peers:
        return say("no other client is connected")
    rows = [
        (
            str(peer.id),
            peer.name,
            peer.host,
            peer.pid and str(peer.pid),
            peer.account,
            "shared" * peer.shared,
        )
        for peer in peers
    ]
    return show(table(("ID", "NAME", "HOST", ">PID", "ACCOUNT", ""), rows))


def print_groups(groups: list[GroupInfo]) -> None:
    if not groups:
        return say("there are no groups")
    heads = ["PATTERN", "GROUP", ">WAITING", ">IN FLIGHT", ">DELAYED", ">DEAD", ">MEMBERS"]
    counts: list[tuple[object, ...]] = [
        (g.pattern, g.group + " (paused)" * g.paused, *g[2:7]) for g in groups
    ]
    if any(group.held_back for group in groups):
        heads.append(">HELD BACK")
        counts = [(*row, group.held_back) for row, group in zip(counts, groups, strict=True)]
    rows = [
        (
            *row,
            group.retries,
            ",".join(map(_step, group.backoff)),
            _step(group.keep),
            _limits(group),
        )
        for row, group in zip(counts, groups, strict=True)
    ]
    if _fits(whole := table((*heads, ">MAX RETRIES", "BACKOFF", "KEEP", "LIMITS"), rows)):
        return show(whole)
    show(table(heads, counts))
    return say("a wider terminal, or --json, shows the policies too")


def print_job(job: JobInfo) -> None:
    facts = job._asdict()
    facts["headers"] = job.headers and json.dumps(job.headers, ensure_ascii=False)
    facts |= {name: _moment(facts[name]) for name in facts if name.endswith("_at")}
    facts |= {name: _preview(facts[name]) for name in ("payload", "result")}
    order = "id state queue pattern group key partition batch after priority attempt published_at "
    order += (
        "due_at expires_at started_at finished_at worker progress reason headers payload result"
    )
    show(table(("", ""), [(name, facts[name]) for name in order.split() if facts[name]]))
    for each in job.failures or ():
        head = f"attempt {each.attempt} failed {_when(each.at)} on {each.worker}: {each.reason}"
        lines = (each.traceback or "").splitlines()
        show("", Text(printable(head), "bold"), *(Text(f"  {printable(it)}") for it in lines))


def print_found_jobs(jobs: list[JobInfo]) -> None:
    if not jobs:
        return say("no job matches")
    rows = [
        (
            *(job.id, job.queue, job.state, job.attempt, job.key, job.partition),
            *(_when(job.published_at), job.reason, _preview(job.payload)),
        )
        for job in jobs
    ]
    heads = "ID", "QUEUE", "STATE", ">ATTEMPT", "KEY", "PARTITION", "PUBLISHED", "REASON", "PAYLOAD"
    return _show_messages(heads, rows)


def print_schedules(schedules: list[ScheduleInfo]) -> None:
    if not schedules:
        return say("there are no schedules")
    rows = [
        (
            *(each.queue, each.name),
            f"{each.cron} {each.timezone}" if each.cron else f"every {_step(each.every or 0)}",
            *(_when(each.last_at), _when(each.next_at), each.problem),
        )
        for each in schedules
    ]
    return show(table(("QUEUE", "NAME", "WHEN", "LAST", "NEXT", "PROBLEM"), rows))


def print_jobs(jobs: list[JobInfo]) -> None:
    if not jobs:
        return say("no job is waiting")
    rows = [
        (
            job.id,
            job.queue,
            job.attempt,
            job.priority,
            _when(job.published_at),
            _when(job.due_at),
            _preview(job.payload),
        )
        for job in jobs
    ]
    heads = "ID", "QUEUE", ">ATTEMPT", ">PRIORITY", "PUBLISHED", "DUE", "PAYLOAD"
    return _show_messages(heads, rows)


def print_dead_letters(letters: Iterable[DeadLetterInfo]) -> None:
    rows: list[tuple[object, ...]] = []
    for letter in letters:
        if len(rows) == MAX_LISTED:
            say(f"these are the oldest {MAX_LISTED:,}; --json lists them all")
            break
        facts = letter.queue, letter.group, letter.attempt, _when(letter.died_at), letter.reason
        rows.append((letter.id, *facts, _preview(letter.payload)))
    _show_messages(("ID", "QUEUE", "GROUP", ">ATTEMPTS", "DIED", "REASON", "PAYLOAD"), rows)


def print_status(status: dict[str, Any]) -> None:
    slots, region, queues = status["slots"], status["region"], status["subscriptions"]
    messages = status["messages"]
    show(
        Text.assemble(
            (status["health"].upper(), _HEALTH_STYLES[status["health"]]),
            f"  Slot Router {status['version']}, up {format_duration(status['uptime'])}",
        ),
        *(Text(printable(line), "red") for line in status["trouble"]),
        "",
        table(
            ("", ""),
            [
                ("Answers", _counts(messages, ("accepted", "busy", "unavailable", "refused"))),
                ("Queues", _counts(messages, ("published", "acked", "retries", "dead"))),
                ("Discards", _counts(status["discards"])),
                ("Disconnects", _counts(status["disconnects"])),
                ("Slots", _counts(slots, ("total", "used", "stalled", "closing"))),
                (
                    "Region",
                    f"{format_size(region['used_bytes'])} of {format_size(region['bytes'])}",
                ),
                ("Store", _store(status["store"])),
            ],
        ),
    )
    if queues["rows"]:
        heads = "PATTERN", "SUBSCRIPTION", ">BACKLOG", ">OLDEST", ">MEMBERS", ">WINDOW", ">RETRIES"
        show("", table((*heads, ">DEAD"), map(_subscription, queues["rows"])))
    if rest := queues["total"] - len(queues["rows"]):
        show(f"… and {rest:,} more: `routerctl groups` lists every group")


def _console() -> Console:
    width = None if os.isatty(1) else _ANY_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def _fits(made: Table) -> bool:
    if not os.isatty(1):
        return True
    console = _console()
    unbounded = console.options.update_width(_ANY_WIDTH)
    return console.measure(made, options=unbounded).maximum <= console.width


def _show_messages(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """An id takes half of a narrow terminal, so there each message gets a few lines."""
    if _fits(whole := table(heads, rows)):
        return show(whole)
    lines = []
    for id, queue, *rest in rows:
        facts = {
            head: f"{head.lstrip('>').lower()} {_cell(value)}"
            for head, value in zip(heads[2:], rest, strict=True)
            if value is not None
        }
        texts = [facts.pop(head) for head in ("REASON", "PAYLOAD") if head in facts]
        lines.append(Text(f"{id}  {_cell(queue)}", "bold"))
        lines += [Text(f"  {line}") for line in (", ".join(facts.values()), *texts)]
    return show(*lines)


def _limits(group: GroupInfo) -> str | None:
    limits = (
        group.rate and format_rate(group.rate),
        group.concurrency and f"{group.concurrency:,} at once",
        group.per_partition > 1 and f"{group.per_partition:,} a partition",
        group.partition_rate and f"{format_rate(group.partition_rate)} a partition",
        group.into and f"into {group.into}",
        group.expires and f"expires after {_step(group.expires)}",
    )
    return ", ".join(map(str, filter(None, limits))) or None


def _moment(moment: float | None) -> str | None:
    if moment is None:
        return None
    local = datetime.fromtimestamp(moment).astimezone()
    return f"{local.isoformat(' ', 'seconds')} ({_when(moment)})"


def _preview(payload: bytes | None) -> str | None:
    if payload is None:
        return None
    text = payload[: 4 * (PREVIEW_CHARACTERS + 1)].decode(errors="backslashreplace")
    return text[:PREVIEW_CHARACTERS] + "…" * (len(text) > PREVIEW_CHARACTERS)


def _step(seconds: float) -> str:
    """As --backoff takes it."""
    for length, unit in ((86_400, "d"), (3_600, "h"), (60, "min")):
        if seconds and not seconds % length:
            return f"{seconds / length:g}{unit}"
    return f"{seconds:g}s"


def _when(moment: float | None) -> str | None:
    if moment is None:
        return None
    ahead = moment - time.time()
    return f"in {format_duration(ahead)}" if ahead > 0 else f"{format_duration(-ahead)} ago"


def _store(store: dict[str, Any]) -> str:
    if store["location"] is None:
        return "none"
    used, limit, free = (format_size(store[f"{n}_bytes"]) for n in ("used", "limit", "disk_free"))
    seconds = store["recent_commit_seconds"]
    speed = "" if seconds is None else f"; commits take {seconds * 1000:,.1f} ms"
    disk = f", {free} free on its disk" if store["disk_free_bytes"] < UNKNOWN_DISK else ""
    return f"{store['location']}: {used} of {limit}{disk}{speed}"


def _subscription(row: dict[str, Any]) -> tuple[object, ...]:
    state = "has dead letters" if row["state"] == "dead" else row["state"]
    return (
        row["pattern"],
        f"{row['kind']} {row['group'] or row['client']}" + ("" if state == "ok" else f" ({state})"),
        row["backlog"],
        None if row["oldest"] is None else format_duration(row["oldest"]),
        row["members"],
        f"{row['in_flight']:,}/{row['window']:,}",
        row["retries"],
        row["dead"],
    )


def _counts(counts: dict[str, int], names: Iterable[str] = ()) -> str:
    """The named counts, or else all that are not zero."""
    chosen = names or [name for name, count in counts.items() if count]
    return ", ".join(f"{counts[name]:,} {name}" for name in chosen) or "none"


def _cell(value: object) -> Text:
    if isinstance(value, int):
        return Text(f"{value:,}")
    return Text("-" if value is None else printable(str(value)))
