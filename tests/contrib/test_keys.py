"""Keys, partitions and limits through both frameworks, with real workers."""

import celery
import dramatiq
import pytest
from celery.exceptions import TaskRevokedError
from dramatiq.middleware import GroupCallbacks
from dramatiq.rate_limits.backends import StubBackend as Limits
from dramatiq.results import ResultFailure, Results
from dramatiq.results.backends import StubBackend

from router.contrib.celery import cancel, find
from router.contrib.keys import Naming
from tests.contrib.conftest import group
from tests.contrib.tasks import HOOKS, LIMITED, celery_app, dramatiq_broker
from tests.contrib.test_dramatiq import WORKER
from tests.support.processes import ROOT, until


def of(partition, trace):
    return [name for name in trace.started() if name.startswith(partition)]


def test_a_celery_task_is_found_replaced_and_cancelled_with_no_worker(
    server, app, celery_worker, trace
):
    run = app.tasks["run_until"]
    first = run.apply_async(trace.quick("first"), key="order 17")
    moved = run.apply_async(trace.quick("moved"), key="reminder", countdown=3_600)
    doomed = (run.si(*trace.quick("doomed")).set(key="doomed") | run.si(*trace.quick("next")))()
    plain = run.delay(*trace.quick("plain"))
    server.restart()
    duplicate = run.apply_async(trace.quick("duplicate"), key="order 17")
    again = run.apply_async(trace.quick("first"), key="order 17", task_id=first.id)
    in_group = celery.group(run.s(*trace.quick("duplicate")).set(key="order 17") for _ in "ab")()
    later = run.apply_async(trace.quick("later"), key="reminder", replace=True)
    assert (duplicate.state, again.state) == ("REVOKED", "PENDING")
    assert (find(app, "order 17").headers, find(app, "other")) == ({"task_id": first.id}, None)
    assert (cancel(app, "doomed"), cancel(app, "other")) == (True, False)
    for result, why in (
        (duplicate, "dupl"),
        (in_group, "dupl"),
        (moved, "replaced"),
        (doomed, "canc"),
    ):
        with pytest.raises(TaskRevokedError, match=why):
            result.get(30)

    celery_worker("threads", 1)
    assert [each.get(30) for each in (first, plain, later)] == ["first", "plain", "later"]
    until(lambda: find(app, "reminder").state == "done")
    assert (
        run.apply_async(trace.quick("first"), key="order 17", task_id=first.id).state != "REVOKED"
    )
    assert (trace.started(), cancel(app, "order 17")) == (["first", "plain", "later"], False)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_celery_retry_keeps_its_key_and_its_place_through_a_crash(
    server, app, celery_worker, trace, connect, pool
):
    stumble, run = app.tasks["stumble"], app.tasks["run_until"]
    head = stumble.apply_async(trace.gated("a1"), key="k", partition="a")
    id = find(app, "k").id
    rest = [
        stumble.apply_async(trace.quick(name), partition=name[0]) for name in ("a2", "b1", "b2")
    ]
    celery_worker(pool, 4)
    until(lambda: "a1" in trace.started() and "b1" in trace.started())
    server.stop()
    trace.gate.touch()
    server.start()
    assert [result.get(30) for result in (head, *rest)] == ["a1", "a2", "b1", "b2"]
    assert (of("a", trace), of("b", trace)) == (["a1", "a1", "a2", "a2"], ["b1", "b1", "b2", "b2"])
    assert (find(app, "k").id, find(app, "k").state) == (id, "done")

    steps = (run.si(*trace.quick(f"c{n}")).set(key="chain") for n in range(3))
    assert celery.chain(*steps)().get(30) == "c2"
    assert stumble.apply_async(trace.quick("d"), key="d").get(30) == "d"
    groups = connect(server).groups()
    assert {each.keep for each in groups if each.expires} == {0}
    assert not any(each.dead for each in groups)


