"""`routerctl job`, `jobs`, `batch`, `cancel` and `retry`."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import click

from router.cli.connecting import EXIT_FAILED, Target, command
from router.cli.parsing import Failure
from router.cli.terminal.confirming import report
from router.cli.terminal.stdout import print_json, write
from router.client.answers import JobInfo
from router.wire.limits import MAX_PEEK
from router.wire.text import as_record
from router.wire.vocabulary import JobState

UNKNOWN = "no group has or remembers that job"
_HINT = "; --running stops a job that a worker has"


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
        failures = [each._asdict() for each in found.failures or ()]
        return print_json(as_record(found._asdict()) | {"failures": failures})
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
        _print_jobs(client.find_jobs(pattern, group, limit=count, **only), as_json)


def _print_jobs(found: Iterable[JobInfo], as_json: bool) -> None:
    if not as_json:
        from router.cli.terminal.tables import print_found_jobs

        return print_found_jobs(list(islice(found, MAX_PEEK)))
    for each in found:
        print_json(as_record(each._asdict()))
    return None


@command
@click.argument("name")
@click.option("--jobs", is_flag=True, help="List its jobs. The table has the first 1,000.")
def batch(target: Target, name: str, jobs: bool, as_json: bool) -> None:
    """Count a batch's jobs.

    \b
    Example:
      routerctl batch doc-17
    """
    with target.connect() as client:
        if (found := client.batch(name)) is None:
            raise Failure(EXIT_FAILED, f"the batch {name} has had no job, or ended over a day ago")
        if jobs:
            return _print_jobs(client.batch_jobs(name), as_json)
    if as_json:
        return print_json(found._asdict())
    counts = (f"{count:,} {state}" for state, count in list(found._asdict().items())[1:])
    return write(f"{', '.join(counts)}\n".encode())


@command
@one_job
@click.option("--batch", help="In place of ID: its jobs, and the steps that wait for them.")
@click.option("--running", is_flag=True, help="Also stop what is in flight.")
def cancel(target: Target, batch: str | None, running: bool, as_json: bool, **wanted: Any) -> None:
    """Cancel a job that waits or is delayed. It fails if the job may still run, or has run.

    \b
    Example:
      routerctl cancel --queue reminders --key user-4
    """
    with target.connect() as client:
        if client.cancel(batch=batch, running=running, **wanted):
            return report(as_json, "cancelled it", cancelled=True)
        found = None if batch else client.job(**wanted)
        is_known = not batch or client.batch(batch)
    if as_json:
        print_json({"cancelled": False})
    if not is_known:
        raise Failure(EXIT_FAILED, "no such batch is known")
    if batch:
        raise Failure(
            EXIT_FAILED, "some of its jobs are in flight, or are not yours" + _HINT * (not running)
        )
    if found is None:
        raise Failure(EXIT_FAILED, UNKNOWN)
    state = found.state.replace("_", " ").replace("cancelled", "running or dead elsewhere")
    raise Failure(
        EXIT_FAILED, f"it is too late: the job is {state}" + _HINT * (state == "in flight")
    )


@command
@one_job
def retry(target: Target, as_json: bool, **wanted: Any) -> None:
    """Have a job run again now, and print the id of the job that will.

    \b
    Example:
      routerctl retry --queue reminders --key user-4
    """
    with target.connect() as client:
        id = client.retry(**wanted)
    return print_json({"id": id}) if as_json else write(f"{id}\n".encode())
