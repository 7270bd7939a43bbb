"""What is particular to a store in PostgreSQL: its URL, its lock, and the standby."""

import json
import os
import signal
from collections import Counter
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

import router
from router.store.postgres.url import PostgresUrl
from router.store.store import Store
from soak import failover
from tests.core.rig import Rig
from tests.support.postgres import PASSWORD, in_database
from tests.support.processes import free_port, one_line, until
from tests.support.stores import QuickStore


def ready(server):
    try:
        with urlopen(f"http://{server.admin_addr}/readyz") as response:
            return response.status
    except HTTPError as error:
        with error:
            return error.code


@pytest.mark.timeout(180)
@pytest.mark.soak
def test_no_publish_fails_and_no_job_is_lost_or_repeated_through_one_of_each_fault():
    faults = ["freeze", *failover.FAULTS]
    figures = failover.failover(faults, long_job=3)
    assert {fault: figures[fault] for fault in failover.FAULTS} == Counter(faults)


def test_a_standby_takes_no_clients_until_the_leader_has_stopped(postgres, embed):
    url = postgres.new_url()
    leader, standby = (embed(store=url, admin="127.0.0.1:0", groups=["q=g"]) for _ in range(2))
    assert (ready(leader), ready(standby), standby.snapshot()["health"]) == (200, 503, "standby")
    with pytest.raises(router.Unreachable, match="is a standby"):
        router.connect(standby.addr)
    with router.connect(f"{standby.addr},{leader.addr}", timeout=30) as client:
        client.publish("q", "before")
        leader.shutdown()
        client.publish("q", "after")
        assert [job.payload for job in client.peek("q", "g")] == [b"before", b"after"]
    assert ready(standby) == 200


def test_routers_on_different_schemas_both_lead(postgres, embed):
    odd = postgres.new_url() + "%22%3B%20%C3%A9%3F"
    assert [embed(store=url).snapshot()["health"] for url in (postgres.new_url(), odd)] == [
        "ok"
    ] * 2


def test_a_leader_whose_session_is_ended_drops_its_clients_and_leads_again(
    postgres, serve, connect
):
    server = serve("--store", postgres.new_url() + "&application_name=ended", "--group", "q=g")
    client = connect(server)
    before = client.id
    postgres.admin(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'ended'"
    )
    client.publish("q", "x")
    assert (client.id != before, client.groups()[0].waiting) == (True, 1)
    assert PASSWORD not in json.dumps(client.stats())
    server.terminate()
    code, _, log = server.finish()
    assert (code, PASSWORD in log, log.count("leading;")) == (0, False, 2)


def test_a_standby_whose_session_falls_silent_makes_another(postgres, embed):
    url = postgres.new_url()
    leader, standby = embed(store=url), embed(store=url + "&application_name=silent")
    find = "SELECT pid FROM pg_stat_activity WHERE application_name = 'silent'"
    began = postgres.admin("SELECT now()")[0][0]
    ((pid,),) = until(
        lambda: postgres.admin(f"{find} AND query_start > '{began}' AND query LIKE '%lock%'")
    )
    os.kill(pid, signal.SIGSTOP)
    try:
        leader.shutdown()
        until(lambda: standby.snapshot()["health"] == "ok")
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_standby_stops_on_a_signal(postgres, serve):
    url = postgres.new_url()
    _, standby = serve("--store", url), serve("--store", url)
    until(lambda: "standing by: another router leads" in standby.notice())
    standby.send_signal(signal.SIGTERM)
    assert standby.finish()[0] == 0


