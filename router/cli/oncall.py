"""The `routerctl` commands that inspect and change groups, dead letters and clients."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import chain, islice
from typing import Any

import click

from router.cli.connecting import EXIT_FAILED, Target, command, count_option, timeout_option
from router.cli.parsing import Failure, say
from router.cli.queues import backoff_option, retries_option
from router.cli.stdout import print_json, print_payload
from router.client.blocking.client import Client
from router.client.errors import Refused, RouterError
from router.client.oncall import Progress
from router.wire.limits import MAX_PEEK
from router.wire.names import printable
from router.wire.units import plural

PROGRESS_SECONDS = 1.0

pattern_argument, group_argument = click.argument("pattern"), click.argument("group")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first on a terminal.")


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
        from router.cli.tables import print_groups

        return print_groups(found)
    for group in found:
        print_json(group._asdict())
    return None


@command
@pattern_argument
@group_argument
@retries_option
@backoff_option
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
        from router.cli.tables import print_jobs

        return print_jobs(jobs)
    for facts in (job._asdict() for job in jobs):
        print_payload(facts.pop("payload"), True, **facts)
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
    _report(as_json, "paused it; jobs that workers already hold will still run", paused=True)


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
    _report(as_json, "resumed it", paused=False)


@command
@pattern_argument
@group_argument
@click.option("--queue", help="Only the jobs that were published to this queue.")
@yes_option
def purge(
    target: Target, pattern: str, group: str, queue: str | None, yes: bool, as_json: bool
) -> None:
    """Drop the jobs that wait or are delayed. The group and its workers stay.

    \b
    Example:
      routerctl purge 'jobs.*' workers --queue jobs.mail
    """
    with target.connect() as client:
        if _must_ask(yes):
            count = client.purge(pattern, group, queue, dry_run=True, progress=_progress("counted"))
            if not count:  # one that arrives now must not go without a question
                return _report(as_json, "purged 0 jobs", purged=0)
            _confirm(f"Drop {plural(count, 'job')} of group {group} on {pattern}?")
        with _reporting("purged", "job", as_json) as outcome:
            outcome["purged"] = client.purge(pattern, group, queue, progress=_progress("purged"))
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
            discarded = client.delete_group(*key, if_empty=not force or _must_ask(yes))
        except Refused as error:
            if error.code != "not_empty":
                raise
            if not force:
                raise Failure(EXIT_FAILED, f"{error}; --force deletes it anyway") from None
            _confirm(f"The {error}. Delete it anyway?")
            discarded = client.delete_group(*key)
    line = f"deleted it, and discarded {plural(discarded, 'message')}"
    _report(as_json, line, discarded=discarded)


@command
@click.option("--pattern", help="Only those that died in a subscription with this pattern.")
@click.option("--group", help="Only those that died in a group of this name.")
@click.option("--queue", help="Only those that were published to this queue.")
@click.option("--id", help="Only the job with this id.")
@click.option("--requeue", is_flag=True, help="Return each one to its own group.")
@click.option("--purge", is_flag=True, help="Delete them.")
@yes_option
@count_option
@timeout_option("Give up on --requeue after this long of Busy.  [default: never]")
def dead(
    target: Target,
    requeue: bool,
    purge: bool,
    yes: bool,
    count: int | None,
    timeout: float | None,
    as_json: bool,
    **wanted: Any,
) -> None:
    """List the dead letters, oldest first, and leave them there.

    \b
    Example:
      routerctl dead --group workers --requeue --count 10
    """
    if requeue and purge:
        raise click.UsageError("give either --requeue or --purge, not both")
    with target.connect(timeout=timeout) as client:
        if not (requeue or purge):
            return _list_dead(client, count, as_json, wanted)
        if any(value is not None for value in wanted.values()):
            present = client.purge_dead_letters(dry_run=True, progress=_progress("found"), **wanted)
        else:
            present = client.stats()["dead_letters"]["count"]
        if not present and wanted["group"] and not as_json:
            say(_why_none(client, wanted))
        verb, most = "requeued" if requeue else "purged", min(present, count or present)
        if purge and most and _must_ask(yes):
            _confirm(f"Delete {plural(most, 'dead letter')}?")
        options = {"limit": most, "progress": _progress(verb), **wanted}
        with _reporting(verb, "dead letter", as_json, present) as outcome:
            if most and requeue:
                outcome[verb] = client.requeue_dead_letters(timeout=timeout, **options)
            elif most:
                outcome[verb] = client.purge_dead_letters(**options)
    return None


def _list_dead(client: Client, count: int | None, as_json: bool, wanted: dict[str, Any]) -> None:
    letters = islice(client.list_dead_letters(**wanted), count)
    if not as_json:
        if (first := next(letters, None)) is None:
            return say(_why_none(client, wanted))
        from router.cli.tables import print_dead_letters

        return print_dead_letters(chain([first], letters))
    for facts in (letter._asdict() for letter in letters):
        print_payload(facts.pop("payload"), True, **facts)
    return None


def _why_none(client: Client, wanted: dict[str, Any]) -> str:
    """A missing group is no error, since dead letters outlast their group."""
    if not any(wanted.values()):
        return "there are no dead letters"
    name = wanted["group"]
    if name is None or name in (names := {group.group for group in client.groups()}):
        return "no dead letter matches"
    guess = "".join(f"; did you mean {near}?" for near in get_close_matches(name, names, 1, 0.7))
    return f"no dead letter matches, and there is no group {name}{guess}"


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
    _report(as_json, f"kicked {who}", kicked=who)


def _report(as_json: bool, line: str, **facts: object) -> None:
    print_json(facts) if as_json else say(line)


@contextmanager
def _reporting(
    verb: str, noun: str, as_json: bool, present: int | None = None
) -> Iterator[dict[str, int]]:
    """Say how many were done, even if an error ends the work."""

    def report(done: int) -> None:
        if present is None:
            _report(as_json, f"{verb} {plural(done, noun)}", **{verb: done})
        else:
            line = f"{verb} {done:,} of {plural(present, noun)}"
            _report(as_json, line, **{verb: done, "left": present - done})

    outcome = {verb: 0}
    try:
        yield outcome
    except RouterError as error:
        if error.accepted or present is not None:
            report(error.accepted)
        raise
    report(outcome[verb])


def _progress(verb: str) -> Progress:
    said_at = time.monotonic()

    def show(count: int) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= PROGRESS_SECONDS:
            said_at = time.monotonic()
            say(f"{verb} {count:,} so far")

    return show


def _must_ask(yes: bool) -> bool:
    return not yes and os.isatty(0)


def _confirm(question: str) -> None:
    if not click.confirm(printable(question), err=True):
        raise Failure(EXIT_FAILED, "nothing was changed")
