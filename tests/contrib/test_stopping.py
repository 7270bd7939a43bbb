"""A task that is replaced or cancelled neither starts nor is retried, and failures are kept."""

from datetime import UTC, datetime, timedelta

import celery
import pytest
from celery.exceptions import TaskRevokedError

from router.contrib.celery import cancel, find
from tests.contrib.conftest import group
from tests.contrib.tasks import dramatiq_broker
from tests.contrib.test_dramatiq import WORKER
from tests.support.processes import until


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_celery(server, app, celery_worker, trace, connect, pool):
    stumble, run, client = app.tasks["stumble"], app.tasks["run_until"], connect(server)
    old = stumble.apply_async(trace.gated("old"), key="text")
    fetched = run.apply_async(trace.quick("fetched"), key="doomed")
    celery_worker(pool, 1)
    until(lambda: trace.started() and find(app, "doomed").state == "in_flight")
    new = run.apply_async(trace.quick("new"), key="text", replace=True)
    assert (cancel(app, "doomed"), cancel(app, "doomed", running=True)) == (False, True)
    trace.gate.touch()
    assert new.get(30) == "new"
    for result, why in ((old, "replaced"), (fetched, "cancelled")):
        with pytest.raises(TaskRevokedError, match=why):
            result.get(30)
    assert (trace.started(), find(app, "doomed").state) == (["old", "new"], "cancelled")

    trace.gate.unlink()
    unkeyed = stumble.delay(*trace.gated("unkeyed"))
    until(lambda: "unkeyed" in trace.started())
    (job,) = client.find_jobs(*group(client, "celery.queue.celery")[:2], state="in_flight")
    assert client.cancel(job.id, running=True)
    trace.gate.touch()
    with pytest.raises(TaskRevokedError, match="cancelled"):
        unkeyed.get(30)

    app.tasks["stumble_once"].apply_async(trace.quick("fails"), key="fails")
    (failure,) = until(lambda: find(app, "fails").failures)
    assert (failure.reason, "in stumble" in failure.traceback) == ("KeyError: 'fails'", True)


def test_a_celery_task_that_was_acked_early_is_not_retried_once_it_is_replaced(
    app, celery_worker, trace
):
    old = app.tasks["stumble"].apply_async(trace.gated("old"), key="text")
    celery_worker("threads", 2, ACKS="early")
    until(trace.started)
    assert app.tasks["run_until"].apply_async(trace.quick("new"), key="text", replace=True).get(30)
    trace.gate.touch()
    with pytest.raises(TaskRevokedError, match="replaced"):
        old.get(30)
    app.tasks["stumble_once"].apply_async(trace.quick("fails"), key="fails")
    assert "in stumble" in until(lambda: find(app, "fails").failures)[0].traceback


def test_a_celery_task_whose_result_is_not_stored_expires_with_no_worker(server, app):
    with celery.Celery(broker=app.conf.broker_url, set_as_current=False) as bare:
        bare.send_task("any", key="bare", expires=0.1)
    soon = datetime.now(UTC) + timedelta(seconds=0.1)
    for key, is_ignored in (("ignored", True), ("awaited", False)):
        app.tasks["measure"].apply_async((1,), key=key, expires=soon, ignore_result=is_ignored)
    until(lambda: find(app, "bare").reason == find(app, "ignored").reason == "expired")
    assert find(app, "awaited").state == "waiting"


def test_dramatiq(server, work, trace, cleanup):
    address = f"127.0.0.1:{server.port}"
    cleanup.callback((broker := dramatiq_broker(address)).close)
    stumble, run = broker.get_actor("stumble"), broker.get_actor("run_until")
    stumble.send_with_options(args=trace.gated("old"), key="text")
    work(*WORKER, "--threads", 1, DRAMATIQ_ON=address)
    until(trace.started)  # Dramatiq 1 runs what it has fetched in any order
    run.send_with_options(args=trace.quick("fetched"), key="doomed")
    until(lambda: broker.find("doomed").state == "in_flight")
    run.send_with_options(args=trace.quick("new"), key="text", replace=True)
    assert (broker.cancel("doomed"), broker.cancel("doomed", running=True)) == (False, True)
    trace.gate.touch()
    broker.get_actor("fail").send_with_options(args=[str(trace.log)], key="fails")
    broker.join("default", timeout=30_000)
    assert [name for name in trace.started() if name != "failing"] == ["old", "new"]
    assert broker.find("doomed").state == "cancelled"
    assert "in fail" in broker.find("fails").failures[-1].traceback
