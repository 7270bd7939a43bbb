"""Celery, with real worker processes."""

import signal
import socket
import time
from datetime import UTC, datetime, timedelta

import celery
import kombu
import pytest
from celery.contrib.migrate import migrate_tasks
from kombu.exceptions import ChannelError, OperationalError

from tests.contrib.conftest import group
from tests.support import certificates
from tests.support.processes import ROOT, free_port, python, until


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_running_task_runs_once_through_a_crash_of_the_router_and_a_warm_shutdown(
    server, app, celery_worker, trace, connect, pool
):
    long = app.tasks["run_until"].delay(*trace.gated("long"))
    process = celery_worker(pool)
    until(lambda: trace.started() == ["long"])
    server.restart()
    results = [app.tasks["measure"].delay(n) for n in range(30)]
    assert [result.get(30) for result in results] == list(range(1, 31))
    process.terminate()
    trace.gate.touch()
    assert (long.get(30), process.wait(30), trace.started()) == ("long", 0, ["long"])
    assert [g[2:6] for g in connect(server).groups() if g.group == "celery"] == [(0, 0, 0, 0)] * 2


def test_a_task_outlasts_its_worker_and_the_workers_own_queues_do_not(
    server, app, celery_worker, trace, connect
):
    client, result = connect(server), app.tasks["run_until"].delay(*trace.gated("long"))
    first = celery_worker()
    until(lambda: trace.started() == ["long"])
    assert any("pidbox" in group.group for group in client.groups())
    first.kill_all()
    until(lambda: not any("pidbox" in group.group for group in client.groups()))
    trace.gate.touch()
    celery_worker()
    assert (result.get(30), trace.started()) == ("long", ["long"] * 2)


def test_schedules_priorities_control_events_and_large_work(
    server, app, celery_worker, trace, connect
):
    client, run, measure = connect(server), app.tasks["run_until"], app.tasks["measure"]
    measure.apply_async((1,), countdown=86_400)
    (tomorrow,) = client.peek("celery.queue.celery", "celery")
    client.publish_many(tomorrow.queue, [tomorrow.payload] * 9_999, delay=86_400)
    run.delay(*trace.quick("low"))
    run.apply_async(trace.quick("high"), priority=5)
    expired = run.apply_async(trace.quick("expired"), expires=0.01)
    celery_worker("threads", 1)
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

    assert celery.chain(measure.s(0), *(measure.s() for _ in range(49))).delay().get(60) == 50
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
    work(
        *command,
        "--prefetch-multiplier",
        1,
        "--without-mingle",
        CELERY_ON=f"127.0.0.1:{server.port}",
    )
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


def test_a_chain_goes_on_after_an_outage_longer_than_the_timeout(server, app, celery_worker, trace):
    run = app.tasks["run_until"]
    (run.si(*trace.gated("first")) | run.si(*trace.quick("second"))).delay()
    celery_worker(concurrency=1, BROKER_TIMEOUT="1")
    until(lambda: trace.started() == ["first"])
    server.stop()
    trace.gate.touch()
    time.sleep(6)  # past kombu's own retries
    server.start()
    until(lambda: "second" in trace.started())
    assert trace.started() == ["first", "second"]


def test_the_solo_pool_acks_each_task_before_it_starts_many_more(
    server, app, celery_worker, trace, connect
):
    run, client = app.tasks["run_until"], connect(server)
    gates = [trace.gate.with_name(name) for name in "ab"]
    for gate in gates:
        run.delay(str(trace.log), gate.name, str(gate))
    celery_worker("solo", 4)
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


def test_a_time_to_live_counts_from_when_a_task_falls_due(app):
    brief = kombu.Queue("brief", message_ttl=3)
    app.send_task("at once", queue=brief)
    app.send_task("later", queue=brief, countdown=3.1)
    with app.connection() as connection:
        (queue := brief(connection)).declare()
        time.sleep(3.1)  # for the first to expire
        assert until(lambda: queue.get(no_ack=True)).headers["task"] == "later"
        assert queue.get() is None


def test_a_task_that_comes_back_is_redelivered_and_one_that_kills_its_child_dies(
    server, app, celery_worker, trace, connect
):
    client, tell = connect(server), app.tasks["tell_delivery"]
    client.declare_group("celery.queue.celery", "celery", retries=1)
    process = celery_worker("prefork", 1)
    app.tasks["kill_child"].delay(str(trace.log))
    (letter,) = until(lambda: list(client.list_dead_letters()))
    assert (b"kill_child" in letter.payload, letter.attempt) == (True, 2)
    assert trace.started() == ["killer:False", "killer:True"]

    tell.delay(*trace.gated("running")), tell.delay(*trace.gated("fetched"))
    until(lambda: len(trace.started()) == 3 and group(client, "celery.queue.celery").in_flight == 2)
    process.send_signal(signal.SIGQUIT)
    process.wait(30)
    trace.gate.touch()
    celery_worker("solo")
    until(lambda: len(trace.started()) == 5)
    assert sorted(trace.started()[2:]) == ["fetched:False", "running:False", "running:True"]


