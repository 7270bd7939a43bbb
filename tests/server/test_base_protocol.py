"""The base protocol by exact bytes, against a real process."""

import random
import threading
import time
from contextlib import suppress

import pytest

from tests.support import raw
from tests.support.processes import until
from tests.support.raw import ACCEPTED, BUSY, LARGEST, UNAVAILABLE, deliver, error, send

SMALLEST = ("--slots", 8, "--queue-memory", 0, "--max-queued", 1)
NOBODY = raw.pack_id(7, 1)


@pytest.fixture(params=[(), SMALLEST], ids=["default", "smallest"])
def start(request, serve):
    return lambda *arguments: serve(*request.param, *arguments)


@pytest.fixture
def server(start):
    return start()


def test_ids_are_the_lowest_free_slot_and_a_rising_generation(start, dial):
    server = start("--first-generation", 1)
    first, second = dial(server, registers=False), dial(server)
    first.expect(bytes.fromhex("0000000d 01 00000000 0000000000000001"))
    assert (second.id, dial(server).id) == (raw.pack_id(1, 1), raw.pack_id(2, 1))
    first.leave()
    second.leave()
    assert [dial(server).id for _ in range(3)] == [
        raw.pack_id(0, 2),
        raw.pack_id(1, 2),
        raw.pack_id(3, 1),
    ]


def test_an_id_from_an_earlier_run_is_unavailable(start, dial):
    before = time.time_ns()
    old = dial(start())
    assert before < old.generation < time.time_ns()
    new = dial(start())
    assert new.slot == old.slot
    assert new.ask(old.id) == UNAVAILABLE


def test_a_generation_never_wraps(start, dial):
    server = start("--first-generation", 2**64 - 1)
    last, bystander = dial(server), dial(server)
    assert last.generation == 2**64 - 1
    last.leave()
    assert dial(server, registers=False).rest() == bystander.rest() == b""
    code, _, errors = server.finish()
    assert code == 3
    assert "used up its generations" in errors


def test_payloads_arrive_whole_with_the_senders_id(server, dial):
    a, b = dial(server), dial(server)
    assert len(LARGEST) == 65_523
    for payload in (b"", b"\0", send(b.id, b"inner"), LARGEST):
        assert a.ask(b.id, payload) == ACCEPTED
        b.expect(deliver(a.id, payload))


def test_only_the_present_holder_of_an_id_is_available(server, dial):
    a, b, gone = dial(server), dial(server), dial(server)
    gone.leave()
    for slot, generation in [
        (2**32 - 1, b.generation),
        (5, b.generation),
        (gone.slot, gone.generation),
        (b.slot, b.generation + 1),
        (b.slot, 0),
    ]:
        assert a.ask(raw.pack_id(slot, generation), b"x") == UNAVAILABLE
    heir = dial(server)
    assert heir.slot == gone.slot
    assert a.ask(gone.id, b"x") == UNAVAILABLE
    for client in (b, heir):
        client.half_close()
        assert client.rest() == b""


def test_a_send_to_oneself_is_accepted_and_then_delivered(server, dial):
    a = dial(server)
    a.write(send(a.id, b"me"))
    a.expect(ACCEPTED + deliver(a.id, b"me"))


def test_a_deliver_that_was_accepted_goes_out_before_the_error(server, dial):
    a = dial(server)
    a.write(send(a.id, b"me") + raw.frame(b"\x09"))
    assert a.rest() == ACCEPTED + deliver(a.id, b"me") + error(1)


def test_pipelined_sends_are_answered_in_order_without_more_input(server, dial):
    a, b, rng = dial(server), dial(server), random.Random(1)
    plan = [(rng.random() < 0.7, b"%d" % n) for n in range(2_000)]
    a.write(b"".join(send(b.id if good else NOBODY, payload) for good, payload in plan))
    b.expect(b"".join(deliver(a.id, payload) for good, payload in plan if good))
    a.expect(b"".join(ACCEPTED if good else UNAVAILABLE for good, _ in plan))


def test_a_frame_may_come_a_byte_at_a_time(server, dial):
    a, b = dial(server), dial(server)
    for byte in send(b.id, b"slow")[:-1]:
        a.write(bytes([byte]))
        assert b.ask(NOBODY) == UNAVAILABLE
    a.write(b"w")
    b.expect(deliver(a.id, b"slow"))


def test_busy_changes_nothing_and_ends_when_the_receiver_reads(server, dial):
    a, b = dial(server), dial(server, receive_buffer=4_096)
    accepted = a.fill(b.id)
    b.expect(deliver(a.id, LARGEST) * accepted)
    assert a.ask(b.id, b"next") == ACCEPTED
    b.expect(deliver(a.id, b"next"))


def test_max_queued_counts_a_partly_written_frame(serve, dial):
    server = serve(*SMALLEST)
    a, b = dial(server), dial(server, receive_buffer=4_096)
    a.fill(b.id)
    assert a.ask(b.id, b"") == BUSY


