"""A page of the docs, whose examples a test runs as they are written."""

import os
import re
import signal
import socket
import sys
from contextlib import suppress

import pytest

from tests.support.processes import ROOT, free_port, until

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]
}


def blocks(page, languages="python|sh|sql"):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```$", PAGES[page], re.MULTILINE | re.DOTALL)


def follows(name):
    """Give the test this page as `page`. It fails unless it uses all the page's examples."""
    return pytest.mark.parametrize("page", [name], indirect=True)


class Page:
    """Only ports and host names are changed, so that tests can run side by side."""

    def __init__(self, name, spawn, cleanup, folder):
        self.name, self.unused = name, blocks(name)
        self._spawn, self._cleanup, self._folder = spawn, cleanup, folder
        self.ports = {number: free_port() for number in (8000, 9003, 9004, 9005, 9013, 9014)}
        self.changes = {str(number): str(port) for number, port in self.ports.items()}
        self.port = self.ports[9003]
        self.env = {"ROUTER_SERVER": "9003", "ROUTER_LISTEN": "9003", "ROUTER_ADMIN": "9004"}

    def take(self, words):
        """The first block with these words that has not been taken."""
        block = next(block for block in self.unused if words in block)
        self.unused.remove(block)
        return self._changed(block)

    def save(self, *files):
        """Each is a block whose first line is a comment with its name."""
        for file in files:
            (self._folder / file).write_text(self.take(f"# {file}\n"))

    def python(self, file):
        if not (self._folder / file).exists():
            self.save(file)
        return self.start(sys.executable, file)

    def shell(self, words, **options):
        return self.start("sh", "-ec", self.take(words), **options)

    def start(self, *command, cwd=None):
        """It has a process group of its own, which `signal_all` and the end of the test end."""

        def signal_all(number):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)

        env = {name: self._changed(value) for name, value in self.env.items()}
        env["TMPDIR"] = str(self._folder)
        process = self._spawn(command, env=env, cwd=cwd or self._folder, process_group=0)
        process.signal_all = signal_all
        self._cleanup.callback(signal_all, signal.SIGKILL)
        return process

    def await_port(self, number, is_open=True):
        def is_so():
            with socket.socket() as sock:
                return (sock.connect_ex(("127.0.0.1", self.ports[number])) == 0) == is_open

        until(is_so)

    def shows(self, text):
        return f"```text\n{text}```" in PAGES[self.name]

    def _changed(self, text):
        return re.sub("|".join(map(re.escape, self.changes)), lambda m: self.changes[m[0]], text)
