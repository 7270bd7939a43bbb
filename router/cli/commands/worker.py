"""`routerctl worker`."""

import click

from router.cli.connecting import EXIT_FAILED, Target, command
from router.cli.parsing import TIME, say
from router.wire.limits import MAX_WINDOW


@command
@click.argument("app", metavar="MODULE:APP")
@click.option("--queues", default="", help="Only these, with commas between them.  [default: all]")
@click.option(
    "--concurrency",
    type=click.IntRange(1, MAX_WINDOW),
    default=8,
    help="Tasks at once, for each queue in each process.  [default: 8]",
)
@click.option("--processes", type=click.IntRange(1, 1_024), default=1, help="[default: 1]")
@click.option(
    "--grace", type=TIME, default="30s", help="For running tasks, at a stop.  [default: 30s]"
)
def worker(
    target: Target,
    app: str,
    queues: str,
    concurrency: int,
    processes: int,
    grace: float,
    as_json: bool,
) -> None:
    """Run an app's tasks. SIGHUP loads its code again, and SIGTERM stops gracefully.

    \b
    Example:
      routerctl worker shop:app --processes 4
    """
    from router.tasks.supervisor import supervise

    if as_json:
        raise ValueError("a worker prints no data, so it takes no --json")
    target.options()  # which checks them
    given = {"addr": target.addr, "token_file": target.token_file, **target.tls}
    connection = {name: value for name, value in given.items() if value is not None}
    if not supervise(app, queues, concurrency, processes, grace, say, connection):
        raise click.exceptions.Exit(EXIT_FAILED)
