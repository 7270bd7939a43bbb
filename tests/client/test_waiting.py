"""Serving several subscriptions from one thread, or from another event loop."""

import select

import pytest

import router
from tests.support.processes import PATIENCE, Restartable, free_port, until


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
