"""The store's thread. The loop never waits for the disk."""

from collections.abc import Callable

import gevent

from router.server.native import new_queue, start_thread
from router.store.database import StoreError
from router.store.records import Outcome, Transaction
from router.store.store import Store


class Committer:
    """It runs one transaction at a time, and calls back on the loop that made it."""

    def __init__(
        self,
        store: Store,
        on_outcome: Callable[[Outcome], None],
        on_failure: Callable[[StoreError], None],
    ) -> None:
        self._store, self._on_outcome, self._on_failure = store, on_outcome, on_failure
        self._transactions, self._outcomes, self._ended = new_queue(), new_queue(), new_queue()
        self._watcher = gevent.get_hub().loop.async_()
        self._watcher.start(self._report)
        start_thread(self._work)

    def submit(self, transaction: Transaction) -> None:
        self._transactions.put(transaction)

    def close(self) -> None:
        """Wait for the transaction that is running, if any."""
        self._transactions.put(None)
        self._ended.get()
        self._watcher.close()

    def _work(self) -> None:
        for transaction in iter(self._transactions.get, None):
            try:
                self._outcomes.put(self._store.run(transaction))
            except Exception as error:
                self._outcomes.put(error)
            self._watcher.send()
        self._ended.put(None)

    def _report(self) -> None:
        while not self._outcomes.empty():
            outcome = self._outcomes.get()
            if isinstance(outcome, StoreError):
                self._on_failure(outcome)
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                self._on_outcome(outcome)
