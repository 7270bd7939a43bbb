"""How the blocking client waits: for several subscriptions at once, and through interrupts."""

import select
import socket
import sys
import threading
from contextlib import suppress

import pytest

import router
from router.client.consuming.inbox import BaseMessage
from router.client.pending import Pending
from router.client.sending.sends import Send
from tests.support.processes import PATIENCE, Restartable, free_port, python, until


@pytest.fixture
def connect(cleanup):
    return lambda to: cleanup.enter_context(router.connect(to.port, timeout=30))


def is_readable(client, seconds=0):
    return bool(select.select([client], [], [], seconds)[0])


def next_job(client, jobs):
    """As an event loop would get it."""
    while not (job := jobs.poll()):
        assert is_readable(client, PATIENCE)
        client.wait(0)
    return job


def test_one_thread_serves_several_subscriptions(server, connect):
    client, publisher = connect(server), connect(server)
    mail, images = (client.subscribe(queue, group="g") for queue in ("mail", "images"))
    client.wait(0)
    assert (client.wait(0.01), mail.poll(), images.poll()) == (False, None, None)
    publisher.publish("images", "cat.png")
    assert client.wait(PATIENCE)
    assert (mail.poll(), images.poll().payload, client.wait(0)) == (None, b"cat.png", False)
    client.wake()
    assert (client.wait(0), client.wait(0)) == (True, False)


def test_the_descriptor_is_readable_for_a_job_that_another_call_has_read(server, connect):
    client = connect(server)
    jobs = client.subscribe("q")
    client.fileno()
    client.publish("q", "x")
    client.ping()
    assert is_readable(client) and client.wait(0)
    assert jobs.poll().payload == b"x"
    until(lambda: not (client.wait(0) or is_readable(client)))


def test_the_descriptor_outlasts_a_restart(cleanup, connect, tmp_path):
    server = cleanup.enter_context(Restartable(free_port(), "--store", tmp_path / "store"))
    client, publisher = connect(server), connect(server)
    jobs, descriptor = client.subscribe("q", group="g"), client.fileno()
    server.restart()
    publisher.publish("q", "after")
    assert (next_job(client, jobs).payload, client.fileno()) == (b"after", descriptor)


def test_a_deleted_group_and_a_close_end_the_waiting(server, connect, background):
    client = connect(server)
    jobs = client.subscribe("q", group="g")
    connect(server).delete_group("q", "g")
    with pytest.raises(router.Refused, match="deleted"):
        next_job(client, jobs)

    def wait_for_ever():
        while True:
            client.wait()

    waiting = background(wait_for_ever)
    client.close()
    with pytest.raises(router.Closed):
        waiting.result(PATIENCE)


def test_a_signal_handlers_timeout_is_not_taken_for_the_waits_own(server, spawn):
    source = """
        import router, signal, sys
        def alarm(*_): raise TimeoutError("mine")
        client = router.connect(sys.argv[1])
        signal.signal(signal.SIGALRM, alarm); signal.setitimer(signal.ITIMER_REAL, 0.2)
        try: client.wait()
        except TimeoutError as error: print(error)
    """
    assert spawn(python(source, server.port)).finish() == (0, b"mine\n", "")


def test_a_child_that_a_signal_handler_forks_does_not_wait_for_ever(server, spawn):
    source = """
        import os, router, signal, sys
        client, children = router.connect(sys.argv[1]), []
        def fork(*_):
            children.append(os.fork())
            if children[0]: os.waitpid(children[0], 0); os._exit(0)
        signal.signal(signal.SIGALRM, fork); signal.setitimer(signal.ITIMER_REAL, 0.2)
        try: client.wait()
        except router.Closed as error: print(error)
    """
    assert b"belongs to the parent process" in spawn(python(source, server.port)).finish()[1]


@pytest.mark.parametrize("kind", ["request", "send"])
def test_an_interrupt_while_a_call_is_being_ended_still_ends_it(
    server, connect, background, monkeypatch, kind
):
    def interrupt(send, value):
        if send is reply:
            raise KeyboardInterrupt
        return Pending.succeed(send, value)

    service, caller = connect(server), connect(server)
    background(getattr(caller, kind), service.id, "x")
    message, driver = service.receive(PATIENCE), service._driver
    until(lambda: not caller._driver.session.sends)
    reply = None
    with driver.lock, monkeypatch.context() as patch:  # so that this thread reads the answer
        patch.setattr(Send, "succeed", interrupt)
        reply = BaseMessage.reply(message, "y")
        with pytest.raises(KeyboardInterrupt):
            until(lambda: driver.step(driver._read) is None)
    assert isinstance(reply.error, router.ConnectionLost)


class TimeLimit(BaseException):
    pass


def test_an_exception_at_any_line_of_a_publish_leaves_the_other_jobs_alone(server, connect):
    def throw(frame, event, _):
        nonlocal lines
        # Not in `_step` itself: Python throws only after a call, so never into its `finally`.
        is_a_step = event == "line" and worker._driver._stepping and frame.f_code.co_name != "_step"
        if is_a_step and worker._driver.lock._is_owned() and (lines := lines - 1) < 0:
            raise TimeLimit
        return throw

    worker, other = connect(server), connect(server)
    jobs = worker.subscribe("q", group="g")
    other.declare_group("next", "g"), other.publish("q", "running")
    running, idle = jobs.receive(PATIENCE), other.subscribe("q", group="g")
    for first in range(0, 160, 5):
        lines = first
        sys.settrace(throw)
        with suppress(TimeLimit):
            worker.publish("next", "x")
        sys.settrace(None)
        worker.publish("next", "y")
    assert server.snapshot()["disconnects"]["replaced"] > 10
    assert (idle.poll(), other.stats()["messages"]["retries"]) == (None, 0)
    running.ack()


def test_a_time_limit_that_strikes_in_the_socket_fails_no_other_threads_publish(
    server, connect, background, monkeypatch
):
    def send_and_be_struck(sock, data):
        count = real_send(sock, data)
        if threading.get_ident() == me:
            raise TimeLimit
        return count

    def publish_steadily():
        sent = 0
        while not done.is_set():
            sent += bool(client.publish("q", "steady"))
        return sent

    client, me, done = connect(server), threading.get_ident(), threading.Event()
    client.declare_group("q", "g")
    steady, real_send = background(publish_steadily), socket.socket.send
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "send", send_and_be_struck)
        while server.snapshot()["disconnects"]["replaced"] < 5:
            with suppress(TimeLimit):
                client.publish("other", "x", optional=True)
    done.set()
    assert steady.result(PATIENCE) == client.groups()[0].waiting
