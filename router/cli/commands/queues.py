"""`routerctl pub`, `sub`, `tap` and `work`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import click

from router.cli.commands.groups import backoff_option, retries_option
from router.cli.commands.programs import program_argument, run_program, take
from router.cli.connecting import Target, command, count_option, name_option, timeout_option
from router.cli.parsing import TIME, say
from router.cli.terminal.stdin import (
    connect_for_input,
    header_option,
    lines_option,
    read_messages,
    send_input,
)
from router.cli.terminal.stdout import Quit, print_json, print_payload, quit_if_unread
from router.client.blocking.client import Client
from router.client.blocking.messages import Job, Subscription
from router.client.errors import Unavailable
from router.units import plural
from router.wire.limits import check_range
from router.wire.names import check_pattern, check_queue

LONGEST_TIME_LIMIT = 24 * 86_400  # about the longest that `poll` can wait


group_option = click.option("--group", help="Share the messages with this group.")
window_option = click.option(
    "--window",
    type=click.IntRange(1),
    help="Unsettled messages at once.  [default: 1 in a group, else 128]",
)


@command
@click.argument("queue")
@click.argument("text", required=False)
@lines_option
@click.option("--delay", type=TIME, default=0, help="Hand it out only after this long.")
@click.option("--priority", type=int, default=0, help="0 to 9. Higher ones go first.")
@click.option("--key", help="Publish nothing if the queue has or remembers a job with this key.")
@click.option("--replace", is_flag=True, help="Publish even so, and never hand that job out again.")
@click.option("--partition", help="Run the jobs of this partition in order.")
@click.option("--expires", type=TIME, help="Cancel it if it has not started after this long.")
@click.option("--batch", help="Count it in this batch.")
@click.option("--after", help="Hand it out only once this batch has no unfinished job.")
@header_option
@name_option
@click.option("--optional", is_flag=True, help="Skip the messages that no subscription takes.")
@timeout_option("Give up after this long of Busy, or without a server.  [default: never]")
def pub(
    target: Target, queue: str, optional: bool, key: str | None, replace: bool, **options: Any
) -> None:
    """Publish TEXT, or standard input, to a queue.

    \b
    Example:
      tail -f app.log | routerctl pub logs.app --lines
    """
    check_queue(queue)
    if not options["lines"]:
        _publish_one(target, queue, optional=optional, key=key, replace=replace, **options)
    elif key is not None or replace:
        raise ValueError("a key names one job, so --key and --replace cannot go with --lines")
    else:
        send_input(target, _publish_optional if optional else Client.publish_many, queue, **options)


def _publish_one(
    target: Target,
    queue: str,
    *,
    text: str | None,
    lines: bool,
    name: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    with connect_for_input(target, text, lines, name, options["timeout"]) as client:
        ([payload],) = read_messages(text, lines, client.max_payload)
        id = client.publish(queue, payload, **options)
    if as_json:
        print_json({"accepted": int(bool(id)), "id": id or None, "duplicate": id and id.duplicate})
    elif id and id.duplicate:
        say(f"published nothing: the job {id} has this key")


def _publish_optional(client: Client, queue: str, payloads: list[bytes], **options: Any) -> int:
    try:
        return client.publish_many(queue, payloads, **options)
    except Unavailable as error:
        return error.accepted


@command
@click.argument("pattern")
@group_option
@click.option("--lossy", is_flag=True, help="Skip messages when behind; never slow a publisher.")
@window_option
@name_option
@count_option
@timeout_option("Give up after this long without a message.  [default: never]")
def sub(
    target: Target,
    pattern: str,
    group: str | None,
    lossy: bool,
    window: int | None,
    name: str | None,
    count: int | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Print queue messages, and ack each once it is written.

    What a pipe has taken counts as written, and is lost if its reader fails. To pass jobs on
    without losing any, use `work`, which acks a job only once its command has succeeded:

    \b
      routerctl work orders --group movers -- routerctl pub billing

    \b
    Example:
      routerctl sub 'logs.>' --group archive >> all.log
    """
    check_pattern(pattern)
    with target.wait_for_server(name, False, timeout) as client:
        jobs = client.subscribe(pattern, group=group, lossy=lossy, window=window, max_hold=None)
        _print_jobs(jobs, lossy, f"subscribed to {pattern}", count, timeout, as_json)