def test_waiting_delivers_do_not_stop_a_clients_input(server, dial):
    a, full, c = dial(server), dial(server, receive_buffer=4_096), dial(server)
    a.fill(full.id)
    full.write(send(c.id, b"still heard"))
    c.expect(deliver(full.id, b"still heard"))


def test_input_is_left_unread_while_answers_have_no_room(server, dial):
    a, other = dial(server, receive_buffer=4_096), dial(server)
    stream, written = send(NOBODY) * 1_000_000, 0
    a.sock.settimeout(0.5)
    with suppress(TimeoutError):
        while written < len(stream):
            written += a.sock.send(stream[written : written + 65_536])
    assert written < len(stream)
    assert other.ask(NOBODY) == UNAVAILABLE
    a.sock.settimeout(30)
    a.expect(UNAVAILABLE * (written // 17))


def test_a_half_close_stops_new_messages_and_drains_the_rest(server, dial):
    a, b = dial(server), dial(server, receive_buffer=4_096)
    accepted = a.fill(b.id)
    b.half_close()
    while (answer := a.ask(b.id, LARGEST)) != UNAVAILABLE:
        accepted += answer == ACCEPTED
    assert b.rest() == deliver(a.id, LARGEST) * accepted


def test_a_slots_next_holder_inherits_nothing(server, dial):
    a, b = dial(server), dial(server, receive_buffer=4_096)
    a.fill(b.id)
    b.write(send(a.id, b"half")[:-2])
    b.reset()
    until(lambda: a.ask(b.id) == UNAVAILABLE)
    heir = dial(server)
    assert (heir.slot, heir.generation) == (b.slot, b.generation + 1)
    heir.write(send(heir.id, b"mine"))
    heir.half_close()
    assert heir.rest() == ACCEPTED + deliver(heir.id, b"mine")


def test_a_bad_frame_gets_its_reason_and_ends_only_its_connection(server, dial):
    bystander = dial(server)
    cases = [
        *((raw.frame(bytes([kind]) + bytes(12)), 1) for kind in (0, 1, 3, 4, 5, 6, 7, 16, 17, 255)),
        (raw.frame(b""), 1),
        (raw.frame(b"\2" + bystander.id[:11]), 1),
        (raw.frame(b"\2" + bystander.id[:11]) + bystander.id[11:], 1),
        ((65_537).to_bytes(4), 2),
        (b"GET / HTTP/1.1\r\n\r\n", 2),
    ]
    for sent, reason in cases:
        client = dial(server)
        client.write(send(NOBODY) + sent + send(bystander.id) * (reason == 1))
        assert client.rest() == UNAVAILABLE + error(reason), sent
        assert bystander.ask(client.id) == UNAVAILABLE


def test_the_end_of_the_stream_inside_a_frame_is_reason_3(server, dial):
    for sent in (
        b"\0",
        b"\0\0\0",
        b"\0\0\0\x0d",
        send(NOBODY, b"x")[:-1],
        raw.frame(b"\x09z")[:-1],
    ):
        client = dial(server)
        client.write(sent)
        client.half_close()
        assert client.rest() == error(3)


def test_no_free_slot_is_reason_4_in_place_of_register(start, dial):
    server = start("--slots", 8)
    clients = [dial(server) for _ in range(8)]
    assert dial(server, registers=False).rest() == error(4)
    clients[3].leave()
    assert dial(server).slot == 3


def test_an_error_frame_survives_queued_output_and_unread_input(server, dial):
    a, b = dial(server), dial(server, receive_buffer=4_096)
    accepted = a.fill(b.id)
    b.write(send(NOBODY) + raw.frame(b"\x09") + bytes(150_000))
    while (answer := a.ask(b.id, LARGEST)) != UNAVAILABLE:
        accepted += answer == ACCEPTED
    stream = b.rest()
    *owed, last = raw.split(stream)
    assert sorted(owed) == [UNAVAILABLE] + [deliver(a.id, LARGEST)] * accepted
    assert last == error(1)
    assert stream.endswith(last)


def test_a_client_that_never_pauses_cannot_hold_up_another(server, dial):
    hog, polite, done = dial(server), dial(server), threading.Event()

    def forever(action):
        with suppress(OSError):
            while not done.is_set():
                action()

    flood = send(NOBODY) * 10_000
    for action in (lambda: hog.write(flood), lambda: hog.read(50_000)):
        threading.Thread(target=forever, args=(action,), daemon=True).start()
    assert [polite.ask(NOBODY) for _ in range(100)] == [UNAVAILABLE] * 100
    done.set()


def test_once_serves_one_connection_and_exits_by_how_it_ended(start, dial):
    for ending, code in ((raw.Raw.leave, 0), (raw.Raw.reset, 3), (None, 4)):
        server = start("--once")
        client = dial(server)
        assert client.ask(NOBODY) == UNAVAILABLE
        if ending:
            ending(client)
        else:
            client.write(raw.frame(b""))
            assert client.rest() == error(1)
            client.close()
        assert server.finish()[:2] == (code, b"")


def test_the_smallest_region_is_1065128_bytes(embed):
    region = embed(slots=8, queue_memory=0, max_queued=1).snapshot()["region"]
    assert region["bytes"] == 1_065_128
