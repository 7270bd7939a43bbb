"""`routerctl`: the client as a command."""

import sys

import click

from router.cli.commands import dead, direct, groups, jobs, queries, queues, schedules, worker
from router.cli.commands.load.command import load
from router.cli.connecting import server_option
from router.cli.parsing import SETTINGS, run
from router.cli.terminal.stdout import Quit


@click.group(
    context_settings=SETTINGS,
    commands=[
        worker.worker,
        *(direct.send, direct.listen, direct.request, direct.reply),
        *(queues.pub, queues.sub, queues.tap, queues.work),
        *(jobs.job, jobs.jobs, jobs.batch, jobs.cancel, jobs.retry),
        *(schedules.schedule, schedules.schedules, schedules.unschedule),
        *(groups.groups, groups.declare_group, groups.delete_group, groups.peek, groups.purge),
        *(groups.pause, groups.resume, dead.dead, groups.kick),
        *(queries.peers, queries.stats, queries.ping, queries.new_token, load),
    ],
)
@server_option
@click.version_option(package_name="slot-router")
@click.pass_context
def routerctl(context: click.Context, server: str | None) -> None:
    """Talk to a Slot Router. Data goes to standard output, and all else to standard error.

    \b
    Example:
      routerctl listen --name alice &
      routerctl send alice 'hello'

    \b
    Exit codes:
      1 refused or failed    3 no connection, or an unknown outcome    5 Unavailable
      2 bad usage or input   4 Busy                                    6 timed out, or no reply
    """
    context.obj = server


def main() -> None:
    try:
        run(routerctl, "routerctl")
    except Quit as end:
        sys.exit(end.exit_code)
