"""The docs' examples, run as they are written."""

import itertools
import os
import re
import signal
import sys

import pytest

import router
from router.cli.ctl import routerctl
from router.cli.serve import serve
from router.wire import frames
from tests.support.processes import ROOT, tool, until

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.fixture
def recipe(spawn, tmp_path):
    """Run a code block whose first line is a comment with its file name."""
    for page, language in (
        ("client.md", "python"),
        ("commands.md", "sh"),
        ("store.md", "sh"),
    ):
        for block in blocks(page, language):
            if block.startswith("# "):
                (tmp_path / block.split()[1]).write_text(block)

    def run(server, *command, **env):
        command = [sys.executable, *command] if len(command) == 1 else command
        return spawn(command, env={"ROUTER_SERVER": server.addr} | env, cwd=tmp_path)

    return run


def wait_for_subscribers(server, count):
    until(lambda: server.snapshot()["subscriptions"]["subscribers"] == count)


@pytest.mark.parametrize(
    ("page", "start"), [("client.md", b"b'hi' from 1:"), ("README.md", b"b'cat")]
)
def test_the_first_example(server, recipe, page, start):
    code, output, _ = recipe(server, sys.executable, "-c", blocks(page, "python")[0]).finish()
    assert (code, output[: len(start)]) == (0, start)


def test_the_job_queue(embed, recipe):
    server = embed(groups=["jobs.*=workers"])
    assert recipe(server, "submit.py").finish() == (0, b"", "")
    worker = recipe(server, "worker.py")
    assert [worker.line() for _ in range(10)] == [f"jobs.square {n * n}" for n in range(10)]
    worker.terminate()
    assert worker.finish() == (0, b"", "")
    assert server.snapshot()["messages"]["acked"] == 10


def test_the_telemetry_feed(server, recipe):
    dashboard = recipe(server, "dashboard.py")
    wait_for_subscribers(server, 1)
    assert recipe(server, "sensor.py").finish() == (0, b"", "")
    assert dashboard.line() == "telemetry.pump 0 missed 0"
    until(lambda: not dashboard.line().endswith("missed 0"))
    assert server.snapshot()["messages"]["busy"] == 0


def test_the_replicas(server, recipe, connect, background):
    replicas, watcher = [recipe(server, "replica.py") for _ in range(3)], connect(server)
    until(lambda: sum(peer.shared for peer in watcher.peers()) == 3)
    words = recipe(server, "caller.py").finish()[1].split()
    assert words[::3] == [b"ONE", b"TWO", b"THREE"]
    assert set(map(int, words[2::3])) == {replica.pid for replica in replicas}

    with pytest.raises(router.RemoteError) as failed:
        watcher.request("upper", b"\xff")
    assert failed.value.reason.startswith("UnicodeDecodeError: ")

    # Each has calls waiting when it is told to stop.
    accepted = server.snapshot()["messages"]["accepted"]
    for replica in replicas:
        replica.send_signal(signal.SIGSTOP)
        os.waitpid(replica.pid, os.WUNTRACED)
    calls = [background(watcher.request, "upper", "late") for _ in range(6)]
    until(lambda: server.snapshot()["messages"]["accepted"] == accepted + 6)
    for replica in replicas:
        replica.terminate()
        replica.send_signal(signal.SIGCONT)
    assert [call.result().split()[0] for call in calls] == [b"LATE"] * 6
    assert [replica.finish()[0] for replica in replicas] == [0] * 3


def test_the_fixture(server, recipe):
    code, output, _ = recipe(server, sys.executable, "-m", "pytest", "test_jobs.py").finish()
    assert (code, b"1 passed" in output) == (0, True)


def test_the_shell_pipeline(embed, recipe):
    server = embed(groups=["words=shouters", "loud=printers"])
    assert recipe(server, "sh", "-e", "pipeline.sh").finish()[:2] == (0, b"ONE\nTWO\nTHREE\n")


def test_a_backup_of_a_busy_server_has_all_that_was_accepted_before(
    embed, recipe, connect, tmp_path
):
    server = embed(store=tmp_path / "live", store_size=2**30, groups=["q=g"])
    client, numbers = connect(server), itertools.count()
    accepted = client.publish_many("q", map(str, itertools.islice(numbers, 50_000)))
    tool("sqlite3")
    backup = recipe(server, "sh", "-e", "backup.sh", ROUTER_STORE=str(tmp_path / "live"))
    while backup.poll() is None:
        client.publish("q", str(next(numbers)))
    assert backup.finish() == (0, b"", "")

    client = connect(embed(store=tmp_path / "backup"))
    count = client.stats()["subscriptions"]["backlog"]
    jobs = client.subscribe("q", group="g", window=1_024)
    assert count >= accepted
    for n, job in zip(range(count), jobs, strict=False):
        assert int(job.payload) == n
        job.ack()


@pytest.mark.parametrize("transcript", blocks("protocol.md", "hex"), ids=["base", "queues"])
def test_the_protocols_example_bytes(embed, dial, transcript):
    client = dial(embed(first_generation=1), registers=False)
    for line in transcript.splitlines():
        groups = line[2:].partition("  ")[0]
        data = bytes.fromhex(groups.removesuffix("..."))
        if line[0] == ">":
            client.write(data)
        else:
            assert client.frame()[: len(data)] == data, line


def test_the_node_subscriber(embed, spawn, connect):
    server = embed(token="t")
    command = [tool("node"), ROOT / "docs/subscriber.mjs", "jobs.*", "workers"]
    subscriber = spawn(command, env={"ROUTER_SERVER": server.addr, "ROUTER_TOKEN": "t"})
    assert subscriber.notice() == "subscribed"
    connect(server, token="t").publish_many("jobs.a", [b"one", b"", b"\xff"])
    until(lambda: server.snapshot()["messages"]["acked"] == 3)
    subscriber.terminate()
    assert subscriber.finish() == (0, b"one\n\n\xff\n", "")


def test_every_frame_option_and_command_is_documented():
    for name, layout in vars(frames).items():
        if isinstance(layout, frames.Layout):
            assert f"| {layout.type} | {name.title().replace('_', '')} |" in PAGES["protocol.md"]
    for option in {option.opts[0] for option in serve.params} - {"--version", "-h"}:
        assert f"| `{option}" in PAGES["operations.md"]
    for name in routerctl.commands:
        assert f"`{name}" in PAGES["commands.md"]
