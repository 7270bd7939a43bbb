"""A worker that is busy is at work, whatever its windows are."""

import time

import pytest

from router.core.queues.groups.group import TAKER_SECONDS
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
