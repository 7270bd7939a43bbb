"""The status server, over real sockets."""

import base64
import http.client
import itertools
import json
import socket
import subprocess
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from router.server import pacing
from router.server.status import http as admin_server
from router_admin.app import create_app
from tests.support.processes import tool, until

PATHS = ("/", "/api/status", "/metrics", "/api/search?q=x", "/static/page.js", "/no/such/page")


@pytest.fixture
def server(embed):
    return embed(admin=":0")


def fetch(server, path, method="GET", **headers):
    connection = http.client.HTTPConnection(server.admin_addr, timeout=30)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return SimpleNamespace(code=response.status, text=response.read().decode())


def open_socket(server, cleanup):
    host, port = server.admin_addr.split(":")
    return cleanup.enter_context(socket.create_connection((host, port), timeout=30))


def test_the_snapshot_has_slots_in_pages_worst_first(server, connect, dial):
    named = connect(server, name="Álice")
    sender = dial(server)
    deaf = dial(server, receive_buffer=4_096)
    sender.fill(deaf.id)
    slots = json.loads(fetch(server, "/api/status?rows=2").text)["slots"]
    assert (slots["total"], slots["used"], slots["pages"]) == (32, 3, 16)
    assert [(row["slot"], row["state"]) for row in slots["rows"]] == [(2, "stalled"), (0, "active")]
    (row,) = json.loads(fetch(server, "/api/status?filter=%C3%A1LI").text)["slots"]["rows"]
    assert row["generation"] == str(named.id.generation)
    assert fetch(server, "/api/status?page=two").code == 400


def test_a_place_that_the_server_did_not_give_is_refused(embed):
    server = embed(admin=":0", groups=["q=g"])
    for path in ("deaths", "partitions", "batch-jobs", "jobs"):
        for place in (2**63, -(2**63), f"{2**63}+0+p", f"0+{2**63}+p", "x", "f" * 66):
            query = f"pattern=q&name=g&state=waiting&place={place}"
            assert fetch(server, f"/api/{path}?{query}").code == 400


def test_it_only_reads(server):
    for path in (*PATHS, "/healthz"):
        assert {fetch(server, path, m).code for m in ("POST", "PUT", "DELETE", "OPTIONS")} == {405}
    assert vars(fetch(server, "/", "HEAD")) == {"code": 200, "text": ""}


def test_without_a_token_a_foreign_host_is_refused(server):
    for host in ("localhost:9004", "LOCALHOST", "127.0.0.1", "[::1]:80"):
        assert fetch(server, "/api/status", Host=host).code == 200
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com", "router"):
        assert fetch(server, "/api/status", Host=host).code == 403
    beyond_loopback = create_app(None, None, loopback=False).test_client()
    hosts = "router:9004", "10.0.0.5", "example.com"
    assert [beyond_loopback.get("/", headers={"Host": h}).status_code for h in hosts] == [
        200,
        200,
        403,
    ]


def test_with_a_token_only_the_probe_is_open(embed, connect):
    server = embed(admin=":0", token="sésame")
    client = connect(server, token="sésame")
    client.send(client.id, "a private payload")
    for wrong in (
        "",
        "Bearer",
        "Bearer sesame",
        "Basic !!!",
        "Basic " + base64.b64encode(b":x").decode(),
    ):
        assert {fetch(server, path, Authorization=wrong).code for path in PATHS} == {401}
    for right in ("Bearer sésame".encode(), b"Basic " + base64.b64encode("me:sésame".encode())):
        pages = [fetch(server, path, Authorization=right, Host="any.example") for path in PATHS]
        assert [page.code for page in pages] == [200, 200, 200, 200, 200, 404]
        assert not any("same" in page.text or "private" in page.text for page in pages[:3])
    assert vars(fetch(server, "/healthz")) == {"code": 200, "text": "ok\n"}


def test_metrics_pass_promtool_and_their_labels_are_bounded(embed, connect):
    odd = 'a"b\\n{é}🎉'
    server = embed(admin=":0", metric_groups=50, groups=[f"q.{n}=g" for n in range(50)])
    client = connect(server)
    client.subscribe(odd, group=odd)
    client.publish(odd, "x")
    text = fetch(server, "/metrics").text
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert len(families["router_group_backlog_messages"]) == 50
    samples = [sample[1:3] for sample in families["router_group_backlog_messages"]]
    assert ({"pattern": odd, "group": odd}, 1) in samples
    assert families["router_subscriptions"][0].value == 51
    assert families["router_groups_left_out"][0].value == 1
    assert families["router_store_used_bytes"][0].value == 256 + len(odd.encode()) + 1
    assert families["router_store_commit_seconds"][-2].value >= 2
    checked = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert (checked.returncode, checked.stderr) == (0, b"")


