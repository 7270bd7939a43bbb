"""Celery, with real worker processes."""

import time
from datetime import UTC, datetime, timedelta

import celery
import kombu
import pytest
from kombu.exceptions import ChannelError

from tests.contrib.tasks import celery_app
from tests.support import certificates
from tests.support.processes import ROOT, free_port, python, until


@pytest.fixture
def app(server):
    with celery_app(f"slotrouter://127.0.0.1:{server.port}") as app:
        yield app
        if app.backend.result_consumer._connection:
            app.backend.result_consumer.stop()
        app.pool.force_close_all()


@pytest.fixture
def worker(work, server):
    def start(pool="prefork", concurrency=2, **env):
        command = "celery", "-A", "tests.contrib.tasks", "worker", "-P", pool, "-c", concurrency
        return work(*command, "-n", "w@test", CELERY_ON=f"127.0.0.1:{server.port}", **env)

    return start


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_running_task_runs_once_through_a_crash_of_the_router_and_a_warm_shutdown(
    server, app, worker, trace, connect, pool
):
    long = app.tasks["run_until"].delay(*trace.gated("long"))
    process = worker(pool)
    until(lambda: trace.started() == ["long"])
    server.restart()
    results = [app.tasks["measure"].delay(n) for n in range(30)]
    assert [result.get(30) for result in results] == list(range(1, 31))
    process.terminate()
    trace.gate.touch()
    assert (long.get(30), process.wait(30), trace.started()) == ("long", 0, ["long"])
    assert [g[2:6] for g in connect(server).groups() if g.group == "celery"] == [(0, 0, 0, 0)] * 2


def test_a_task_outlasts_its_worker_and_the_workers_own_queues_do_not(
    server, app, worker, trace, connect
):
    client, result = connect(server), app.tasks["run_until"].delay(*trace.gated("long"))
    first = worker()
    until(lambda: trace.started() == ["long"])
    assert any("pidbox" in group.group for group in client.groups())
    first.kill_all()
    until(lambda: not any("pidbox" in group.group for group in client.groups()))
    trace.gate.touch()
    worker()
    assert (result.get(30), trace.started()) == ("long", ["long"] * 2)


def test_schedules_priorities_control_events_and_large_work(server, app, worker, trace, connect):
    client, run, measure = connect(server), app.tasks["run_until"], app.tasks["measure"]
    measure.apply_async((1,), countdown=86_400)
    (tomorrow,) = client.peek("celery.queue.celery", "celery")
    client.publish_many(tomorrow.queue, [tomorrow.payload] * 9_999, delay=86_400)
    run.delay(*trace.quick("low"))
    run.apply_async(trace.quick("high"), priority=5)
    expired = run.apply_async(trace.quick("expired"), expires=0.01)
    worker("threads", 1)
    with pytest.raises(celery.exceptions.TaskRevokedError):
        expired.get(30)
    assert until(lambda: len(trace.started()) == 2) and trace.started() == ["high", "low"]

    assert app.control.inspect(timeout=30, limit=1).scheduled() == {"w@test": []}
    revoked = run.signature(trace.quick("revoked"))
    assert app.control.revoke(revoked.freeze().id, reply=True, limit=1, timeout=30)
    with pytest.raises(celery.exceptions.TaskRevokedError):
        revoked.delay().get(30)

    events = []
    with app.connection() as connection:
        receiver = app.events.Receiver(connection, {"task-succeeded": events.append})
        receiver.on_consume_ready = lambda *_, **__: measure.delay("x" * 2_000_000)
        receiver.on_iteration = lambda: setattr(receiver, "should_stop", bool(events))
        receiver.capture(timeout=30)
    assert [event["result"] for event in events] == ["2000000"]

    assert celery.chain(measure.s(0), *(measure.s() for _ in range(399))).delay().get(60) == 400
    assert app.control.purge() == 10_000


def test_topic_keys_match_as_in_amqp_and_overlapping_ones_are_refused(embed):
    keys, topic = ["a", "a.b", "a.b.z", "a.z", "b.z", ""], kombu.Exchange("t", "topic")
    expected = {
        "#": keys,
        "a.#": ["a", "a.b", "a.b.z", "a.z"],
        "a.#.z": ["a.b.z", "a.z"],
        "*.z": ["a.z", "b.z"],
    }
    with kombu.Connection(f"slotrouter://:a%20b@{embed(token='a b').addr}/shop") as connection:
        queues = {key: kombu.Queue(f"é {key}", topic, key)(connection) for key in expected}
        for key in keys:
            connection.Producer().publish([key], key, exchange=topic, declare=list(queues.values()))
        for key, queue in queues.items():
            assert [m.payload[0] for m in iter(lambda q=queue: q.get(True), None)] == expected[key]
        with pytest.raises(ChannelError, match="overlaps"):
            queues["*.z"].bind_to(topic, "a.*")


