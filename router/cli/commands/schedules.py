"""`routerctl schedule`, `schedules` and `unschedule`."""

import os
from typing import Any

import click

from router.cli.connecting import EXIT_FAILED, Target, command
from router.cli.parsing import TIME, Failure, say
from router.cli.terminal.confirming import report
from router.cli.terminal.stdin import header_option
from router.cli.terminal.stdout import print_json
from router.wire.text import as_record


@command
@click.argument("queue")
@click.argument("text", default="")
@click.option("--name", required=True, help="With the queue, what the schedule is known by.")
@click.option("--cron", help="Its times, as in a crontab.")
@click.option("--every", type=TIME, help="In place of --cron.")
@click.option("--timezone", default="UTC", help="Of --cron.  [default: UTC]")
@click.option("--replace", is_flag=True, help="Each job replaces the last.")
@click.option("--expires", type=TIME, help="Cancel a job that has not started after this long.")
@click.option("--priority", type=int, default=0, help="0 to 9. Higher ones go first.")
@click.option("--partition", help="The partition of its jobs.")
@header_option
def schedule(target: Target, queue: str, text: str, as_json: bool, **options: Any) -> None:
    """Have the server publish TEXT to a queue at regular times.

    \b
    Example:
      routerctl schedule reports sales --name nightly --cron '0 3 * * *' --timezone Europe/Berlin
    """
    with target.connect() as client:
        client.schedule(queue, os.fsencode(text), **options)
        for each in client.schedules():
            if (each.queue, each.name) == (queue, options["name"]) and each.problem:
                say(f"the schedule is set, but it cannot publish to {queue} yet: {each.problem}")
    if as_json:
        print_json({"queue": queue, "name": options["name"]})


@command
def schedules(target: Target, as_json: bool) -> None:
    """List every schedule, with its last and its next time.

    \b
    Example:
      routerctl schedules --json
    """
    with target.connect() as client:
        found = client.schedules()
    if not as_json:
        from router.cli.terminal.tables import print_schedules

        return print_schedules(found)
    for each in found:
        print_json(as_record(each._asdict()))
    return None


@command
@click.argument("queue")
@click.argument("name")
def unschedule(target: Target, queue: str, name: str, as_json: bool) -> None:
    """Delete a schedule. The jobs that it has published stay.

    \b
    Example:
      routerctl unschedule reports nightly
    """
    with target.connect() as client:
        if not client.unschedule(queue, name):
            raise Failure(EXIT_FAILED, f"there is no schedule {name} on {queue}")
    report(as_json, "deleted it", unscheduled=True)
