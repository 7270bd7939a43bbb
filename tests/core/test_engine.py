"""The engine as anything but a connection uses it: with plain values, and no frame."""

from types import SimpleNamespace

from router.core.accounts import ANYONE
from router.core.queues.engine import Terms
from router.core.queues.member import Receiver
from router.core.queues.messages import Publish, Result
from router.wire.vocabulary import Status
from tests.core.rig import Rig


class Collector(Receiver):
    def __init__(self):
        super().__init__(
            SimpleNamespace(
                client_id=b"me", bytes_in=0, was_kicked=False, label=b"", account=ANYONE
            ),
            tag=1,
        )
        self.taken = []

    def room(self):
        return 1_000

    def take_jobs(self, jobs):
        self.taken += [(job.number, job.message) for job in jobs]
        return len(jobs)


def test_a_job_is_published_taken_and_acked_with_no_connection():
    rig, results, collector = Rig(), [], Collector()
    engine = rig.broker.engine
    group, member, window, identity = engine.attach(collector, Terms(b"q", b"g", 0, 0, {}))
    group.resize(member, window)
    for queue in (b"q", b"nowhere"):
        engine.publishing.publish(Publish(queue, (1, 2), memoryview(b"abc")), results.append)
    assert results == [Result(Status.UNAVAILABLE, why="no subscription takes it")]
    rig.run()
    assert (results[1].status, results[1].count) == (Status.ACCEPTED, 2)
    ((number, payload),) = collector.taken
    assert engine.groups_by_id[identity].ack_own([number], collector.client) == []
    rig.run()
    assert (payload, collector.taken[1:]) == (b"a", [(number + 1, b"bc")])
