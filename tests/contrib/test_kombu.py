"""kombu's own integration tests, taken from its source package and run unchanged."""

import subprocess
import sys
import tarfile
from importlib.metadata import version

import pytest

from tests.support.processes import free_port, needs

RUNNER = """
import os, kombu, pytest, router.contrib.celery
from t.integration import common

LIVE, DEAD = os.environ["LIVE"], os.environ["DEAD"]
connection = pytest.fixture(lambda: kombu.Connection(LIVE), name="connection")
invalid = pytest.fixture(lambda: kombu.Connection(DEAD), name="invalid_connection")
failover = pytest.fixture(lambda: kombu.Connection(f"{DEAD};{LIVE}"), name="failover_connection")

class TestBasic(common.BasicFunctionality): pass
class TestExchanges(common.BaseExchangeTypes): pass
class TestTimeToLive(common.BaseTimeToLive): pass
class TestPriority(common.BasePriority): pass
class TestMessages(common.BaseMessage): pass
class TestFailover(common.BaseFailover): pass
"""


@pytest.mark.timeout(240)
@pytest.mark.soak
def test_kombus_own_tests_pass(serve, spawn, tmp_path):
    download = "-m", "pip", "download", "--no-deps", "--no-binary", "kombu", "--no-cache-dir"
    done = subprocess.run(
        [sys.executable, *download, "-d", tmp_path, f"kombu=={version('kombu')}"],
        capture_output=True,
    )
    needs(done.returncode == 0, "kombu's source package cannot be downloaded")
    (archive,) = tmp_path.glob("kombu-*.tar.gz")
    with tarfile.open(archive) as files:
        common = files.extractfile(
            f"{archive.name.removesuffix('.tar.gz')}/t/integration/common.py"
        )
        (tmp_path / "t/integration").mkdir(parents=True)
        (tmp_path / "t/integration/common.py").write_bytes(common.read())
    (tmp_path / "test_all.py").write_text(RUNNER)
    ports = {"LIVE": serve("--ephemeral").port, "DEAD": free_port()}
    env = {name: f"slotrouter://localhost:{port}" for name, port in ports.items()}
    run = spawn(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "test_all.py"], env=env, cwd=tmp_path
    )
    code, output, _ = run.finish(patience=180)
    count = 39 if version("kombu") == "5.3.0" else 46
    assert (code, f"{count} passed".encode() in output) == (0, True), output.decode()
