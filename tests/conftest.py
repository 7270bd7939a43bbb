import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import hypothesis
import pytest

import router
from soak import crew
from tests.core.rig import Rig
from tests.support.postgres import Postgres
from tests.support.processes import Process
from tests.support.raw import Raw
from tests.support.release import unpack
from tests.support.stores import QuickStore

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=75,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")

# A shell's background job ignores SIGINT, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all that the tests import


def pytest_collection_modifyitems(items):
    """Have each worker begin with one of the long tests, so that none is left until the end."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    long = [item for item in items if item.get_closest_marker("long")]
    share, items[:] = len(items) // workers, [item for item in items if item not in long]
    for number, item in enumerate(long):
        items.insert(number % workers * (share + 1) + 1, item)


@pytest.fixture(autouse=True)
def a_light_crew(monkeypatch):
    monkeypatch.setattr(crew, "PAUSE", 0.03)


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in [name for name in os.environ if name.startswith("ROUTER_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def spawn(cleanup):
    def start(command, **options):
        process = Process(command, **options)
        cleanup.callback(process.end)
        return process

    return start


@pytest.fixture
def serve(spawn):
    """Start `slot-router` as a process, and give it a `port`."""

    def start(*arguments, port=0, **options):
        process = spawn(["slot-router", "--no-admin", "--listen", port, *arguments], **options)
        process.port = int(process.line())
        return process

    return start


@pytest.fixture
def embed(cleanup):
    """Start a server in this process, and give it a `port`."""

    def start(port=0, **fields):
        small = {
            "slots": 32,
            "queue_memory": 4 * 2**20,
            "store_size": 8 * 2**20,
            "drain_timeout": 0,
        }
        handle = router.start_server(f"127.0.0.1:{port}", router.ServerConfig(**small | fields))
        handle.port = int(handle.addr.rpartition(":")[2])
        return cleanup.enter_context(handle)

    return start


@pytest.fixture
def server(embed):
    return embed()


@pytest.fixture
def connect(cleanup):
    return lambda to, **options: cleanup.enter_context(
        router.connect(to.port, **{"timeout": 30} | options)
    )


@pytest.fixture(scope="session")
def postgres():
    with Postgres.started(durable=False) as cluster:
        yield cluster


@pytest.fixture
def own_database(postgres):
    """The URL of a store in the database `own`, for what would disturb other stores."""
    postgres.admin("CREATE DATABASE own OWNER router")
    yield postgres.new_url().replace("/router?", "/own?")
    postgres.admin("DROP DATABASE own WITH (FORCE)")


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """For each format, a folder with the release that wrote it."""
    return cache(lambda format: unpack(tmp_path_factory.mktemp("release"), format))


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    """What to give as `--store`, for each engine."""
    is_local = request.param == "sqlite"
    return tmp_path / "store" if is_local else request.getfixturevalue("postgres").new_url()


@pytest.fixture(params=["sqlite", "postgresql"])
def each_engine(request, monkeypatch):
    """Run a test of the core on each engine."""
    if request.param == "postgresql":
        cluster = request.getfixturevalue("postgres")
        monkeypatch.setattr(Rig, "new_store", lambda: QuickStore(cluster.new_url()))


@pytest.fixture
def background(cleanup):
    """Run a call on another thread, and give its future."""
    pool = ThreadPoolExecutor(32)
    cleanup.callback(pool.shutdown, wait=False)
    return pool.submit


@pytest.fixture
def dial(cleanup):
    def start(to, **options):
        client = Raw(to.port, **options)
        cleanup.callback(client.close)
        return client

    return start
