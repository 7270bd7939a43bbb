"""A rate holds for the starts of tasks, with real workers and their default prefetch."""

import time

import pytest

from tests.contrib.conftest import group
from tests.contrib.tasks import dramatiq_broker
from tests.contrib.test_dramatiq import WORKER
from tests.support.processes import until

GAP = 0.1  # seconds, at the rate that these tests set
COUNT = 7


def check_starts(client, queue, trace, slots):
    """`COUNT` tasks wait for the gate. Those that cannot start must stay in the router."""
    until(lambda: len(trace.started()) == slots)
    time.sleep(4 * GAP)  # a stall, in which it could fetch ahead
    until(lambda: (own := group(client, queue)).waiting + own.held_back == COUNT - slots)
    opened_at = time.monotonic()
    trace.gate.touch()
    until(lambda: len(trace.started()) == COUNT)
    # A busy machine can only make a start later.
    later = sorted(map(float, trace.started()))[slots:]
    assert all(start >= opened_at + n * GAP for n, start in enumerate(later))


@pytest.mark.parametrize(
    ("pool", "acks"),
    [
        *((pool, acks) for pool in ("prefork", "threads", "solo") for acks in ("late", "early")),
        ("gevent", "early"),
    ],
)
def test_celery_tasks_do_not_start_together_after_a_stall(
    server, app, celery_worker, trace, connect, pool, acks
):
    (client := connect(server)).declare_group("celery.queue.celery", "celery", rate=1 / GAP)
    for _ in range(COUNT):
        app.tasks["clock"].delay(str(trace.log), str(trace.gate))
    celery_worker(pool, 2, ACKS=acks)
    check_starts(client, "celery.queue.celery", trace, 1 if pool == "solo" else 2)


def test_dramatiq_messages_do_not_start_together_after_a_stall(server, work, trace, cleanup):
    cleanup.callback((broker := dramatiq_broker(server.port)).close)
    broker.client.declare_group("dramatiq.default", "dramatiq", rate=1 / GAP)
    for _ in range(COUNT):
        broker.get_actor("clock").send(str(trace.log), str(trace.gate))
    work(*WORKER, DRAMATIQ_ON=str(server.port))
    check_starts(broker.client, "dramatiq.default", trace, 2)


@pytest.mark.parametrize("framework", ["celery", "dramatiq"])
def test_a_rate_that_is_set_later_holds_while_another_queue_stalls_the_worker(
    server, app, celery_worker, work, trace, connect, cleanup, tmp_path, framework
):
    client = connect(server)
    other = tmp_path / "other"
    env = {"ASK_OFTEN": "1", "dramatiq_queue_prefetch": "1000"}
    timed, stalled = (str(trace.log), None), (str(other), "stalled", str(trace.gate))
    if framework == "celery":
        queue = "celery.queue.celery"
        celery_worker(
            "threads", 2, "-Q", "celery,other", "--prefetch-multiplier", 500, ACKS="early", **env
        )

        def send(name, arguments, to="celery"):
            app.tasks[name].apply_async(arguments, queue=to)
    else:
        queue = "dramatiq.default"
        cleanup.callback((broker := dramatiq_broker(server.port)).close)
        work(*WORKER, DRAMATIQ_ON=str(server.port), TWO_QUEUES="1", **env)

        def send(name, arguments, to="default"):
            broker.enqueue(broker.get_actor(name).message(*arguments).copy(queue_name=to))

    other.touch()
    for _ in range(2):
        send("run_until", stalled, "other")
    until(lambda: len(other.read_text().split()) == 2)
    client.declare_group(queue, framework, rate=1 / GAP)

    def is_given_back():
        """Until the worker has heard of the rate, it keeps what it has fetched."""
        send("measure", [1])
        time.sleep(4 * GAP)
        return (own := group(client, queue)).waiting + own.held_back

    until(is_given_back)
    client.purge(queue, framework)
    for _ in range(COUNT):
        send("clock", timed)
    check_starts(client, queue, trace, 0)
