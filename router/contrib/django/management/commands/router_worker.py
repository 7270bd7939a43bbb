"""`manage.py router_worker`."""

import os
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from router.contrib.django.backend import RouterBackend
from router.contrib.django.interface import tasks
from router.tasks.app import MAX_AT_ONCE
from router.tasks.supervisor import supervise
from router.units import parse_duration


class Command(BaseCommand):
    help = "Run tasks. SIGHUP loads the code again, and SIGTERM stops gracefully."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--backend", default="default", help="Its name in TASKS.")
        parser.add_argument("--queues", default="", help="Only these, with commas between them.")
        parser.add_argument("--concurrency", type=int, default=8, help="For each queue: 8.")
        parser.add_argument("--processes", type=int, default=1)
        parser.add_argument("--grace", type=parse_duration, default=30, help="At a stop: 30s.")

    def handle(
        self, backend: str, queues: str, concurrency: int, processes: int, grace: float, **_: Any
    ) -> None:
        backends = tasks.task_backends
        if backend not in backends or not isinstance(backends[backend], RouterBackend):
            raise CommandError(f"TASKS[{backend!r}] is not a router.contrib.django.RouterBackend")
        if not (1 <= concurrency <= MAX_AT_ONCE and processes >= 1):
            raise CommandError(
                f"--concurrency must be 1 to {MAX_AT_ONCE:,}, and --processes 1 or more"
            )
        os.environ["ROUTER_TASK_BACKEND"] = backend
        terms = queues, concurrency, processes, grace, self.stderr.write
        self.stderr.style_func = None
        if not supervise("router.contrib.django.worker:app", *terms):
            raise CommandError("the worker could not start")
