import os
import signal
from contextlib import suppress

import pytest

from tests.support.processes import ROOT, Restartable, free_port


@pytest.fixture
def server(cleanup, tmp_path):
    return cleanup.enter_context(Restartable(free_port(), "--store", tmp_path / "store"))


@pytest.fixture
def work(spawn, cleanup, tmp_path):
    """Start a worker, with a process group of its own that `kill_all` ends."""

    def start(*command, **env):
        def kill_all():
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()

        log = cleanup.enter_context((tmp_path / "worker.log").open("a"))
        env |= {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
        worker = spawn(command, env=env, stdout=log, stderr=log, cwd=tmp_path, process_group=0)
        worker.kill_all = kill_all
        cleanup.callback(kill_all)
        return worker

    return start


class Trace:
    """What the task `run_until` has written down."""

    def __init__(self, folder):
        self.log, self.gate = folder / "started", folder / "gate"
        self.log.touch()

    def quick(self, name):
        return str(self.log), name, None

    def gated(self, name):
        return str(self.log), name, str(self.gate)

    def started(self):
        return self.log.read_text().split()


@pytest.fixture
def trace(tmp_path):
    return Trace(tmp_path)
