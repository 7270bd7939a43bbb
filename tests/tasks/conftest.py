import os
import signal
import textwrap
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import Restartable, free_port, until

PRELUDE = """
import asyncio, os, pathlib, re, signal, time
from router.tasks import App, Reject, Snooze, current_job

app = App("shop")

def note(text):
    with open("notes", "a") as file:
        print(text, file=file)

@app.task
def pid() -> int:
    return os.getpid()

@app.task(backoff=0)
def gated(name: str) -> int:
    note(name)
    while not os.path.exists("gate"):
        time.sleep(0.01)
    return os.getpid()
"""


class Shop:
    """An app in a folder of its own, and a router that can be restarted."""

    def __init__(self, folder, router, client, spawn, cleanup):
        self.folder, self.router, self.client = folder, router, client
        self._spawn, self._cleanup = spawn, cleanup
        (folder / "notes").touch()
        client.declare_group("shop.default.>", "shop")
        self.write()

    def write(self, source=""):
        (self.folder / "shop.py").write_text(PRELUDE + textwrap.dedent(source))

    def start(self, *options, app="shop:app"):
        env = {"ROUTER_SERVER": str(self.router.port), "PYTHONDONTWRITEBYTECODE": "1"}
        log = self._cleanup.enter_context((self.folder / "log").open("a"))
        return self._spawn(
            ["routerctl", "worker", app, *options], env=env, cwd=self.folder, stderr=log
        )

    def hire(self, *options):
        """A supervisor that is at work."""
        before, supervisor = self.log().count("at work"), self.start(*options)
        until(lambda: self.log().count("at work") > before or supervisor.poll())
        assert supervisor.poll() is None, self.log()
        return supervisor

    def enqueue(self, task, payload="{}", **options):
        return self.client.publish(f"shop.default.{task}", payload, **options)

    def result(self, task, payload="{}"):
        return self.client.result(self.enqueue(task, payload), timeout=30)

    def ended(self, id):
        return until(lambda: (job := self.client.job(id)).finished_at and job)

    def notes(self):
        return (self.folder / "notes").read_text().split()

    def log(self):
        return path.read_text() if (path := self.folder / "log").exists() else ""

    def open_gate(self):
        (self.folder / "gate").touch()


@pytest.fixture
def shop(tmp_path, cleanup, spawn, connect):
    router = cleanup.enter_context(Restartable(free_port(), "--store", tmp_path / "store"))
    return Shop(tmp_path, router, connect(router), spawn, cleanup)


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def kill(pid):
    os.kill(pid, signal.SIGKILL)
