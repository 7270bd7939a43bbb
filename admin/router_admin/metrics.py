"""The snapshot, as Prometheus wants it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.core import InfoMetricFamily as Info
from prometheus_client.core import Metric

from router_admin.source import Facts, Source

GROUPS_AT_ONCE = 250

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
# The metric, the section and the key in the snapshot, and the help text.
_PLAIN = [
    (Counter, "published", "messages", "published", "Messages accepted for queues."),
    (Counter, "forbidden", "messages", "forbidden", "Frames whose account lacked a grant."),
    (Counter, "acked", "messages", "acked", "Queue messages settled as done."),
    (Counter, "retries", "messages", "retries", "Queue messages sent again."),
    (Counter, "died", "messages", "dead", "Queue messages rejected or out of retries."),
    (Gauge, "slots", "slots", "total", "Slots in the region."),
    (Gauge, "slots_used", "slots", "used", "Slots that hold a connection."),
    (Gauge, "slots_stalled", "slots", "stalled", "Slots whose client is behind."),
    (Gauge, "region_bytes", "region", "bytes", "The size of the region."),
    (Gauge, "region_used_bytes", "region", "used_bytes", "Slots and pages in use."),
    (Gauge, "shared_pages", "region", "shared_pages", "Pages that plain backlogs share."),
    (Gauge, "shared_pages_used", "region", "shared_pages_used", "Shared pages in use."),
    (Gauge, "subscriptions", "subscriptions", "total", "Subscriptions, groups included."),
    (Gauge, "subscriptions_full", "subscriptions", "full", "Subscriptions that cause Busy."),
    (Gauge, "backlog_messages", "subscriptions", "backlog", "Unsettled messages in all."),
    (Gauge, "dead_letters", "dead_letters", "count", "Dead letters that are kept."),
    (Gauge, "store_used_bytes", "store", "used_bytes", "The live data in the store."),
    (Gauge, "store_limit_bytes", "store", "limit_bytes", "The most that the store may hold."),
    (Gauge, "store_disk_free_bytes", "store", "disk_free_bytes", "Room left on the store's disk."),
    (Gauge, "store_slow_seconds", "store", "slow_commit_seconds", "0 unless commits are slow."),
]
_PER_GROUP = [
    (Gauge, "group_backlog_messages", "backlog", "A group's unsettled messages."),
    (Gauge, "group_oldest_seconds", "oldest", "The age of a group's oldest message."),
    (Gauge, "group_members", "members", "A group's members."),
    (Gauge, "group_waiting_messages", "waiting", "A group's messages that wait for a member."),
    (Gauge, "group_held_back_messages", "held_back", "A group's messages that a limit holds back."),
    (Gauge, "group_delayed_messages", "delayed", "A group's messages that are not due yet."),
    (Gauge, "group_in_flight_messages", "in_flight", "Messages that a group's members hold."),
    (Gauge, "group_full", "full", "Whether a group causes Busy."),
    (Gauge, "group_dead_letters", "dead", "A group's dead letters that are kept."),
    (Gauge, "group_paused", "paused", "Whether a group is paused."),
    (Gauge, "group_failing", "failing", "Whether a group is slowed by failures."),
    (Gauge, "group_hung", "hung", "Whether a member is hung."),
    (Counter, "group_published", "published", "Messages that a group was given."),
    (Counter, "group_done", "acked", "A group's messages that were acked."),
    (Counter, "group_failed", "failed", "Attempts at a group's messages that failed."),
    (Counter, "group_retries", "retries", "A group's messages sent again."),
    (Counter, "group_died", "died", "A group's messages rejected or out of retries."),
    (Counter, "group_expired", "expired", "A group's jobs that expired before they ran."),
    (Counter, "group_cancelled", "cancelled", "A group's jobs that were cancelled or replaced."),
    (Histogram, "group_wait_seconds", "waits", "From being due until being handed out."),
    (Histogram, "group_run_seconds", "runs", "From being handed out until an Ack or a failure."),
]


class _One(NamedTuple):
    """A collector, as the library wants one."""

    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def expose(source: Source) -> Iterator[bytes]:
    """A part at a time, since with many groups the whole is large."""
    status = source.figures()
    for family in source.pace(_families(source, status)):
        yield generate_latest(_One(family))
    groups = [(_labels(group), group) for group in source.pace(status["groups"])]
    for kind, name, key, text in _PER_GROUP if status["leading"] else ():
        yield generate_latest(_One(kind(name := f"router_{name}", text, labels=[])))
        for start in source.pace(range(0, len(groups), GROUPS_AT_ONCE)):
            yield "".join(_lines(kind, name, key, groups[start : start + GROUPS_AT_ONCE])).encode()


def _families(source: Source, status: Facts) -> Iterator[Metric]:
    yield Gauge("router_leading", "0 on a standby.", status["leading"])
    yield Gauge("router_trouble", "The trouble lines on the status page.", len(status["trouble"]))
    yield Gauge("router_uptime_seconds", "Time since the start.", status["uptime"])
    yield Counter("router_log_lines_dropped", "Unwritten lines.", status["log_lines_dropped"])
    location = {"location": status["store"]["location"] or ""}
    yield Info("router_store", "Where the store is.", location)
    if status["leading"]:  # a standby knows no more
        yield from _totals(status)
        text = "For how long a schedule has been due without publishing."
        late = Gauge("router_schedule_late_seconds", text, labels=["queue", "name"])
        for schedule in status["late_schedules"]:
            late.add_metric([schedule["queue"], schedule["name"]], schedule["late"])
        late.samples = source.pace(late.samples)  # type: ignore[assignment]
        yield late


def _totals(status: Facts) -> Iterator[Metric]:
    answers = {k: status["messages"][k] for k in ("accepted", "busy", "unavailable", "refused")}
    yield _by("answers", "Messages accepted, and refusals.", "answer", answers)
    yield _by("discards", "Accepted messages that were dropped.", "reason", status["discards"])
    yield _by("disconnects", "Connections that ended.", "cause", status["disconnects"])
    for kind, name, section, key, text in _PLAIN:
        yield kind(f"router_{name}", text, status[section][key])
    text, store = "The time that commits took to reach the disk.", status["store"]
    times = _buckets(store["commit_buckets"]), store["commit_seconds"]
    yield Histogram("router_store_commit_seconds", text, *times)
    text = "Subscriptions, each counted under its worst state."
    yield _by("subscriptions_by_state", text, "state", status["subscriptions"]["states"], Gauge)
    text = "Groups that --metric-groups leaves without series of their own."
    yield Gauge(
        "router_groups_left_out", text, max(0, status["all_groups"] - len(status["groups"]))
    )


def _labels(group: Facts) -> str:
    name, pattern = (group[key].translate(_ESCAPES) for key in ("group", "pattern"))
    return f'group="{name}",pattern="{pattern}"'


def _lines(kind: Any, name: str, key: str, groups: list[tuple[str, Facts]]) -> Iterator[str]:
    """The library takes ten times as long over these, and there can be 400,000."""
    name += "_total" * (kind is Counter)
    for labels, group in groups:
        if kind is Histogram:
            counts, total = group[key]
            for bound, count in _buckets(counts):
                yield f'{name}_bucket{{{labels},le="{bound}"}} {count}\n'
            yield f"{name}_count{{{labels}}} {count}\n{name}_sum{{{labels}}} {total}\n"
        else:
            yield f"{name}{{{labels}}} {float(group[key] or 0)}\n"


def _buckets(counts: dict[str, int]) -> list[tuple[str, float]]:
    return [(bound.replace("inf", "+Inf"), count) for bound, count in counts.items()]


def _by(
    name: str, text: str, label: str, counts: dict[str, int], kind: type[Counter | Gauge] = Counter
) -> Metric:
    family = kind(f"router_{name}", text, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
