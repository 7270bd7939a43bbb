"""Both parsers, fed frames that are well formed, nearly so, and not at all."""

import random
import struct
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

from hypothesis import example, given
from hypothesis import strategies as st

from router.client.calls.base import BaseClient
from router.client.connection.options import Options
from router.client.errors import RouterError
from router.client.session import Session, Shell
from router.net.tcp import Endpoint
from router.wire import frames
from router.wire.vocabulary import Status
from soak.invariants import Run, check_broker
from tests.core.rig import Rig
from tests.support import raw
from tests.support.raw import pack_bundle

LAYOUTS = [value for value in vars(frames).values() if isinstance(value, frames.Layout)]
TEXTS = [b"", b"q", b"q", b"q", b"g", b"q.*", b"_dead", b"me", b"2:1", b"\xff", b"a b", b"x" * 255]
TAILS = [
    *(bytes(33), b"\xff" * 33, b"\x7f" * 33),  # as long as a cursor
    *(b"\0\5\0\1a\0\0x", pack_bundle([b"\0\5\0\1a\0\0", b"\0\0"]), bytes(8), b"\xff" * 12),
    *(b"", b"x", raw.LARGEST + b"!", b"\0\0", b"[]", b"[1]", b"null", b"[" * 5_000),
    *(pack_bundle(batch) for batch in ([b""], [b"a", b"bc"], [raw.LARGEST], [b""] * 1_025)),
    *(
        b'{"window": %s, "retry_timeout": %s}' % (n, n)
        for n in (b"4", b"-1", b"0", b"1e999", b"NaN")
    ),
    *(b'{"window": 1, "retry_timeout": 1, "identity": %s}' % n for n in (b'"7"', b"-1", b"[]")),
    b'[{"id": 5, "name": null, "shared": 0}]',
]

SERVER_INFO = b'{"version": 99, "store": "1", "run": "1", "time": 1, "max_payload": 70000}'


def garbage(rng, layouts):
    """One frame whose fields are likely to mean something, perhaps damaged."""
    layout = rng.choice(layouts if rng.random() < 0.97 else LAYOUTS)
    fields = []
    for code in layout._fixed.format[2:].replace("12s", "s").replace("8s", "m").replace("16s", "c"):
        if code in "smc":
            fields.append({"s": raw.pack_id(2, 1), "m": frames.MAGIC, "c": bytes(16)}[code])
        else:
            top = 2 ** {"B": 8, "H": 16, "I": 32, "Q": 64}[code] - 1
            fields.append(rng.choice((0, 0, 1, 1, 1, 2, 3, 3, 4, 5, 6, top)))
    fields += [rng.choice(TEXTS) for _ in range(layout._texts)]
    frame = bytearray(layout.pack(*fields, rng.choice(TAILS)))
    damage = rng.random()
    if damage < 0.02:
        frame[rng.randrange(min(len(frame), 40))] = rng.randrange(256)
    elif damage < 0.04:
        return raw.frame(frame[4 : rng.randrange(len(frame))] + rng.randbytes(rng.randrange(3)))
    return bytes(frame)


def stream(layouts, seed, count, noise=b""):
    rng = random.Random(seed)
    return [garbage(rng, layouts) for _ in range(count)] + [noise]


def streams(layouts):
    parts = st.integers(0, 2**32), st.integers(0, 40), st.binary(max_size=30)
    return st.builds(stream, st.just(layouts), *parts)


FROM_CLIENT = [
    frames.SEND,
    *[frames.ACK_JOBS] * 2,  # these have most fields to get right before they touch a job
    *[frames.SETTLE_JOB] * 8,
    *(layout for layout in LAYOUTS if 17 <= layout.type < 48 or 64 <= layout.type < 96),
]
BY_IDENTITY = {layout.type for layout in (frames.ACK_JOBS, frames.SETTLE_JOB)}
BY_SUBSCRIBER = {
    layout.type
    for layout in (
        *(frames.ACK, frames.HOLD, frames.RECLAIM),
        *(frames.NACK, frames.RELEASE, frames.REJECT),
    )
}
FROM_SERVER = [
    frames.DELIVER,
    *[frames.ANSWER] * 3,
    *(x for x in LAYOUTS if 44 <= x.type < 64 or x.type >= 96),
]


