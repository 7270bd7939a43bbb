"""`routerctl job`, `jobs` and `cancel`."""

from collections.abc import Callable
from typing import Any

import click

from router.cli.connecting import EXIT_FAILED, Target, command
from router.cli.parsing import Failure
from router.cli.terminal.confirming import report
from router.cli.terminal.stdout import print_json
from router.wire.limits import MAX_PEEK
from router.wire.text import as_record
from router.wire.vocabulary import JobState

UNKNOWN = "no group has or remembers that job"


def one_job(function: Callable[..., Any]) -> Callable[..., Any]:
    for decorate in (
        click.option("--key", help="With --queue, in place of ID."),
        click.option("--queue", help="With --key, in place of ID."),
        click.argument("id", required=False),
    ):
        function = decorate(function)
    return function


@command
@one_job
@click.option("--group", help="The group to answer.  [default: the oldest that has it]")
def job(target: Target, as_json: bool, **wanted: Any) -> None:
    """Show what has become of a job.

    \b
    Example:
      routerctl job --queue orders.paid --key order-17
    """
    with target.connect() as client:
        found = client.job(**wanted)
    if found is None:
        raise Failure(EXIT_FAILED, UNKNOWN)
    if as_json:
        return print_json(as_record(found._asdict()))
    from router.cli.terminal.tables import print_job

    return print_job(found)


@command
@click.argument("pattern")
@click.argument("group")
@click.option("--state", help=f"One of {', '.join(JobState)}.  [default: each in turn]")
@click.option("--queue", help="Only the jobs that were published to this queue.")
@click.option("--partition", help="Only the jobs of this partition.")
@click.option(
    "--count", type=click.IntRange(1, MAX_PEEK), default=100, help="How many.  [default: 100]"
)
def jobs(target: Target, pattern: str, group: str, count: int, as_json: bool, **only: Any) -> None:
    """List a group's jobs, those that it remembers included.

    \b
    Example:
      routerctl jobs 'jobs.*' workers --state done --count 10
    """
    with target.connect() as client:
        found = client.find_jobs(pattern, group, limit=count, **only)
    if not as_json:
        from router.cli.terminal.tables import print_found_jobs

        return print_found_jobs(found)
    for each in found:
        print_json(as_record(each._asdict()))
    return None


@command
@one_job
def cancel(target: Target, as_json: bool, **wanted: Any) -> None:
    """Cancel a job that waits or is delayed. It fails if the job may still run, or has run.

    \b
    Example:
      routerctl cancel --queue reminders --key user-4
    """
    with target.connect() as client:
        if client.cancel(**wanted):
            return report(as_json, "cancelled it", cancelled=True)
        found = client.job(**wanted)
    if as_json:
        print_json({"cancelled": False})
    state = found and found.state.replace("_", " ").replace(
        "cancelled", "running or dead elsewhere"
    )
    raise Failure(EXIT_FAILED, f"it is too late: the job is {state}" if found else UNKNOWN)
