"""`manage.py router_outbox`."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError

from router.contrib.django.backend import RouterBackend
from router.contrib.django.interface import tasks


class Command(BaseCommand):
    help = "Count the tasks in the outbox, and list those that the router has refused."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument(
            "--discard", metavar="ID", help="Delete one, so that those behind it go."
        )

    def handle(self, discard: str | None, **_: Any) -> None:
        outboxes = [
            it.app.outbox for it in tasks.task_backends.all() if isinstance(it, RouterBackend)
        ]
        tables = [outbox.rows(database) for outbox in outboxes for database in outbox.databases]
        if discard and not sum(
            rows.filter(result_id=discard.strip()).delete()[0] for rows in tables
        ):
            raise CommandError(f"the outbox has no task {discard!r}")
        self.stdout.write(f"{sum(rows.count() for rows in tables):,} in the outbox")
        for row in (row for rows in tables for row in rows.exclude(error="")):
            self.stdout.write(f"{row.result_id!r} for {row.queue}: {row.error!r}")
