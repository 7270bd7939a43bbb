"""Tests that run inside the project, under pytest-django and router.testing."""

import io
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.core import checks
from django.core.management import call_command
from django.db import InterfaceError, connection, transaction
from django.utils import timezone
from shop import models
from shop.tasks import count, fail, flaky, record

import router
from router import testing
from router.contrib.django import drain, using
from router.contrib.django.interface import exceptions, signals, tasks
from router.contrib.django.models import OutboxRow

pytestmark = pytest.mark.django_db(transaction=True)


def runs():
    return list(models.Run.objects.order_by("id").values_list("number", flat=True))


def refreshed(result):
    result.refresh()
    return result


@pytest.fixture
def outbox():
    (it := tasks.default_task_backend.app.outbox)._rests_until = 0
    yield it
    it._rests_until = 0


@pytest.fixture(params=["at once", "in a transaction"])
def enqueue(request):
    def call(task, *args, **kwargs):
        return task.enqueue(*args, **kwargs)

    return call if request.param == "at once" else transaction.atomic(call)


def test_a_result_has_its_call_its_times_and_its_value(enqueue):
    result = enqueue(record.using(priority=7, queue_name="mail"), 1, note="é")
    assert (result.status, result.attempts, len(result.id) < 64) == ("READY", 0, True)
    assert (refreshed(result).status, drain()) == ("READY", 1)
    found = record.get_result(result.id)
    assert (found.id, found.args, found.kwargs) == (result.id, [1], {"note": "é"})
    assert (found.task.priority, found.task.queue_name, found.task.func) == (7, "mail", record.func)
    assert (found.status, found.return_value, found.attempts) == ("SUCCESSFUL", [1, 1], 1)
    assert found.enqueued_at <= found.started_at == found.last_attempted_at <= found.finished_at
    assert models.client.stats()["messages"]["published"] == 1


def test_a_failure_has_its_class_and_its_traceback_and_is_not_retried(enqueue):
    result = enqueue(fail)
    with pytest.raises(connection.Database.DataError):
        drain()
    (error,) = refreshed(result).errors
    assert (result.status, result.attempts, drain(delayed=True)) == ("FAILED", 1, 0)
    assert error.exception_class is connection.Database.DataError
    assert "in fail" in error.traceback


def test_retries_the_context_and_the_signals(enqueue):
    heard = []

    def hear(signal, task_result, **_):
        heard.append((names[signal], task_result.id, task_result.status))

    names = {getattr(signals, f"task_{it}"): it for it in ("enqueued", "started", "finished")}
    for signal in names:
        signal.connect(hear)
    result = enqueue(flaky)
    for _ in range(3):
        with suppress(KeyError):
            drain(delayed=True)
    assert refreshed(result).return_value == [result.id, "RUNNING", 2, 3]
    assert [each.exception_class for each in result.errors] == [KeyError] * 2
    assert {id for _, id, _ in heard} == {result.id}
    assert [f"{name} {status}" for name, _, status in heard] == [
        "enqueued READY",
        *["started RUNNING", "finished READY"] * 2,
        *["started RUNNING", "finished SUCCESSFUL"],
    ]


def test_priorities_keep_their_order_and_a_deferred_task_waits(enqueue):
    enqueue(record.using(run_after=timezone.now() + timedelta(hours=1), priority=100), 999)
    for priority in (0, -100, 1, 100, -1, 10):
        enqueue(record.using(priority=priority), priority)
    assert (drain(), drain(delayed=True), runs()) == (6, 1, [100, 10, 1, 0, -1, -100, 999])


@pytest.mark.django_db
def test_a_task_sees_the_transaction_of_its_test_even_if_it_is_async():
    with transaction.atomic():
        record.enqueue(1)
    assert drain() == 1
    result = async_to_sync(count.aenqueue)()
    assert (drain(), async_to_sync(count.aget_result)(result.id).return_value) == (1, 1)


def test_using_gives_a_key_a_replacement_and_a_step(enqueue):
    for number in (1, 2):
        enqueue(using(record, key="once", batch="b").using(priority=1), number)
        enqueue(using(record, key="last", replace=True, batch="b"), 10 * number)
    step = enqueue(using(count.using(priority=100), after="b"))
    assert (drain(), runs(), refreshed(step).return_value) == (3, [1, 20], 2)


@pytest.mark.parametrize("id", ["", "no-id", "0" * 32, "a.b.c", "a.b", "x" * 999])
def test_an_unknown_result_does_not_exist(id):
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        record.get_result(id)


def test_a_bad_call_fails_before_anything_is_written(enqueue):
    for task, argument, error in (
        (record, object(), TypeError),
        (record, float("nan"), ValueError),
        (using(record, key="k" * 999), 1, ValueError),
    ):
        with pytest.raises(error):
            enqueue(task, argument)
    assert (OutboxRow.objects.count(), drain()) == (0, 0)


