"""A real server on a real store, stopped and killed."""

import itertools
import os
import signal
import stat
from contextlib import closing
from pathlib import Path

import pytest

import router
from router.store.location import open_local
from router.store.store import Store
from tests.core.rig import Rig
from tests.support.processes import free_port, until
from tests.support.slow_disk import SlowDisk


def take(jobs, count):
    return [jobs.receive(30) for _ in range(count)]


def folder_size(folder):
    return sum(file.stat().st_size for file in folder.glob("store.db*"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_by_default_every_job_attempt_dead_letter_and_group_outlasts_it(serve, connect, number):
    server = serve(port=free_port())
    folder = Path(os.environ["XDG_STATE_HOME"], "slot-router", str(server.port))
    until(lambda: f"the store is in {folder}" in server.notice())
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
    with connect(server) as client:
        client.subscribe("nothing", group="empty").close()
        jobs = client.subscribe("q.*", group="g", window=3)
        client.publish_many("q.a", ["done", "retried", "rejected", "untouched"])
        done, retried, rejected = take(jobs, 3)
        done.ack(), retried.nack(), rejected.reject("why")
        jobs.close()
    server.send_signal(number)
    server.finish()

    client = connect(serve(port=server.port))
    assert {row["group"] for row in client.stats()["subscriptions"]["rows"]} == {"empty", "g"}
    assert [letter[1:7] for letter in client.list_dead_letters()] == [
        ("q.a", "q.*", "g", 1, "why", b"rejected")
    ]
    jobs = client.subscribe("q.*", group="g", window=9)
    assert {job.payload: job.attempt for job in take(jobs, 2)} == {b"retried": 2, b"untouched": 1}
    assert client.stats()["subscriptions"]["backlog"] == 2


@pytest.mark.parametrize("options", [["--ephemeral"], ["--store", " Temporary "]])
def test_a_temporary_store_leaves_nothing_even_when_killed(serve, connect, tmp_path, options):
    server = serve("--group", "q=g", *options, port=free_port(), env={"TMPDIR": str(tmp_path)})
    client = connect(server)
    client.publish_many("q", [bytes(60_000)] * 300)
    assert client.stats()["store"]["location"] == "temporary"
    server.end()
    assert list(tmp_path.iterdir()) == []


def test_two_groups_miss_nothing_when_it_restarts_under_a_publisher(serve, connect, store):
    server = serve("--store", store, port=free_port())
    client = connect(server)
    for name in "ab":
        client.subscribe("q", group=name).close()
    client.publish("q", "before")
    server.end()
    serve("--store", store, port=server.port)
    client.publish("q", "after")
    for name in "ab":
        jobs = client.subscribe("q", group=name, window=2)
        assert [job.payload for job in take(jobs, 2)] == [b"before", b"after"]


def test_accepted_waits_for_the_disk_and_nothing_else_does(serve, connect, background, tmp_path):
    disk = SlowDisk(tmp_path)
    client = connect(serve("--store", tmp_path / "store", "--group", "q=g", env=disk.env))
    plain = client.subscribe("plain")
    disk.set(seconds=0.5)
    publishing, passed = background(client.publish, "q", "x"), 0
    while not publishing.done():
        client.send(client.id, "direct")
        client.publish("plain", "in memory")
        client.receive(30), plain.receive(30).ack()
        passed += 1
    store = client.stats()["store"]
    assert publishing.result() and store["commit_seconds"] >= 0.5
    assert passed > 3  # behind the commit, there would be one


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_torn_last_write_loses_nothing_that_was_answered(
    serve, connect, background, tmp_path, damage
):
    disk, log = SlowDisk(tmp_path), tmp_path / "store/store.db-wal"
    server = serve("--store", log.parent, "--group", "q=g", env=disk.env)
    client = connect(server)
    for n in range(20):
        client.publish("q", str(n))
    answered = log.stat().st_size
    disk.set(seconds=60)
    background(client.publish, "q", b"x" * 60_000)
    until(lambda: log.stat().st_size > answered + 60_000)
    server.end()
    with log.open("r+b") as file:
        file.seek(-30_000, os.SEEK_END)
        file.truncate() if damage == "cut" else file.write(bytes(30_000))

    client = connect(serve("--store", log.parent))
    assert client.stats()["subscriptions"]["backlog"] == 20
    jobs = client.subscribe("q", group="g", window=20)
    assert [int(job.payload) for job in take(jobs, 20)] == list(range(20))


def test_the_files_follow_the_live_data_and_shrink_after_a_burst(embed, connect, tmp_path):
    client = connect(embed(store=tmp_path, store_size=2**30))
    jobs = client.subscribe("q", group="g", window=100)
    client.publish("q", "tomorrow")
    jobs.receive(30).nack(delay=86_000)

    def pass_through(count):
        client.publish_many("q", [bytes(60_000)] * count)
        size = folder_size(tmp_path)
        for job in itertools.islice(jobs, count):
            job.ack()
        return size

    assert max(pass_through(50) for _ in range(30)) < 20 * 2**20  # of 90 MB
    assert pass_through(1_000) > 60e6
    until(lambda: folder_size(tmp_path) < 20 * 2**20)
    assert client.stats()["subscriptions"]["backlog"] == 1


def test_a_purge_that_spans_a_restart_leaves_what_was_published_since(serve, connect, tmp_path):
    def restart_once(so_far):
        if server.poll() is None:
            server.end()
            serve("--store", tmp_path, port=server.port)
            client.publish_many("q", ["new"] * 50)

    server = serve("--store", tmp_path, "--group", "q=g", port=free_port())
    client, operator = connect(server), connect(server)
    client.publish_many("q", [bytes(40_000)] * 30)
    with client.subscribe("busy", group="g") as jobs:  # these leave no row to count on from
        for _ in range(20):
            client.publish("busy", "x"), jobs.receive(30).ack()
    assert operator.purge("q", "g", progress=restart_once) == 30
    assert [job.payload for job in client.peek("q", "g", 99)] == [b"new"] * 50


def test_an_embedded_server_on_a_fixed_port_keeps_its_groups(connect):
    address = f"127.0.0.1:{free_port()}"
    for held in (0, 1):
        config = router.ServerConfig(groups=["q=g"])
        with router.start_server(address, config) as server, router.connect(address) as client:
            assert server.snapshot()["subscriptions"]["backlog"] == held
            client.publish("q", "x")


@pytest.mark.parametrize("is_held", [False, True])
def test_after_a_clean_stop_with_no_job_in_flight_a_start_does_not_wait(
    embed, connect, tmp_path, is_held
):
    with embed(store=tmp_path, groups=["q=g"]) as server:
        client = connect(server, timeout=0.1)
        client.publish_many("q", ["a", "b"])
        if is_held:
            held = client.subscribe("q", group="g")
            held.receive(30)
    with closing(Store(open_local(tmp_path, 0))) as store:
        rig = Rig(store=store)
        assert len(rig.member().jobs()) == (0 if is_held else 1)
