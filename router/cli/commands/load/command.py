"""The options of `routerctl load`."""

import math
import signal
from dataclasses import replace
from typing import Any

import click

from router.cli.commands.load.audit import MIN_SIZE, Load
from router.cli.connecting import EXIT_FAILED, Target, command
from router.cli.parsing import TIME, Failure, Parsed
from router.cli.terminal.stdout import print_json
from router.units import parse_size
from router.wire.limits import MAX_BUNDLE, MAX_PAYLOAD, MAX_SECONDS, check_count, check_range

MAX_CLIENTS = 10_000
DEFAULT_DURATION = 10


def _parse_sizes(text: str) -> tuple[int, int]:
    first, dash, last = text.replace("..", "-").partition("-")
    low, high = parse_size(first), parse_size(last if dash else first)
    check_count("the size", low, MIN_SIZE, MAX_PAYLOAD)
    check_count("the largest size", high, low, MAX_PAYLOAD)
    return low, high


@command
@click.option(
    "--scenario",
    type=click.Choice(["direct", "queue", "request"], case_sensitive=False),
    default=Load.scenario,
    show_default=True,
)
@click.option(
    "--clients",
    type=click.IntRange(2, MAX_CLIENTS),
    default=Load.clients,
    show_default=True,
    help="Half send, and half receive.",
)
@click.option(
    "--size",
    type=Parsed("size[-size]", _parse_sizes),
    default="16-256",
    show_default=True,
    help="Of a payload.",
)
@click.option("--rate", type=float, help="Messages a second, in all.  [default: flat out]")
@click.option("--duration", type=TIME, help="How long to send.  [default: 10s, without --count]")
@click.option("--count", type=click.IntRange(1, 2**32 - 1), help="How many to send, in all.")
@click.option(
    "--batch",
    type=click.IntRange(1, MAX_BUNDLE),
    default=Load.batch,
    show_default=True,
    help="Messages that a sender sends at once, and a subscriber's window.",
)
@click.option("--churn", type=float, default=0, help="Reconnections a second, in all.")
@click.option(
    "--slow-readers",
    type=click.IntRange(0),
    default=0,
    help="Receivers that take only 100 messages a second.",
)
def load(target: Target, duration: float | None, as_json: bool, **fields: Any) -> None:
    """Load the server, and check every payload.

    It exits 1 if anything was lost, duplicated, reordered or damaged. At a fixed --rate, latency
    counts from when a message was due, so stalls show.

    \b
    Example:
      routerctl load --scenario queue --clients 100 --size 16-1k --rate 20000
    """
    from router.cli.commands.load.report import FAULTS, print_figures, progress_bar
    from router.cli.commands.load.runner import run_load  # gevent is loaded for this command alone

    if duration is None:
        duration = math.inf if fields["count"] else DEFAULT_DURATION
    else:
        check_range("--duration", duration, 0.01, MAX_SECONDS, " s")
    plan = Load(duration=duration, **fields)
    if plan.rate is not None:
        check_range("--rate", plan.rate, 0.1, 10**9)
    check_range("--churn", plan.churn, 0, 10**6)
    check_count("--slow-readers", plan.slow_readers, 0, plan.receivers)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it deletes its groups
    options = replace(target.options(), timeout=math.inf)
    with target.connect() as control, progress_bar() as progress:
        figures = run_load(plan, options, control, progress)
    print_json(figures) if as_json else print_figures(figures)
    if faults := [f"{figures[fault]:,} {fault}" for fault in FAULTS if figures[fault]]:
        raise Failure(EXIT_FAILED, f"the check failed: {', '.join(faults)}")
