"""Both sides of each limit in docs/reference/limits.md that the core keeps."""

import pytest

from router.core.region import PAGE_BYTES
from router.wire import frames
from router.wire.frames import Mode
from router.wire.vocabulary import Status, Verdict
from tests.core.rig import Rig
from tests.support import questions, raw
from tests.support.raw import LARGEST

DAY_MS = 86_400_000


@pytest.fixture
def rig():
    return Rig(groups=[">=all"], max_payload=len(LARGEST))


def publish(*payloads, queue=b"q"):
    return lambda peer: peer.publish(queue, *payloads)


def request(payload):
    return lambda peer: peer.ask(frames.REQUEST, b"0:1", payload)


def subscribe(window=0, retry_ms=0):
    return lambda peer: peer.try_subscribe(b"q", window=window, timeout=retry_ms / 1000)


@pytest.mark.parametrize(
    ("under", "over", "words"),
    [
        (publish(LARGEST, queue=b"x" * 255), publish(LARGEST + b"!"), "the limit is 65,523"),
        (request(LARGEST), request(LARGEST + b"!"), "65,524"),
        (publish(*[b""] * 1_024), publish(*[b""] * 1_025), "1,025 messages"),
        (publish(bytes(65_521), b""), publish(bytes(65_522), b""), "65,526 bytes"),
        (subscribe(window=4_096), subscribe(window=4_097), "4,097; it must be 1 to 4,096"),
        (subscribe(retry_ms=10), subscribe(retry_ms=9), "0.009 s; it must be 0.01 to"),
        (subscribe(retry_ms=DAY_MS), subscribe(retry_ms=DAY_MS + 1), "to 86,400 s"),
    ],
    ids=["payload", "request", "batch", "batch bytes", "window", "least timeout", "most timeout"],
)
def test_a_question_at_the_limit_is_accepted_and_one_past_it_refused(rig, under, over, words):
    peer = rig.client()
    refusal = over(peer)
    assert (refusal.status, words in refusal.detail) == (Status.REFUSED, True), refusal
    assert under(peer).status == Status.ACCEPTED


def test_a_frames_body_after_hello(rig):
    peer = rig.client()
    assert peer.ask(frames.REPLY, peer.id, 1, bytes(65_792 - 29)).status == Status.REFUSED
    peer.write((65_793).to_bytes(4))
    assert peer.read() == raw.error(2)


@pytest.mark.parametrize(
    "nack",
    [
        lambda delay_ms: frames.NACK.pack(1, 1, delay_ms, b""),
        lambda delay_ms: frames.SETTLE_JOB.pack(1, 1, 1, Verdict.NACK, delay_ms, b""),
    ],
    ids=["plain", "group"],
)
def test_a_nacks_delay(rig, nack):
    peer = rig.client()
    peer.write(nack(DAY_MS))
    assert peer.read() == b""
    peer.write(nack(DAY_MS + 1))
    assert peer.read() == raw.error(1)


def test_direct_messages_waiting_in_a_slot(rig):
    a, b = rig.base(), rig.base(appetite=17)
    a.write(raw.send(b.id, LARGEST))
    left = 67_345 - 65_540 - 17
    a.write(raw.send(b.id, bytes(left + 1)) + raw.send(b.id, bytes(left)))
    assert a.read() == raw.ACCEPTED + raw.BUSY + raw.ACCEPTED


def test_unwritten_answers(rig):
    a, b = rig.base(appetite=17), rig.base()
    a.write(raw.send(raw.pack_id(9, 9)) * 819)
    for _ in range(2):  # with 4,095 bytes owed, and then with 4,100
        a.write(raw.send(b.id))
    assert b.read() == raw.deliver(a.id)


def test_requests_that_await_replies(rig):
    peer, _ = rig.client(), rig.client(b"mute")
    statuses = [peer.ask(frames.REQUEST, b"mute", b"").status for _ in range(257)]
    assert statuses == [Status.ACCEPTED] * 256 + [Status.REFUSED]


def test_destinations_that_await_room(rig):
    peer, _ = rig.client(), rig.client(b"full", credit=0)
    assert [peer.send(b"full", b"").status for _ in range(257)] == [Status.BUSY] * 256 + [
        Status.REFUSED
    ]


def test_subscriptions_by_default():
    peer = Rig(queue_memory=256 * 2**20).client()
    for _ in range(1_280):
        peer.subscribe(b"q")
    assert (
        "1,280 subscriptions outside groups, which is the limit" in peer.try_subscribe(b"q").detail
    )


