"""Real processes, and waiting for them."""

import itertools
import os
import random
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PATIENCE = 30

_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10
_ports = itertools.cycle(
    random.sample(range(12_000 + 2_000 * _worker, 14_000 + 2_000 * _worker), 2_000)
)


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
    """From below the system's own range, so that no other socket is given it during a restart."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_ports))) as sock:
            return sock.getsockname()[1]


def environment(**extra):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("ROUTER_")}
    ours["PYTEST_ADDOPTS"] = "-p no:schemathesis -p no:hypothesispytest"  # which are slow to load
    return ours | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | extra


def python(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *arguments]


def without_progress(text):
    """Leave out how far a command has got, which it says only if the machine is slow."""
    return re.sub(r"(?m)^\w+ [\d,]+( [a-z ]+)? so far\r?\n", "", text)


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
        return self.returncode, output, without_progress((errors or b"").decode())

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


class Restartable:
    """`slot-router` on a fixed port."""

    stderr = subprocess.DEVNULL

    def __init__(self, port, *options, env=None):
        self.port, self._env = port, env
        self._command = ["slot-router", "--no-admin", "--listen", port, *options]
        self.start()

    def start(self):
        self.process = Process(self._command, env=self._env, stderr=self.stderr)
        assert self.process.line() == str(self.port)
        self.started_at = time.monotonic()

    def stop(self, number=signal.SIGKILL):
        with self.process:
            self.process.send_signal(number)
        assert self.process.returncode == (-number if number == signal.SIGKILL else 0)

    def restart(self, number=signal.SIGKILL):
        self.stop(number)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.end()


def one_line(outcome, code):
    """Check that a command failed with `code` and one line, and return the line."""
    exit_code, output, errors = outcome
    assert (exit_code, output, errors.count("\n")) == (code, b"", 1), outcome
    return errors