def test_a_task_goes_with_its_savepoint_and_only_after_the_commit(router_client):
    with transaction.atomic():
        with suppress(KeyError), transaction.atomic():
            lost = record.enqueue(0)
            raise KeyError
        kept = [record.enqueue(number) for number in range(1, 4)]
        assert refreshed(kept[0]).status == "READY"
        assert router_client.stats()["messages"]["published"] == 0
    assert (OutboxRow.objects.count(), drain(), runs()) == (0, 3, [1, 2, 3])
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        lost.refresh()


def test_a_request_succeeds_while_the_router_is_away_and_its_task_follows(client, outbox):
    with pytest.raises(ValueError, match="out of stock"):
        client.get("/3")
    testing._server.stop()
    try:
        ids = [client.get(f"/{number}").content.decode() for number in (4, 5)]
        assert [record.get_result(id).status for id in ids] == ["READY"] * 2
    finally:
        testing._server.start()
    assert (drain(), runs()) == (2, [4, 5])


def test_a_row_that_cannot_be_published_holds_up_only_its_own_transaction(outbox, caplog):
    def shown(*arguments):
        call_command("router_outbox", *arguments, stdout=(output := io.StringIO()))
        return output.getvalue()

    with transaction.atomic():
        _, bad, _ = record.enqueue(1), record.enqueue(2, "x" * 2**22), record.enqueue(3)
    transaction.atomic(record.enqueue)(4)
    assert (drain(), runs(), "cannot be published" in caplog.text) == (2, [1, 4], True)
    assert shown().startswith(f"2 in the outbox\n{bad.id!r} for django.default.shop.tasks.record: ")
    assert refreshed(bad).errors[0].exception_class is router.Refused
    assert (shown("--discard", bad.id), drain(), runs()) == ("1 in the outbox\n", 1, [1, 4, 3])


def test_several_relays_publish_each_row_once_and_in_order(outbox, router_client):
    def relay():
        with suppress(Exception):  # SQLite in memory refuses a second writer at once
            outbox.relay()
        connection.close()

    outbox._rests_until = float("inf")
    with transaction.atomic():
        for number in range(600):
            record.enqueue(number)
    relays = [threading.Thread(target=relay) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, relays))
    outbox.relay()
    jobs = router_client.peek("django.default.>", "django", 999)
    assert [job.payload.split(b"]")[0] for job in jobs] == [b'{"args":[%d' % n for n in range(600)]
    assert OutboxRow.objects.count() == 0


@pytest.mark.parametrize(
    ("changes", "id"),
    [
        ({}, None),
        ({"OPTIONS": {"retrys": 1}}, "E002"),
        ({"OPTIONS": {"databases": ["other"]}}, "E003"),
        ({"QUEUES": ["default", "a.b"]}, "E004"),
        ({"OPTIONS": {"queues": {"other": {}}}}, "E005"),
        ({"OPTIONS": {"queues": {"mail": {"keep": 5}}}}, "E006"),
        ({"OPTIONS": {"queues": {"mail": {"keep": "1d"}}}}, "E006"),
        ({"OPTIONS": {"tasks": {"shop.tasks.record": {"retry": 1}}}}, "E007"),
        ({"OPTIONS": {"tasks": {"shop.tasks.no_task": {}}}}, "E007"),
        ({"OPTIONS": {"tasks": {"shop.tasks.missing": {}}}}, "E007"),
    ],
)
def test_the_system_checks(settings, changes, id):
    settings.TASKS = {"default": settings.TASKS["default"] | changes}
    assert [each.id for each in checks.run_checks()] == [f"slot_router.{id}"] * bool(id)


def test_another_backend_has_queues_and_options_of_its_own(settings, router_client):
    other = settings.TASKS["default"] | {
        "OPTIONS": {"tasks": {"shop.tasks.record": {"expires": 60}}}
    }
    settings.TASKS = settings.TASKS | {"other": other}
    job = router_client.job(record.using(backend="other").enqueue(1).id)
    assert (job.group, round(job.expires_at - job.published_at, -1)) == ("django-other", 60)


def test_the_migration_is_that_of_the_model():
    call_command("makemigrations", "slot_router", "--check", "--dry-run")


def test_a_relay_outlasts_a_connection_that_its_driver_has_closed(outbox, monkeypatch):
    def relay():
        if tries.pop(0):
            raise InterfaceError("connection already closed")
        has_gone_on.set()

    tries, has_gone_on = [True] + [False] * 99, threading.Event()
    monkeypatch.setattr(outbox, "relay", relay)
    with outbox.relaying():
        assert has_gone_on.wait(30)
