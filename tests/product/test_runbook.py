"""The runbook of docs/how-to/runbook.md, with its commands run as they are written."""

import itertools
import re
import signal
from contextlib import suppress

import pytest

import router
from tests.store.test_faults import PAYLOAD, small_disk  # noqa: F401
from tests.support.processes import ROOT, free_port, python, until

GROUP = "jobs.*", "workers"


@pytest.fixture
def follow(spawn):
    """Give a function that runs a case's next block of commands, and returns what they print."""
    left = []

    def start(heading, server):
        case = (ROOT / "docs/how-to/runbook.md").read_text().split(f"## {heading}\n")[1]
        left.extend(re.findall(r"```sh\n(.*?)```", case.split("\n##")[0], re.DOTALL))

        def step():
            shell = spawn(["sh", "-ec", left.pop(0)], env={"ROUTER_SERVER": str(server.port)})
            code, output, errors = shell.finish()
            assert code == 0, errors
            return [" ".join(line.split()) for line in (output.decode() + errors).splitlines()]

        return step

    yield start
    assert not left, "the runbook has steps that were not followed"


def test_a_backlog_grows(embed, connect, follow):
    server = embed(groups=["jobs.*=workers"])
    client, step = connect(server), follow("A backlog grows", server)
    client.publish("jobs.mail", "wanted")
    with pytest.raises(router.Busy) as busy:
        client.publish_many("jobs.report", itertools.repeat(b"report" * 500), timeout=0)
    flood = busy.value.accepted

    _, group, _, *jobs = step()
    assert group.startswith(f"jobs.* workers {flood + 1:,} 0 0 0 0 ")
    assert [job.split()[1] for job in jobs] == ["jobs.mail", "jobs.report", "jobs.report"]

    assert step()[-1] == f"purged {flood:,} jobs"
    client.publish("jobs.report", b"report" * 500, timeout=0)
    assert [job.queue for job in client.peek(*GROUP)] == ["jobs.mail", "jobs.report"]


def test_a_bad_deploy_fills_a_queue_with_poison(server, connect, follow):
    client, step = connect(server), follow("A bad deploy fills a queue with poison", server)
    jobs = client.subscribe("jobs.*", group="workers", retries=0)
    for queue, payload in ("jobs.import", "bad"), ("jobs.mail", "one"), ("jobs.mail", "two"):
        client.publish(queue, payload)
        with suppress(KeyError), jobs.receive(30):
            raise KeyError("size")
    until(lambda: client.groups()[0].dead == 3)

    _, *letters, _ = step()
    assert [letter.partition(" ago ")[2] for letter in letters] == [
        f"KeyError: 'size' {payload}" for payload in ("bad", "one", "two")
    ]
    client.publish_many("jobs.import", ["bad"] * 5)
    assert step() == ["purged 5 jobs", "purged 1 of 1 dead letter"]

    assert step() == ["resumed it", "requeued 1 of 2 dead letters"]
    with jobs.receive(30) as job:
        assert (job.payload, job.attempt) == (b"one", 1)
    assert step() == ["requeued 1 of 1 dead letter"]
    with jobs.receive(30) as job:
        assert job.payload == b"two"
    until(lambda: client.stats()["health"] == "ok")


HANGING_WORKER = """
    import sys, time, router
    client = router.connect(sys.argv[1], name="worker-3")
    for job in client.subscribe("jobs.*", group="workers"):
        print(job.id, flush=True)
        time.sleep(600)
"""


def test_a_worker_hangs(embed, connect, spawn, follow, monkeypatch):
    monkeypatch.setattr("router.core.queues.member.HUNG_SECONDS", 0.05)
    server = embed(groups=["jobs.*=workers"])
    client, step = connect(server), follow("A worker hangs", server)
    client.publish_many("jobs.mail", ["held", "waiting"])
    worker = spawn(python(HANGING_WORKER, server.addr))
    held = worker.line()
    worker.send_signal(signal.SIGSTOP)
    until(lambda: client.stats()["subscriptions"]["states"]["hung"])

    lines = step()
    (peer,) = (peer for peer in client.peers() if peer.name == "worker-3")
    assert lines[1].startswith(f"Client worker-3 ({peer.id}) has settled no job of group workers")
    assert lines[1].endswith(f"`routerctl kick {peer.id}`")
    assert f"{peer.id} worker-3 {peer.host} {worker.pid}" in "\n".join(lines)

    assert step() == ["kicked worker-3"]
    jobs = connect(server, name="worker-3").subscribe("jobs.*", group="workers", window=2)
    attempts = {job.id: job.attempt for job in (jobs.receive(30), jobs.receive(30))}
    assert attempts[held] == 1


def test_the_disk_fills(spawn, connect, follow, small_disk, tmp_path):  # noqa: F811
    enter, disk = small_disk
    options = "--no-admin", "--listen", free_port(), "--store", tmp_path / "store"
    server = spawn([*enter, "slot-router", *options, "--group", "jobs.*=old-workers"])
    server.port = int(server.line())
    client, step = connect(server), follow("The disk fills", server)
    with client.subscribe("jobs.*", group="workers") as jobs:
        accepted = client.publish_many("jobs.scan", [PAYLOAD] * 200)
        jobs.receive(30).reject("unreadable")
    with suppress(OSError), (disk / "another program").open("wb", buffering=0) as hog:
        while True:
            hog.write(bytes(4_096))
    with pytest.raises(router.Busy, match="disk is") as busy:
        client.publish_many("jobs.scan", itertools.repeat(PAYLOAD), timeout=0)
    accepted += busy.value.accepted

    lines = step()
    assert lines[1].startswith("The store's disk is full")
    assert any(line.startswith(f"Store {tmp_path / 'store'}") for line in lines)

    assert step() == [
        f"purged {accepted - 1} jobs",
        "purged 1 of 1 dead letter",
        f"deleted it, and discarded {accepted} messages",
    ]
    assert client.publish_many("jobs.scan", [PAYLOAD] * 10) == 10
