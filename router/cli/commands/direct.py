"""`routerctl send`, `listen`, `request` and `reply`."""

import json
import tempfile
from collections.abc import Sequence
from typing import Any

import click

from router.cli.commands.programs import program_argument, run_program, take
from router.cli.connecting import (
    Target,
    command,
    count_option,
    name_option,
    shared_option,
    timeout_option,
)
from router.cli.parsing import say
from router.cli.terminal.stdin import (
    connect_for_input,
    header_option,
    lines_option,
    pour,
    read_messages,
    send_input,
)
from router.cli.terminal.stdout import print_json, print_payload, quit_if_unread
from router.client.arguments import to_address
from router.client.blocking.client import Client
from router.client.blocking.messages import Message
from router.client.errors import Busy, ConnectionLost, Refused


@command
@click.argument("to")
@click.argument("text", required=False)
@lines_option
@header_option
@name_option
@timeout_option("Give up after this long of Busy.  [default: never]")
def send(target: Target, to: str, **options: Any) -> None:
    """Send TEXT, or standard input, to a name or an id.

    \b
    Example:
      routerctl send alice 'hello'
    """
    to_address(to)
    send_input(target, Client.send_many, to, **options)


@command
@name_option
@shared_option
@count_option
@timeout_option("Give up after this long without a message.  [default: never]")
def listen(
    target: Target,
    name: str | None,
    shared: bool,
    count: int | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Print direct messages, one a line.

    \b
    Example:
      routerctl listen --name alice
    """
    with target.wait_for_server(name, shared, timeout) as client:
        for message in take(
            client.receive, _greeting(client), count, timeout, quit_if_unread, client.stop
        ):
            print_payload(
                message.payload, as_json, sender=str(message.sender), headers=message.headers
            )
            if message.is_request:
                message.decline()


@command
@click.argument("to")
@click.argument("text", required=False)
@lines_option
@header_option
@name_option
@timeout_option("Give up on a request after this long.  [default: never]")
def request(
    target: Target,
    to: str,
    text: str | None,
    lines: bool,
    headers: dict[str, str],
    name: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Send TEXT, or standard input, and print the reply.

    \b
    Example:
      routerctl request upper 'hello' --timeout 2s
    """

    def ask(group: list[bytes]) -> int:
        for payload in group:
            reply = client.request(to, payload, timeout=timeout, headers=headers)
            print_payload(reply, as_json, headers=reply.headers)
        return len(group)

    to_address(to)
    with connect_for_input(target, text, lines, name, timeout) as client:
        groups = read_messages(text, lines, client.max_payload)
        pour(([payload] for group in groups for payload in group), ask, lines)


@command
@program_argument
@name_option
@shared_option
@count_option
@timeout_option("Give up after this long without a request.  [default: never]")
def reply(
    target: Target,
    program: Sequence[str],
    name: str | None,
    shared: bool,
    count: int | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Answer each request with COMMAND's output.

    COMMAND gets the payload on standard input. If it fails, the caller is told how. On SIGTERM it
    gives up its name, and answers the requests that it has already been sent.

    \b
    Example:
      routerctl reply --name upper --shared -- tr a-z A-Z
    """
    with target.wait_for_server(name, shared, timeout) as client:
        for message in take(client.receive, _greeting(client), count, timeout, stop=client.stop):
            if problem := _answer(message, program, client.max_payload):
                message.fail(problem)
                say(f"no reply to {message.sender}: {problem}")
            if as_json:
                print_json({"sender": str(message.sender), "error": problem})


def _answer(message: Message, program: Sequence[str], limit: int) -> str | None:
    """Reply with the program's output, or say why not."""
    with tempfile.TemporaryFile() as output:
        environment = {
            "ROUTER_SENDER": str(message.sender),
            "ROUTER_HEADERS": json.dumps(message.headers),
        }
        if problem := run_program(program, message.payload, environment, output.fileno()):
            return problem
        output.seek(0)
        payload = output.read(limit + 1)
    if len(payload) > limit:
        return f"{program[0]} printed more than the limit of {limit:,} bytes"
    try:
        return None if message.reply(payload) else "the caller has stopped waiting"
    except (Busy, ConnectionLost, Refused) as error:
        return str(error)


def _greeting(client: Client) -> str:
    return f"listening as {client.id}" + (f", named {client.name}" if client.name else "")