def test_a_celery_queue_has_one_limit_over_all_its_bindings(
    server, app, celery_worker, trace, connect
):
    app.conf.task_queues = [LIMITED]
    client, run = connect(server), app.tasks["run_until"]
    routes = [
        {"exchange": HOOKS, "routing_key": key, "declare": [LIMITED]} for key in ("a.x", "b.y.z")
    ]
    results = [
        run.apply_async(trace.gated(f"t{n}"), **route)
        for n, route in enumerate([*routes, {"queue": "limited"}] * 2)
    ]
    celery_worker("threads", 6, LIMITED="1")
    until(lambda: len(trace.started()) == 2)
    server.restart()
    until(lambda: group(client, "celery.queue.limited").in_flight == 2)
    assert app.tasks["measure"].apply_async((1,), queue="celery").get(30) == 2
    own = group(client, "celery.queue.limited")
    assert (own.held_back, own.rate, own.keep, len(trace.started())) == (4, 100, 60, 2)
    trace.gate.touch()
    assert [result.get(30) for result in results] == [f"t{n}" for n in range(6)]

    app.tasks["early"].apply_async(trace.quick("early"), **routes[0])
    (letter,) = until(lambda: list(client.list_dead_letters()))
    assert letter.reason.endswith("set task_acks_late = True")
    with pytest.raises(ValueError, match=r"early has a partition.*task_acks_late"):
        app.tasks["early"].apply_async(trace.quick("early"), partition="p")
    assert "early" not in trace.started()


def test_a_celery_worker_that_acks_early_refuses_a_queue_with_a_limit(server, spawn, tmp_path):
    (tmp_path / "early.py").write_text(
        "import celery, kombu, router.contrib.celery\n"
        f"app = celery.Celery(broker='slotrouter://127.0.0.1:{server.port}')\n"
        "app.conf.task_queues = [kombu.Queue('q', queue_arguments={'concurrency': 1})]\n"
        "@app.task\ndef task(): pass\n"
    )
    command = "celery", "-A", "early", "worker", "-P", "solo", "--without-mingle"
    code, _, errors = spawn(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}).finish()
    assert (code, "set task_acks_late = True" in errors) == (1, True)


def test_a_key_for_a_whole_group_or_chord_is_refused_before_anything_is_sent(
    server, cleanup, connect
):
    app = cleanup.enter_context(celery_app(f"slotrouter://127.0.0.1:{server.port}"))
    app.conf.result_backend = "cache+memory://"  # rpc:// has no chords
    cleanup.callback(app.pool.force_close_all)
    client, one = connect(server), app.tasks["measure"].s

    def many():
        return celery.group([one(1), one(2)], app=app)

    for send in (
        lambda: many().apply_async(key="k"),
        lambda: many().set(key="k").delay(),
        lambda: celery.chord(many(), one(), app=app).apply_async(key="k"),
        lambda: (many() | one() | one()).apply_async(key="k"),
        lambda: (one(1) | many().set(key="k")).delay(),
        lambda: one(1).apply_async(link=many().set(key="k")),
        lambda: celery.group([one(1), (many() | one()).set(key="k")], app=app).delay(),
        lambda: app.tasks["measure"].chunks([(1,), (2,)], 1).apply_async(key="k"),
    ):
        with pytest.raises(ValueError, match="would have the key 'k', so only one would run"):
            send()
    assert sum(each.waiting + each.delayed for each in client.groups()) == 0

    celery.group([one(n).set(key=f"k{n}") for n in range(2)], app=app).apply_async(partition="p")
    assert [find(app, f"k{n}").partition for n in range(2)] == ["p", "p"]


