"""The loop of the commands that take messages, and the programs that they run."""

import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import click

from router.cli.connecting import EXIT_FAILED
from router.cli.parsing import say
from router.cli.stdout import Quit
from router.client.errors import ConnectionLost

T = TypeVar("T")

_GLANCE = 0.1


def take(
    receive: Callable[[float], T],
    greeting: str,
    count: int | None,
    timeout: float | None,
    check: Callable[[], None] = lambda: None,
) -> Iterator[T]:
    """Yield messages until `count` or SIGTERM, which lets the current one finish."""
    terminated: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: terminated.append(number))
    say(greeting)
    limit = math.inf if timeout is None else timeout
    taken, since = 0, time.monotonic()
    while taken != count and not terminated:
        check()
        try:
            message = receive(min(_GLANCE, limit))
        except TimeoutError:
            if time.monotonic() - since >= limit:
                raise TimeoutError(f"no message came within {limit:g} s") from None
        except ConnectionLost as gap:
            say(str(gap))
        else:
            yield message
            taken, since = taken + 1, time.monotonic()


def _find_program(_: click.Context, __: click.Parameter, words: Sequence[str]) -> Sequence[str]:
    if not words:
        raise click.UsageError("COMMAND is missing: write it last, after --")
    if not shutil.which(words[0]):
        raise click.UsageError(f"the command {words[0]!r} is not found, or is not executable")
    return words


program_argument = click.argument(
    "program", metavar="-- COMMAND [ARG]...", nargs=-1, callback=_find_program
)


def run_program(
    words: Sequence[str], payload: bytes, environment: dict[str, str], output: int | None = None
) -> str | None:
    """Run it with `payload` on standard input, and no shell. If it fails, say how."""
    try:
        done = subprocess.run(words, input=payload, stdout=output, env=os.environ | environment)
    except OSError as error:
        say(f"routerctl: cannot run {words[0]}: {error.strerror}")
        raise Quit(EXIT_FAILED) from None
    if done.returncode < 0:
        return f"{words[0]} was ended by signal {-done.returncode}"
    return f"{words[0]} exited with {done.returncode}" if done.returncode else None
