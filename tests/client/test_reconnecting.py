"""Connections that break, go deaf and move, through both shells."""

import gc
import pickle
import shutil
import signal
import socket
import time
from types import SimpleNamespace

import pytest

import router
from router.client.connection import dialer, heartbeat
from router.client.consuming import settlements
from tests.support import raw
from tests.support.processes import Restartable, free_port, until
from tests.support.proxy import Proxy
from tests.support.slow_disk import SlowDisk


@pytest.fixture
def proxy(server, cleanup):
    return cleanup.enter_context(Proxy(server.port))


def at(*ports):
    return SimpleNamespace(port=",".join(map(str, ports)))


def drain(jobs, expected=0):
    """What a subscription has once so many have come, with "gap" where it raises."""
    seen = []
    while True:
        try:
            seen.append(jobs.receive(30 if len(seen) < expected else 0.2).payload.decode())
        except router.ConnectionLost:
            seen.append("gap")
        except TimeoutError:
            return seen


@pytest.mark.parametrize("group", ["g", None])
def test_a_publish_that_is_cut_at_any_byte_is_stored_once(server, proxy, connect, group):
    jobs, publisher = connect(server).subscribe("q", group=group, window=500), connect(proxy)
    # A publish of these is 45 bytes, and its answer 18.
    cuts = [("up", count) for count in range(46)] + [("down", count) for count in range(18)]
    for n, (direction, count) in enumerate(cuts):
        proxy.cut_after(direction, count)
        publisher.publish("q", f"{n:03}")
    assert drain(jobs, len(cuts)) == [f"{n:03}" for n in range(len(cuts))]
    assert proxy.cuts >= len(cuts) - 1


def test_a_group_is_declared_through_a_cut(proxy, connect):
    client = connect(proxy)
    for direction in ("up", "down"):
        proxy.cut_after(direction, 5)
        client.declare_group(direction, "g")
    assert (len(client.groups()), proxy.cuts) == (2, 2)


def test_an_outage_longer_than_the_timeout_says_what_became_of_each(serve, connect, background):
    server = serve("--group", "q=g")
    client = connect(server)
    server.send_signal(signal.SIGSTOP)
    with pytest.raises(router.ConnectionLost, match="the outcome is unknown") as sent:
        client.publish("q", "sent", timeout=1)
    assert not isinstance(sent.value, router.Unreachable)
    with pytest.raises(router.Unreachable, match="this one was not sent"):
        client.publish("q", "behind it", timeout=1)
    server.send_signal(signal.SIGCONT)
    assert drain(connect(server).subscribe("q", group="g", window=9), 1) == ["sent"]


def test_a_publish_is_not_resent_to_another_store(serve, connect, background):
    server = serve("--store", "temporary", "--group", "q=g", port=free_port())
    client = connect(server)
    server.send_signal(signal.SIGSTOP)
    publishing = background(client.publish, "q", "x")
    time.sleep(0.2)
    server.end()
    serve("--store", "temporary", "--group", "q=g", port=server.port)
    with pytest.raises(router.ConnectionLost, match="another store; the outcome is unknown"):
        publishing.result(30)
    assert client.stats()["subscriptions"]["backlog"] == 0


def test_a_client_whose_old_connection_lingers_has_its_name_at_once(server, proxy, connect):
    client, other = connect(proxy, name="svc"), connect(server)
    old = client.id
    proxy.cut(keep_server_side=True)
    until(lambda: client.id != old)
    client.ping()
    other.send("svc", "hello")
    assert client.receive(30).payload == b"hello"
    assert server.snapshot()["disconnects"]["replaced"] == 1


def test_a_worker_on_a_connection_that_went_deaf_finds_a_new_one(
    server, proxy, connect, monkeypatch
):
    monkeypatch.setattr(heartbeat, "INTERVAL", 0.1)
    jobs = connect(proxy).subscribe("q", group="g")
    proxy.go_deaf()
    connect(server).publish("q", "x")
    job = jobs.receive(30)
    assert (job.payload, job.attempt) == (b"x", 1)


