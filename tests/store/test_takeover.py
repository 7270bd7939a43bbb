"""Stopping, expiry, batches and paces through a restart and a takeover, beside an old worker."""

import pytest

import router
from tests.support.processes import python, until

OLD_WORKER = """
import sys, router
with router.connect(sys.argv[1], timeout=30) as client:
    for job in client.subscribe("old", group="g"):
        print(job.payload.decode(), flush=True)
        job.nack() if input() == "fail" else job.ack()
"""


@pytest.mark.parametrize("fault", ["a restart", "a takeover"])
def test_all_of_it_goes_on(fault, serve, spawn, postgres, releases, tmp_path, cleanup):
    store = tmp_path / "store" if fault == "a restart" else postgres.new_url()
    first = serve("--store", store, "--group", "q=g", "--group", "old=g")
    ports = [first.port, *([serve("--store", store).port] if fault == "a takeover" else [])]
    address = ",".join(f"127.0.0.1:{port}" for port in ports)
    client = cleanup.enter_context(router.connect(address, timeout=30))
    client.declare_group("q", "g", partition_rate="1/h")
    old, jobs = (
        spawn(python(OLD_WORKER, address), cwd=releases(2)),
        client.subscribe("q", group="g"),
    )
    stopped = client.publish("old", "stopped", batch="b", key="k")
    client.publish("old", "successor", batch="b", key="k", replace=old.line() == "stopped")
    client.publish_many("q", ["first", "too early"], partition="p")
    jobs.receive().ack()
    running, job = client.publish("q", "running", batch="b"), jobs.receive()
    client.publish("q", "step", after="b")
    expiring = client.publish("q", "", delay=60, expires=1, batch="b")

    first.end()
    if fault == "a restart":
        serve("--store", store, port=first.port)
    assert client.cancel(running, running=True)
    until(lambda: job.cancelled)
    job.nack()
    old.stdin.write(b"fail\n")
    assert (old.line(), client.job(stopped).reason) == ("successor", "replaced")
    old.stdin.write(b"ack\n")
    assert jobs.receive(30).payload == b"step"
    assert (client.batch("b")[1:], client.job(expiring).reason) == ((0, 1, 0, 3), "expired")
    assert [each.payload for each in client.peek("q", "g")] == [b"too early"]
