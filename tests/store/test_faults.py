"""Disks that are full or fail, and stores that cannot be used."""

import errno
import itertools
import os
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

import router
from tests.support.processes import free_port, one_line
from tests.support.slow_disk import SlowDisk

PAYLOAD = bytes(range(250)) * 80


@pytest.fixture
def store(embed, connect, tmp_path):
    """The folder of a stopped store with three jobs."""
    with embed(store=tmp_path / "store", groups=["q=g"]) as server, connect(server) as client:
        for payload in ("first", "second", "third"):
            client.publish("q", payload)
    return tmp_path / "store"


@pytest.fixture
def small_disk(spawn, tmp_path):
    """A folder on a file system of 48 MiB, which only this test's processes can see."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    mount = f"mount -t tmpfs -o size=48m none {tmp_path}"
    if subprocess.run(["sh", "-c", f"{' '.join(unshare)} {mount}"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    keeper = spawn([*unshare, "sh", "-c", f"{mount} && echo && read line"])
    keeper.line()
    enter = ["nsenter", "--target", keeper.pid, "--user", "--mount", "--preserve-credentials"]
    return enter, Path(f"/proc/{keeper.pid}/root{tmp_path}")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def newer(folder):
    with closing(sqlite3.connect(folder / "store.db")) as database, database:
        database.execute("UPDATE store SET format = 99")


def damaged_group(folder):
    with closing(sqlite3.connect(folder / "store.db")) as database, database:
        database.execute("DELETE FROM staged")
        database.execute(
            "INSERT INTO groups VALUES (7, x'71', x'67', 0, 0, 0, 0, 0, 0, 0, x'', 0, 0)"
        )


def foreign(folder):
    (folder / "store.db").unlink()
    with closing(sqlite3.connect(folder / "store.db")) as database:
        database.execute("CREATE TABLE recipes (name)")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (newer, "it has format 99, and this version reads only format 1"),
        (damaged_group, "row 7 of its table `groups` is damaged"),
        (foreign, "store.db is not a Slot Router store"),
        (lambda folder: (folder / "store.db").write_text("text" * 99), "file is not a database"),
        (lambda folder: os.truncate(folder / "store.db", 0), "store.db is empty"),
        (lambda folder: os.truncate(folder / "store.db", 20_000), "malformed"),
        (lambda folder: (folder / "store.db").rename(folder / "store.db-wal"), "is missing"),
    ],
    ids=["newer", "group", "foreign", "text", "empty", "cut", "only its log"],
)
def test_a_store_that_cannot_be_read_is_left_as_it_is(spawn, store, spoil, words):
    spoil(store)
    before = contents(store)
    line = one_line(spawn(["slot-router", "--ephemeral", "--store", store]).finish(), 3)
    assert f"the store {store}: " in line and words in line
    assert contents(store) == before


def test_a_store_in_use_and_a_path_that_is_no_folder(spawn, embed, store):
    embed(store=store)
    for path, words in ((store, "another server is using it"), (store / "store.db", "Not a dir")):
        line = one_line(spawn(["slot-router", "--ephemeral", "--store", path]).finish(), 3)
        assert line.startswith(f"slot-router: cannot open the store {path}: {words}")
    with pytest.raises(OSError, match="another server is using it"):
        embed(store=store)


@pytest.mark.parametrize(
    ("name", "words"), [("store.db", "Permission denied"), (".", "the folder is not writable")]
)
def test_a_store_that_cannot_be_written(spawn, store, name, words):
    (store / name).chmod(0o500)
    no_privilege = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    outcome = spawn([*no_privilege, "slot-router", "--ephemeral", "--store", store]).finish()
    assert f"{store}: {words}" in one_line(outcome, 3)


def test_a_flipped_byte_costs_one_batch(store, embed, connect):
    file = store / "store.db"
    file.write_bytes(file.read_bytes().replace(b"second", b"sec0nd"))
    client = connect(embed(store=store))
    jobs = client.subscribe("q", group="g", window=9)
    assert [jobs.receive(30).payload for _ in "12"] == [b"first", b"third"]
    assert client.stats()["discards"]["store_damaged"] == 1


def test_after_a_failed_sync_nothing_is_answered_and_it_exits_3(serve, connect, store, tmp_path):
    disk = SlowDisk(tmp_path)
    server = serve("--store", store, env=disk.env)
    client = connect(server, timeout=1)
    disk.set(errno=errno.EIO)
    with pytest.raises(router.ConnectionLost):
        client.publish("q", "never answered")
    code, _, errors = server.finish()
    assert (code, "Traceback" in errors) == (3, False)
    assert f"cannot write to the store {store}: disk I/O error (SQLITE_IOERR_FSYNC)" in errors
    jobs = connect(serve("--store", store)).subscribe("q", group="g", window=9)
    assert [jobs.receive(30).payload for _ in "123"] == [b"first", b"second", b"third"]


@pytest.mark.parametrize("restarts", [False, True])
def test_on_a_full_disk_groups_are_busy_and_workers_make_room(
    spawn, connect, small_disk, tmp_path, restarts
):
    (enter, disk), port = small_disk, free_port()

    def start():
        options = "--no-admin", "--listen", port, "--store", tmp_path / "store", "--group", "q=g"
        server = spawn([*enter, "slot-router", *options])
        server.port = int(server.line())
        return server

    def publish_until_busy():
        with pytest.raises(router.Busy, match="disk is") as busy:
            client.publish_many("q", itertools.repeat(PAYLOAD), timeout=0)
        return busy.value.accepted

    server = start()
    client = connect(server)
    accepted = client.publish_many("q", [PAYLOAD] * 300)
    with suppress(OSError), (disk / "another program").open("wb", buffering=0) as hog:
        while True:
            hog.write(bytes(4_096))
    accepted += publish_until_busy()
    assert client.stats()["trouble"][0].startswith("The store's disk is full")
    if restarts:
        server.end()
        server = start()
    with client.subscribe("q", group="g", window=16) as jobs:
        for job in itertools.islice(jobs, accepted):
            assert job.payload == PAYLOAD
            job.ack()
    assert client.stats()["subscriptions"]["backlog"] == 0
    (disk / "another program").unlink()
    client.publish("q", "again")
    assert 500 < publish_until_busy() < 1_200  # about half of the disk
