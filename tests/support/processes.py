"""Real processes, and waiting for them."""

import os
import select
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PATIENCE = 30


def until(condition, patience=PATIENCE):
    """Wait until `condition` gives something true, and return that."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def needs(condition, why):
    """Where a test lacks what it needs, CI fails and anyone else skips."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def tool(name):
    """The path of a program that a test needs."""
    needs(path := shutil.which(name), f"{name} is not installed")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def environment(**extra):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("ROUTER_")}
    return ours | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | extra


def python(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *arguments]


class Process(subprocess.Popen):
    """A child with unbuffered pipes, so that reading one line takes no more than that line."""

    def __init__(self, command, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        words = [word if isinstance(word, bytes) else str(word) for word in command]
        super().__init__(words, env=environment(**env or {}), bufsize=0, **pipes | options)

    def line(self, stream=None):
        stream = stream or self.stdout
        assert select.select([stream], [], [], PATIENCE)[0], "no line came"
        return stream.readline().decode().removesuffix("\n")

    def notice(self):
        return self.line(self.stderr)

    def finish(self, input=None, patience=PATIENCE):
        """Wait for the end, and return the exit code, the output and the errors."""
        output, errors = self.communicate(input, patience)
        return self.returncode, output, (errors or b"").decode()

    def resident(self):
        return psutil.Process(self.pid).memory_info().rss

    def end(self):
        with self:
            self.kill()


@contextmanager
def started_server(*options):
    """`slot-router` with a `port`, for trials that run outside pytest."""
    process = Process(["slot-router", "--ephemeral", *options], stderr=subprocess.DEVNULL)
    try:
        process.port = int(process.line())
        yield process
    finally:
        process.end()


def one_line(outcome, code):
    """Check that a command failed with `code` and one line, and return the line."""
    exit_code, output, errors = outcome
    assert (exit_code, output, errors.count("\n")) == (code, b"", 1), outcome
    return errors
