"""Run the workloads in interleaved rounds, and print the medians as a Markdown table."""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from statistics import median

import click

from tests.benchmarks import chart, servers
from tests.benchmarks.rows import US, WORKLOADS

CHARTED = ("pairs", "scatter", "large", "bulk-jobs", "request")


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", type=click.IntRange(1, 50), default=5, show_default=True)
@click.option("--seconds", type=click.FloatRange(0.1, 30), default=1.5, show_default=True)
@click.option("--chart", "chart_file", type=Path, help="Write an SVG chart here.")
def main(names, rounds, seconds, chart_file):
    versions = servers.peer_versions() | {
        n: version(n) for n in ("nats-py", "redis", "hiredis", "greenstalk")
    }
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    print(", ".join(f"{name} {number}" for name, number in versions.items()))
    print(f"\n| Workload | {US} | Beside it | Result | Target |\n|---|--:|---|---|---|")
    charted = []
    for name in names or WORKLOADS:
        workload = WORKLOADS[name]
        measured = [workload.measure(seconds) for _ in range(1 if workload.is_long else rounds)]
        for row, *samples in zip(workload.rows, *measured, strict=True):
            medians = {who: median(sample[who] for sample in samples) for who in samples[0]}
            print(line(row, medians), flush=True)
            if name in CHARTED:
                charted.append((row.title, medians))
    if chart_file:
        chart_file.write_text(chart.draw(charted))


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