def test_a_worker_with_several_queues_takes_from_each_in_turn(server, app, work, trace):
    for n in range(20):
        for queue in "ab":
            app.tasks["run_until"].apply_async(trace.quick(f"{queue}{n}"), queue=queue)
    command = "celery", "-A", "tests.contrib.tasks", "worker", "-c", 1, "-Q", "a,b"
    work(*command, "--prefetch-multiplier", 1, CELERY_ON=f"127.0.0.1:{server.port}")
    until(lambda: len(trace.started()) == 40)
    assert {name[0] for name in trace.started()[:6]} == {"a", "b"}
    assert [name for name in trace.started() if name[0] == "a"] == [f"a{n}" for n in range(20)]


def test_tls_and_a_second_url(embed, tmp_path):
    files = certificates.make(tmp_path)
    port = embed(tls_cert=files.cert, tls_key=files.key).port
    urls = f"slotrouters://localhost:{free_port()};slotrouters://localhost:{port}"
    with kombu.Connection(urls, transport_options={"tls_ca": files.ca}) as connection:
        connection.ensure_connection(interval_start=0, max_retries=2)
        with connection.SimpleQueue("q") as queue:
            queue.put("hello")
            assert queue.get(timeout=30).payload == "hello"


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("slotrouter", {"ssl": True}),
        ("slotrouter", {"transport_options": {"tls_ca": "ca.pem"}}),
        ("slotrouters", {"ssl": {"ca_certs": "ca.pem"}}),
    ],
)
def test_a_tls_setting_is_never_ignored(embed, scheme, options):
    with pytest.raises(ValueError, match="write slotrouters://"):
        kombu.Connection(f"{scheme}://{embed().addr}", **options).connect()


def test_a_chain_goes_on_after_an_outage_longer_than_the_timeout(server, app, worker, trace):
    run = app.tasks["run_until"]
    (run.si(*trace.gated("first")) | run.si(*trace.quick("second"))).delay()
    worker(concurrency=1, BROKER_TIMEOUT="1")
    until(lambda: trace.started() == ["first"])
    server.stop()
    trace.gate.touch()
    time.sleep(6)  # past kombu's own retries
    server.start()
    until(lambda: "second" in trace.started())
    assert trace.started() == ["first", "second"]


def test_the_solo_pool_acks_each_task_before_it_starts_many_more(
    server, app, worker, trace, connect
):
    run, client = app.tasks["run_until"], connect(server)
    gates = [trace.gate.with_name(name) for name in "ab"]
    for gate in gates:
        run.delay(str(trace.log), gate.name, str(gate))
    worker("solo", 4)
    until(lambda: trace.started() == ["a"])
    time.sleep(0.05)  # so that it counts as a long one
    gates[0].touch()
    until(lambda: trace.started() == ["a", "b"])
    until(lambda: sum(g.in_flight for g in client.groups() if g.group == "celery") == 1)


def test_an_eta_without_a_zone_is_utc_wherever_the_publisher_is(server, spawn, connect):
    eta = (datetime.now(UTC) + timedelta(hours=1)).replace(tzinfo=None)
    source = (
        f"import datetime; from tests.contrib.tasks import app; app.send_task('t', eta={eta!r})"
    )
    env = {"CELERY_ON": f"127.0.0.1:{server.port}", "TZ": "EST5"}
    assert spawn(python(source), env=env, cwd=ROOT).finish()[0] == 0
    (task,) = connect(server).peek("celery.queue.celery", "celery")
    assert task.due_at == pytest.approx(eta.replace(tzinfo=UTC).timestamp(), abs=60)


def test_long_names_and_filters_of_two_connections_stay_apart(embed):
    url, topic = f"slotrouter://{embed().addr}", kombu.Exchange("t", "topic")
    with kombu.Connection(url) as one, kombu.Connection(url) as two:
        errors = kombu.Queue("я" * 100, topic, "#.error")(one)
        warnings = kombu.Queue("я" * 100, topic, "#.warn")(two)
        errors.declare(), warnings.declare()
        one.Producer().publish("low", "db.warn", exchange=topic)
        assert (errors.get(True), warnings.get(True).payload) == (None, "low")


def test_a_reply_queue_waits_for_a_consumer_on_a_later_connection(embed, connect):
    server, replies = embed(), kombu.Queue("replies", auto_delete=True, expires=3_600)
    client, url = connect(server), f"slotrouter://{server.addr}"
    with kombu.Connection(url) as connection:
        replies(connection).declare()
        assert [group.expires for group in client.groups()] == [10]
    assert [group.expires for group in client.groups()] == [3_600]
    with kombu.Connection(url) as connection, kombu.Consumer(connection, replies):
        pass
    assert [group.expires for group in client.groups()] == [10]