def test_subscribers(rig):
    peer = rig.client()
    peer.write(b"".join(questions.subscribe(-n % 2**64, b">", b"all") for n in range(16_383)))
    peer.read()
    peer.subscribe(b">", b"all")
    assert "16,384 subscribers" in peer.try_subscribe(b">", b"all").detail


def test_groups():
    peer = Rig(groups=[f"q=g{n}" for n in range(9_999)]).client()
    peer.subscribe(b"q", b"the-last")
    assert "10,000 groups, which is the limit" in peer.try_subscribe(b"q", b"too-many").detail


def test_a_plain_backlog_takes_pages_while_it_holds_fewer_than_are_free():
    peer = Rig().client()
    peer.subscribe(b"q", window=1)
    assert peer.fill(b"q") == 1 + 16  # of 64 pages, 32 are shared


def test_a_group_takes_room_while_it_holds_less_than_is_free(rig):
    assert rig.client().fill(b"q") == 64  # of 8 MiB


def test_answers_that_wait_for_the_disk(rig):
    peer, rig.commits = rig.client(), False
    publishes = (questions.publish(tag, b"q", b"", stream=tag) for tag in range(255))
    peer.write(b"".join(publishes))
    assert peer.ask(frames.PING).status == Status.ACCEPTED
    peer.write(questions.publish(255, b"q", b"", stream=255) + frames.PING.pack(256))
    assert peer.read() == b""


def test_bytes_that_await_a_commit():
    rig = Rig(groups=["q=g"], store_size=2**30)
    peer, rig.commits = rig.client(), False
    peer.write(b"".join(questions.publish(tag, b"q", LARGEST, stream=tag) for tag in range(128)))
    assert peer.publish(b"q", b"", tag=200).detail.startswith("the store is writing as fast")
    rig.commits = True
    rig.run()
    assert (len(peer.take(frames.ANSWER)), peer.take(frames.ROOM)) == (128, [[200]])


def test_a_lossy_backlog():
    rig = Rig()
    peer = rig.client()
    peer.subscribe(b"q", window=1, mode=Mode.LOSSY)
    dropped = []
    for _ in range(1 + 5):
        peer.publish(b"q", LARGEST)
        dropped.append(rig.status()["discards"]["lossy_overflow"])
    assert dropped == [0, 0, 0, 0, 0, 1]


def test_messages_in_flight_in_the_server():
    rig = Rig(pages=160)
    peer = rig.client()
    for _ in range(64):
        peer.subscribe(b"q", window=4_096)
    for _ in range(4):
        assert peer.publish(b"q", *[b""] * 1_024).count == 1_024
    assert rig.broker.counters.in_flight == 262_144
    worker = rig.client()
    worker.subscribe(b"late", b"g", window=4)
    worker.publish(b"late", b"later", b"one", b"two")
    worker.nack(*worker.jobs(), delay=3_600)
    assert [job.payload for job in worker.jobs()] == [b"one"]
    peer.crash()
    rig.sleep(0.1)
    assert [job.payload for job in worker.jobs()] == [b"two"]


def test_bytes_that_one_publish_copies():
    rig = Rig(queue_memory=200 * PAGE_BYTES, groups=[f"q=g{n}" for n in range(32)])
    peer, payload = rig.client(), bytes(1_024 - 257)
    assert peer.publish(b"q", *[payload] * 32).count == 32
    assert peer.publish(b"q", *[payload] * 33).count == 32


def test_rows_in_a_page():
    rig = Rig(slots=201)
    assert [len(rig.status(rows=999, page=page)["slots"]["rows"]) for page in (1, 2)] == [200, 1]


def test_there_may_be_16_taps():
    client = Rig().client()
    answers = [client.try_subscribe(b">", mode=Mode.TAP) for _ in range(17)]
    assert [answer.status for answer in answers] == [Status.ACCEPTED] * 16 + [Status.REFUSED]


@pytest.mark.parametrize(
    ("hello", "code", "words"),
    [
        (raw.hello().replace(b"\0\0\0\x1f", b"\0\0\0\1", 1), 11, "speaks only 1.31"),
        (raw.hello(id=0), 1, "choose 16 random bytes"),
    ],
    ids=["with only some features", "with no id"],
)
def test_a_bad_hello_is_refused_with_what_to_do(hello, code, words):
    peer = Rig().base()
    peer.write(hello)
    status, count, why = peer.answer()
    assert (status, count, words in why, peer.closed) == (Status.REFUSED, code, True, True)
