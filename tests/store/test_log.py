"""The latest commits are only in the log, and nobody can tell."""

import sqlite3
from contextlib import closing

import pytest

from router import NewJob
from router.store import log
from router.store.copying import copy_store
from router.store.database import Damaged
from router.wire import frames
from router.wire.vocabulary import Status
from soak.damage import _files
from soak.invariants import check_store, unfinished
from tests.core.rig import Rig, numbered
from tests.support.stores import QuickStore


def count(rig, table):
    return rig.store.disk.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.fixture
def crashed(tmp_path):
    """The files that a crash leaves, with an Ack, a death, a key and a wide batch in the log."""
    rig = Rig(store=QuickStore(folder=tmp_path / "live"), groups=["q=g"])
    worker = rig.member(window=2)
    for payload in (b"acked", b"dead", b"a", b"b"):
        worker.publish(b"q", payload)
    acked, dead = worker.jobs()
    worker.ask(frames.RESIZE, worker.subscriber, 0)
    worker.ack(acked), worker.reject(dead)
    worker.publish_jobs(b"q", NewJob(b"keyed", "k"))
    worker.publish(b"q", *numbered(100))
    assert count(rig, "log") >= 3
    (folder := tmp_path / "crashed").mkdir()
    for name, data in _files(tmp_path / "live").items():
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_start_and_a_copy_have_all_that_was_logged(crashed, is_copied):
    if is_copied:
        assert copy_store(crashed, 0, crashed.with_name("copy"), lambda _: None).lost == 0
        crashed = crashed.with_name("copy")
    rig = Rig(store=QuickStore(folder=crashed))
    rig.sleep(2.1)
    worker = rig.member(window=200)
    assert worker.command("job", queue="q", key="k")["payload"] == b"keyed"
    assert worker.work_off() == [b"a", b"b", b"keyed", *numbered(100)]
    assert [letter.payload for letter in rig.dead_letters()] == [b"dead"]


@pytest.mark.parametrize("damage", ["UPDATE log SET checksum = 1", "DELETE FROM log"])
def test_a_damaged_commit_stops_the_start_and_the_rest_are_saved(crashed, damage):
    with closing(sqlite3.connect(crashed / "store.db")) as database, database:
        database.execute(f"{damage} WHERE id = (SELECT max(id) - 1 FROM log)")
    with closing(QuickStore(folder=crashed)) as store, pytest.raises(Damaged, match="--copy-to"):
        store.load()
    copied = copy_store(crashed, 0, crashed.with_name("copy"), lambda _: None)
    assert (copied.jobs, len(copied.notes)) == (103, 1)


def test_the_log_is_bounded_and_a_job_that_is_done_by_then_leaves_nothing(monkeypatch):
    monkeypatch.setattr(log, "MAX_JOBS", 16)
    rig = Rig()
    worker, most = rig.member(), 0
    worker.declare(keep=0)
    for n in range(100):
        worker.publish_jobs(b"q", NewJob(b"x", str(n)))
        worker.work_off()
        most = max(most, count(rig, "log"))
    rig.sleep(1.1)
    assert 2 < most <= 20 and len(unfinished(check_store(rig.store))) == 0
    assert [count(rig, table) for table in ("log", "jobs", "bodies", "keys")] == [1, 0, 0, 0]


def test_a_crash_leaves_no_key_of_a_job_that_was_logged_and_forgotten():
    worker = (rig := Rig()).member()
    worker.declare(keep=0)
    for n in range(8):
        worker.publish_jobs(b"q", NewJob(b"x", str(n)))
        worker.work_off()
    worker.publish(b"q", b"last")
    rig.restart()
    assert count(rig, "keys") == 0


def test_while_the_disk_is_held_up_nothing_is_answered_wrongly_and_then_work_moves():
    rig = Rig(groups=["q=g"])
    client = rig.client()
    ids = [client.publish_jobs(b"q", NewJob(payload))[0] for payload in numbered(9)]
    rig.store.disk.is_stalled = True
    worker = rig.member()
    rig.sleep(2)
    assert client.command("job", id=ids[-1])["state"] == "waiting"
    assert rig.client().publish(b"q", b"x").status == Status.BUSY
    rig.store.disk.is_stalled = False
    rig.sleep(0.2)
    assert worker.work_off() == numbered(9)
    assert rig.client().publish(b"q", b"x").status == Status.ACCEPTED
