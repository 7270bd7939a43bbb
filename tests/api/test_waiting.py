"""The calls that wait: how many there may be, and what is left when their callers have gone."""

import pytest

from router.core.protocol import job_calls
from router.core.shares import Shares
from router.server.http import line
from tests.server.test_accounts import account
from tests.support.processes import until
from tests.support.web import a_take, raw, status_from

TAKE = {"pattern": "q", "group": "g", "retry_timeout": 600}


@pytest.mark.parametrize("after", [b"", b"\r\n"], ids=["alone", "and more"])
@pytest.mark.parametrize("kind", ["take", "lookup", "lookup by key", "request"])
def test_a_caller_that_has_gone_holds_nothing(
    embed, call, connect, write, monkeypatch, kind, after
):
    monkeypatch.setattr(line, "MAX_WAITING", 1)
    monkeypatch.setattr(job_calls, "MAX_LOOKUPS", 3)
    monkeypatch.setattr(line, "Shares", lambda *terms: waits.append(Shares(*terms)) or waits[0])
    waits = []
    web, _ = call(server := embed()), connect(server, name="deaf")
    id = web.post("queues/q", b"", delay=600, key="k").body["id"]
    request = {
        "take": a_take(wait=60),
        "lookup": raw("GET", f"jobs/{id}?wait=60"),
        "lookup by key": raw("GET", "job?queue=q&key=k&wait=60"),
        "request": raw("POST", "requests/deaf?timeout=60"),
    }[kind]

    for _ in range(4):  # which is more than the engine has places for
        with write(server, request) as sock:
            until(lambda: waits and waits[0].used)
            assert web("GET", f"jobs/{id}", wait=60).error == (429, "limit")
            sock.sendall(after)
        until(lambda: not waits[0].used)
    assert web("GET", f"jobs/{id}", wait=0.01).body["state"] == "delayed"
    assert (web.counts()["members"], server.snapshot()["slots"]["used"]) == (0, 1)


def test_a_call_that_need_not_wait_is_served_when_no_more_may_wait(embed, call, write, monkeypatch):
    monkeypatch.setattr(line, "MAX_WAITING", 1)
    web = call(server := embed(groups=["q=g", "idle=g"]))
    write(server, a_take(pattern="idle", wait=60))
    until(lambda: web.counts("idle")["members"])
    assert (web.take(), web.post("take", TAKE | {"wait": 60}).error) == ([], (429, "limit"))
    ids = web.post("batches/q", ["1", "2"]).body["ids"]
    taken = web.take() + web.take(wait=60)
    assert ([job["id"] for job in taken], web.settle(taken[0], "ack")) == (ids, 204)
    assert [web("GET", f"jobs/{id}", wait=60).status for id in ids] == [200, 429]


def test_a_lookup_waits_for_the_group_that_it_may_see(embed, call, background, tmp_path):
    reader = account("mail").replace('read = ["mail.>"]', 'read = ["shop.>"]')
    (file := tmp_path / "accounts.toml").write_text(account("shop") + reader)
    server = embed(accounts=file, groups=["shop.q=shop", "shop.q=mail"])
    shop, mail = call(server, "shop"), call(server, "mail")
    id = shop.post("queues/shop.q", b"").body["id"]
    shop.settle(shop.take("shop.q", "shop")[0], "ack", b"the shop's")
    assert mail("GET", f"jobs/{id}", wait=0.01).body["state"] == "waiting"
    waiting = background(call(server, "mail"), "GET", f"jobs/{id}", wait=60)
    mail.settle(mail.take("shop.q", "mail")[0], "ack", b"the mail's")
    assert waiting.result(30).body["result"] == "the mail's"


def test_one_account_cannot_take_every_wait(embed, call, write, monkeypatch, tmp_path):
    monkeypatch.setattr(line, "MAX_WAITING", 16)
    (file := tmp_path / "accounts.toml").write_text(account("shop") + account("mail"))
    server = embed(accounts=file, groups=["shop.q=shop", "mail.q=mail"])
    shop, mail = call(server, "shop"), call(server, "mail")

    def a_take_of(team):
        return a_take(f"Authorization: Bearer {team}", pattern=f"{team}.q", group=team, wait=60)

    for _ in range(15):
        write(server, a_take_of("shop"))
    until(lambda: shop.counts("shop.q", "shop")["members"] == 15)
    assert status_from(write(server, a_take_of("shop"))) == 429
    blame = "the account shop holds 15 of the 16 HTTP waits"
    assert [blame in each for each in server.snapshot()["trouble"]].count(True) == 1
    waiting = write(server, a_take_of("mail"))
    until(lambda: mail.counts("mail.q", "mail")["members"])
    mail.post("queues/mail.q", b"")
    assert status_from(waiting) == 200


def test_requests_count_among_their_accounts_slots_only_while_they_last(
    embed, call, connect, tmp_path
):
    (file := tmp_path / "accounts.toml").write_text(account("shop"))
    web = call(server := embed(accounts=file, slots=4), "shop")
    for _ in range(5):
        assert web.post("requests/shop.nobody").error == (404, "unavailable")
    for _ in range(3):
        connect(server, token="shop")
    assert web.post("requests/shop.nobody").error == (429, "limit")
    assert server.snapshot()["slots"]["used"] == 3