@command
@click.argument("pattern")
@count_option
@timeout_option("Give up after this long without a message.  [default: never]")
def tap(
    target: Target, pattern: str, count: int | None, timeout: float | None, as_json: bool
) -> None:
    """Watch the messages that others are sent. It changes no publisher's answer.

    \b
    Example:
      routerctl tap 'jobs.>' --json
    """
    check_pattern(pattern)
    with target.wait_for_server(None, False, timeout) as client:
        _print_jobs(
            client.subscribe(pattern, tap=True),
            True,
            f"watching {pattern}",
            count,
            timeout,
            as_json,
        )


def _print_jobs(
    jobs: Subscription[Job],
    is_lossy: bool,
    greeting: str,
    count: int | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    missed = gaps = 0
    for job in take(jobs.receive, greeting, count, timeout, quit_if_unread):
        with _working_on(job):
            print_payload(job.payload, as_json, **_facts(job), headers=job.headers)
        if jobs.missed > missed:
            say(f"missed {plural(jobs.missed - missed, 'message')}")
        if is_lossy and jobs.gaps > gaps:
            say("missed whatever was published while the connection was lost")
        missed, gaps = jobs.missed, jobs.gaps


class CommandFailed(Exception):
    """Its name and its text become the reason of the dead letter."""


@contextmanager
def _working_on(job: Job) -> Iterator[None]:
    with suppress(CommandFailed), job:
        try:
            yield
        except Quit:  # our own trouble, not the job's
            job.release()
            raise


def _facts(job: Job) -> dict[str, Any]:
    names = {name: text for name in ("key", "partition") if (text := getattr(job, name))}
    return {"queue": job.queue, "attempt": job.attempt, "id": job.id, **names}


@command
@click.argument("pattern")
@program_argument
@group_option
@window_option
@click.option(
    "--max-hold",
    type=TIME,
    default="1h",
    help="After this long on one job, let its retry timeout run.  [default: 1h]",
)
@click.option("--time-limit", type=TIME, help="End COMMAND after this long, and use up a retry.")
@retries_option
@backoff_option
@name_option
@count_option
@timeout_option("Give up after this long without a job.  [default: never]")
def work(
    target: Target,
    pattern: str,
    program: Sequence[str],
    group: str | None,
    window: int | None,
    max_hold: float,
    time_limit: float | None,
    name: str | None,
    count: int | None,
    timeout: float | None,
    as_json: bool,
    **policy: Any,
) -> None:
    """Run COMMAND for each job, with the payload as its input.

    Exit 0 acks the job; anything else has it retried later. COMMAND finds ROUTER_QUEUE,
    ROUTER_ATTEMPT, ROUTER_JOB_ID, ROUTER_KEY, ROUTER_PARTITION and ROUTER_HEADERS (as JSON) in its
    environment. SIGTERM lets the current job finish.

    \b
    Example:
      routerctl work 'jobs.*' --group workers -- ./resize.py
    """
    check_pattern(pattern)
    check_range("--time-limit", time_limit or 0, 0, LONGEST_TIME_LIMIT, " s")
    with target.wait_for_server(name, False, timeout) as client:
        jobs = client.subscribe(pattern, group=group, window=window, max_hold=max_hold, **policy)
        for job in take(jobs.receive, f"subscribed to {pattern}", count, timeout, quit_if_unread):
            environment = {
                "ROUTER_QUEUE": job.queue,
                "ROUTER_ATTEMPT": str(job.attempt),
                "ROUTER_JOB_ID": job.id,
                "ROUTER_KEY": job.key or "",
                "ROUTER_PARTITION": job.partition or "",
                "ROUTER_HEADERS": json.dumps(job.headers),
            }
            with _working_on(job):
                # With --json, standard output is ours alone.
                problem = run_program(
                    program, job.payload, environment, 2 if as_json else None, time_limit
                )
                if problem:
                    quit_if_unread()  # then that is why, and not the job
                    say(f"attempt {job.attempt} on {job.queue} failed: {problem}")
                    raise CommandFailed(problem)
            if as_json:
                print_json(_facts(job) | {"error": problem})
