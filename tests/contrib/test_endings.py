"""What the router knows of a task that failed or never ran, with real workers."""

import time

import pytest

from router.contrib.celery import cancel, find
from tests.contrib.conftest import group
from tests.contrib.tasks import dramatiq_broker
from tests.contrib.test_dramatiq import WORKER
from tests.support.processes import until

QUEUE = "celery.queue.celery"


def wait_for(expected, find):
    """`expected` has the state and the reason of each key."""
    deadline = time.monotonic() + 30
    while True:
        found = {key: ((job := find(key)).state, job.reason) for key in expected}
        if found == expected:
            return
        assert time.monotonic() < deadline, found
        time.sleep(0.02)


def test_a_job_that_its_holder_cancels_frees_its_key_and_its_place_through_a_crash(server, connect):
    client = connect(server)
    jobs = client.subscribe("q", group="g")
    ids = [client.publish("q", key, key=key, partition="p") for key in "ab"]
    first = jobs.receive(30)
    server.stop()
    first.cancel("too late")
    server.start()
    assert jobs.receive(30).id == ids[1]
    assert ((job := client.job(ids[0])).state, job.reason) == ("cancelled", "too late")
    assert not client.publish("q", "again", key="a").duplicate

    with client.subscribe("plain") as plain, pytest.raises(ValueError, match="only a group's job"):
        client.publish("plain", "x")
        plain.receive(30).cancel()


@pytest.mark.parametrize("acks", ["late", "early"])
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_a_celery_task_that_fails_is_dead_and_one_that_never_ran_is_cancelled(
    server, app, celery_worker, trace, connect, pool, acks
):
    client, run = connect(server), app.tasks["run_until"]
    worker = celery_worker(pool, 1, ACKS=acks)
    assert run.apply_async(trace.quick("done"), key="done").get(30) == "done"
    assert app.control.revoke("recalled", reply=True, limit=1, timeout=30)
    run.apply_async(trace.quick("revoked"), key="revoked", task_id="recalled")
    run.apply_async(trace.quick("expired"), key="expired", expires=-1)
    app.tasks["stumble_once"].apply_async(trace.quick("failed"), key="failed")
    app.tasks["give_up"].apply_async([str(trace.log)], key="retried")
    app.tasks["become"].apply_async(
        [app.tasks["stumble_once"].si(*trace.quick("heir"))], key="heir"
    )
    app.send_task("missing", key="unknown")
    run.apply_async(trace.quick("pickled"), key="unreadable", serializer="pickle")
    refusal = "Refusing to deserialize untrusted content of type pickle"
    endings = {
        "done": ("done", None),
        "revoked": ("cancelled", "revoked"),
        "expired": ("cancelled", "expired"),
        "failed": ("dead", "KeyError: 'failed'"),
        "retried": ("dead", "KeyError: 'for good'"),
        "heir": ("dead", "KeyError: 'heir'"),
        "unknown": ("dead", "NotRegistered: 'missing'"),
        "unreadable": ("dead", f"ContentDisallowed: {refusal} (application/x-python-serialize)"),
    }
    wait_for(endings, lambda key: find(app, key))
    until(lambda: group(client, QUEUE).dead == 5)
    cancelled = client.find_jobs(QUEUE, "celery", state="cancelled")
    assert sorted(job.key for job in cancelled) == ["expired", "revoked"]
    assert sorted(trace.started()) == ["done", "failed", "heir", "trying", "trying"]

    for key in ("revoked", "expired"):
        assert run.apply_async(trace.quick(key), key=key).get(30) == key
    assert run.apply_async(trace.quick("twice"), key="failed").state == "REVOKED"
    client.requeue_dead_letters(id=find(app, "failed").id)
    until(lambda: find(app, "failed").state == "done" and trace.started().count("failed") == 2)
    assert (group(client, QUEUE).dead, worker.poll()) == (4, None)


@pytest.mark.parametrize("acks", ["late", "early"])
def test_a_celery_task_that_is_cut_short_dies_once(
    server, app, celery_worker, trace, connect, acks
):
    client, run = connect(server), app.tasks["run_until"]
    run.apply_async(trace.gated("slow"), key="slow", time_limit=0.2)
    recalled = run.apply_async(trace.gated("recalled"), key="recalled")
    app.tasks["measure"].apply_async([None])
    celery_worker("prefork", 3, ACKS=acks)
    until(lambda: "recalled" in trace.started())
    recalled.revoke(terminate=True)
    endings = {
        "slow": ("dead", "TimeLimitExceeded: TimeLimitExceeded(0.2,)"),
        "recalled": ("dead", "it was revoked while it ran"),
    }
    wait_for(endings, lambda key: find(app, key))
    assert app.tasks["measure"].delay(1).get(30) == 2
    until(lambda: group(client, QUEUE)[2:6] == (0, 0, 0, 3))


def test_a_task_that_was_acked_early_and_fails_as_its_worker_stops_is_not_run_again(
    server, app, celery_worker, trace, connect
):
    client = connect(server)
    app.tasks["stumble_once"].apply_async(trace.gated("last"), key="k")
    first = celery_worker("threads", 1, ACKS="early")
    until(lambda: trace.started() == ["last"])
    client.pause(QUEUE, "celery")
    first.terminate()
    trace.gate.touch()
    assert first.wait(30) == 0
    job = find(app, "k")
    assert (job.state, job.reason, cancel(app, "k")) == ("dead", "KeyError: 'last'", False)
    client.resume(QUEUE, "celery")
    celery_worker("solo", ACKS="early")
    (letter,) = until(lambda: list(client.list_dead_letters()))
    assert (letter.reason, trace.started()) == ("KeyError: 'last'", ["last"])


@pytest.mark.parametrize("env", [{}, {"NO_RETRIES": "1"}])
def test_a_dramatiq_message_that_fails_is_dead_and_one_that_is_skipped_is_cancelled(
    server, work, trace, cleanup, env
):
    cleanup.callback((broker := dramatiq_broker(server.port)).close)
    run = broker.get_actor("run_until")
    run.send_with_options(args=trace.quick("done"), key="done")
    run.send_with_options(args=trace.quick("old"), key="old", max_age=1)
    broker.get_actor("skip").send_with_options(key="skipped")
    broker.get_actor("fail").send_with_options(args=[str(trace.log)], key="failed")
    work(*WORKER, DRAMATIQ_ON=str(server.port), **env)
    endings = {
        "done": ("done", None),
        "old": ("cancelled", "expired"),
        "skipped": ("cancelled", "skipped"),
        "failed": ("dead", "KeyError: 'size'"),
    }
    wait_for(endings, broker.find)
    for key in ("old", "skipped"):
        run.send_with_options(args=trace.quick(key), key=key)
    broker.join("default", timeout=30_000)
    assert sorted(trace.started()) == ["done", *["failing"] * (1 if env else 2), "old", "skipped"]
    assert broker.client.stats()["discards"]["cancelled"] == 2
