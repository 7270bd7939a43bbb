"""What both commands do with their arguments and their streams, and how they end."""

import os
import re
import select
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import click

from router.client.connection.options import read_token
from router.units import parse_duration, parse_size, plural
from router.wire.text import printable

EXIT_USAGE = 2
EXIT_INTERRUPTED = 130
PROGRESS_SECONDS = 1.0
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def read(descriptor: int, most: int) -> bytes:
    """Another program may have made the stream non-blocking."""
    while True:
        try:
            return os.read(descriptor, most)
        except BlockingIOError:
            select.select([descriptor], [], [])


def write_all(descriptor: int, data: bytes) -> None:
    """It holds no lock and no buffer, so any thread may block in it."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


class Parsed(click.ParamType[Any]):
    """A parameter that `parse` reads, or refuses with a ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self.parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _read_count(text: str) -> int:
    if not re.fullmatch("-?[0-9]{1,30}", text.strip()):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


COUNT = Parsed("integer", _read_count)
SIZE = Parsed("size", parse_size)
TIME = Parsed("time", parse_duration)
TOKEN_FILE = Parsed("file", lambda path: read_token(path).decode())


class Failure(click.ClickException):
    """Ends the command with one line and an exit code."""

    def __init__(self, exit_code: int, cause: object) -> None:
        super().__init__(str(cause))
        self.exit_code = exit_code  # type: ignore[misc]


def say(line: str) -> None:
    """Write one line to standard error."""
    write_all(2, printable(line).encode() + b"\n")


def progress(verb: str, noun: str = "") -> Callable[[int], None]:
    """A callback that says how far long work has got, once a second."""
    said_at = time.monotonic()

    def show(count: int) -> None:
        nonlocal said_at
        if time.monotonic() - said_at >= PROGRESS_SECONDS:
            said_at = time.monotonic()
            say(f"{verb} {plural(count, noun) if noun else f'{count:,}'} so far")

    return show


def _plug_closed_streams() -> None:
    """Keep a socket from taking a closed stream's number. Using that stream still fails."""
    for descriptor, mode in enumerate((os.O_WRONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, mode), True)


def run(command: click.Command, name: str) -> NoReturn:
    """Run a command, with click's usage blocks cut down to one line."""
    _plug_closed_streams()
    try:
        sys.exit(command.main(prog_name=name, standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(EXIT_USAGE)
    except click.ClickException as error:
        say(f"{name}: {error.format_message()}")
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(EXIT_INTERRUPTED)
