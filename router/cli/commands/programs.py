"""The loop of the commands that take messages, and running the COMMAND of `work` and `reply`."""

import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import click

from router.cli.connecting import EXIT_FAILED
from router.cli.parsing import say
from router.cli.terminal.stdout import Quit
from router.client.errors import Closed, ConnectionLost

T = TypeVar("T")

_GLANCE = 0.1
GRACE_SECONDS = 2  # between SIGTERM and SIGKILL, for a command that is over its time limit

# It leads the command's process group. If we die in any way, its input ends, and it kills them all.
_WATCHDOG = "/bin/sh", "-c", "trap '' TERM; read line; kill -KILL 0"


def take(
    receive: Callable[[float], T],
    greeting: str,
    count: int | None,
    timeout: float | None,
    check: Callable[[], None] = lambda: None,
    stop: Callable[[], None] | None = None,
) -> Iterator[T]:
    """Yield messages until `count` or SIGTERM, which lets the current one finish.

    With `stop`, SIGTERM calls that, and the messages go on until they end.
    """
    terminated: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop() if stop else terminated.append(number))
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
        except Closed:
            return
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
    words: Sequence[str],
    payload: bytes,
    environment: dict[str, str],
    output: int | None = None,
    time_limit: float | None = None,
) -> str | None:
    """Run it with `payload` on standard input, and no shell. If it fails, say how.

    It has a process group of its own, so a SIGTERM to ours lets it finish.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if our parent ignores it, every exit reads as 0
    with (
        ThreadPoolExecutor(1) as thread,
        subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0) as watchdog,
    ):
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.PIPE,
                stdout=output,
                env=os.environ | environment,
                process_group=watchdog.pid,
            )
        except OSError as error:
            say(f"routerctl: cannot run {words[0]}: {error.strerror}")
            raise Quit(EXIT_FAILED) from None
        running = thread.submit(process.communicate, payload, time_limit)
        # Python misses a Ctrl-C that comes just as a wait begins, until that wait has ended.
        while not running.done():
            wait([running], 0.1)
        try:
            running.result()
        except subprocess.TimeoutExpired:
            _end_group(process, watchdog.pid)
            return f"{words[0]} was ended after its time limit of {time_limit:g} s"
        watchdog.kill()  # it ended by itself, so what it has left running is its own affair
    if process.returncode < 0:
        return f"{words[0]} was ended by signal {-process.returncode}"
    return f"{words[0]} exited with {process.returncode}" if process.returncode else None


def _end_group(process: "subprocess.Popen[bytes]", group: int) -> None:
    os.killpg(group, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    process.kill()  # in case it has left the group
    process.wait()