def test_metrics_count_each_groups_jobs_and_the_states(embed, connect):
    server = embed(admin=":0", groups=["idle=g"])
    client = connect(server)
    jobs = client.subscribe("q", group="g", window=1)
    client.publish_many("q", ["x"] * 5, priority=1)
    client.publish_many("q", ["x"] * 3, partition="p")
    client.publish_many("q", ["x"] * 3, delay=3_600)
    jobs.receive().ack()
    jobs.receive().reject()
    jobs.receive()
    client.cancel(client.publish("q", "x", delay=60))
    client.publish_many("q", ["x"] * 2, expires=0.001)
    until(lambda: client.stats()["discards"]["expired"] == 2)
    client.pause("q", "g")
    families = text_string_to_metric_families(fetch(server, "/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    of_group = {s.name: s.value for s in samples if s.labels.get("pattern") == "q"}
    expected = {
        "router_group_published_total": 14,
        "router_group_cancelled_total": 1,
        "router_group_expired_total": 2,
        "router_group_done_total": 1,
        "router_group_failed_total": 1,
        "router_group_died_total": 1,
        "router_group_wait_seconds_count": 3,
        "router_group_run_seconds_count": 2,
        "router_group_held_back_messages": 0,
        "router_group_waiting_messages": 5,
        "router_group_in_flight_messages": 1,
        "router_group_delayed_messages": 3,
        "router_group_dead_letters": 1,
        "router_group_paused": 1,
        "router_group_failing": 0,
        "router_group_hung": 0,
    }
    assert {name: of_group[name] for name in expected} == expected
    states = {s.labels["state"]: s.value for s in samples if "state" in s.labels and s.value}
    assert states == {"paused": 1, "unattended": 1}


def test_a_trouble_lines_command_goes_to_the_server_that_it_is_about(embed, connect, spawn):
    server = embed(admin=":0", groups=["it's=g"])
    client = connect(server)
    client.pause("it's", "g")
    (line,) = json.loads(fetch(server, "/api/status").text)["trouble"]
    _, printed, _ = spawn(["routerctl", "stats", "--server", f"localhost:{server.port}"]).finish()
    assert line.replace("127.0.0.1", "localhost") in printed.decode()
    assert spawn(["sh", "-c", line.split("`")[1]]).finish()[0] == 0
    assert not client.groups()[0].paused


def test_a_long_answer_lets_the_router_run_meanwhile(embed, connect, background, monkeypatch):
    monkeypatch.setattr(pacing, "SLICE_SECONDS", 0)
    server = embed(admin=":0", groups=[f"q.{n}=g" for n in range(20)])
    client, scrape = connect(server), background(fetch, server, "/metrics")
    for n in itertools.takewhile(lambda _: not scrape.done(), itertools.count()):
        with client.subscribe("plain"):
            client.declare_group(f"r.{n}", "g")
            client.delete_group(f"r.{n}", "g")
    assert scrape.result().text.count("router_group_paused{") in (20, 21)


def test_idle_clients_give_way_to_a_probe(server, cleanup, connect):
    idle = [open_socket(server, cleanup) for _ in range(32)]
    for sock in idle:
        sock.sendall(b"GET /healthz HTTP/1.0\r\n")
    assert fetch(server, "/healthz").code == 200
    assert connect(server).ping() > 0
    assert idle[0].recv(100) == b""
    idle[1].sendall(b"\r\n")
    assert idle[1].recv(100).startswith(b"HTTP/1.1 200")


def test_requests_that_wait_their_turn_give_way_to_a_probe(server, cleanup, monkeypatch):
    monkeypatch.setattr(pacing, "REST_FACTOR", 10**9)
    for _ in range(80):
        open_socket(server, cleanup).sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
    assert fetch(server, "/healthz").code == 200


def test_a_slow_client_has_a_deadline(server, cleanup, monkeypatch):
    monkeypatch.setattr(admin_server, "DEADLINE", 0.1)
    assert open_socket(server, cleanup).recv(100) == b""


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1_000, 200),
        (b"GET /healthz HTTP/1.0\r\nX: ".ljust(16_380, b"x") + b"\r\n\r\n", 200),
        (b"GET /healthz HTTP/1.0\r\nX: ".ljust(16_381, b"x") + b"\r\n\r\n", 431),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\nshort", 405),
        (b"\xff\x00 nonsense\r\n\r\n", 400),
        (b"GET / HTTP/1.0\r\n" + b"X: y\r\n" * 101 + b"\r\n", 400),
        (b"GET /healthz HTTP/1.0\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
        (b"GET /healthz HTTP/1.0\r\nContent-Length : 1\r\n\r\na", 400),
        (
            b"GET / HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n",
            400,
        ),
        (b"\r\nGET http://localhost/readyz HTTP/1.1\r\nHost: example.com\r\n\r\n", 200),
        (b"GET http://example.com/ HTTP/1.1\r\nHost: localhost\r\n\r\n", 403),
    ],
    ids=[
        "pipelined",
        "longest",
        "too long",
        "unfinished body",
        "nonsense",
        "many headers",
        "two lengths",
        "space before colon",
        "length beside chunks",
        "blank line and URL",
        "foreign URL",
    ],
)
def test_a_connection_gets_one_answer(server, cleanup, capfd, caplog, request_bytes, status):
    sock = open_socket(server, cleanup)
    sock.sendall(request_bytes)
    answer = sock.makefile("rb").read()
    assert (answer.count(b"\r\n\r\n"), int(answer.split()[1])) == (1, status)
    server.shutdown()
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_starting_looks_up_no_name(embed, monkeypatch):
    monkeypatch.setattr("gevent.socket.getfqdn", None)
    assert fetch(embed(admin=":0"), "/healthz").code == 200
