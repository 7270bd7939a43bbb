"""The adapters under Celery's own integration tests, at the lowest versions, and the newest.

Each trial installs what it needs into a temporary environment of its own.
"""

import os
import re
import subprocess
import sys
import tarfile
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from benchmarks import servers
from tests.support.processes import ROOT, environment, tool

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OUR_TESTS_NEED = "hypothesis", "psutil", "psycopg", "pytest", "pytest-timeout", "trustme"
THEIR_TESTS_NEED = "cryptography", "django", "pydantic", "pytest-rerunfailures", "sqlalchemy"

# These name servers that the trial has not started, or test only Redis's own transport.
LEFT_OUT = (
    "test_backend.py",
    "test_cache_backend.py",
    "test_connection_recovery.py",
    "test_inspect.py::test_Inspect::test_report_with_multiserver_result_backend",
    "test_request_backend_down.py",
    "test_worker.py::test_run_worker",
)

# The differences that docs/how-to/frameworks.md lists. A scheduled task waits in the router.
DIFFERENT = {"t.integration.test_inspect.test_Inspect.test_scheduled"}
# Not compared. On any broker, a failed chord's `get` now and then raises ChordError, where this
# test expects the header's own exception.
RACY = "t.integration.test_canvas.test_chord.test_enabling_flag_allow_error_cb_on_chord_header"

# Every Python of the trial runs this first, since some tests start workers of their own.
PRELUDE = """
import os, sys
import router.contrib.celery

def stay_on_our_servers(event, arguments):
    if event == "socket.connect" and isinstance(address := arguments[1], tuple):
        if f"{address[0]}:{address[1]}" not in os.environ["TRIAL_SERVERS"].split():
            raise RuntimeError(f"{address} is not a server of this trial")

sys.addaudithook(stay_on_our_servers)
"""


def celerys_own_tests():
    tool("redis-server")
    with TemporaryDirectory() as name:
        folder = Path(name)
        pinned = _pinned("celery", "kombu", "pytest", "pytest-timeout", "redis")
        venv = _install(folder, *pinned, *THEIR_TESTS_NEED)
        (packages,) = venv.glob("lib/*/site-packages")
        (packages / "prelude.py").write_text(PRELUDE)
        (packages / "prelude.pth").write_text("import prelude\n")
        source = _celerys_source(folder)
        run = partial(_integration_tests, venv, source)
        # Side by side, since these tests spend most of their time asleep.
        with (
            servers.slot_router() as router,
            servers.redis() as redis,
            ThreadPoolExecutor() as pool,
        ):
            ours, theirs = pool.map(run, ("slotrouter", "redis"), (router.port, redis.port))
    return _compare(ours, theirs)


def lowest_versions():
    extras = PROJECT["optional-dependencies"]
    allowed = *PROJECT["dependencies"], *extras["celery"], *extras["dramatiq"]
    lowest = [need.replace(">=", "==") for need in allowed]
    kombu = extras["celery"][0].replace("celery>=", "kombu==")  # they are released in step
    with TemporaryDirectory() as name:
        venv = _install(Path(name), *lowest, kombu, *_pinned(*OUR_TESTS_NEED), "pip")
        outcomes = _pytest("lowest", venv, ROOT, "tests/contrib", "-m", "", CI="true")
    assert set(outcomes.values()) == {"passed"}, _tally(outcomes)
    return _tally(outcomes)


def newest_django():
    """It needs a newer Python than we do, which may be on the PATH or be one of pyenv's."""
    folders = *os.get_exec_path(), *Path.home().glob(".pyenv/versions/*/bin")
    pythons = [it for folder in folders for it in Path(folder).glob("python3.1[2-9]")]
    runs = [it for it in pythons if subprocess.run([it, "-V"], capture_output=True).returncode == 0]
    assert runs, "the newest Django needs Python 3.12 or later"
    with TemporaryDirectory() as name:
        os.chmod(name, 0o711)  # PostgreSQL may run as another user
        needs = "django>=6", *_pinned(*OUR_TESTS_NEED, "pytest-django"), "psycopg[binary]"
        venv = _install(Path(name), *needs, python=max(runs, key=lambda it: it.name))
        tests = "tests/django", "tests/product/test_docs_of_tasks.py", "-k", "django"
        outcomes = _pytest("django", venv, ROOT, *tests, CI="true")
    assert set(outcomes.values()) == {"passed"}, _tally(outcomes)
    return _tally(outcomes)


