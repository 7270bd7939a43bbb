"""Run the workloads in interleaved rounds, and print the medians as a Markdown table."""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median

import click
import psutil

from benchmarks import chart, servers
from benchmarks.rows import US, WORKLOADS

CHARTED = (
    "tasks",
    "async-tasks",
    "celery",
    "bulk-jobs",
    "single-jobs",
    "fleet",
    "request",
    "pairs",
)
MOST_STOLEN = 0.1  # of the processor time, above which a round is repeated
TRIES = 5


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", type=click.IntRange(1, 50), default=5, show_default=True)
@click.option("--seconds", type=click.FloatRange(0.1, 30), default=1.5, show_default=True)
@click.option("--chart", "chart_file", type=Path, help="Write an SVG chart here.")
def main(names, rounds, seconds, chart_file):
    versions = servers.peer_versions() | {
        n: version(n)
        for n in (
            "nats-py",
            "redis",
            "hiredis",
            "pika",
            "aio-pika",
            "psycopg",
            "greenstalk",
            "pyzmq",
            "celery",
            "dramatiq",
            "huey",
            "taskiq",
        )
    }
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print(", ".join(f"{name} {number}" for name, number in versions.items()))
    print(f"\n| Workload | {US} | Beside it | Result | Target |\n|---|--:|---|---|---|")
    charted, stolen = [], []
    for name in names or WORKLOADS:
        workload = WORKLOADS[name]
        count = 1 if workload.is_long else rounds
        measured, shares = zip(*(quietly(workload, seconds) for _ in range(count)), strict=True)
        stolen += shares
        for row, *samples in zip(workload.rows, *measured, strict=True):
            medians = {who: median(sample[who] for sample in samples) for who in samples[0]}
            print(line(row, medians), flush=True)
            if name in CHARTED:
                charted.append((CHARTED.index(name), row.title, medians))
    print(
        f"\nThe host took {mean(stolen):.1%} of the processor, and in one round {max(stolen):.1%}."
    )
    if chart_file:
        chart_file.write_text(
            chart.draw([each[1:] for each in sorted(charted, key=lambda each: each[0])])
        )


def quietly(workload, seconds):
    """One round, and the share of the processor time that a virtual machine's host took."""
    for _ in range(TRIES):
        before, figures, after = psutil.cpu_times(), workload.measure(seconds), psutil.cpu_times()
        if (share := (after.steal - before.steal) / (sum(after) - sum(before))) <= MOST_STOLEN:
            break
    return figures, share


def line(row, medians):
    def figure(value):
        return f"{float(f'{value:.3g}'):,.10g}{row.unit}"

    is_rate = row.unit == "/s"
    results, targets = [], []
    for bound, others in row.targets:
        best = (max if is_rate else min)(others, key=medians.get, default=None)
        value = medians[US] / medians[best] if best else medians[US]
        results.append(f"{value:.2f} x {best}" if best else "")
        if bound is None:
            continue
        met = value >= bound if is_rate else value <= bound
        limit = f"{'≥' if is_rate else '≤'} {bound:g}{'' if best else row.unit}"
        targets.append(f"{limit}, {'met' if met else '**missed**'}")
    beside = ", ".join(f"{who} {figure(value)}" for who, value in medians.items() if who != US)
    cells = row.title, figure(medians[US]), beside, "; ".join(results), "; ".join(targets)
    return f"| {' | '.join(cells)} |"


main()
