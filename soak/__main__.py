"""Run the long trials, and print the figures of each."""

import itertools
import pkgutil
import random
import time
from functools import partial
from multiprocessing import Pool

import click
import hypothesis

from soak import (
    chaos,
    crew,
    damage,
    failover,
    frameworks,
    memory,
    migration,
    replicas,
    restarts,
    simulation,
    steady,
    transactions,
    vanishing,
)

TRIALS = (
    "simulation",
    "fuzz",
    "bits",
    "migration",
    "chaos",
    "restarts",
    "failover",
    "steady",
    "replicas",
    "vanishing",
    "reconnections",
    "memory",
    "backlog",
    "transactions",
    "django",
    "celery",
    "lowest",
    "tests",
)
FUZZERS = "soak.fuzz.server_parser", "soak.damage.stored_rows", "soak.fuzz.client_parser"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(TRIALS))
@click.option("--seed", type=int, help="The first seed.  [default: a new one]")
@click.option("--steps", default=50_000_000, show_default=True, help="Of the simulation.")
@click.option("--examples", default=20_000, show_default=True, help="For each fuzzer.")
@click.option("--minutes", default=10.0, show_default=True, help="Of chaos, failover and steady.")
def main(names, seed, steps, examples, minutes):
    seed = random.randrange(10**9) if seed is None else seed
    trials = {
        "simulation": [partial(simulate, seed, steps)],
        "fuzz": [partial(fuzz, examples)],
        "bits": [partial(damage.stored_bits, 5_000, seed)],
        "migration": [partial(migration.single_jobs, format) for format in (1, 2)],
        "chaos": [partial(chaos.chaos, 60 * minutes, seed)],
        "restarts": [
            lambda: crew.check_flow(restarts.restarts(100, seed=seed)),
            lambda: crew.check_flow(restarts.restarts(30, seed=seed, sync=restarts.SLOW_SYNC)),
            lambda: crew.check_flow(restarts.crashes_with_acks_owed(10)),
        ],
        "failover": [
            partial(failover.mixed, 60 * minutes, seed, sync) for sync in (0, restarts.SLOW_SYNC)
        ],
        "steady": [lambda: steady.check_rate(steady.steady(60 * minutes))],
        "replicas": [replicas.restart_replicas, replicas.freeze_a_replica],
        "vanishing": [vanishing.vanishing],
        "reconnections": [partial(chaos.reconnections, 100_000)],
        "memory": [memory.everything_full, partial(memory.many_names, 1_000_000)],
        "backlog": [memory.large_backlog, memory.long_backlog],
        "transactions": [partial(transactions.on_postgres, 10_000, seed)],
        "django": [frameworks.newest_django],
        "celery": [frameworks.celerys_own_tests],
        "lowest": [frameworks.lowest_versions],
        "tests": [frameworks.slowest_tests],
    }
    print(f"seed {seed}")
    for name in names or TRIALS:
        for trial in trials[name]:
            began = time.monotonic()
            figures = ", ".join(f"{value:,} {what}" for what, value in trial().items())
            print(f"{name}: {figures} ({time.monotonic() - began:.0f} s)", flush=True)


def simulate(first_seed, steps):
    seeds = range(first_seed, first_seed - (-steps // simulation.STEPS))
    with Pool() as pool:
        return {"steps": sum(pool.imap(simulation.simulate, seeds)), "seeds": len(seeds)}


def fuzz(examples):
    with Pool() as pool:
        pool.starmap(_fuzz_one, zip(FUZZERS, itertools.repeat(examples)))
    return {name.rpartition(".")[2]: examples for name in FUZZERS}


def _fuzz_one(name, examples):
    settings = hypothesis.settings(max_examples=examples, deadline=None, database=None)
    settings(pkgutil.resolve_name(name))()


if __name__ == "__main__":
    main()