def slowest_tests():
    command = sys.executable, "-m", "pytest", "-q", "-m", "soak", "-n", "2"
    done = subprocess.run(
        command, cwd=ROOT, env=environment(CI="true"), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    return {"passed": int(re.findall(r"(\d+) passed", done.stdout)[-1])}


def _compare(ours, theirs):
    assert ours.keys() == theirs.keys()
    rank = ["failed", "skipped", "passed"].index
    worse = {test for test in ours if rank(ours[test]) < rank(theirs[test])} - {RACY}
    assert worse == DIFFERENT, f"these do better on Redis: {sorted(worse)}"
    return {"tests": len(ours)} | _tally(ours, " on Slot Router") | _tally(theirs, " on Redis")


def _integration_tests(venv, source, scheme, port):
    left_out = [f"--{'deselect' if '::' in t else 'ignore'}=t/integration/{t}" for t in LEFT_OUT]
    with servers.redis() as results:
        return _pytest(
            scheme,
            venv,
            source,
            *("t/integration", "-p", "celery.contrib.pytest"),
            *left_out,
            TEST_BROKER=f"{scheme}://127.0.0.1:{port}",
            TEST_BACKEND=f"redis://127.0.0.1:{results.port}",
            REDIS_HOST="127.0.0.1",
            REDIS_PORT=str(results.port),
            TRIAL_SERVERS=f"127.0.0.1:{port} 127.0.0.1:{results.port}",
        )


def _celerys_source(folder):
    """Only its tests are unpacked, so that they run against the Celery that is installed."""
    release = f"celery-{version('celery')}"
    _pip("download", "--no-deps", "--no-binary", "celery", "-d", folder, *_pinned("celery"))
    with tarfile.open(folder / f"{release}.tar.gz") as archive:
        wanted = f"{release}/t/", f"{release}/pyproject.toml"
        for member in archive:
            if member.isfile() and member.name.startswith(wanted) and ".." not in member.name:
                (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
    return folder / release


def _pinned(*names):
    dev = PROJECT["optional-dependencies"]["dev"]
    return [need for need in dev if need.partition("==")[0].partition("[")[0] in names]


def _install(folder, *needs, python=sys.executable):
    subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    _pip("--python", folder / "venv/bin/python", "install", ROOT, *needs)
    return folder / "venv"


def _pip(*arguments):
    done = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def _pytest(name, venv, folder, *arguments, **variables):
    report, env = venv / f"{name}.xml", environment(TMPDIR=str(venv.parent), **variables)
    env["PATH"] = f"{venv / 'bin'}:{env['PATH']}"
    command = "python", "-m", "pytest", "-p", "no:cacheprovider", f"--junitxml={report}"
    with (log := venv / f"{name}.log").open("w") as output:
        run = subprocess.run(
            [*command, *arguments], cwd=folder, env=env, stdout=output, stderr=output, timeout=3_600
        )
    assert run.returncode in (0, 1), log.read_text()
    return _outcomes(report)


def _outcomes(report):
    """Each test's. Those that failed are printed with their reasons."""
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        test = f"{case.get('classname')}.{case.get('name')}"
        outcomes[test] = "passed" if case.find("skipped") is None else "skipped"  # or xfailed
        for fault in *case.iter("failure"), *case.iter("error"):
            outcomes[test] = "failed"
            print(f"  {report.stem}: {test} failed: {fault.get('message')[:200]!r}", flush=True)
    return outcomes


def _tally(outcomes, where=""):
    return {f"{outcome}{where}": count for outcome, count in Counter(outcomes.values()).items()}
