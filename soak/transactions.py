"""Django's transactions, while web processes, workers and the router are killed."""

import itertools
import random
import subprocess
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import router
from tests.django.shop import Shop
from tests.support.postgres import Postgres
from tests.support.processes import Restartable, free_port, until

WEB = """
import django, logging, sys
django.setup(); logging.disable()
from django.conf import settings; settings.ALLOWED_HOSTS = ["*"]
from django.test import Client
client = Client(raise_request_exception=False)
for line in sys.stdin:
    print(client.get(f"/{line.strip()}").status_code, flush=True)
"""
QUIET = {"stderr": subprocess.DEVNULL}
AT_ONCE = 10  # requests that a web process is given. Those that a kill loses are not made again


def on_postgres(count, seed):
    with TemporaryDirectory() as folder, Postgres.started(durable=False) as cluster:
        return on(Path(folder), cluster, count, seed)


def on(folder, cluster, count, seed):
    """A task may run again if its worker is killed, but always as the same job."""
    rng, numbers, kills = random.Random(seed), iter(range(count)), Counter()
    with ExitStack() as stack:

        def started(process):
            stack.callback(process.end)
            return process

        server = stack.enter_context(Restartable(free_port(), "--store", folder / "store"))
        (shop := Shop(folder, server.port, cluster)).migrate()
        starts = {
            "web": lambda: started(shop.python("-c", WEB, **QUIET)),
            "worker": lambda: started(shop.manage("router_worker", "--concurrency", 2, **QUIET)),
        }
        running = {kind: [start(), start()] for kind, start in starts.items()}
        victims = itertools.cycle(("web", "worker", "router"))
        for round in range(1, 1 - (-count // (2 * AT_ONCE))):
            owed = {web: list(itertools.islice(numbers, AT_ONCE)) for web in running["web"]}
            for web, its in owed.items():
                web.stdin.write("".join(f"{number}\n" for number in its).encode())
            if round % min(10, count // 80) == 0:
                time.sleep(rng.uniform(0, 0.03))
                kills[kind := next(victims)] += 1
                if kind == "router":
                    server.restart()
                else:
                    (victim := running[kind].pop(0)).end()
                    owed.pop(victim, None)
                    running[kind].append(starts[kind]())
            for web, its in owed.items():
                assert [web.line() for _ in its] == ["200" if n % 3 else "500" for n in its]
        with router.connect(server.port, timeout=30) as client:
            until(lambda: not shop.query("SELECT 1 FROM slot_router_outbox"), patience=120)
            until(lambda: not any(it.waiting + it.in_flight for it in client.groups()), 120)
            done = client.find_jobs("django.default.>", "django", state="done", limit=None)
            done = {job.id for job in done}
        orders = sorted(number for (number,) in shop.query("SELECT number FROM shop_order"))
        runs = shop.query("SELECT number, job FROM shop_run")
    assert all(number % 3 for number in orders)
    assert sorted(number for number, _ in set(runs)) == orders
    assert {job for _, job in runs} == done and len(runs) - len(orders) <= 2 * kills["worker"]
    return {
        "transactions": count,
        "committed": len(orders),
        "jobs": len(done),
        "runs repeated": len(runs) - len(orders),
        "kills": kills.total(),
    }
