"""Empty Celery tasks, from one publisher to one worker with two processes."""

import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

from celery import Celery

import router.contrib.celery  # noqa: F401
from tests.support.processes import ROOT, Process, python, until

app = Celery("bench", broker=os.environ.get("BENCH_BROKER"), set_as_current=False)

PUBLISHER = """
    import sys, time
    from benchmarks.frameworks import empty
    empty.delay(); print(flush=True); input()
    for _ in range(int(sys.argv[1])):
        empty.delay()
"""


@app.task(name="empty")
def empty():
    with open(os.environ["BENCH_TALLY"], "ab", buffering=0) as tally:
        tally.write(b".")


def celery_rate(url, count):
    with TemporaryDirectory() as folder:
        tally = os.path.join(folder, "tally")
        env = {"BENCH_BROKER": url, "BENCH_TALLY": tally, "PYTHONPATH": str(ROOT)}
        command = sys.executable, "-m", "celery", "-A", __name__, "worker", "-c", 2
        worker = Process(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        publisher = Process(python(PUBLISHER, count), env=env)
        try:
            publisher.line()
            until(lambda: os.path.exists(tally))
            began = time.monotonic()
            publisher.stdin.write(b"\n")
            until(lambda: os.path.getsize(tally) > count, patience=300)
            return count / (time.monotonic() - began)
        finally:
            publisher.end()
            worker.terminate()
            worker.finish()
