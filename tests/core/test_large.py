"""Messages that travel in parts."""

import random

import pytest

from router.wire import frames
from router.wire.frames import Mode, split_frame
from router.wire.vocabulary import Resend, Status
from tests.core.rig import Rig, payloads
from tests.support import questions, raw

MIB = 2**20
BIG = random.Random(1).randbytes(MIB)


@pytest.fixture
def rig():
    return Rig(slots=128, max_payload=MIB, store_size=2**28, groups=["q=g"])


def parts(tag, payload=BIG, queue=b"q"):
    frame = questions.publish(tag, queue, payload)
    return list(split_frame(tag, frame[:4], frame[4:]))


def test_the_limit_is_exact_and_a_far_larger_message_is_refused_from_its_first_frame(rig):
    peer = rig.client()
    assert peer.publish(b"q", BIG).count == 1
    assert peer.publish(b"q", BIG + b"!").detail.endswith("1,048,577 bytes; the limit is 1,048,576")
    first, *rest = parts(7, BIG * 2)
    peer.write(first)
    assert peer.answer().status == Status.REFUSED
    peer.write(b"".join(rest))
    assert (peer.ask(frames.PING).status, rig.row()["backlog"]) == (Status.ACCEPTED, 1)


def test_a_message_just_over_a_frame_outlives_the_buffer_that_it_came_in(rig):
    sender, receiver, payload = rig.client(), rig.client(b"r"), BIG[:65_600]
    receiver.subscribe(b"plain")
    receiver.appetite = 0
    sender.publish(b"plain", payload), sender.send(b"r", payload)
    sender.publish(b"q", bytes(65_600))
    receiver.appetite = 2**40
    rig.run()
    assert payloads(receiver.jobs()) == [payload] == [receiver.take(frames.DELIVER)[0][1]]


def test_other_frames_pass_it_both_ways_but_not_its_own_senders(rig):
    sender, other, receiver = rig.client(), rig.client(), rig.client(b"r")
    first, *rest = parts(7)
    sender.write(first + rest[0])
    assert sender.ask(frames.PING).status == Status.ACCEPTED
    sender.write(b"".join(rest[1:]))
    assert sender.answer().count == 1

    receiver.appetite = 100_000
    assert sender.send(b"r", BIG).count == other.send(b"r", b"passes").count == 1
    assert sender.send(b"r", b"behind", tag=9).status == Status.BUSY
    receiver.appetite = 2**40
    rig.run()
    assert sender.take(frames.ROOM) == [[9]]
    sender.send(b"r", b"behind", tag=9)
    assert [payload for _, payload in receiver.take(frames.DELIVER)] == [b"passes", BIG, b"behind"]


def test_a_hundred_clients_that_stall_in_mid_message_give_way(rig):
    stalled = [rig.client() for _ in range(100)]
    for peer in stalled:
        peer.write(b"".join(parts(7)[:3]))
        assert rig.broker.large_memory.in_transfer <= rig.settings.large_memory
    rig.sleep(0.3)
    assert rig.client().publish(b"q", BIG).count == 1
    assert stalled[0].answer() == (Status.BUSY, 0, "the memory for large messages is in use")
    stalled[0].write(b"".join(parts(7)[3:] + parts(7)))
    assert (stalled[0].answer().count, rig.row()["backlog"]) == (1, 2)


def test_workers_that_stall_in_mid_job_hold_up_only_themselves(rig):
    stalled = [rig.member(timeout=600) for _ in range(8)]
    for worker in stalled:
        worker.appetite = 100_000
    publisher = rig.client()
    for _ in range(8):
        while not publisher.publish(b"q", BIG, tag=7).count:
            rig.sleep(0.3)
    rig.sleep(0.3)
    healthy = rig.member(timeout=600)
    done = healthy.work_off()
    assert len(done) >= 4
    for worker in stalled:
        worker.appetite = 2**40
    rig.sleep(0.1)
    done += [payload for worker in (*stalled, healthy) for payload in worker.work_off()]
    assert (done, rig.row()["retries"], rig.broker.large_memory.in_transfer) == ([BIG] * 8, 0, 0)


def test_a_receiver_that_stalls_holds_up_only_itself_and_its_messages_are_counted():
    rig = Rig(slots=128, max_payload=2 * MIB)
    sender, stalled, healthy = rig.client(), rig.client(b"stalled"), rig.client(b"healthy")
    stalled.appetite, accepted = 10, 0
    while rig.client().send(b"stalled", BIG[:300_000]).count:
        accepted += 1
    assert sender.send(b"healthy", BIG).count == 1
    assert healthy.take(frames.DELIVER) == [[sender.id, BIG]]
    stalled.crash()
    assert rig.status()["discards"]["receiver_left"] == accepted == 8
    assert rig.broker.large_memory.held == 0