# Before 5.5, Celery ends no task of the gevent pool, and its loop goes on waiting for that.
@pytest.mark.parametrize("pool", ["prefork", "gevent"][: 1 + (celery.VERSION[:2] >= (5, 5))])
def test_a_cold_shutdown_ends_the_worker_wherever_its_signal_comes(
    server, app, celery_worker, trace, connect, tmp_path, pool
):
    client = connect(server)
    app.tasks["run_until"].apply_async(trace.gated("long"), key="k")
    process = celery_worker(pool, 1, QUIT_INSIDE="1")
    until(lambda: trace.started() == ["long"])
    app.control.ping(timeout=30, limit=1)  # so it has heard that the task has started
    if pool == "prefork":
        (tmp_path / "quit").touch()
    app.tasks["measure"].delay(1)
    if pool == "gevent":  # its loop now waits for the pool, so the signal comes to the hub
        until(lambda: group(client, "celery.queue.celery").in_flight == 2)
        process.send_signal(signal.SIGQUIT)
    process.wait(30)
    assert "Unrecoverable" not in (tmp_path / "worker.log").read_text()
    job = client.job(queue="celery.queue.celery", key="k")
    assert (job.state, job.attempt) == ("waiting", 2)


def test_reading_a_tasks_state_again_and_again_costs_it_nothing(server, app, connect):
    replies = kombu.Queue("replies", auto_delete=True)
    with app.connection() as connection:
        connection.Producer().publish("STARTED", "replies", declare=[replies])
        for _ in range(8):
            until(replies(connection).get).requeue()
    assert list(connect(server).list_dead_letters()) == []


def test_a_new_worker_learns_what_is_revoked(server, app, celery_worker, trace, connect):
    client, old = connect(server), celery_worker("solo", name="old")
    assert app.tasks["measure"].delay(1).get(30) == 2
    client.pause("celery.queue.celery", "celery")
    result = app.tasks["run_until"].apply_async(trace.quick("revoked"), countdown=1)
    assert app.control.revoke(result.id, reply=True, limit=1, timeout=30)
    celery_worker("solo", name="new", mingle=True)
    until(lambda: group(client, "celery.queue.celery").members == 2)
    old.terminate()
    old.wait(30)
    client.resume("celery.queue.celery", "celery")
    with pytest.raises(celery.exceptions.TaskRevokedError):
        result.get(30)
    assert trace.started() == []


@pytest.mark.parametrize("kind", ["direct", "topic"])
def test_tasks_under_an_earlier_routing_key_still_run(embed, connect, kind):
    server, exchange, got = embed(), kombu.Exchange("x", kind), []
    old, new = (kombu.Queue("q", exchange, key) for key in ("old", "new"))
    with kombu.Connection(f"slotrouter://{server.addr}") as connection:
        connection.Producer().publish("waited", "old", exchange=exchange, declare=[old])
    with (
        kombu.Connection(f"slotrouter://{server.addr}") as connection,
        kombu.Consumer(connection, new, no_ack=True, on_message=lambda m: got.append(m.payload)),
    ):
        connection.drain_events(timeout=30)
        connect(server).delete_group("celery.exchange.x.old.$", "q")
        connection.Producer().publish("after", "new", exchange=exchange)
        connection.drain_events(timeout=30)
    assert got == ["waited", "after"]


def test_an_earlier_key_that_overlaps_the_new_one_brings_no_second_copy(embed, caplog):
    url, topic = f"slotrouter://{embed().addr}", kombu.Exchange("t", "topic")
    with kombu.Connection(url) as one, kombu.Connection(url) as two:
        kombu.Queue("q", topic, "a.*")(one).declare()
        (wider := kombu.Queue("q", topic, "a.#")(two)).declare()
        one.Producer().publish("once", "a.b", exchange=topic)
        assert (wider.get(True).payload, wider.get(True)) == ("once", None)
    assert "leaves its group q on celery.exchange.t.a.*.$ unread" in caplog.text


