"""The clients of release 0.3.0, taken from git, against today's server.

Of today's code this uses only the command `slot-router`, so it never has to change with it.
"""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.processes import Restartable, free_port, python, until

SCENES = "direct", "requests", "subscriptions", "settling", "operating"

each_client = pytest.mark.parametrize("kind", ["blocking", "asyncio"])


@pytest.fixture(scope="module")
def release(releases):
    """A folder with its package `router`, and the programs that use it."""
    release = releases(2)
    for program in Path(__file__).with_name("released").glob("[a-z]*.py"):
        shutil.copy(program, release)
    return release


@pytest.fixture
def server(cleanup, tmp_path):
    options = free_port(), "--store", tmp_path / "store"
    return cleanup.enter_context(Restartable(*options, env={"ROUTER_TOKEN": "t"}))


@pytest.fixture
def start(spawn, release, server, tmp_path):
    """Start a command that imports the release in place of today's code."""
    env = {"ROUTER_SERVER": f"127.0.0.1:{server.port}", "ROUTER_TOKEN": "t"}
    env |= {"PYTHONPATH": str(release), "TMPDIR": str(tmp_path)}
    return lambda *command, **options: spawn(command, cwd=tmp_path, env=env, **options)


@pytest.fixture
def program(start):
    return lambda *words: start(sys.executable, "-m", *words)


@pytest.fixture
def routerctl(start):
    main = "from router.cli.ctl import main; main()"
    return lambda *words: output_of(start(*python(main, *words)))


@pytest.fixture
def worker(start, cleanup, tmp_path):
    def hire(*command):
        def kill_its_children():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        log = cleanup.enter_context((tmp_path / "worker.log").open("w"))
        process = start(*command, stdout=log, stderr=log, process_group=0)
        cleanup.callback(kill_its_children)
        return process

    return hire


def output_of(process, input=None):
    """Wait for a process, which must succeed."""
    code, output, errors = process.finish(input)
    assert code == 0, errors
    return output.decode()


def rows(output, *keys):
    return [tuple(json.loads(line)[key] for key in keys) for line in output.splitlines()]


@each_client
def test_a_python_client(program, kind):
    assert output_of(program("clients", kind, *SCENES)) == "done\n"


@each_client
def test_a_python_client_keeps_its_jobs_through_a_crash_of_the_server(program, server, kind):
    client = program("clients", kind, "restart")
    assert client.line() == "holding"
    server.restart()
    assert output_of(client, b"\n") == "done\n"


def test_routerctl(routerctl):
    routerctl("declare-group", "q", "g", "--retries", 0)
    for text in ("good", "bad"):
        routerctl("pub", "q", text, "--header", "k=v")
    assert rows(routerctl("peek", "q", "g", "--json"), "payload", "headers") == [
        ("good", {"k": "v"}),
        ("bad", {"k": "v"}),
    ]
    assert routerctl("stats").splitlines()[-1].split()[:3] == ["q", "group", "g"]
    assert routerctl("sub", "q", "--group", "g", "--count", 1) == "good\n"
    routerctl("work", "q", "--group", "g", "--count", 1, "--", "false")
    assert rows(routerctl("dead", "--json"), "payload", "group", "attempt") == [("bad", "g", 1)]
    assert rows(routerctl("dead", "--requeue", "--json"), "requeued") == [(1,)]
    assert rows(routerctl("groups", "--json"), "waiting", "dead", "retries") == [(1, 0, 0)]
    assert rows(routerctl("delete-group", "q", "g", "--force", "--json"), "discarded") == [(1,)]


def test_a_celery_worker(worker, program, routerctl):
    celery = worker("celery", "-A", "celery_tasks", "worker", "-c", 1, "-n", "w@test")
    printed = "3 200000 5 retried\n[{'w@test': {'ok': 'pong'}}]\n"
    assert output_of(program("celery_tasks")) == printed
    celery.terminate()
    assert celery.wait(30) == 0
    groups = rows(routerctl("groups", "--json"), "group", "waiting", "in_flight", "delayed", "dead")
    assert [row[1:] for row in groups if row[0] == "celery"] == [(0, 0, 0, 0)] * 2


def test_a_dramatiq_worker(worker, program, routerctl, tmp_path):
    dramatiq = worker("dramatiq", "dramatiq_tasks", "--processes", 1, "--threads", 2)
    assert output_of(program("dramatiq_tasks")) == ""
    (letter,) = until(lambda: rows(routerctl("dead", "--json"), "payload"))
    assert json.loads(*letter)["args"] == [""]
    dramatiq.terminate()
    assert dramatiq.wait(30) == 0
    assert sorted(map(int, (tmp_path / "measured").read_text().split())) == [0, 0, 3, 5, 200_000]