def test_a_paused_server_is_not_given_up(serve, connect, monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL", 0.1)
    monkeypatch.setattr(heartbeat, "LOOK_ELSEWHERE", 0.2)
    server = serve()
    client = connect(server, timeout=0.8)
    id, plain = client.id, client.subscribe("q")
    server.send_signal(signal.SIGSTOP)
    time.sleep(1)
    server.send_signal(signal.SIGCONT)
    client.publish("q", "x", timeout=30)
    assert (drain(plain, 1), client.id) == (["x"], id)


@pytest.mark.parametrize("settle", ["while offline", "afterwards"])
def test_a_lone_workers_ack_counts_and_the_job_does_not_come_again(server, proxy, connect, settle):
    worker, watcher = connect(proxy), connect(server)
    jobs, old = worker.subscribe("q", group="g"), worker.id
    watcher.publish_many("q", ["cut", "next"])
    job = jobs.receive(30)
    with proxy.down():
        until(lambda: len(watcher.peers()) == 1)
        if settle == "while offline":
            job.ack()
    until(lambda: worker.id != old)
    job.ack()
    assert drain(jobs, 1) == ["next"]
    assert watcher.stats()["subscriptions"]["backlog"] == 1


def test_buffered_jobs_that_went_to_another_member_are_dropped(server, proxy, connect, caplog):
    jobs, other = connect(proxy).subscribe("q", group="g", window=3), connect(server)
    other.publish_many("q", ["started", "buffered", "kept"])
    started = jobs.receive(30)
    others = other.subscribe("q", group="g", window=2)
    with proxy.down():
        others.receive(30).ack()
        assert others.receive(30).payload == b"buffered"
        until(lambda: "reconnecting" in caplog.text)
        assert drain(jobs) == []
    assert jobs.receive(30).payload == b"kept"
    started.ack()
    assert drain(jobs) == []


def test_a_close_during_an_outage_sees_its_acks_through(server, proxy, connect, background):
    worker = connect(proxy)
    jobs = worker.subscribe("q", group="g")
    worker.publish("q", "x")
    job = jobs.receive(30)
    with proxy.down():
        job.ack()
        closing = background(worker.close)
        time.sleep(0.2)
        assert not closing.done()
    closing.result(30)
    assert server.snapshot()["subscriptions"]["backlog"] == 0


@pytest.mark.parametrize("lossy", [False, True])
def test_each_gap_is_told_where_it_is(server, proxy, connect, lossy):
    subscriber, publisher = connect(proxy), connect(server)
    jobs = subscriber.subscribe("q", lossy=lossy)
    for payload in "abc":
        until(lambda: publisher.publish("q", payload, optional=True))  # noqa: B023
        subscriber.ping()
        if payload != "c":
            with proxy.down():
                until(lambda: not server.snapshot()["subscriptions"]["total"])
    if lossy:
        assert [(jobs.receive(30).payload, jobs.gaps) for _ in "abc"] == [
            (b"a", 0),
            (b"b", 1),
            (b"c", 2),
        ]
    else:
        assert (drain(jobs, 5), jobs.gaps) == (["a", "gap", "b", "gap", "c"], 2)


@pytest.mark.parametrize("lossy", [False, True])
def test_a_subscription_that_is_dropped_ends(server, connect, lossy):
    connect(server).subscribe("q", lossy=lossy)
    gc.collect()
    until(lambda: not server.snapshot()["subscriptions"]["total"])


@pytest.mark.parametrize("how", ["ack", "nack", "reject"])
def test_settling_after_a_close_says_why_it_cannot(server, connect, how):
    client = connect(server)
    jobs = client.subscribe("q", group="g")
    client.publish("q", "x")
    job = jobs.receive(30)
    client.close()
    with pytest.raises(router.Closed, match="the client is closed"):
        getattr(job, how)()


def test_what_cannot_be_pickled_says_so(server, connect):
    client = connect(server)
    jobs = client.subscribe("q")
    client.publish("q", "x"), client.send(client.id, "x")
    for thing in (client, jobs, jobs.receive(30), client.receive(30)):
        with pytest.raises(TypeError, match="belongs to this process's connection"):
            pickle.dumps(getattr(thing, "_inner", thing))


def test_of_several_addresses_it_uses_one_that_answers_and_moves_on(serve, connect):
    nothing, first, later = free_port(), serve(), free_port()
    client = connect(at(nothing, first.port, later), name="me")
    second = serve(port=later)  # only now, or on a busy machine it could answer first
    assert [peer.name for peer in connect(first).peers()] == ["me", None]
    first.send_signal(signal.SIGSTOP)
    watcher = connect(second)
    until(lambda: "me" in [peer.name for peer in watcher.peers()])
    assert client.stats()["settings"]["listen"].endswith(str(second.port))
    with pytest.raises(router.Unreachable, match=f"{nothing} .*; no server answers at "):
        connect(at(nothing, free_port()), timeout=...)


def test_a_hosts_second_address_is_tried_when_the_first_is_silent(
    server, connect, cleanup, monkeypatch
):
    def resolve(host, port, *rest, **options):
        if host != "two.test":
            return real(host, port, *rest, **options)
        return real(*silent.getsockname(), 0, socket.SOCK_STREAM) + real(
            "127.0.0.1", server.port, 0, socket.SOCK_STREAM
        )

    silent, real = cleanup.enter_context(socket.create_server(("127.0.0.1", 0))), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert connect(SimpleNamespace(port="two.test:1")).ping() > 0


def test_a_lazy_client_returns_at_once_and_its_calls_wait(embed, connect, background):
    port = free_port()
    client = connect(at(port), lazy=True)
    with pytest.raises(router.Unreachable, match="not connected: no server"):
        client.publish("q", "x", timeout=0.2)
    publishing = background(client.publish, "q", "x")
    embed(port, groups=["q=g"])
    assert publishing.result(30)


@pytest.mark.parametrize(
    "address",
    ["me:hunter2@host:1", "tcp://hunter2@host:1", "host:1/?token=hunter2", "a:hunter2,b@host:1"],
)
def test_a_secret_in_an_address_is_not_repeated(connect, address):
    with pytest.raises(ValueError, match="a token goes in ROUTER_TOKEN") as error:
        connect(SimpleNamespace(port=address))
    assert "hunter2" not in str(error.value)


def test_a_link_too_slow_for_its_heartbeat_still_gets_a_publish_through(
    embed, connect, cleanup, monkeypatch
):
    monkeypatch.setattr(heartbeat, "EAGER_INTERVAL", 0.1)
    monkeypatch.setattr(heartbeat, "LOOK_ELSEWHERE", 0.2)
    server = embed(groups=["q=g"])
    proxy = cleanup.enter_context(Proxy(server.port, upload_rate=40_000))
    assert connect(proxy).publish("q", bytes(60_000))
    assert server.snapshot()["subscriptions"]["backlog"] == 1


def test_a_worker_with_two_addresses_waits_for_its_own_store_to_restart(embed, connect, tmp_path):
    other = embed()
    with embed(store=tmp_path, groups=["q=g"]) as own:
        worker = connect(at(own.port, other.port))
        jobs = worker.subscribe("q", group="g")
        worker.publish("q", "x")
        job = jobs.receive(30)
    job.ack()
    until(lambda: other.snapshot()["recent_disconnects"])
    own = embed(own.port, store=tmp_path)
    until(lambda: own.snapshot()["messages"]["acked"])


def test_a_dial_that_hangs_is_soon_tried_again(server, connect, cleanup):
    proxy = cleanup.enter_context(Proxy(server.port))
    client = connect(proxy)
    proxy.swallow_next()
    proxy.cut()
    assert not client.publish("q", "x", optional=True, timeout=10)


@pytest.mark.parametrize("greeting", [b"", raw.register(raw.pack_id(0, 1))], ids=["mute", "greets"])
def test_an_address_that_stays_silent_holds_up_no_other(
    embed, connect, cleanup, background, monkeypatch, greeting
):
    def answer_and_fall_silent():
        while len(dials) < 2:
            dials.append(cleanup.enter_context(silent.accept()[0]))
            dials[-1].sendall(greeting)

    monkeypatch.setattr(dialer, "BRIEF_DIAL", 0.05)
    monkeypatch.setattr(heartbeat, "LOOK_ELSEWHERE", 0.05)
    silent, dials = cleanup.enter_context(socket.create_server(("127.0.0.1", 0))), []
    answering, port = background(answer_and_fall_silent), free_port()
    client = connect(at(silent.getsockname()[1], port), lazy=True, timeout=None)
    answering.result(20)
    embed(port, groups=["q=g"])
    assert client.publish("q", "x", timeout=20)


def test_a_timeout_that_is_given_covers_the_first_connection(embed, connect, background, caplog):
    port = free_port()
    with pytest.raises(router.Unreachable, match="no server answers"):
        connect(at(port), timeout=0.1)
    connecting = background(connect, at(free_port(), port), timeout=30)
    until(lambda: caplog.text.count("; no server answers"))
    embed(port)
    assert connecting.result(30).ping() > 0


def test_a_name_that_is_taken_meanwhile_is_refused_and_the_jobs_are_kept(
    server, proxy, connect, background
):
    first = connect(proxy, name="svc")
    jobs, watcher = first.subscribe("q", group="g"), connect(server)
    watcher.publish("q", "x")
    job, serving = jobs.receive(30), background(first.receive)
    with proxy.down():
        until(lambda: len(watcher.peers()) == 1)
        thief = connect(server, name="svc")
    for call in (serving.result, first.ping, first.receive):
        with pytest.raises(router.Refused, match="svc") as refused:
            call()
        assert refused.value.code == "name_taken"
    assert (first.name, first.ping() > 0) == (None, True)
    until(lambda: watcher.groups()[0].in_flight == 1)
    job.ack()
    watcher.send("svc", "hello")
    assert (thief.receive(30).payload, drain(jobs), watcher.groups()[0].waiting) == (
        b"hello",
        [],
        0,
    )


def test_a_call_that_waits_for_the_connection_is_told_that_the_name_has_gone(
    server, proxy, connect, caplog
):
    first = connect(proxy, name="svc")
    with proxy.down():
        until(lambda: not server.snapshot()["slots"]["used"] and "reconnecting" in caplog.text)
        thief = connect(server, name="svc")
    with pytest.raises(router.Refused, match="svc"):
        first.publish("q", "x")
    assert not first.publish("q", "x", optional=True)
    assert thief.name == "svc"


def test_on_a_stalled_disk_a_worker_keeps_its_jobs_and_owes_only_so_many_acks(
    connect, cleanup, tmp_path, monkeypatch
):
    monkeypatch.setattr(settlements, "MAX_OWED", 20)
    disk = SlowDisk(tmp_path)
    server = cleanup.enter_context(Restartable(free_port(), "--store", tmp_path, env=disk.env))
    worker, other = connect(server, timeout=1), connect(server)
    long, short = worker.subscribe("long", group="g"), worker.subscribe("short", group="g")
    other.publish("long", "x")
    other.publish_many("short", ["x"] * 1_000)
    running, idle = long.receive(30), other.subscribe("long", group="g")
    with disk.taking(2):
        with pytest.raises(router.ConnectionLost):  # which makes it connect again
            worker.declare_group("new", "g")
        with pytest.raises(TimeoutError):
            while True:
                short.receive(0.3).ack()
                time.sleep(0.001)
        assert {g.pattern: g.waiting for g in other.groups()}["short"] > 0
    short.receive(30).ack()
    assert (drain(idle), other.stats()["messages"]["retries"]) == ([], 0)
    running.ack()
    other.close()


def test_a_publish_that_has_waited_out_an_outage_has_its_whole_timeout_for_the_answer(
    cleanup, connect, background, tmp_path
):
    disk, options = SlowDisk(tmp_path), ("--store", tmp_path / "store", "--group", "q=g")
    server = cleanup.enter_context(Restartable(free_port(), *options, env=disk.env))
    client = connect(proxy := cleanup.enter_context(Proxy(server.port)))
    disk.set(3.5)
    published = background(client.publish, "q", "x", timeout=3)
    time.sleep(2)
    disk.set()
    proxy.cut()
    assert published.result(30) == client.peek("q", "g")[0].id


def test_results_that_were_owed_to_another_store_do_not_hold_up_a_worker(
    connect, cleanup, tmp_path, monkeypatch
):
    monkeypatch.setattr(settlements, "MAX_OWED_BYTES", 1_000)
    server = cleanup.enter_context(Restartable(free_port(), "--store", tmp_path / "store"))
    jobs = (worker := connect(server)).subscribe("q", group="g")
    worker.publish("q", "old")
    job = jobs.receive(30)
    server.process.end()
    job.ack(result=bytes(1_000))
    shutil.rmtree(tmp_path / "store")
    server.restart()
    until(lambda: connect(server).publish("q", "new", optional=True))
    assert jobs.receive(10).payload == b"new"
