"""Publishing the outbox's rows: just after their commit, and else by any worker.

Each has a key, so any number of processes may publish it. Each goes through a transaction's rows
in order, so they need no lock.
"""

import logging
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from django.apps import apps
from django.db import Error, connections
from django.utils import timezone

import router
from router.tasks.link import Link

LOG = logging.getLogger("router.tasks")
POLL_SECONDS, RETRY_SECONDS = 1.0, 60.0
WAIT_SECONDS, REST_SECONDS = 1.0, 5.0  # a request waits this long for the router, at most so often
ROWS_AT_ONCE = 500
_TIMES = "delay", "expires"


class Outbox:
    def __init__(self, backend: str, link: Link, databases: list[str]) -> None:
        self._backend, self.databases = backend, databases
        self._link = Link(link.name, link.terms(timeout=WAIT_SECONDS))
        self._rests_until = 0.0

    def rows(self, database: str) -> Any:
        model = apps.get_model("slot_router", "OutboxRow")
        return model.objects.using(database).filter(backend=self._backend).order_by("id")

    def open_transaction(self) -> Any:
        """The connection that has one, if any. The block around a Django test does not count."""
        for connection in (connections[alias] for alias in self.databases):
            if any(not block._from_testcase for block in connection.atomic_blocks):
                return connection
        return None

    def add(
        self, connection: Any, result_id: str, queue: str, payload: str, options: dict[str, Any]
    ) -> None:
        """A name that a rollback leaves behind is used again, which does no harm."""
        names = vars(connection).setdefault("slot_router_transactions", {})
        name = names.setdefault(self._backend, secrets.token_hex(16))
        stored = options | {it: options[it].timestamp() for it in _TIMES if options.get(it)}
        row = {"transaction": name, "result_id": result_id, "queue": queue, "payload": payload}
        self.rows(connection.alias).create(backend=self._backend, options=stored, **row)
        connection.on_commit(partial(self._after_commit, connection.alias, names))

    def relay(self) -> int:
        """Publish all that can be, and return the count. Raises ConnectionLost."""
        count, busy = 0, set[str]()
        for database in self.databases:
            rows, last = self.rows(database), 0
            due = rows.exclude(
                transaction__in=rows.filter(retry_at__gt=timezone.now()).values("transaction")
            )
            while page := list(
                due.filter(id__gt=last).values_list("id", "transaction")[:ROWS_AT_ONCE]
            ):
                # A transaction that has only just committed may have rows before this page too.
                whole = due.filter(transaction__in={name for _, name in page}, id__lte=page[-1][0])
                count, last = count + self._publish(database, list(whole), busy), page[-1][0]
        return count

    @contextmanager
    def relaying(self) -> Iterator[None]:
        """For the life of a worker."""

        def run() -> None:
            problem = ""
            while not has_ended.is_set():
                try:
                    self.relay()
                    problem = ""
                except (router.RouterError, Error) as error:
                    if str(error) != problem:
                        LOG.warning("the outbox has to wait: %s", problem := str(error))
                    connections.close_all()
                has_ended.wait(POLL_SECONDS)

        has_ended = threading.Event()
        threading.Thread(target=run, name="router outbox", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _after_commit(self, database: str, names: dict[str, str]) -> None:
        """The first of a transaction's calls does it all. What it leaves, a worker publishes."""
        if (name := names.pop(self._backend, None)) and time.monotonic() >= self._rests_until:
            try:
                self._publish(database, self.rows(database).filter(transaction=name), set())
            except (router.RouterError, Error) as error:
                self._rests_until = time.monotonic() + REST_SECONDS
                LOG.warning("tasks stay in the outbox, for a worker to publish: %s", error)

    def _publish(self, database: str, rows: Iterable[Any], busy: set[str]) -> int:
        """A row that stays holds up the rest of its own transaction."""
        published, held = list[int](), set[str]()
        try:
            for row in rows:
                if row.transaction not in held and row.queue not in busy and self._try(row, busy):
                    published.append(row.id)
                else:
                    held.add(row.transaction)
        finally:
            for start in range(0, len(published), ROWS_AT_ONCE):
                self.rows(database).filter(id__in=published[start : start + ROWS_AT_ONCE]).delete()
        return len(published)

    def _try(self, row: Any, busy: set[str]) -> bool:
        times = {
            it: datetime.fromtimestamp(row.options[it], UTC) for it in _TIMES if row.options.get(it)
        }
        try:
            self._link.publish(
                row.queue.split(".")[1], row.queue, row.payload.encode(), row.options | times
            )
        except router.Busy:
            busy.add(row.queue)
        except (router.Refused, router.Unavailable, ValueError, TypeError) as error:
            if str(error) != row.error:
                LOG.error(
                    "the task %s cannot be published, and stays in the outbox: %s",
                    row.result_id,
                    error,
                )
            retry_at = timezone.now() + timedelta(seconds=RETRY_SECONDS)
            self.rows(row._state.db).filter(id=row.id).update(error=str(error), retry_at=retry_at)
        else:
            return True
        return False