def test_dramatiq_refuses_a_key_that_could_keep_a_groups_callback_waiting(server, cleanup):
    cleanup.callback((broker := dramatiq_broker(server.port)).close)
    broker.add_middleware(GroupCallbacks(Limits()))
    measure = broker.get_actor("measure")
    plain, keyed = measure.message(1), measure.message_with_options(args=(1,), key="k")
    for steps in [keyed], [keyed, plain], [plain, keyed]:
        many = dramatiq.group([dramatiq.pipeline(steps, broker=broker)], broker=broker)
        many.add_completion_callback(plain)
        with pytest.raises(ValueError, match="would wait for ever for a duplicate"):
            many.run()
    assert broker.client.groups() == []


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_a_replacement_keeps_its_tasks_key_and_its_place(app, celery_worker, trace, pool):
    become, run = app.tasks["become"], app.tasks["run_until"]

    def step(name):
        return run.si(*trace.quick(name))

    nested = become.si(step("a3") | step("a4"), trace.quick("a2"))
    become.apply_async((nested, trace.quick("a1")), key="k", partition="a")
    id = find(app, "k").id
    spread = become.apply_async((celery.group(step("no"), step("no")),), partition="a")
    last = run.apply_async(trace.quick("a5"), partition="a")
    celery_worker(pool, 2)
    assert last.get(30) == "a5"
    assert trace.started() == ["a1", "a2", "a3", "a4", "a5"]
    assert (find(app, "k").id, find(app, "k").state) == (id, "done")
    with pytest.raises(ValueError, match="group cannot keep one task's place in the partition 'a'"):
        spread.get(30)


def test_dramatiq(server, work, trace, cleanup):
    cleanup.callback((broker := dramatiq_broker(server.port, limited=True)).close)
    broker.add_middleware(Results(backend=(backend := StubBackend())))
    stumble, run, limited = map(broker.get_actor, ("stumble", "run_until", "limited"))
    stumble.send_with_options(args=trace.gated("a1"), key="k", partition="a")
    for name in ("a2", "b1", "b2"):
        stumble.send_with_options(args=trace.quick(name), partition=name[0])
    for name in "12":
        broker.get_actor("come_again").send_with_options(args=(str(trace.log), name), partition="n")
    moved = run.send_with_options(args=trace.quick("moved"), key="r", delay=3_600_000)
    run.send_with_options(args=trace.quick("r"), key="r", replace=True)
    doomed = run.send_with_options(args=trace.quick("doomed"), key="doomed")
    steps = [
        run.message_with_options(args=trace.quick(f"c{n}"), key="c", pipe_ignore=True) for n in "12"
    ]
    dramatiq.pipeline(steps, broker=broker).run()
    twice = dramatiq.pipeline(
        [run.message_with_options(key="k"), run.message()], broker=broker
    ).run()
    for name in ("l1", "l2"):
        limited.send(*trace.gated(name))
    assert (broker.cancel("doomed"), broker.find("doomed").state) == (True, "cancelled")
    for message, why in (
        (moved, "replaced"),
        (doomed, "cancelled"),
        (twice.messages[1], "duplicate"),
    ):
        with pytest.raises(ResultFailure, match=why):
            message.get_result(backend=backend)

    id = broker.find("k").id
    work(*WORKER[:-1], "6", DRAMATIQ_ON=str(server.port), LIMITED="1")
    until(lambda: {"a1", "b2", "l1", "c2"} <= set(trace.started()))
    assert (of("a", trace), of("l", trace)) == (["a1"], ["l1"])
    server.stop()
    trace.gate.touch()
    server.start()
    for queue in ("default", "limited"):
        broker.join(queue, timeout=30_000)
    assert (of("a", trace), of("b", trace)) == (["a1", "a1", "a2", "a2"], ["b1", "b1", "b2", "b2"])
    assert sorted(name for name in trace.started() if name[0] > "b") == [
        "c1",
        "c2",
        "l1",
        "l2",
        "r",
    ]
    assert [name for name in trace.started() if name.isdigit()] == ["1", "1", "2", "2"]
    assert (broker.find("k").id, broker.find("k").state) == (id, "done")


def test_each_task_that_is_replaced_is_dropped_once_though_many_send_at_once(
    server, connect, background
):
    def send(client, name):
        named = Naming.read(name, {"key": "k", "replace": True})
        assert named.publish(client, "q", name.encode(), lambda it, _: dropped.append(it.decode()))

    client, names, dropped = connect(server), [str(n) for n in range(12)], []
    client.declare_group("q", "g")
    for sending in [background(send, client, name) for name in names]:
        sending.result(30)
    waiting = [job.payload.decode() for job in client.peek("q", "g")]
    assert (len(waiting), sorted(dropped + waiting)) == (1, sorted(names))
