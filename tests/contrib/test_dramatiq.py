"""Dramatiq, with real worker processes."""

import itertools
import time

import dramatiq
import pytest

import router
from tests.contrib.tasks import dramatiq_broker
from tests.support.processes import until


@pytest.fixture
def broker(server, cleanup):
    broker = dramatiq_broker(server.port)
    cleanup.callback(broker.close)
    return broker


@pytest.fixture
def worker(work, server):
    command = "dramatiq", "tests.contrib.tasks:broker", "--processes", "1", "--threads", "2"
    return lambda **env: work(*command, DRAMATIQ_ON=str(server.port), **env)


def test_a_task_outlasts_its_worker_and_runs_once_through_a_crash_of_the_router(
    server, broker, worker, trace
):
    broker.get_actor("run_until").send(*trace.gated("long"))
    first = worker()
    until(lambda: trace.started() == ["long"])
    first.kill_all()
    last = worker()
    until(lambda: trace.started() == ["long"] * 2)
    server.restart()
    broker.get_actor("run_until").send(*trace.quick("after"))
    until(lambda: "after" in trace.started())
    last.terminate()
    trace.gate.touch()
    assert last.wait(30) == 0
    broker.join("default", timeout=30_000)
    assert trace.started() == ["long", "long", "after"]


def test_delays_and_retries_wait_in_the_router_and_a_failure_is_a_dead_letter(
    broker, worker, trace
):
    client, measure = broker.client, broker.get_actor("measure")
    tomorrow = measure.message(1).encode()
    measure.send_with_options(args=(1,), delay=86_400_000)
    client.publish_many("dramatiq.default", [tomorrow] * 9_999, delay=86_400)
    client.publish("dramatiq.default", "not a message")
    broker.get_actor("fail").send(str(trace.log))
    steps = [measure.message("x" * 2_000_000), *(measure.message() for _ in range(398))]
    last = broker.get_actor("run_until").message_with_options(
        args=trace.quick("end"), pipe_ignore=True
    )
    dramatiq.pipeline([*steps, last], broker=broker).run()
    worker()
    until(lambda: client.groups()[0][2:6] == (0, 0, 10_000, 2), patience=60)
    assert sorted(trace.started()) == ["end", "failing", "failing"]
    reasons = [letter.reason for letter in client.list_dead_letters()]
    assert reasons == ["it is not a Dramatiq message", "KeyError: 'size'"]
    with pytest.raises(dramatiq.QueueJoinTimeout):
        broker.join("default", timeout=0)
    broker.flush_all()
    assert client.groups()[0][2:6] == (0, 0, 0, 0)


def two_steps(broker, trace):
    run = broker.get_actor("run_until")
    second = run.message_with_options(args=trace.quick("second"), pipe_ignore=True)
    dramatiq.pipeline([run.message(*trace.gated("first")), second], broker=broker).run()


def test_a_pipeline_goes_on_after_an_outage_longer_than_the_timeout(server, broker, worker, trace):
    two_steps(broker, trace)
    worker(BROKER_TIMEOUT="1")
    until(lambda: trace.started() == ["first"])
    server.stop()
    trace.gate.touch()
    time.sleep(3)
    server.start()
    broker.join("default", timeout=30_000)
    until(lambda: trace.started() == ["first", "second"])


def test_a_step_whose_next_finds_the_store_full_is_not_acked(embed, cleanup, trace):
    broker = dramatiq_broker(embed().port, timeout=1)
    cleanup.callback(broker.close)
    two_steps(broker, trace)
    consumer, client = broker.consume("default"), broker.client
    first = next(consumer)
    with pytest.raises(router.Busy):
        client.publish_many("dramatiq.default", itertools.repeat(bytes(60_000)), timeout=0)
    broker.emit_after("process_message", first, result="first")
    consumer.ack(first)
    assert (client.groups()[0].delayed, client.stats()["messages"]["acked"]) == (1, 0)