@pytest.mark.parametrize(
    ("spoil", "code", "words"),
    [
        (lambda url: url.replace(PASSWORD, PASSWORD * 2), 3, "password authentication failed"),
        (lambda url: url.replace("/router?", "/none?"), 3, 'database "none" does not exist'),
        (lambda url: url.replace("/router?", "/postgres?"), 3, "permission denied"),
        (lambda _: f"postgres://a:{PASSWORD}@127.0.0.1:{free_port()}/a", 3, "Connection refused"),
        (lambda url: url.replace(PASSWORD, f"a@{PASSWORD}"), 2, "malformed"),
        (lambda url: url.replace(PASSWORD, f"1/{PASSWORD}"), 2, "malformed"),
        (lambda url: url.replace(PASSWORD, f"%z{PASSWORD}"), 2, "malformed"),
        (lambda url: url.replace("://", ":/"), 2, "must be a folder"),
        (lambda _: f"host=127.0.0.1 password={PASSWORD}", 2, "must be a folder"),
        (lambda url: url + "&sslmod=require", 2, "unknown option 'sslmod'"),
        (lambda url: url + "x" * 63, 2, "1 to 63"),
    ],
)
def test_a_bad_url_gets_one_line_without_the_password(postgres, spawn, spoil, code, words):
    command = ["slot-router", "--ephemeral", "--store", spoil(postgres.new_url())]
    line = one_line(spawn(command).finish(), code)
    assert (words in line, PASSWORD in line) == (True, False), line


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("db/router?ssl=true&pgbouncer=true", "has the unknown option 'pgbouncer'"),
        ("db/router?user=me@corp&currentSchema=a", "has the unknown option 'currentSchema'"),
        (f"db/router?passwd={PASSWORD}", "has the unknown option 'passwd'"),
        ("db/router?sslmode", "must give 'sslmode' as sslmode=VALUE"),
        ("db/router?options=-c%20jit=off", "must give 'options' as options=VALUE"),
        (f"db/router?password=%z{PASSWORD}", "must give 'password' as password=VALUE"),
        (f"db/router?password=a&{PASSWORD}=b", "option 2 of the store's URL is not valid"),
        (f"db/router?pwd%3D{PASSWORD}", "has the unknown option 'pwd'"),
        (f"me:1/a?{PASSWORD}=a@db/router", "option 1 of the store's URL is not valid"),
        (f"me:a@b/c?{PASSWORD}&d@db/router", "option 1 of the store's URL is not valid"),
        (f"me:%z{PASSWORD}@db/router?sslmode=require", "is malformed"),
    ],
)
def test_a_bad_option_is_named_unless_it_may_be_part_of_the_password(rest, words):
    with pytest.raises(ValueError, match=words) as raised:
        PostgresUrl.parse(f"postgresql://{rest}")
    assert PASSWORD not in str(raised.value)


def test_a_newer_format_is_left_alone(postgres, embed):
    url = postgres.new_url()
    embed(store=url).shutdown()
    in_database(url, "UPDATE store SET format = 99")
    with pytest.raises(OSError, match="it has format 99"):
        embed(store=url)


def test_a_copy_needs_a_stopped_source_and_an_empty_target(postgres, embed, spawn, tmp_path):
    def refusal(old, new):
        return one_line(spawn(["slot-router", "--store", old, "--copy-to", new]).finish(), 3)

    url = postgres.new_url()
    server = embed(store=url, groups=["q=g"])
    embed(store=tmp_path, groups=["r=h"]).shutdown()
    assert "a router is using it" in refusal(url, tmp_path)
    server.shutdown()
    assert "is not empty" in refusal(url, tmp_path)
    assert "there is no store in" in refusal(tmp_path / "typo", url)


def test_a_start_takes_a_few_statements_however_many_groups_have_jobs(postgres):
    rig = Rig(store=QuickStore(postgres.new_url()), groups=[f"q=g{n}" for n in range(300)])
    for priority in (0, 9):
        rig.client().publish(b"q", b"job", priority=priority)
    statements, execute = [], rig.store.disk.execute
    rig.store.disk.execute = lambda *statement: statements.append(statement) or execute(*statement)
    totals = Store(rig.store.disk).load().totals.values()
    assert [len(each.lanes) for each in totals if each.lanes] == [2] * 300
    assert len(statements) < 50