def test_a_base_client_is_never_sent_one(rig):
    sender, base = rig.client(), rig.base()
    for answer in (sender.send(base.address, BIG), sender.ask(frames.REQUEST, base.address, BIG)):
        assert (answer.status, answer.detail[-34:]) == (6, "takes no message over 65,523 bytes")
    assert base.read() == b""


def test_a_large_dead_letter_is_listed_and_delivered_whole(rig):
    worker, janitor = rig.member(), rig.client()
    worker.publish(b"q", BIG)
    worker.reject(*worker.jobs())
    janitor.subscribe(b"_dead", b"_dead")
    assert payloads(rig.dead_letters()) == payloads(janitor.letters()) == [BIG]


@pytest.mark.parametrize("terms", [{"group": b"g"}, {}, {"mode": Mode.LOSSY}], ids=str)
def test_a_window_ends_at_16_mib(terms):
    rig = Rig(store_size=2**28, queue_memory=2**30)
    publisher, worker = rig.client(), rig.client()
    worker.subscribe(b"q", window=100, **terms)
    for _ in range(18):
        assert publisher.publish(b"q", BIG).count == 1
    jobs = worker.jobs()
    worker.ack(jobs[0])
    assert (len(jobs), len(worker.jobs())) == (16, 1)


def test_a_window_holds_one_message_that_is_larger_than_that():
    rig = Rig(max_payload=17 * MIB, store_size=2**28)
    publisher, worker = rig.client(), rig.member(window=9)
    for _ in range(2):
        publisher.publish(b"q", BIG * 17)
    assert len(worker.jobs()) == 1


def test_a_lossy_subscriber_keeps_the_newest_and_sees_the_gap(rig):
    publisher, reader = rig.client(), rig.client()
    reader.subscribe(b"l", window=1, mode=Mode.LOSSY)
    for n in range(9):
        assert publisher.publish(b"l", b"%d" % n + BIG[1:]).count == 1
    got = []
    while jobs := reader.jobs():
        got += [(job.number, job.payload[:1]) for job in jobs]
        reader.ack(*jobs)
    assert (got[0], got[-1], len(got) < 9) == ((0, b"0"), (8, b"8"), True)


@pytest.mark.parametrize(
    "stream",
    [
        frames.LARGE.pack(1, 100_000, b"") * 2,
        frames.LARGE.pack(1, 3, b"four"),
        frames.LARGE.pack(1, 9, frames.PING.pack(1)[4:]),
    ],
    ids=["two at once", "too much", "not a message"],
)
def test_parts_that_make_no_sense_end_the_connection(rig, stream):
    peer = rig.client()
    peer.write(stream)
    assert (peer.read(), rig.broker.large_memory.in_transfer) == (raw.error(1), 0)


def test_large_messages_that_await_a_commit_count_as_held_for_a_plain_subscriber(rig):
    rig.client().subscribe(b"q")
    rig.commits = False
    for publisher in [rig.client() for _ in range(3)]:
        publisher.write(b"".join(parts(1)))
    assert 0 < rig.broker.large_memory.held <= rig.broker.large_memory.limit // 2


def test_a_message_that_is_over_half_of_the_store_is_refused():
    publisher = Rig(max_payload=MIB, store_size=2 * MIB - 2, groups=["q=g"]).client()
    assert publisher.publish(b"q", BIG).detail.endswith("1,048,575 bytes for a message to 1 group")
    assert publisher.publish(b"q", BIG[1:]).count == 1


def test_only_the_groups_that_a_message_goes_to_share_the_store():
    rig = Rig(max_payload=MIB, store_size=MIB, groups=["q=a", "q=b", "*=c", "r=d", "r=e", "r=f"])
    for _ in range(4):
        rig.client().subscribe(b"q")
    assert rig.client().publish(b"r", BIG[:300_000]).status == Status.REFUSED
    assert rig.client().publish(b"q", BIG[:300_000]).count == 1


@pytest.mark.parametrize(("serial", "status"), [(7, Status.ACCEPTED), (8, Status.BUSY)])
def test_a_resend_is_answered_from_its_receipt_though_there_is_no_memory_for_it(
    rig, serial, status
):
    assert rig.client(id=1).publish(b"q", BIG, serial=7).status == Status.ACCEPTED
    rig.broker.large_memory.begin_transfer = lambda *_: False
    frame = questions.publish(1, b"q", BIG, serial=serial, resend=Resend.SAME_RUN, sent_after=2**62)
    (peer := rig.client(id=1)).write(b"".join(split_frame(1, frame[:99], frame[99:])))
    assert (peer.answer().status, rig.row()["backlog"]) == (status, 1)
