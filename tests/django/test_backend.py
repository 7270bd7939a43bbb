"""Django's Tasks, on SQLite and on PostgreSQL."""

import json

import pytest

import router
from soak import transactions
from tests.django.shop import PROJECT, Shop
from tests.support.processes import until


@pytest.fixture(params=["sqlite", "postgresql"])
def cluster(request):
    return request.getfixturevalue("postgres") if request.param == "postgresql" else None


def test_the_backends_contract_and_the_outbox(cluster, server, tmp_path, cleanup):
    options = "-p", "router.testing", "-p", "no:cacheprovider", "-c", "/dev/null", "--noconftest"
    tests = Shop(tmp_path, server.port, cluster).python(
        "-m", "pytest", *options, "--import-mode=importlib", PROJECT / "inside.py"
    )
    cleanup.callback(tests.end)
    code, output, errors = tests.finish(patience=80)
    assert code == 0, output.decode() + errors
    assert server.snapshot()["messages"]["accepted"] == 0


def test_the_worker_renews_connections_and_runs_only_tasks(
    cluster, server, connect, tmp_path, cleanup
):
    def publish(path, *arguments):
        return client.publish(f"django.default.{path}", json.dumps({"args": arguments}))

    shop, client = Shop(tmp_path, server.port, cluster), connect(server)
    shop.migrate()
    cleanup.callback((worker := shop.manage("router_worker", "--concurrency", 1)).end)
    until(lambda: "at work" in worker.notice())
    others = [publish(path) for path in ("shop.tasks.no_task", "os.abort", "shop.missing.it")]
    if cluster:  # Django takes a connection to SQLite to be always usable
        with pytest.raises(router.JobFailed, match="OperationalError"):
            client.result(publish("shop.tasks.break_connection"), timeout=30)
    assert client.result(publish("shop.tasks.record", 7), timeout=30) == b"[7,0]"
    assert client.result(publish("shop.tasks.count"), timeout=30) == b"1"
    assert {client.job(id).finished_at for id in others} == {None}
    worker.terminate()
    assert worker.wait(30) == 0


@pytest.mark.soak
def test_transactions_while_processes_are_killed(tmp_path):
    figures = transactions.on(tmp_path, None, count=80, seed=1)
    assert figures["committed"] > 40 and figures["kills"] >= 3
