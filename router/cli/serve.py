"""`slot-router`: the server as a process."""

import gc
import json
import logging
import os
import signal
import time
from contextlib import suppress
from functools import partial
from typing import Any

import click
import gevent
from click.core import ParameterSource

from router.cli.parsing import (
    EXIT_USAGE,
    SETTINGS,
    SIZE,
    TIME,
    TOKEN_FILE,
    Failure,
    progress,
    run,
    say,
)
from router.net.tcp import DEFAULT_ADDRESS, Endpoint
from router.server.config import ServerConfig
from router.server.preflight import StartError
from router.server.server import EXIT_FAILURE, Server
from router.store.copying import copy_store
from router.store.database import StoreError
from router.units import plural
from router.wire.errors import OutOfRange

DEFAULT_ADMIN = "127.0.0.1:9004"


@click.command(context_settings=SETTINGS | {"auto_envvar_prefix": "ROUTER"})
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default=DEFAULT_ADDRESS,
    help=f"Where clients connect.  [default: {DEFAULT_ADDRESS}]",
)
@click.option("--ephemeral", is_flag=True, help="Let the system pick the port.")
@click.option("--once", is_flag=True, help="As --ephemeral; serve one connection, then exit.")
@click.option("--slots", type=int, help="Clients at once, at 133,141 bytes each.  [default: 1024]")
@click.option(
    "--queue-memory",
    type=SIZE,
    help="For plain and lossy backlogs; 0 turns all queues off.  [default: 256MiB]",
)
@click.option(
    "--store",
    metavar="FOLDER|URL",
    help="Where groups are kept: a folder, postgresql://..., or 'temporary'.  [default: "
    "slot-router/PORT in your state directory; temporary on a random port]",
)
@click.option(
    "--copy-to",
    metavar="FOLDER|URL",
    allow_from_autoenv=False,
    help="Copy all that is sound in the stopped store to this empty one, and exit.",
)
@click.option("--store-size", type=SIZE, help="The most that groups may hold.  [default: 10GiB]")
@click.option("--max-payload", type=SIZE, help="The largest message.  [default: 4MiB]")
@click.option(
    "--max-queued",
    type=int,
    help="Direct messages that may wait for one client.  [default: all that fit]",
)
@click.option(
    "--first-generation",
    type=int,
    help="Of each slot.  [default: the time in nanoseconds, so that ids never repeat]",
)
@click.option(
    "--group",
    metavar="PATTERN=NAME",
    multiple=True,
    help="A group that collects from the start. May be repeated.",
)
@click.option(
    "--subscriber-window-size",
    type=int,
    help="Unsettled messages for a subscriber outside a group.  [default: 128]",
)
@click.option(
    "--subscriber-retry-timeout",
    type=TIME,
    help="Send an unsettled message again after this.  [default: 30min in a group, else 10s]",
)
@click.option(
    "--max-subscriber-retries",
    type=int,
    help="Retries before a message is a dead letter.  [default: 3]",
)
@click.option(
    "--admin",
    metavar="HOST:PORT",
    help=f"Where the status page is.  [default: {DEFAULT_ADMIN}; off with --ephemeral or --once]",
)
@click.option("--no-admin", is_flag=True, help="Serve no status page, whatever --admin says.")
@click.option("--metric-groups", type=int, help="With series of their own.  [default: 1000]")
@click.option("--http", metavar="HOST:PORT", help="Serve the HTTP API here.  [default: off]")
@click.option("--token-file", type=TOKEN_FILE, help="Read the token here, not from ROUTER_TOKEN.")
@click.option("--accounts", metavar="FILE", help="Accounts with their tokens and grants, in TOML.")
@click.option(
    "--tls-cert", metavar="FILE", help="Serve TLS with this certificate, and with its renewals."
)
@click.option("--tls-key", metavar="FILE", help="The certificate's private key.")
@click.option("--tls-client-ca", metavar="FILE", help="Demand client certificates signed by this.")
@click.option("--allow-anonymous", is_flag=True, help="Listen beyond loopback without a token.")
@click.option("--drain-timeout", type=TIME, help="How long a shutdown delivers.  [default: 5s]")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="[default: text]",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="Leave out the lines below this.  [default: info]",
)
@click.help_option("-h", "--help", allow_from_autoenv=False)
@click.version_option(package_name="slot-router", allow_from_autoenv=False)
def serve(
    listen: str,
    ephemeral: bool,
    group: tuple[str, ...],
    admin: str | None,
    no_admin: bool,
    token_file: str | None,
    copy_to: str | None,
    log_format: str,
    log_level: str,
    **fields: Any,
) -> int:
    """Run a Slot Router. Once it listens, it prints its port on standard output.

    Every option is also an environment variable: --queue-memory is ROUTER_QUEUE_MEMORY.

    \b
    Example:
      slot-router --slots 256 --queue-memory 64MiB --group 'jobs.*=workers'
    """
    any_port = ephemeral or fields["once"]
    if admin is None and not any_port:
        admin = DEFAULT_ADMIN
    token = token_file or os.environ.get("ROUTER_TOKEN") or None
    log = partial(_log, log_format == "json", logging.getLevelNamesMapping()[log_level.upper()])
    source = click.get_current_context().get_parameter_source("token_file")
    # Clients read those variables too, and a team's token must not become an admin's.
    ignores_token = bool(token and fields["accounts"]) and source is not ParameterSource.COMMANDLINE
    try:
        endpoint = Endpoint.parse(listen)
        if copy_to is not None:
            return _copy(fields["store"], copy_to, endpoint.port)
        config = ServerConfig(
            groups=group,
            admin=None if no_admin else admin,
            token=None if ignores_token else token,
            **{name: value for name, value in fields.items() if value is not None},
        )
        server = Server(str(endpoint._replace(port=0) if any_port else endpoint), config, log)
    except (StartError, StoreError) as error:
        raise Failure(EXIT_FAILURE, error) from None
    except OutOfRange as error:
        what = f"--{error.what.replace('_', '-')}" if error.what in fields else error.what
        raise Failure(EXIT_USAGE, f"{what} {error.problem}") from None
    except ValueError as error:
        raise Failure(EXIT_USAGE, error) from None

    if ignores_token:
        log(logging.WARNING, "with --accounts, a token in the environment is ignored")
    for number in (signal.SIGINT, signal.SIGTERM):
        gevent.signal_handler(number, server.stop)
    gevent.signal_handler(signal.SIGHUP, server.reload)  # so a closing terminal does not stop it
    gevent.config.track_greenlet_tree = False  # or each greenlet would record who spawned it
    gevent.spawn(_keep_collections_short, server)
    with suppress(OSError):  # nobody has to read it
        os.write(1, b"%d\n" % server.endpoint.port)
    return server.run()


