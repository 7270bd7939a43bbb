"""A small store under a steady load, long after its history has filled."""

import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import router
from tests.support.processes import started_server

STORE_BYTES, KEEP, AT_ONCE = 32 * 2**20, 5, 100
RESULT, TRACEBACK = bytes(range(250)) * 2, "  File 'shop.py', line 1, in bill\n" * 60


def steady(seconds, keep=KEEP):
    """Each round is a batch with keys and a step. It ends drained, so it must never be Busy."""
    with (
        tempfile.TemporaryDirectory() as folder,
        started_server("--store", folder, "--store-size", STORE_BYTES) as server,
        router.connect(server.port, timeout=30) as client,
        ThreadPoolExecutor() as pool,
    ):
        policy = {"keep": keep, "keep_payloads": True, "backoff": 0}
        jobs = client.subscribe("q.*", group="g", window=AT_ONCE, **policy)
        working, samples, began = pool.submit(_work, jobs), [], time.monotonic()
        try:
            for n in itertools.takewhile(
                lambda _: time.monotonic() < began + seconds, itertools.count()
            ):
                at = time.monotonic()
                parts = (
                    router.NewJob(bytes(200), f"{n}/{i}", partition=str(i % 20))
                    for i in range(AT_ONCE)
                )
                client.publish_many("q.part", parts, batch=str(n), timeout=0)
                client.result(client.publish("q.step", "", after=str(n), timeout=0), timeout=30)
                size = Path(folder, "store.db").stat().st_size
                samples.append((time.monotonic() - at, size, server.resident()))
        finally:
            jobs.stop()
        working.result()
        status = client.stats()
    assert status["messages"]["busy"] == 0 < status["store"]["history_dropped"]
    quarter = len(samples) // 4
    early, late = (
        [statistics.median(each) for each in zip(*samples[start : start + quarter], strict=True)]
        for start in (quarter, 3 * quarter)
    )
    assert late[1] < 1.2 * early[1] and late[2] < 1.1 * early[2], (early, late)
    assert max(size for _, size, _ in samples) < STORE_BYTES
    figures = {"jobs": len(samples) * AT_ONCE}
    for when, (taken, size, resident) in (("in its second quarter", early), ("in its last", late)):
        figures[f"jobs a second {when}"] = round(AT_ONCE / taken)
        figures[f"kB of file {when}"] = round(size / 1e3)
        figures[f"kB resident {when}"] = round(resident / 1e3)
    return figures


def check_rate(figures):
    """For the long trial only, since a loaded machine can miss any rate."""
    early, late = (figures[f"jobs a second in its {it}"] for it in ("second quarter", "last"))
    assert late > 0.7 * early, figures
    return figures


def _work(jobs):
    for job in jobs:
        if job.attempt == 1 and job.partition == "0":
            job.nack(reason="KeyError: 1", traceback=TRACEBACK)
        else:
            job.ack(RESULT)
