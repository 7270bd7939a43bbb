"""One load test from start to end, and its figures."""

import gc
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gevent
from gevent.pool import Group, Pool

from router.cli.commands.load.audit import Latencies, Load
from router.cli.commands.load.scenarios import SCENARIOS, Direct
from router.client.blocking.client import Client
from router.client.connection.options import Options
from router.client.errors import ConnectionLost, Refused, RouterError
from router.server.preflight import reserve_descriptors

SILENCE = 5.0  # with no progress for this long, what has not arrived is lost
BUSY_CPU = 0.9  # of one core
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}

Progress = Callable[[float, int], None]  # the fraction done, and the messages delivered


def run_load(plan: Load, options: Options, control: Client, progress: Progress) -> dict[str, Any]:
    reserve_descriptors(plan.clients, "--clients")
    slots = control.stats()["slots"]
    if plan.clients > (free := slots["total"] - slots["used"]):
        raise Refused(f"--clients is {plan.clients:,}, and the server has {free:,} free slots")
    # Errors reach the user through `get`, so the hub need not print them too.
    gevent.get_hub().NOT_ERROR += (RouterError, OSError, KeyboardInterrupt)
    # Of several addresses, the load goes to the one that answered.
    options = replace(options, endpoints=(control._driver.session.endpoint,))
    scenario = SCENARIOS[plan.scenario](plan, options)
    senders, receivers = Group(), Group()
    try:
        dialling = Pool(128)
        taking = dialling.map(scenario.connect_receiver, range(plan.receivers))
        giving = dialling.map(lambda _: scenario.connect_sender(), range(plan.senders))
        failed: list[gevent.Greenlet[..., None]] = []
        roles = (receivers, scenario.receive, taking), (senders, scenario.send, giving)
        for group, role, clients in roles:
            for index, client in enumerate(clients):
                group.spawn(role, index, client).link_exception(failed.append)
        gc.freeze()  # a collection over thousands of clients would show up as latency
        scenario.began, cpu_before = time.monotonic(), time.process_time()
        scenario.ends = scenario.began + plan.duration
        seconds = _watch(scenario, senders, failed, progress)
        cpu = (time.process_time() - cpu_before) / (time.monotonic() - scenario.began)
        return _figures(scenario, seconds, cpu)
    finally:
        gevent.killall([*senders, *receivers])
        for client in scenario.clients:
            client.close()
        _delete_groups(scenario, control)


def _watch(
    scenario: Direct, senders: Group, failed: "list[gevent.Greenlet[..., None]]", progress: Progress
) -> float:
    """Wait until all is sent and has arrived, or nothing moves. Return how long things moved."""
    audit, plan = scenario.audit, scenario.plan
    seen, moved_at = (0, 0), scenario.began
    limit = SILENCE + (plan.senders / plan.rate if plan.rate else 0)
    while senders or audit.delivered + audit.damaged < audit.accepted:
        gevent.sleep(0.01)
        if failed:
            failed[0].get()
        now = time.monotonic()
        scenario.winding_down = now >= scenario.ends or not scenario.unsent
        if (counts := (audit.accepted, audit.delivered)) != seen:
            seen, moved_at = counts, now
        elif now - moved_at > limit:
            if senders and not audit.lost():
                raise ConnectionLost(f"no answer came for {limit:g} s")
            break
        sent = audit.accepted / plan.count if plan.count else 0
        progress(min(1, max(sent, (now - scenario.began) / plan.duration)), audit.delivered)
    gevent.sleep(0.05)  # for duplicates
    return max(moved_at - scenario.began, plan.duration if scenario.unsent else 0.01)


def _delete_groups(scenario: Direct, control: Client) -> None:
    for queue in scenario.groups():
        try:
            control.delete_group(queue, "load")
        except Refused:
            continue  # it was never made
        except ConnectionLost:
            return


def _figures(scenario: Direct, seconds: float, cpu: float) -> dict[str, Any]:
    audit = scenario.audit
    return {
        "scenario": scenario.plan.scenario,
        "clients": scenario.plan.clients,
        "seconds": round(seconds, 3),
        "accepted": audit.accepted,
        "busy": audit.busy,
        "unavailable": audit.unavailable,
        "delivered": audit.delivered,
        "lost": audit.lost(),
        "duplicated": audit.duplicated,
        "reordered": audit.reordered,
        "damaged": audit.damaged,
        "redelivered": audit.redelivered,
        "unanswered": audit.unanswered,
        "reconnections": scenario.reconnections,
        "rate": round(audit.delivered / seconds, 1),
        "bytes_per_second": round(audit.delivered_bytes / seconds),
        "latency_ms": {
            name: audit.latencies.percentile(percent) / 1000
            for name, percent in PERCENTILES.items()
        },
        "histogram": _histogram(audit.latencies),
        "load_tool_cpu": round(cpu, 2),
        "limited_by_load_tool": cpu >= BUSY_CPU,
    }


def _histogram(latencies: Latencies) -> list[dict[str, float]]:
    """Counts in bins that double."""
    bins: dict[int, int] = {}
    for micros, count in latencies.counts.items():
        bins[micros.bit_length()] = bins.get(micros.bit_length(), 0) + count
    span = range(min(bins), max(bins) + 1) if bins else ()
    return [{"under_ms": 2**bits / 1000, "count": bins.get(bits, 0)} for bits in span]