def _keep_collections_short(server: Server) -> None:
    """A collection stops the loop, and takes longer for each group. So it is spared what is there
    at the start, and at each new thousand groups. That is ten times at most, so little can leak.
    """
    while True:
        gc.freeze()
        most = len(server.runtime.broker.engine.groups) + 1_000
        while len(server.runtime.broker.engine.groups) < most:
            gevent.sleep(0.5)


def _copy(old: str | None, new: str, port: int) -> int:
    copied = copy_store(old, port, new, progress("copied", "message"))
    what = f"{plural(copied.groups, 'group')} and {plural(copied.jobs, 'message')}"
    say(f"copied {what} to {copied.target}")
    if copied.lost:
        say(f"could not save {plural(copied.lost, 'message')}, damaged or missing")
    for note in copied.notes:
        say(f"the old store was damaged: {note}")
    return 0


def _log(as_json: bool, least: int, level: int, line: str) -> None:
    now, name = time.strftime("%Y-%m-%dT%H:%M:%S%z"), logging.getLevelName(level)
    if level >= least and as_json:
        say(json.dumps({"time": now, "level": name, "message": line, **getattr(line, "facts", {})}))
    elif level >= least:
        say(f"{now} {name} {line}")


def main() -> None:
    run(serve, "slot-router")
