"""The `routerctl` commands that inspect and change groups and clients."""

from collections.abc import Callable
from typing import Any

import click

from router.cli.connecting import EXIT_FAILED, Target, command
from router.cli.parsing import COUNT, TIME, Failure, Parsed, progress
from router.cli.terminal.confirming import confirm, must_ask, report, reporting, yes_option
from router.cli.terminal.stdout import print_json
from router.client.arguments import DEFAULT
from router.client.errors import Refused
from router.units import parse_duration, parse_rate, plural
from router.wire.limits import MAX_PEEK
from router.wire.text import as_record

pattern_argument, group_argument = click.argument("pattern"), click.argument("group")


def policy_option(name: str, type: Parsed, what: str) -> Callable[[Any], Any]:
    def read(text: str) -> object:
        return DEFAULT if text.strip().lower() == "default" else type.parse(text)

    help = f"Set {what}; or `default`.  [default: as it is]"
    return click.option(name, type=Parsed(type.name, read), help=help)


retries_option = policy_option("--retries", COUNT, "how often a job is retried")

backoff_option = policy_option(
    "--backoff",
    Parsed("times", lambda text: [parse_duration(step) for step in text.split(",")]),
    "the delays before retries, as in 1s,10s,1min",
)


@command
def groups(target: Target, as_json: bool) -> None:
    """List every group, with its counts and its policy.

    \b
    Example:
      routerctl groups --json
    """
    with target.connect() as client:
        found = client.groups()
    if not as_json:
        from router.cli.terminal.tables import print_groups

        return print_groups(found)
    for group in found:
        print_json(group._asdict())
    return None


@command
@pattern_argument
@group_argument
@retries_option
@backoff_option
@policy_option("--keep", TIME, "how long finished jobs are remembered")
@policy_option("--rate", Parsed("rate", parse_rate), "the most jobs to hand out, as in 10/s")
@policy_option("--concurrency", COUNT, "the most jobs in flight, over all workers")
@policy_option("--per-partition", COUNT, "the most jobs of one partition in the line")
@policy_option(
    "--partition-rate", Parsed("rate", parse_rate), "the most jobs to start in one partition"
)
@policy_option("--keep-payloads", Parsed("yes|no", click.BOOL), "whether `keep` includes payloads")
@policy_option("--into", Parsed("pattern", str.strip), "the group that gets its new jobs instead")
@policy_option("--expires", TIME, "how long it lasts without a member")
def declare_group(target: Target, pattern: str, group: str, as_json: bool, **policy: Any) -> None:
    """Make a group, so that it collects jobs before any worker is up, or change its policy.

    \b
    Example:
      routerctl declare-group 'jobs.*' workers --retries 10 --backoff 1s,10s,1min,10min
    """
    with target.connect() as client:
        client.declare_group(pattern, group, **policy)
    if as_json:
        print_json({"pattern": pattern, "group": group})


@command
@pattern_argument
@group_argument
@click.option(
    "--count", type=click.IntRange(1, MAX_PEEK), default=10, help="How many.  [default: 10]"
)
def peek(target: Target, pattern: str, group: str, count: int, as_json: bool) -> None:
    """Show a group's next jobs, and leave them there.

    \b
    Example:
      routerctl peek 'jobs.*' workers --count 3
    """
    with target.connect() as client:
        jobs = client.peek(pattern, group, count)
    if not as_json:
        from router.cli.terminal.tables import print_jobs

        return print_jobs(jobs)
    for job in jobs:
        print_json(as_record(job._asdict()))
    return None


@command
@pattern_argument
@group_argument
def pause(target: Target, pattern: str, group: str, as_json: bool) -> None:
    """Have a group go on collecting jobs, and hand out none.

    \b
    Example:
      routerctl pause 'jobs.*' workers
    """
    with target.connect() as client:
        client.pause(pattern, group)
    report(as_json, "paused it; jobs that workers already hold will still run", paused=True)


@command
@pattern_argument
@group_argument
def resume(target: Target, pattern: str, group: str, as_json: bool) -> None:
    """Have a paused group hand out its jobs again.

    \b
    Example:
      routerctl resume 'jobs.*' workers
    """
    with target.connect() as client:
        client.resume(pattern, group)
    report(as_json, "resumed it", paused=False)


@command
@pattern_argument
@group_argument
@click.option("--queue", help="Only the jobs that were published to this queue.")
@click.option("--partition", help="Only the jobs of this partition.")
@yes_option
def purge(target: Target, pattern: str, group: str, yes: bool, as_json: bool, **only: Any) -> None:
    """Drop the jobs that wait or are delayed. The group and its workers stay.

    \b
    Example:
      routerctl purge 'jobs.*' workers --queue jobs.mail
    """
    with target.connect() as client:
        if must_ask(yes):
            count = client.purge(pattern, group, **only, dry_run=True, progress=progress("counted"))
            if not count:  # one that arrives now must not go without a question
                return report(as_json, "purged 0 jobs", purged=0)
            confirm(f"Drop {plural(count, 'job')} of group {group} on {pattern}?")
        with reporting("purged", "job", as_json) as outcome:
            outcome["purged"] = client.purge(pattern, group, **only, progress=progress("purged"))
    return None


@command
@click.argument("pattern")
@click.argument("name", metavar="GROUP", required=False)
@click.option("--group", help="Another way to give GROUP.")
@click.option("--force", is_flag=True, help="Even if it holds messages, which are discarded.")
@yes_option
def delete_group(
    target: Target,
    pattern: str,
    name: str | None,
    group: str | None,
    force: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete a group, so that it collects no more.

    \b
    Example:
      routerctl delete-group 'jobs.*' workers
    """
    if (name is None) == (group is None):
        raise click.UsageError("give the group's name once, after its pattern")
    key = pattern, name or group or ""
    with target.connect() as client:
        try:
            discarded = client.delete_group(*key, if_empty=not force or must_ask(yes))
        except Refused as error:
            if error.code != "not_empty":
                raise
            if not force:
                raise Failure(EXIT_FAILED, f"{error}; --force deletes it anyway") from None
            confirm(f"The {error}. Delete it anyway?")
            discarded = client.delete_group(*key)
    line = f"deleted it, and discarded {plural(discarded, 'message')}"
    report(as_json, line, discarded=discarded)


@command
@click.argument("who", metavar="NAME_OR_ID")
def kick(target: Target, who: str, as_json: bool) -> None:
    """End a client's connection, and free its name and its jobs.

    \b
    Example:
      routerctl kick worker-3
    """
    with target.connect() as client:
        client.kick(who)
    report(as_json, f"kicked {who}", kicked=who)
