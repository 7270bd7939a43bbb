"""A worker that is busy is at work, whatever its windows are."""

import time

import pytest

from router.core.queues.groups.group import TAKER_SECONDS
from tests.contrib.conftest import group
from tests.support.processes import until


@pytest.mark.parametrize(("pool", "policy"), [("solo", {}), ("threads", {"rate": 100})])
def test_a_worker_that_has_acked_its_long_task_and_wants_no_other_is_no_trouble(
    server, app, celery_worker, trace, connect, pool, policy
):
    client = connect(server)
    client.declare_group("celery.queue.celery", "celery", **policy)
    for _ in range(3):
        app.tasks["clock"].delay(str(trace.log), str(trace.gate))
    celery_worker(pool, 1, ACKS="early")
    until(trace.started)

    def row():
        rows = client.stats()["subscriptions"]["rows"]
        return next(row for row in rows if row["pattern"] == "celery.queue.celery")

    until(lambda: not row()["window"])
    time.sleep(TAKER_SECONDS + 0.3)
    status = client.stats()
    assert (row()["state"], status["trouble"], status["messages"]["unavailable"]) == ("ok", [], 0)
    trace.gate.touch()


def test_busy_workers_on_several_queues_are_never_trouble(
    server, app, celery_worker, trace, connect
):
    client, queues = connect(server), ("celery", "mail", "reports")
    for name, pool in (("a", "prefork"), ("b", "threads")):
        celery_worker(pool, 1, "-Q", ",".join(queues), "--prefetch-multiplier", 1, name=name)
    until(
        lambda: all((it := group(client, f"celery.queue.{q}")) and it.members == 2 for q in queues)
    )
    for queue in queues * 3:
        app.tasks["clock"].apply_async([str(trace.log), str(trace.gate)], queue=queue)
    until(lambda: len(trace.started()) == 2)
    ends_at = time.monotonic() + TAKER_SECONDS + 2
    while time.monotonic() < ends_at:
        assert client.stats()["trouble"] == []
        time.sleep(0.1)
    trace.gate.touch()
