"""Two teams and a monitor on one server, through the real client."""

import json
import threading
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

import router
from router.wire.names import hash_token
from tests.support.processes import until


def account(name, *tokens):
    hashes = json.dumps([hash_token(token.encode()) for token in tokens or [name]])
    grants = "".join(f'{grant} = ["{name}.>"]\n' for grant in ("write", "read", "serve"))
    return f"[{name}]\ntokens = {hashes}\n" + (
        'role = "monitor"\n' if name == "monitor" else grants
    )


@pytest.fixture
def file(tmp_path):
    """As an editor on Windows saves it."""
    text = "".join(map(account, ("shop", "mail", "monitor")))
    (path := tmp_path / "accounts.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.fixture
def server(embed, file):
    return embed(accounts=file, token="root", admin="127.0.0.1:0")


@pytest.mark.parametrize(
    ("who", "owner"), [("shop", "mail"), ("mail", "shop"), ("monitor", "shop")]
)
def test_nothing_of_a_team_can_be_touched_or_seen_by_another(server, connect, who, owner):
    queue, name = f"{owner}.q", f"{owner}.api"
    own, other = connect(server, token=owner, name=name), connect(server, token=who)
    with own.subscribe(queue, group=owner) as jobs:
        own.publish(queue, "dead")
        jobs.receive(30).reject()
    id = own.publish(queue, "secret", key="k")
    own.schedule(queue, "", name="n", cron="@yearly")
    calls = {
        "publish": lambda: other.publish(queue, ""),
        "publish_many": lambda: other.publish_many(queue, [bytes(100_000)]),
        "send": lambda: other.send(name, ""),
        "send_many": lambda: other.send_many(own.id, [""], headers={"a": "b"}),
        "request": lambda: other.request(own.id, ""),
        "subscribe": lambda: other.subscribe(queue, group=owner),
        "a group of its own": lambda: other.subscribe(queue, group=who),
        "the other's group name": lambda: other.subscribe(f"{who}.q", group=owner),
        "a tap": lambda: other.subscribe(">", tap=True),
        "a name": lambda: connect(server, token=who, name=f"{owner}.other"),
        "job": lambda: other.job(id),
        "result": lambda: other.result(id),
        "cancel": lambda: other.cancel(id),
        "retry": lambda: other.retry(id),
        "batch": lambda: other.batch(queue),
        "batch_jobs": lambda: list(other.batch_jobs(queue)),
        "a batch's cancel": lambda: other.cancel(batch=queue),
        "by its key": lambda: other.cancel(queue=queue, key="k"),
        "schedule": lambda: other.schedule(queue, "", name="n", every=1),
        "unschedule": lambda: other.unschedule(queue, "n"),
        "release": lambda: other.release(f"1/1/{queue}", ""),
        "kick": lambda: other.kick(name),
    }
    for call in ["declare_group", "delete_group", "pause", "resume", "peek", "purge", "find_jobs"]:
        calls[call] = lambda call=call: getattr(other, call)(queue, owner)
    calls |= {} if who == "monitor" else {"stats": other.stats, "peers": other.peers}
    for call in calls.values():
        with pytest.raises(router.Refused, match=f"the account {who} lacks ") as refusal:
            call()
        assert refusal.value.code == "forbidden"

    empty = [
        "groups",
        "schedules",
        "list_dead_letters",
        "purge_dead_letters",
        "requeue_dead_letters",
    ]
    assert [list(getattr(other, call)() or ()) for call in empty] == [[]] * 5
    with pytest.raises(TimeoutError):
        other.dead_letters().receive(0.2)
    harmless = [
        "close",
        "fileno",
        "id",
        "max_payload",
        "name",
        "ping",
        "receive",
        "stop",
        "wait",
        "wake",
        "stats",
        "peers",
        "dead_letters",
    ]
    assert {each for each in dir(other) if each[0] != "_"} <= {*calls, *empty, *harmless}
    assert [(each.waiting, each.dead) for each in own.groups()] == [(1, 1)]
    assert (len(own.schedules()), own.cancel(id), own.requeue_dead_letters()) == (1, True, 1)


def test_write_alone_allows_calling_cancelling_and_following_a_job(
    embed, connect, file, background
):
    file.write_text(
        account("mail") + account("shop").replace('write = ["shop.>"]', 'write = "mail.>"')
    )
    server = embed(accounts=file)
    shop, mail = connect(server, token="shop"), connect(server, token="mail", name="mail.api")
    jobs = mail.subscribe("mail.q", group="mail")
    done, waiting = (shop.publish("mail.q", "secret", headers={"a": "b"}) for _ in range(2))
    seen = {name for name, value in shop.job(waiting)._asdict().items() if value}
    assert (seen, shop.cancel(waiting)) == ({"id", "queue", "state", "published_at"}, True)
    jobs.receive(30).ack("sent")
    reply = background(shop.request, "mail.api", "")
    assert mail.receive(30).reply("hi")
    assert (shop.result(done, timeout=30), reply.result(30)) == (b"sent", b"hi")


def test_the_status_is_for_monitors_and_admins_and_shows_accounts(server, connect):
    def get(token):
        request = Request(
            f"http://{server.admin_addr}/api/status", headers={"Authorization": f"Bearer {token}"}
        )
        try:
            with urlopen(request) as response:
                return [row["account"] for row in json.load(response)["slots"]["rows"][:2]]
        except HTTPError as error:
            with error:
                return error.code

    _, monitor = connect(server, token="shop"), connect(server, token="monitor")
    names = [peer.account for peer in monitor.peers()]
    assert names == ["shop", "monitor"]
    assert list(map(get, ("monitor", "root", "shop", "wrong"))) == [names, names, 403, 401]


def test_a_token_is_replaced_and_no_call_fails(
    server, connect, file, tmp_path, monkeypatch, background, caplog
):
    def save(text):
        reloads = caplog.text.count("the accounts") + caplog.text.count("old accounts")
        file.write_text(text)
        until(
            lambda: caplog.text.count("the accounts") + caplog.text.count("old accounts") > reloads
        )

    def call_on():
        while not is_over.is_set():
            assert client.request("shop.api", "x") == b"x"

    caplog.set_level("INFO")
    (token := tmp_path / "token").write_text("shop\r\n")
    monkeypatch.setenv("ROUTER_TOKEN_FILE", str(token))
    client, service, is_over = connect(server), connect(server, name="shop.api"), threading.Event()
    left_behind, id = connect(server, token="shop", timeout=1), client.id
    background(lambda: [message.reply(message.payload) for message in service])
    calls = background(call_on)
    save("[shop")
    save(account("shop", "shop", "new"))
    token.write_text("new\n")
    save(account("shop", "new"))
    with pytest.raises(router.ConnectionLost):
        left_behind.ping()
    is_over.set()
    assert (calls.result(30), client.id) == (None, id)


@pytest.mark.parametrize("form", ["text", "json"])
def test_each_change_is_one_line_in_which_names_stay_text(serve, connect, file, form):
    server = serve("--accounts", file, "--log-format", form.upper())
    client, key = connect(server, token="shop"), 'x" account=root \u2028'
    for _ in range(2):
        client.declare_group("shop.q", "shop", retries=1)
        client.schedule("shop.q", "", name="n", cron="@yearly")
    client.publish("shop.q", "", key=key)
    client.cancel(queue="shop.q", key=key)
    client.publish_many("shop.q", (router.NewJob(bytes(100), delay=n) for n in range(1, 501)))
    client.purge("shop.q", "shop", dry_run=True), client.purge("shop.q", "shop")
    (
        client.pause("shop.q", "shop"),
        client.unschedule("shop.q", "n"),
        client.delete_group("shop.q", "shop"),
    )
    with pytest.raises(router.Refused):
        client.publish("mail.q", "")
    server.terminate()
    lines = [line for line in server.finish()[2].splitlines() if "127.0.0.1" in line][1:]
    if form == "json":
        records = list(map(json.loads, lines))
        found = [(each["action"], each["account"], each["count"]) for each in records]
        assert (records[2]["key"], records[0]["policy"]) == (key, {"retries": 1})
    else:
        found = [
            (w[2], w[3].removeprefix("account="), int(w[-1].removeprefix("count=")))
            for w in map(str.split, lines)
        ]
        assert r' key="x\" account=root \u2028" ' in lines[2]
    actions = [
        "declare_group",
        "schedule",
        "cancel",
        "purge",
        "pause",
        "unschedule",
        "delete_group",
        "forbidden",
    ]
    counts = {"purge": 500, "delete_group": 0}
    assert found == [(action, "shop", counts.get(action, 1)) for action in actions]


def test_a_bad_file_stops_the_start_and_a_level_quietens_the_log(spawn, serve, file):
    quiet = serve("--accounts", file, "--log-level", "warning")
    quiet.terminate()
    assert quiet.finish()[::2] == (0, "")
    file.write_text('[shop]\ntokens = ["hunter2"]')
    code, _, errors = spawn(["slot-router", "--ephemeral", "--accounts", file]).finish()
    assert (code, "'shop'" in errors, "hunter2" in errors, errors.count("\n")) == (
        2,
        True,
        False,
        1,
    )


@pytest.mark.parametrize("name", ["ROUTER_TOKEN", "ROUTER_TOKEN_FILE"])
def test_a_token_in_the_servers_environment_is_no_admins(serve, connect, file, tmp_path, name):
    (token_file := tmp_path / "token").write_text("shop")
    env = {name: "shop" if name == "ROUTER_TOKEN" else str(token_file)}
    server = serve("--accounts", file, env=env)
    with pytest.raises(router.Refused, match="the account shop lacks"):
        connect(server, token="shop").declare_group("mail.q", "mail")
    until(lambda: "a token in the environment is ignored" in server.notice())
    token_file.write_text("root")
    server = serve("--accounts", file, "--token-file", token_file)
    connect(server, token="root").declare_group("mail.q", "mail")


@pytest.mark.parametrize(("option", "verb"), [("--requeue", "requeued"), ("--purge", "purged")])
def test_a_team_sweeps_its_own_dead_letters_with_routerctl(server, connect, spawn, option, verb):
    clients = {name: connect(server, token=name) for name in ("shop", "mail")}
    for name, client in clients.items():
        with client.subscribe(f"{name}.q", group=name) as jobs:
            client.publish(f"{name}.q", "x")
            jobs.receive(30).reject()
    env = {"ROUTER_SERVER": server.addr, "ROUTER_TOKEN": "shop"}
    code, out, _ = spawn(["routerctl", "dead", option, "--json"], env=env).finish()
    assert (code, json.loads(out)) == (0, {verb: 1, "left": 0})
    assert [client.groups()[0].dead for client in clients.values()] == [0, 1]


def test_a_team_that_takes_every_slot_that_it_can_leaves_some_for_the_others(embed, file, connect):
    server = embed(accounts=file, token="root", slots=48)
    for _ in range(45):
        connect(server, token="shop")
    with pytest.raises(router.Refused, match="the account shop holds 45 of the 48 slots") as error:
        connect(server, token="shop")
    assert error.value.code == "limit"
    assert connect(server, token="mail").groups() == []
    line = connect(server, token="root").stats()["trouble"][0]
    assert line.startswith("A call was refused at a limit: the account shop holds 45")
