"""Jobs that are taken with no connection, beside pauses, restarts and a rate."""

from router.core.queues.engine import Terms
from router.core.queues.verbs import lending
from router.core.scheduler import Alarm, reporting, run
from tests.core.rig import Rig, numbered
from tests.core.test_engine import Collector


def start(verb):
    """Give a list, in which its result will be."""
    run(reporting(verb, (results := []).append))
    return results


def take(rig, count=1, timeout=600):
    """With no wait. Give the tickets."""
    terms, alarm = Terms(b"q", b"g", count, timeout, {}), Alarm(rig.broker.scheduler)
    verb = lending.take(rig.broker.engine, Collector().client, terms, lambda _: True, alarm, 0)
    results = start(verb)
    rig.sleep(0.01)
    return [ticket for _, ticket in results[0]]


def test_a_take_with_no_wait_gets_a_job_from_a_group_with_a_rate():
    rig = Rig()
    client = rig.client()
    client.declare(rate=100), client.publish(b"q", *numbered(5))
    for _ in range(5):
        assert len(take(rig)) == 1
        rig.sleep(1.3)  # so that it must tell the store anew until when it hands out


def test_a_pause_of_the_server_counts_towards_no_lease():
    rig = Rig(groups=["q=g"])
    rig.client().publish(b"q", b"x")
    take(rig, timeout=3)
    rig.now += 60
    rig.sleep(2)
    assert rig.row()["in_flight"] == 1
    rig.sleep(1.2)
    assert (rig.row()["in_flight"], rig.row()["retries"]) == (0, 1)


def test_holds_after_a_restart_do_not_keep_the_group_closed():
    rig = Rig(groups=["q=g"])
    rig.client().publish(b"q", *numbered(11))
    tickets = take(rig, 10)
    rig.restart()
    worker, rig.commits = rig.member(), False
    for _ in range(15):  # some holds always wait for the disk
        rig.commit() if rig.broker.engine.journal.ready else None
        for ticket in tickets:
            start(lending.hold(rig.broker.engine, ticket, b"more"))
        rig.sleep(0.2)
    assert [job.payload for job in worker.jobs()] == numbered(11)[-1:]
