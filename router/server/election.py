"""Standing by until a shared store is free."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty

import gevent

from router.core.counters import Log
from router.server.native import new_queue, start_thread
from router.store.database import SessionLost, SharedDatabase
from router.store.records import Contents
from router.store.store import Store

POLL_SECONDS = 0.1
RECONNECT_SECONDS = 0.5
SILENT_SECONDS = 2  # after which a session that does not answer is trouble
ANSWER_SECONDS = 5  # after which a session that does not answer is given up for a new one

Opened = tuple[Store, Contents]


class Risks:
    """Logs each of the store's risks when it appears, and not again at every attempt to lead."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._known: list[str] = []

    def report(self, risks: list[str]) -> None:
        for risk in risks:
            if risk not in self._known:
                self._log(logging.WARNING, risk)
        self._known = risks


def try_to_lead(database: SharedDatabase, risks: Risks, log: Log) -> Opened | None:
    """Open the store if no other router leads. If it raises, the database has been closed."""
    with ExitStack() as undo:
        undo.callback(database.close)
        leads, opened = database.try_lock(to_lead=True), None
        risks.report(database.risks())  # first, since one may explain why loading waits or fails
        if leads:
            opened = (store := Store(database)), store.load(partial(log, logging.INFO))
            database.note_leading()
        undo.pop_all()
    return opened


class Election:
    """It asks on a thread of its own, so that the status page is served meanwhile."""

    def __init__(
        self,
        connect: Callable[[], SharedDatabase],
        risks: Risks,
        log: Log,
        on_end: Callable[[], object],
        problem: str,
    ) -> None:
        """`on_end` is called on this loop, once `finish` has something to give."""
        self._connect, self._risks, self._log = connect, risks, log
        self._problem = problem  # of the last attempt to reach the store
        self._outcomes, self._stops = new_queue(), new_queue()
        self._watcher = gevent.get_hub().loop.async_()
        self._watcher.start(on_end)
        # One token. If the asking thread takes it first, `finish` is given the outcome. If `finish`
        # does, nobody wants the outcome, and that thread closes any store that it has won.
        self._token = new_queue()
        self._token.put(True)
        self._asking: tuple[SharedDatabase, float] | None = None  # and since when
        self._watchdog = gevent.get_hub().loop.timer(1, 1)
        self._watchdog.start(self._check_answer)
        start_thread(self._run)

    def problem(self) -> str:
        """Why it sees no leader, if so."""
        if database := self._silent_for(SILENT_SECONDS):
            return self._problem or f"the store {database.location} does not answer"
        return self._problem

    def finish(self) -> Opened | None:
        """Stop, and return the store if it was won. Raises StoreError if it cannot be used."""
        self._stops.put(True)
        self._watchdog.close()
        try:
            self._token.get_nowait()
            outcome = None
        except Empty:
            outcome = self._outcomes.get()
        self._watcher.close()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _run(self) -> None:
        outcome: Opened | Exception | None
        try:
            outcome = self._poll()
        except Exception as error:
            outcome = error
        try:
            self._token.get_nowait()
        except Empty:
            if isinstance(outcome, tuple):
                outcome[0].close()
        else:
            self._watcher.send()
            self._outcomes.put(outcome)

    def _check_answer(self) -> None:
        if database := self._silent_for(ANSWER_SECONDS):
            database.interrupt()

    def _silent_for(self, seconds: float) -> SharedDatabase | None:
        database, since = self._asking or (None, 0.0)
        is_silent = database and time.monotonic() > max(since + seconds, database.lease_until)
        return database if is_silent else None

    def _ask(self, database: SharedDatabase) -> Opened | None:
        self._asking = database, time.monotonic()
        try:
            return try_to_lead(database, self._risks, self._log)
        finally:
            self._asking = None

    def _poll(self) -> Opened | None:
        database, told = None, ""
        while True:
            try:
                database = database or self._connect()
                if opened := self._ask(database):
                    return opened
                problem, pause = database.holdup(), POLL_SECONDS
            except SessionLost as error:
                database, problem, pause = None, str(error), RECONNECT_SECONDS
            self._problem, news = problem, problem or "another router leads"
            with suppress(Empty):
                self._stops.get(timeout=pause)
                if database:
                    database.close()
                return None
            if news != told:
                self._log(logging.WARNING if problem else logging.INFO, f"standing by: {news}")
                told = news
