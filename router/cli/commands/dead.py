"""`routerctl dead`."""

from difflib import get_close_matches
from itertools import chain, islice
from typing import Any

import click

from router.cli.connecting import EXIT_FAILED, Target, command, count_option, timeout_option
from router.cli.parsing import Failure, progress, say
from router.cli.terminal.confirming import confirm, must_ask, reporting, yes_option
from router.cli.terminal.stdout import print_payload
from router.client.blocking.client import Client
from router.units import plural


@command
@click.option("--pattern", help="Only those that died in a subscription with this pattern.")
@click.option("--group", help="Only those that died in a group of this name.")
@click.option("--queue", help="Only those that were published to this queue.")
@click.option("--id", help="Only the job with this id.")
@click.option("--reason", help="Only those whose reason has this in it.")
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
        present = client.purge_dead_letters(dry_run=True, progress=progress("found"), **wanted)
        if not present and wanted["id"]:
            raise Failure(EXIT_FAILED, _why_none(client, wanted))
        if not present and wanted["group"] and not as_json:
            say(_why_none(client, wanted))
        verb, most = "requeued" if requeue else "purged", min(present, count or present)
        if purge and most and must_ask(yes):
            confirm(f"Delete {plural(most, 'dead letter')}?")
        options = {"limit": most, "progress": progress(verb), **wanted}
        with reporting(verb, "dead letter", as_json, present) as outcome:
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
        from router.cli.terminal.tables import print_dead_letters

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
