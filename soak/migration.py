"""Migrating a large store that an earlier release wrote."""

import select
import subprocess
import tempfile
import time
from pathlib import Path

import router
from tests.support import release
from tests.support.processes import Process, environment, python

# With each release's own store, since a million publishes with a sync each would take long.
FILL_1 = """
    import sys
    from router.store.location import open_local
    from router.store.records import BatchRow, Envelope, GroupRow, Transaction
    from router.store.store import Store
    folder, count, payload = sys.argv[1], int(sys.argv[2]), bytes(int(sys.argv[3]))
    store, size = Store(open_local(folder, 0)), 0
    for first in range(0, count, 5_000):
        numbers = range(first, min(first + 5_000, count))
        rows = [
            BatchRow(n + 1, 7, 0, 0.0, n, 1, 0, Envelope(b"q", n, 1.0), (len(payload),))
            for n in numbers
        ]
        size += len(rows) * rows[0].size
        group = GroupRow(7, b"q", b"g", numbers.stop, numbers.stop, size)
        store.run(Transaction([group], [(row, payload) for row in rows]))
    store.close()
"""
FILL_2 = """
    import sys
    from router.store.location import open_local
    from router.store.records import Body, Envelope, GroupRow, JobRow, State
    from router.store.store import Store
    from router.store.transaction import Change, Transaction
    folder, count, payload = sys.argv[1], int(sys.argv[2]), bytes(int(sys.argv[3]))
    store, group = Store(open_local(folder, 0)), GroupRow(7, b"q", b"g")
    for first in range(1, count + 1, 5_000):
        transaction = Transaction([group])
        for n in range(first, min(first + 5_000, count + 1)):
            contents = Envelope(b"q", n * 1_000, 1.0), (len(payload),), Body.of(n, payload)
            row = JobRow(n, group.id, State.NEW, 0.0, n, *contents)
            group.count(row, 0, 1)
            transaction.changes.append(Change(row, group.id, 0, 1))
            transaction.bodies.append((n, payload))
        store.run(transaction)
    store.close()
"""


def single_jobs(format, count=1_000_000, size=2_000):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "store")
        fill = python({1: FILL_1, 2: FILL_2}[format], folder, str(count), str(size))
        subprocess.run(fill, cwd=release.unpack(name, format), env=environment(), check=True)
        began, before = time.monotonic(), _size(folder)
        server = Process(["slot-router", "--ephemeral", "--store", folder])
        try:
            most = before
            while not select.select([server.stdout], [], [], 0.02)[0]:
                most = max(most, _size(folder))
            with router.connect(int(server.stdout.readline())) as client:
                client.publish("q", "new")
                seconds = time.monotonic() - began
                assert client.groups()[0].waiting == count + 1
                assert client.peek("q", "g", 1)[0].payload == bytes(size)
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            server.end()
    return {
        "jobs": count,
        "MB of payloads": count * size // 10**6,
        "s to the first Accepted": round(seconds),
        "MB more of the disk at most": (most - before) // 10**6,
        "MB resident at most": int(status.partition("VmHWM:")[2].split()[0]) // 1_000,
    }


def _size(folder):
    return sum(file.stat().st_size for file in folder.glob("store.db*"))
