"""What a Celery worker publishes, when the router is full or away, or can never take it."""

import re
import time

import celery
import pytest

from tests.contrib.conftest import fill, group
from tests.support.processes import Restartable, free_port, until

QUEUE = "celery.queue.celery"


@pytest.fixture
def server(cleanup, tmp_path):
    small = "--store-size", "8MiB", "--max-payload", 100_000
    return cleanup.enter_context(Restartable(free_port(), "--store", tmp_path / "store", *small))


def test_each_kind_of_follow_up_waits_for_room(server, app, celery_worker, trace, connect):
    client, run, measure = connect(server), app.tasks["run_until"], app.tasks["measure"]
    client.declare_group("celery.queue.full", "full")
    fill(client, "celery.queue.full", follow_up=True)

    def step(name):
        return run.si(*trace.quick(name)).set(queue="full")

    (measure.s(1) | step("chain")).delay()
    measure.apply_async((1,), link=step("callback"))
    measure.apply_async((None,), link_error=app.signature("old", queue="full"))
    app.tasks["become"].delay(step("replace"))
    app.tasks["again"].delay(1, queue="full")
    app.tasks["become"].delay(celery.chord([measure.s(1), measure.s(2)], step("chord")))
    celery_worker("threads", 8, BROKER_TIMEOUT="1", RESULTS="cache+memory://")

    until(lambda: group(client, QUEUE).in_flight == 6)
    time.sleep(2)  # longer than the timeout
    until(lambda: group(client, QUEUE).in_flight == 6)
    client.purge("celery.queue.full", "full")
    until(lambda: group(client, QUEUE).in_flight == 0)
    assert group(client, "celery.queue.full").waiting == 6
    # Only the task that fails so as to have an errback.
    assert [letter.reason.split(":")[0] for letter in client.list_dead_letters()] == ["TypeError"]


def test_follow_ups_pass_their_own_full_queue_or_leave_a_dead_letter(
    server, app, celery_worker, trace, connect
):
    client, run, measure = connect(server), app.tasks["run_until"], app.tasks["measure"]
    inflate, names = app.tasks["inflate"], [f"{n}" for n in range(6)]
    for name in names:
        (run.si(*trace.quick(f"first{name}")) | run.si(*trace.quick(f"second{name}"))).delay()
    retried = app.tasks["again"].delay(50_000)
    fill(client, QUEUE)
    celery_worker("prefork", 1, BROKER_TIMEOUT="1")
    assert retried.get(30) is None
    until(lambda: len(trace.started()) == 12)
    assert sorted(trace.started()) == [f"{n}{name}" for n in ("first", "second") for name in names]
    client.purge(QUEUE, "celery")

    def fails(result, cause):
        with pytest.raises(Exception, match=cause):
            result.get(30)
        letters = [letter for letter in client.list_dead_letters() if letter.group != "celery"]
        client.purge_dead_letters()
        assert [bool(re.search(cause, letter.reason)) for letter in letters] == [True]
        return letters[0].payload

    large = "cannot be published: .* the limit is 100,000"
    assert b"measure" in fails(inflate.apply_async((200_000,), link=measure.s()), large)
    fails(inflate.delay(200_000), f"a result or message {large}")
    astray = measure.si("all of it").set(exchange="nowhere", routing_key="none")
    assert b"all of it" in fails(measure.apply_async((1,), link=astray), "is unavailable")
    fails(measure.apply_async((1,), link=measure.s().set(key=7)), "the key must be a str")

    # The worker has declared this queue once, and would not do so again by itself.
    for _ in range(2):
        assert measure.apply_async((1,), link=measure.s().set(queue="gone")).get(30) == 2
        assert client.delete_group("celery.queue.gone", "gone") == 1


def test_the_loop_waits_neither_for_a_full_monitor_nor_for_the_router(
    server, app, celery_worker, trace, connect, tmp_path
):
    client, run, log = connect(server), app.tasks["run_until"], tmp_path / "worker.log"
    client.declare_group("celery.exchange.celeryev.>", "frozen")
    fill(client, "celery.exchange.celeryev.filler")
    celery_worker("prefork", 2, "--heartbeat-interval", 1)
    idle = celery_worker("solo", 1, "--heartbeat-interval", 1, "-Q", "idle", name="idle")
    assert app.tasks["measure"].delay(1).get(20) == 2
    until(lambda: "events or control replies" in log.read_text())

    until(lambda: (queue := group(client, "celery.queue.idle")) and queue.members)
    errback = app.signature("mourn", queue="errors")
    results = [run.apply_async(trace.gated("t"), time_limit=n, link_error=errback) for n in (2, 3)]
    until(lambda: len(trace.started()) == 2)
    server.stop()
    until(lambda: log.read_text().count("Hard time limit") == 2, patience=20)
    idle.terminate()
    assert idle.wait(20) == 0
    server.start()
    until(lambda: group(client, "celery.queue.errors"))

    def is_mourned(result):
        errbacks = client.peek("celery.queue.errors", "errors")
        return any(result.id.encode() in job.payload for job in errbacks)

    until(lambda: all(map(is_mourned, results)))


def test_a_task_is_acked_only_after_what_the_loop_publishes_for_it(
    server, app, celery_worker, trace, connect, tmp_path
):
    client, errback = connect(server), app.signature("mourn", queue="full")
    client.declare_group("celery.queue.full", "full")
    fill(client, "celery.queue.full", follow_up=True)
    app.tasks["run_until"].apply_async(trace.gated("t"), time_limit=1, link_error=errback)
    celery_worker("prefork", 1)
    until(lambda: "Hard time limit" in (tmp_path / "worker.log").read_text())
    assert app.tasks["measure"].delay(1).get(30) == 2  # whose own Ack is not held up
    until(lambda: group(client, QUEUE).in_flight == 1)
    assert group(client, QUEUE).dead == 0
    client.purge("celery.queue.full", "full")
    until(lambda: group(client, QUEUE).dead == 1)
    assert group(client, "celery.queue.full").waiting
