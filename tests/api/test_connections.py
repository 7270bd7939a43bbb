"""Who may call the API, and what a caller can cost the others."""

import json
import ssl
from http.client import HTTPSConnection

import pytest

from router.server.http import api_server, line
from tests.server.test_accounts import account
from tests.support import certificates
from tests.support.processes import until
from tests.support.web import a_take, raw, status_from

POST = b"POST /v1/queues/q HTTP/1.1\r\nHost: localhost\r\n"
LIMIT = 4 * 2**20


def test_stalled_uploads_give_way(server, web, write):
    for _ in range(8):  # which take all the memory for bodies
        write(server, POST + b"Content-Length: %d\r\n\r\n" % LIMIT + bytes(LIMIT - 1))
    assert web.post("queues/q", b"small").status == 202
    assert web.insist("queues/q", bytes(LIMIT)).status == 202


def test_a_reply_needs_memory_as_a_body_does(server, web, connect, background, monkeypatch):
    monkeypatch.setattr(line.Bounds, "make_room", lambda _, size: not size)
    service, asked = connect(server, name="echo"), background(web.post, "requests/echo", b"")
    service.receive(30).reply(bytes(LIMIT))
    assert asked.result(30).error == (424, "no_reply")


def test_idle_connections_give_way_and_waiting_calls_are_bounded(
    server, call, client, write, monkeypatch
):
    monkeypatch.setattr(api_server, "MAX_HTTP_CONNECTIONS", 4)
    monkeypatch.setattr(line, "MAX_WAITING", 2)
    takes = [write(server, a_take(wait=60)) for _ in range(2)]
    until(lambda: client.groups()[0].members == 2)
    idle, web = [write(server, b"") for _ in range(9)], call(server)
    assert (status_from(write(server, a_take(wait=60))), idle[0].recv(1)) == (429, b"")
    assert web.post("batches/q", ["1", "2"]).status == 202
    assert list(map(status_from, takes)) == [200, 200]


def test_without_a_token_a_web_page_cannot_publish(web):
    for headers in ({"Origin": "null"}, {"Host": "rebound.example"}):
        assert web.post("queues/q", b"", headers=headers).error == (403, "forbidden")
    assert web.post("queues/q", b"", headers={"Host": "LocalHost:1"}).status == 202


def test_a_health_check_needs_no_token_and_may_name_any_host(embed, call):
    for server in (embed(), embed(token="secret")):
        web = call(server)
        assert web.probe("readyz", Host="balancer.example") == (200, b"ready\n")
        assert [web.probe("readyz", "HEAD"), web.probe("healthz")] == [(200, b""), (200, b"ok\n")]


def test_a_server_that_drains_is_not_ready(embed, call, connect, background):
    server = embed(drain_timeout=30)
    web, client = call(server), connect(server)
    messages = client.subscribe("plain")
    client.publish("plain", "which it waits for")
    message, stopping = messages.receive(30), background(server.shutdown)
    until(lambda: web.probe("readyz") == (503, b"draining\n"))
    message.ack()
    stopping.result(30)


def test_with_tls_and_a_token(embed, call, tmp_path):
    files = certificates.make(tmp_path)
    server = embed(token="secret", tls_cert=files.cert, tls_key=files.key)

    def caller(token):
        context = ssl.create_default_context(cafile=files.ca)
        return call(server, token, HTTPSConnection(server.http_addr, context=context, timeout=30))

    for token in (None, "wrong"):
        assert caller(token).post("queues/q", b"").error == (401, "bad_token")
    web, payload = caller("secret"), "x" * 2**20
    assert web.post("queues/q", payload, headers={"Origin": "https://a.example"}).status == 202
    assert [job["payload"] for job in web.take(wait=30)] == [payload]


def test_a_team_can_touch_nothing_of_another_and_loses_its_calls_with_its_token(
    embed, call, connect, background, tmp_path
):
    (file := tmp_path / "accounts.toml").write_text(account("shop") + account("mail"))
    server = embed(accounts=file, groups=["shop.q=shop"])
    own, other, group = call(server, "shop"), call(server, "mail"), ("shop.q", "shop")
    connect(server, token="shop", name="shop.api")
    id = own.post("batches/shop.q", ["taken", "waiting"]).body["ids"][1]
    (job,), names = own.take(*group), {"pattern": "shop.q", "group": "shop"}
    answers = [
        *(
            other.post(path, [])
            for path in ("queues/shop.q", "batches/shop.q", "requests/shop.api")
        ),
        other.post("take", names | {"retry_timeout": 1}),
        *(
            other.post(f"leases/{job['lease']}/{how}")
            for how in ("ack", "nack", "release", "reject", "hold")
        ),
        *(other(method, f"jobs/{id}") for method in ("GET", "DELETE")),
        *(other(method, "job", queue="shop.q", key="k") for method in ("GET", "DELETE")),
        *(other(method, "group", **names) for method in ("GET", "PUT")),
    ]
    assert [answer.error for answer in answers] == [(403, "forbidden")] * 15
    assert len(own.take(*group)) == 1
    waiting = background(call(server, "shop").take, *group, wait=60)
    until(lambda: own.counts(*group)["members"])
    file.write_text(account("shop", "new"))
    assert isinstance(waiting.exception(30), ConnectionError)
    assert own.post("queues/shop.q", b"").error == (401, "bad_token")


def test_a_grant_is_checked_when_the_body_has_come(embed, call, write, tmp_path):
    (file := tmp_path / "accounts.toml").write_text(account("shop") + account("mail"))
    server = embed(accounts=file, token="admin", groups=["shop.q=shop", "mail.q=mail"])
    admin, socks = call(server, "admin"), []
    for team in ("shop", "mail"):
        admin.post(f"queues/{team}.q", b"x")
        headers = f"Authorization: Bearer {team}", "Expect: 100-continue"
        publish = raw("POST", f"queues/{team}.q", b"late", *headers)
        for request in (publish, a_take(*headers, pattern=f"{team}.q", group=team)):
            socks.append((sock := write(server, request[:-1]), request[-1:]))
            assert sock.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
    file.write_text(account("mail").replace("mail.>", "other.>"))
    shop = call(server, "shop")
    until(lambda: shop("GET", "group", pattern="shop.q", group="shop").status == 401)
    for sock, rest in socks:
        sock.sendall(rest)
    assert [status_from(sock) for sock, _ in socks] == [401, 401, 403, 403]
    assert [admin.counts(f"{team}.q", team)["waiting"] for team in ("shop", "mail")] == [1, 1]


def a_batch(count=1, size=0):
    return raw("POST", "batches/q", json.dumps([""] * count).encode().ljust(size))


@pytest.mark.parametrize(
    ("request_of", "limit", "statuses"),
    [
        (lambda n: a_batch(count=n), 1_024, [202, 400, 400]),
        (lambda n: a_batch(size=n), 2**20, [202, 413, 413]),
        (lambda n: a_take(count=n), 256, [200, 400, 400]),
        (lambda n: a_take(wait=n), 60, [200, 400, 400]),
    ],
    ids=["jobs", "json", "take", "wait"],
)
def test_a_request_at_a_limit_is_served_and_any_past_it_refused(
    server, web, write, request_of, limit, statuses
):
    web.post("queues/q", b"for a take")
    sizes = limit, limit + 1, 10 * limit
    assert [status_from(write(server, request_of(size))) for size in sizes] == statuses
