"""Programs that stand between a user and the API: curl with --retry, and nginx."""

import json
import os
import shutil
import socket
from contextlib import suppress

import pytest

from tests.support.processes import ROOT, free_port, needs, tool, until

NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass http://{upstream}; proxy_read_timeout {timeout}; }}
    }}
}}
"""


@pytest.fixture
def nginx(spawn, tmp_path):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    needs(program, "nginx is not installed")

    def is_listening(port):
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    def start(port, upstream, timeout):
        text = NGINX.format(port=port, upstream=upstream, timeout=timeout)
        (config := tmp_path / "nginx.conf").write_text(text)
        process = spawn([program, "-p", tmp_path, "-c", config, "-e", tmp_path / "nginx.log"])
        until(lambda: is_listening(port))
        return process

    return start


@pytest.fixture
def curl(spawn):
    """Start a post that curl repeats by itself. It prints the last answer's status."""

    def start(address, path, data):
        options = "--retry", 30, "--noproxy", "*", "--no-progress-meter", "-w", "%{http_code}"
        url = f"http://{address}/v1/{path}"
        return spawn([tool("curl"), "-q", *options, url, "--data-binary", data])

    return start


def last_answer(process):
    *_, body, status = process.finish()[1].splitlines()
    return int(status), json.loads(body)


def test_curl_does_not_repeat_a_batch_that_was_partly_accepted(
    embed, call, connect, curl, tmp_path
):
    web = call(server := embed(store_size=2**20))
    payloads = [f"{n:01000}" for n in range(800)]

    def post(jobs):
        (file := tmp_path / "batch.json").write_text(json.dumps(jobs))
        return curl(server.http_addr, "batches/q", f"@{file}")

    status, body = last_answer(post(payloads))
    accepted = body["accepted"]
    assert (status, accepted) == (422, web.counts()["waiting"])
    rest = post(payloads[accepted:][:100])  # of which nothing fits, so curl repeats it
    assert "Will retry" in rest.notice()
    jobs, ran = connect(server).subscribe("q", group="g", window=800), []
    for _ in range(accepted):
        with jobs.receive(30) as job:
            ran.append(job.payload.decode())
    assert last_answer(rest)[0] == 202
    ran += [jobs.receive(30).payload.decode() for _ in range(100)]
    assert (ran, web.counts()["waiting"]) == (payloads[: accepted + 100], 0)


def test_curl_does_not_repeat_a_request_that_reached_its_service(server, connect, curl):
    service = connect(server, name="pay")
    failing = curl(server.http_addr, "requests/pay?timeout=30", "1")
    service.receive(30).fail("charged, but no receipt")
    unanswered = curl(server.http_addr, "requests/pay?timeout=0.05", "2")
    answers = [last_answer(each) for each in (failing, unanswered)]
    assert [(status, body["code"]) for status, body in answers] == [
        (424, "remote_error"),
        (424, "timed_out"),
    ]


def test_the_node_worker_waits_behind_nginx(embed, call, connect, spawn, nginx, curl, tmp_path):
    port, address = free_port(), f"127.0.0.1:{free_port()}"
    server = embed(http=address, store=tmp_path / "store")
    hasty, url = nginx(port, address, "100ms"), f"http://127.0.0.1:{port}"
    worker = spawn([tool("node"), ROOT / "docs/worker.mjs", "q", "g"], env={"ROUTER_URL": url})
    assert worker.notice().startswith("waiting: 504")
    web = call(server)
    until(lambda: not web.counts()["members"])  # the take has ended with the proxy's connection

    hasty.end()
    nginx(port, address, "70s")
    server.shutdown()
    publisher = curl(f"127.0.0.1:{port}", "queues/q?key=k", "hello")
    assert "Will retry" in publisher.notice()
    until(lambda: worker.notice().startswith("waiting: 502"))
    client = connect(embed(http=address, store=tmp_path / "store"))
    status, published = last_answer(publisher)
    assert (status, client.result(published["id"], timeout=30)) == (202, b"HELLO")
    assert (client.job(published["id"]).attempt, worker.poll()) == (1, None)