def aimed(frame, jobs):
    """Have the small numbers in a frame that settles jobs stand for one of a group's `jobs`.

    A group's identity and its jobs' numbers are too large to be hit by chance.
    """
    if len(frame) < 21 or not jobs:
        return frame
    type, owner, number = struct.unpack_from(">BQQ", frame, 4)
    job, rest = jobs[-1 - number % len(jobs)], frame[21:]
    if type in BY_IDENTITY and owner < 256:
        owner = job.identity
    elif type not in BY_SUBSCRIBER or owner != job.subscriber:
        return frame
    if type == frames.SETTLE_JOB.type and 0 < int.from_bytes(rest[:4]) < 4:
        rest = job.attempt.to_bytes(4) + rest[4:]
    return frame[:5] + struct.pack(">QQ", owner, job.number if number < 256 else number) + rest


@example(stream(FROM_CLIENT, 1, 500), True, 70_000)  # long enough to settle jobs in every way
@given(streams(FROM_CLIENT), st.booleans(), st.integers(1, 70_000))
def server_parser(pieces, greets, step):
    """Nothing escapes, and a bystander with a job in flight and half a frame sent is untouched."""
    rig = Rig(pages=12, subscriber_retry_timeout=0.1)
    run = Run(rig.broker)
    bystander, partner = rig.client(), rig.client()
    bystander.subscribe(b"own", b"own", timeout=60)
    partner.publish(b"own", b"job")
    (job,) = bystander.jobs()
    message = raw.send(partner.id, b"whole")
    bystander.write(message[:10])

    pieces = list(pieces)
    while pieces:  # most garbage ends its connection, so the rest goes to a new one
        stranger = rig.client(b"me") if greets else rig.base()
        stranger.step = max(step, 500)
        if greets:
            stranger.subscribe(b"q", window=2)
            stranger.subscribe(b"q", b"g", window=4)
            stranger.publish(b"q", b"a", b"b", b"c")
        latest = deque(maxlen=4)
        check_broker(rig.broker, run)
        while pieces and not stranger.closed:
            latest.extend(sent for sent in stranger.jobs() if sent.identity)
            stranger.write(aimed(pieces.pop(0), latest))
            rig.sleep(0.03)
            check_broker(rig.broker, run)
        stranger.half_close()
        assert stranger.closed
        assert b"".join(raw.split(stranger.got)) == stranger.got

    bystander.write(message[10:])
    bystander.ack(job)
    assert (bystander.read(), partner.read()) == (raw.ACCEPTED, raw.deliver(bystander.id, b"whole"))
    rows = rig.status()["subscriptions"]["rows"]
    assert [row["acked"] for row in rows if row["group"] == "own"] == [1]


@example([], 0, 1)  # closed while a subscribe waits for the connection
@example([frames.ANSWER.pack(4, Status.ACCEPTED, 0, b"[" * 50_000)], 2, 1)
@example([frames.ANSWER.pack(1, Status.ACCEPTED, 0, b'{"window": 1, "retry_timeout": 0}')], 2, 1)
@given(streams(FROM_SERVER), st.integers(0, 2), st.integers(1, 70_000))
def client_parser(pieces, progress, step):
    """Only our own errors come out, and once the connection is over no call is left waiting."""
    driver = SimpleNamespace(clock=lambda: 0, step=lambda action, *arguments: action(*arguments))
    session = Session(Options((Endpoint("", 0),)), Shell(driver))
    driver.session, driver.own_session, driver.start = session, lambda: session, driver.step
    session.connected(*session.start_dials())
    greeting = [
        raw.register(raw.pack_id(0, 1)),
        frames.ANSWER.pack(0, Status.ACCEPTED, 0, SERVER_INFO),
    ]
    session.receive(b"".join(greeting[:progress]))
    calls = BaseClient(driver)
    consumer = calls._subscribe("q")
    waiting = [
        consumer.opening,
        calls.request("a", b"", timeout=1),
        calls.publish("q", b"", timeout=1),
    ]
    procedures = calls.peers(), calls.groups(), calls.peek("q", "g", 1), calls.stats()
    waiting += map(next, (*procedures, calls.list_dead_letters()))
    step = max(step, 500)
    with suppress(RouterError):
        for piece in pieces:
            for at in range(0, len(piece), step):
                session.receive(piece[at : at + step])
            session.channel.now += 0.05
            session.tick()
            assert session.tick_interval() > 0
            if job := consumer.take():
                job.ack()
    session.close_now()
    session.lost(None)
    assert all(call.done for call in waiting)
