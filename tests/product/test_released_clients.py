"""The clients of release 0.1.0, taken from git, against today's server."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT, needs, python, tool, until

RELEASE = "bca5bc9"

SESSION = """
    import asyncio, pathlib, threading, router, router.aio
    assert pathlib.Path(router.__file__).is_relative_to(pathlib.Path.cwd())

    a, b = router.connect(name="a", timeout=30), router.connect(timeout=30)
    assert b.send_many("a", ["one", bytes(65_523)]) == 2
    assert [a.receive(30).payload for _ in "12"] == [b"one", bytes(65_523)]
    threading.Thread(target=lambda: a.receive(30).reply("pong")).start()
    assert b.request("a", "ping") == b"pong"
    assert [peer.name for peer in b.peers()] == ["a", None]

    jobs, plain = a.subscribe("q.*", group="g", window=8), a.subscribe("q.>")
    lossy = a.subscribe("q.x", lossy=True)
    assert b.publish_many("q.x", map(str, range(500))) == 500
    for subscription in (jobs, plain, lossy):
        for n in range(500):
            with subscription.receive(30) as job:
                assert (job.queue, job.payload, job.attempt) == ("q.x", b"%d" % n, 1)
    plain.close(), lossy.close()

    b.publish("q.x", "bad")
    jobs.receive(30).nack()
    job = jobs.receive(30)
    assert (job.payload, job.attempt) == (b"bad", 2)
    job.reject("why")
    with b.dead_letters() as letters:
        letter = letters.receive(30)
        assert list(b.list_dead_letters()) == [(0, "q.x", "q.*", "g", 2, "why", b"bad")]
        letter.requeue()
    assert jobs.receive(30).attempt == 1
    jobs.close()

    async def main():
        async with router.aio.connect(timeout=30) as client:
            await asyncio.gather(*(client.publish(f"q.{n % 3}", str(n)) for n in range(30)))
    asyncio.run(main())
    assert b.stats()["subscriptions"]["backlog"] == 31
    assert b.delete_group("q.*", "g") == 31
    print("done")
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run([tool("git"), "archive", RELEASE], cwd=ROOT, capture_output=True)
    needs(not archive.returncode, f"this copy has no commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def server(embed):
    return embed(token="t")


@pytest.fixture
def run(spawn, release, server):
    env = {"ROUTER_SERVER": server.addr, "ROUTER_TOKEN": "t"}
    return lambda *command: spawn(command, cwd=release, env=env)


def test_the_python_clients(run):
    assert run(*python(SESSION)).finish() == (0, b"done\n", "")


def test_routerctl(run, server, connect):
    connect(server, token="t").subscribe("q", group="g").close()
    ctl = sys.executable, "-c", "from router.cli.ctl import main; main()"
    assert run(*ctl, "pub", "q", "x").finish() == (0, b"", "")
    assert run(*ctl, "stats").finish()[1].splitlines()[-1].split()[:4] == b"q group g 1".split()
    assert run(*ctl, "sub", "q", "--group", "g", "--count", 1).finish()[:2] == (0, b"x\n")


def test_the_node_subscriber(run, server, connect):
    subscriber = run(tool("node"), "docs/subscriber.mjs", "jobs.*", "workers")
    assert subscriber.notice() == "subscribed"
    connect(server, token="t").publish_many("jobs.a", [b"one", b"", b"\xff"])
    until(lambda: server.snapshot()["messages"]["acked"] == 3)
    subscriber.terminate()
    assert subscriber.finish() == (0, b"one\n\n\xff\n", "")