@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_busy_worker_leaves_its_other_queue_to_an_idle_one(
    server, app, celery_worker, trace, connect, pool
):
    client, run = connect(server), app.tasks["run_until"]
    run.apply_async(trace.gated("long"), queue="a")
    celery_worker(pool, 1, "-Q", "a,b", "--prefetch-multiplier", 1)
    until(lambda: trace.started() == ["long"])
    for name in ("b1", "b2", "b3"):
        run.apply_async(trace.quick(name), queue="b")
    until(lambda: group(client, "celery.queue.b").waiting == 3)
    with client.subscribe("celery.queue.b", group="b") as idle:
        job = idle.receive(30)
        assert (b"b1" in job.payload, job.attempt) == (True, 1)
    trace.gate.touch()
    until(lambda: len(trace.started()) == 4)
    assert trace.started() == ["long", "b1", "b2", "b3"]


def test_a_publisher_waits_only_as_long_as_it_is_told_to(server, app, cleanup, background):
    def send(connection, **options):
        app.send_task("t", connection=connection, **options)

    def seconds_to_fail(connection, **options):
        began = time.monotonic()
        with pytest.raises(OperationalError):
            send(connection, **options)
        return time.monotonic() - began

    app.conf.broker_connection_timeout = 0.3
    connections = [cleanup.enter_context(app.connection()) for _ in range(3)]
    for connection in connections:
        send(connection)
    server.stop()
    assert 0.3 <= seconds_to_fail(connections[0], retry=False) < 5
    # Another thread has a reply queue of its own to declare.
    assert background(seconds_to_fail, connections[0], retry=False).result(30) < 5

    pauses, errors = {"interval_start": 0.1, "interval_step": 0, "interval_max": 0.1}, []
    policy = {"max_retries": 2, "errback": lambda error, _: errors.append(error), **pauses}
    assert (seconds_to_fail(connections[1], retry_policy=policy) < 10, len(errors)) == (True, 3)
    send(connections[2], retry_policy={"errback": lambda *_: server.start(), **pauses})


def test_closing_after_a_failed_publish_does_not_wait_again(server, app):
    app.conf.broker_connection_timeout = 1.5
    with app.connection() as connection:
        app.send_task("t", connection=connection)
        server.stop()
        with pytest.raises(OperationalError):
            app.send_task("t", connection=connection, retry=False)
        failed_at = time.monotonic()
    assert time.monotonic() - failed_at < 1.5


def test_a_silent_address_takes_no_longer_than_the_connection_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url, began = f"slotrouter://127.0.0.1:{silent.getsockname()[1]}", time.monotonic()
        with pytest.raises(OperationalError):
            kombu.Connection(url, connect_timeout=0.3).Producer().publish("lost", "q")
    assert time.monotonic() - began < 4


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"max_length": 5}, "x-max-length"),
        ({"max_length_bytes": 5}, "x-max-length-bytes"),
        ({"queue_arguments": {"x-dead-letter-exchange": "dead"}}, "x-dead-letter-exchange"),
        ({"consumer_arguments": {"x-priority": 5}}, "x-priority"),
        ({"exchange": kombu.Exchange("x", arguments={"alternate-exchange": "y"})}, "alternate-"),
    ],
)
def test_an_argument_is_refused_unless_it_is_obeyed(embed, options, name):
    with (
        kombu.Connection(f"slotrouter://{embed().addr}") as connection,
        pytest.raises(ChannelError, match=f"cannot obey {name}"),
    ):
        kombu.Consumer(connection, kombu.Queue("q", max_priority=9, **options)).consume()


def test_a_queue_never_expires_before_its_time(embed, connect):
    with kombu.Connection(f"slotrouter://{(server := embed()).addr}") as connection:
        for name, days in ("a", 1), ("b", 7):
            kombu.Queue(name, expires=days * 86_400)(connection).declare()
    assert [group.expires for group in connect(server).groups()] == [86_400, None]


def test_celery_migrate_copies_tasks(server, app, connect):
    with app.connection("memory://") as old, app.connection() as new:
        app.send_task("moved", connection=old, ignore_result=True)
        migrate_tasks(old, new, app=app, queues=["celery"], timeout=0.1)
    assert sum(g.waiting for g in connect(server).groups() if g.group == "celery") == 1


def test_a_keyword_that_is_no_amqp_property_need_not_be_json(embed):
    with kombu.Connection(f"slotrouter://{embed().addr}") as connection:
        queue = kombu.Queue("q")(connection)
        connection.Producer().publish(1, "q", declare=[queue], reply_to="me", signal=object())
        assert queue.get().properties["reply_to"] == "me"
