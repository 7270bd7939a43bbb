"""A pytest plugin: `pytest -p router.testing` gives the tests a router of their own.

Every client goes to it, whatever address it is given, and so do those of child processes.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import pytest

import router
from router.tasks import link


class _Server:
    def __init__(self) -> None:
        self._running, self._address = ExitStack(), "127.0.0.1:0"

    def start(self) -> None:
        store = self._running.enter_context(TemporaryDirectory())
        config = router.ServerConfig(store=store, slots=256, queue_memory=2**24, drain_timeout=0)
        self._handle = self._running.enter_context(router.start_server(self._address, config))
        self._address = os.environ["ROUTER_TEST_SERVER"] = self._handle.addr

    def stop(self) -> None:
        self._running.close()

    def empty(self) -> None:
        """A new store is the one sure way to forget all groups, schedules, keys and batches."""
        with router.connect() as client:
            is_used = (
                client.groups() or client.schedules() or client.stats()["messages"]["accepted"]
            )
        if is_used:
            self.stop()
            self.start()
        link.declared.clear()


_server = _Server()


def pytest_addoption() -> None:
    """This is the first hook that a plugin gets, before any app can have been imported."""
    _server.start()


def pytest_unconfigure() -> None:
    _server.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    _server.empty()


@pytest.fixture
def router_client() -> Iterator[router.Client]:
    """A client of the tests' router."""
    with router.connect() as client:
        yield client
