"""Empty tasks: one process enqueues them a call at a time, and then one works them off."""

import os
import signal
import subprocess
import sys
import time
from tempfile import NamedTemporaryFile

from tests.support.processes import ROOT, Process, python, until

MODULE, AT_ONCE = "benchmarks.task_apps", 16
OURS = "routerctl", "worker", MODULE, "--concurrency", AT_ONCE
DRAMATIQ = sys.executable, "-m", "dramatiq", MODULE, "-p", 1, "-t", AT_ONCE
WORKERS = {
    "router": OURS,
    "django": OURS,
    "dramatiq": DRAMATIQ,
    "dramatiq-router": DRAMATIQ,
    "huey": ("huey_consumer", f"{MODULE}.huey", "-w", AT_ONCE, "-q"),
    "taskiq": (
        *("taskiq", "worker", f"{MODULE}:broker", "--workers", 1, "--log-level", "ERROR"),
        *("--max-async-tasks", AT_ONCE, "--max-threadpool-threads", AT_ONCE),
    ),
}
PUBLISHER = """
    import sys, time
    from benchmarks.task_apps import enqueue
    count, length = map(int, sys.argv[1:])
    rows = [{"name": f"customer {n}", "note": "x" * 60} for n in range(length)]
    began = time.monotonic()
    enqueue(count, rows)
    print(time.monotonic() - began, flush=True)
"""


def seconds_for(library, port, count, function, rows):
    """To enqueue them, and to work them off. The worker's start is left out."""
    with NamedTemporaryFile() as tally:
        env = {"BENCH_LIBRARY": library, "BENCH_PORT": str(port), "BENCH_TALLY": tally.name}
        env |= {"BENCH_FUNCTION": function, "PYTHONPATH": str(ROOT)}
        code, output, errors = Process(python(PUBLISHER, count, rows), env=env).finish(patience=120)
        assert code == 0, errors
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        worker = Process(WORKERS[library], env=env, process_group=0, **quiet)
        try:
            early, began = until(lambda: os.path.getsize(tally.name)), time.monotonic()
            until(lambda: os.path.getsize(tally.name) >= count, patience=120)
            return float(output), (time.monotonic() - began) * count / (count - early)
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.end()
