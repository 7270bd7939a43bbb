"""Disks that are full or fail, and stores that cannot be used."""

import errno
import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import threading
from contextlib import closing, suppress
from pathlib import Path

import pytest

import router
from tests.support.processes import free_port, one_line, python, until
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
def small_disk(spawn, tmp_path, request):
    """A folder on a file system of 48 MiB, which only this test's processes can see."""
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    mount = f"mount -t tmpfs -o size={getattr(request, 'param', 48)}m none {tmp_path}"
    if subprocess.run(["sh", "-c", f"{' '.join(unshare)} {mount}"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    keeper = spawn([*unshare, "sh", "-c", f"{mount} && echo && read line"])
    keeper.line()
    enter = ["nsenter", "--target", keeper.pid, "--user", "--mount", "--preserve-credentials"]
    return enter, Path(f"/proc/{keeper.pid}/root{tmp_path}")


def take_the_rest(disk):
    with suppress(OSError), (disk / "another program").open("ab", buffering=0) as hog:
        while True:
            hog.write(bytes(4_096))


@pytest.fixture
def serve_on_small_disk(spawn, small_disk, tmp_path):
    def start():
        options = "--no-admin", "--listen", port, "--store", tmp_path / "store", "--group", "q=g"
        server = spawn([*small_disk[0], "slot-router", *options])
        server.port = int(server.line())
        return server

    port = free_port()
    return start


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def newer(folder):
    with closing(sqlite3.connect(folder / "store.db")) as database, database:
        database.execute("UPDATE store SET format = 99")


def damaged_group(folder):
    with closing(sqlite3.connect(folder / "store.db")) as database, database:
        database.execute("UPDATE groups SET paused = 7")


def foreign(folder):
    (folder / "store.db").unlink()
    with closing(sqlite3.connect(folder / "store.db")) as database:
        database.execute("CREATE TABLE recipes (name)")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (newer, "it has format 99, and this version reads formats up to 3"),
        (damaged_group, "of its table `groups` fails its checksum"),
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
    serve_on_small_disk, connect, small_disk, restarts
):
    start, (_, disk) = serve_on_small_disk, small_disk

    def publish_until_busy():
        with pytest.raises(router.Busy, match="disk is") as busy:
            client.publish_many("q", itertools.repeat(PAYLOAD), timeout=0)
        return busy.value.accepted

    server = start()
    client = connect(server)
    accepted = client.publish_many("q", [PAYLOAD] * 300)
    take_the_rest(disk)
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
    until(lambda: client.stats()["store"]["disk_free_bytes"] > 12 * 2**20)
    until(lambda: client.stats()["health"] == "ok")
    assert 500 < publish_until_busy() < 1_200  # about half of the disk


def test_large_jobs_go_back_and_are_purged_while_another_program_takes_all_that_is_freed(
    serve_on_small_disk, connect, small_disk, background
):
    def keep_taking():
        while not done.wait(0.001):
            take_the_rest(small_disk[1])

    client, done = connect(serve_on_small_disk()), threading.Event()
    client.publish_many("q", [os.urandom(1_000_000) for _ in range(12)])
    with client.subscribe("q", group="g", window=12) as jobs:
        taken = [jobs.receive(30) for _ in range(12)]
        take_the_rest(small_disk[1])
        hog = background(keep_taking)
        taken[0].nack(delay=60), taken[1].reject()
    assert (client.purge("q", "g"), client.purge_dead_letters()) == (11, 1)
    done.set(), hog.result()
    (small_disk[1] / "another program").unlink()
    client.publish("q", "again")


@pytest.mark.parametrize("is_also_full", [False, True])
def test_it_recovers_when_a_reader_that_let_the_log_fill_the_disk_ends(
    serve_on_small_disk, spawn, connect, small_disk, tmp_path, is_also_full
):
    source = """
        import sqlite3, sys
        database = sqlite3.connect(sys.argv[1], isolation_level=None)
        database.execute("BEGIN"), database.execute("SELECT * FROM jobs").fetchall()
        print(flush=True), sys.stdin.read()
    """
    client, (enter, disk) = connect(serve_on_small_disk()), small_disk
    reader = spawn([*enter, *python(source, tmp_path / "store/store.db")])
    reader.line()
    kept = client.publish_many("q", [PAYLOAD] * 250)
    with client.subscribe("fast", group="g") as jobs, pytest.raises(router.Busy, match="disk"):
        while True:
            client.publish("fast", PAYLOAD, timeout=0), jobs.receive(30).ack()
    if is_also_full:
        take_the_rest(disk)
    reader.finish()
    assert client.purge("q", "g") == kept
    (disk / "another program").unlink(missing_ok=True)
    client.publish("q", "again")


def test_it_waits_for_another_program_that_holds_the_write_lock(store, embed, connect, background):
    client = connect(embed(store=store))
    with closing(sqlite3.connect(store / "store.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(router.Busy, match="another program has locked the store"):
            client.publish("q", "refused", timeout=0)
        assert client.stats()["trouble"][0].startswith("Another program has locked")
        publishing = background(client.publish, "q", "fourth")
        assert len(client.peek("q", "g")) == 3
    publishing.result(30)
    assert client.peek("q", "g")[-1].payload == b"fourth"


def test_a_quota_is_a_full_disk(serve, connect, store, tmp_path):
    disk = SlowDisk(tmp_path)
    client = connect(serve("--store", store, env=disk.env | {"DISK_WRITES": "1"}))
    disk.set(write_errno=errno.EDQUOT)
    with pytest.raises(router.Busy, match="the store's disk is"):
        client.publish("q", "refused", timeout=0)
    disk.set()
    client.publish("q", "fourth")
    assert client.groups()[0].waiting == 4


def test_too_little_disk_for_a_migration_changes_nothing(
    serve_on_small_disk, spawn, connect, small_disk, tmp_path
):
    enter, disk = small_disk
    (disk / "store").mkdir()
    shutil.copy(Path(__file__).with_name("samples") / "format-1.db", disk / "store/store.db")
    (disk / "another program").write_bytes(bytes(40 * 2**20))
    code, _, said = spawn(
        [*enter, "slot-router", "--ephemeral", "--store", tmp_path / "store"]
    ).finish()
    assert (code, "it needs 32" in said, "The store is unchanged" in said) == (3, True, True)
    (disk / "another program").unlink()
    assert connect(serve_on_small_disk()).stats()["subscriptions"]["backlog"] == 6


def test_the_start_names_the_version_of_sqlite_that_it_needs(embed, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(OSError, match=r"needs SQLite 3\.33\.0 or later, and this Python has 3\.31"):
        embed()


@pytest.mark.parametrize("small_disk", [160], indirect=True)
@pytest.mark.parametrize("crashes", [False, True])
def test_a_disk_that_fills_under_staged_commits(serve_on_small_disk, small_disk, connect, crashes):
    server = serve_on_small_disk()
    client = connect(server)
    for _ in range(40):
        client.publish("q", PAYLOAD)
    server.send_signal(signal.SIGSTOP)
    take_the_rest(small_disk[1])
    if crashes:
        server.end()
        serve_on_small_disk()
    else:
        server.send_signal(signal.SIGCONT)
    with client.subscribe("q", group="g") as jobs, jobs.receive(30) as job:
        assert job.payload == PAYLOAD
    assert client.purge("q", "g") == 39
    client.close()  # while its server is there to confirm the Ack
