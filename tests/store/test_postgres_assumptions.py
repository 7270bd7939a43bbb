"""What failover assumes about PostgreSQL, on servers, roles and poolers that are set otherwise."""

import logging
import re
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

import router
from router.store.database import SessionLost
from router.store.location import shared_store
from router.store.postgres import lock as postgres_lock
from router.store.postgres import pooler
from tests.support.postgres import Postgres, as_role, in_database
from tests.support.processes import PATIENCE, free_port, one_line, until
from tests.support.relay import Relay

CANNOT_END = "may not watch or end"


@pytest.fixture
def open_store(cleanup):
    return lambda url: cleanup.enter_context(closing(shared_store(url)()))


def leads(server):
    return server.snapshot()["health"] != "standby"


def logged(caplog, words):
    return sum(words in line for line in caplog.messages)


def test_a_router_starts_and_takes_over_under_a_publication(postgres, own_database, embed):
    postgres.admin("CREATE PUBLICATION p FOR ALL TABLES", "own")
    leader, standby = (embed(store=own_database, groups=["q=g"]) for _ in range(2))
    with router.connect(f"{leader.addr},{standby.addr}", timeout=PATIENCE) as client:
        client.publish("q", "before")
        leader.shutdown()
        client.publish("q", "after")
        assert [job.payload for job in client.peek("q", "g")] == [b"before", b"after"]
    unidentified = """
        SELECT relname FROM pg_class WHERE relnamespace = current_schema()::regnamespace
            AND relkind = 'r' AND relreplident <> 'f'
            AND oid NOT IN (SELECT indrelid FROM pg_index WHERE indisprimary)
    """
    assert in_database(own_database, unidentified) == []


def test_a_job_is_not_accepted_without_its_replica(cleanup, embed, connect, background, caplog):
    def cancel_the_wait():
        waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        return primary.admin(f"SELECT pg_cancel_backend(pid) {waiting}")

    primary = cleanup.enter_context(Postgres.started(durable=False))
    primary.admin("ALTER ROLE router SET client_min_messages = error")
    primary.admin("ALTER ROLE router SET synchronous_commit = local")
    replica = cleanup.enter_context(primary.with_replica(free_port()))
    client = connect(embed(store=primary.new_url()))
    client.declare_group("q", "g")
    replica.crash()
    publishing = background(client.publish, "q", "x")
    until(cancel_the_wait)
    until(lambda: logged(caplog, "is in doubt") or publishing.done())
    # Leading again takes a commit, which is no better for being cancelled too.
    until(lambda: publishing.done() or cancel_the_wait())
    until(lambda: logged(caplog, "is in doubt") > 1 or publishing.done())
    assert not publishing.done()
    assert logged(caplog, "commits wait until one connects") == 1
    replica.start()
    publishing.result()
    assert [job.payload for job in client.peek("q", "g")] == [b"x"]


@pytest.mark.parametrize(("commit", "kept"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_a_roles_defaults_are_overridden(postgres, open_store, commit, kept):
    settings = {
        "synchronous_commit": (commit, kept),
        "client_min_messages": ("error", "warning"),
        "default_transaction_isolation": ("serializable", "read committed"),
        "statement_timeout": ("3s", "0"),
        "lock_timeout": ("1ms", "0"),
        "idle_session_timeout": ("3s", "0"),
        "idle_in_transaction_session_timeout": ("3s", "0"),
        "enable_indexscan": ("off", "on"),
    }
    role = postgres.new_role(**{name: given for name, (given, _) in settings.items()})
    database = open_store(as_role(role, postgres.new_url()))
    assert database.try_lock()
    for name, (_, wanted) in settings.items():
        assert database.execute("SELECT current_setting(?)", [name]) == [(wanted,)], name


@pytest.mark.parametrize(
    ("role", "words"),
    [
        ({"default_transaction_read_only": "on"}, "default_transaction_read_only on"),
        ({"clauses": ""}, "may not read and write all its tables"),
        ({"clauses": "IN ROLE pg_read_all_data"}, "may not read and write all its tables"),
    ],
)
def test_a_standby_that_could_not_lead_does_not_start(postgres, embed, role, words):
    embed(store=(url := postgres.new_url()))
    with pytest.raises(OSError, match=words):
        embed(store=as_role(postgres.new_role(**role), url) + "&target_session_attrs=any")


def test_a_standby_for_a_newer_format_does_not_start(postgres, embed):
    embed(store=(url := postgres.new_url()))
    in_database(url, "UPDATE store SET format = 99")
    with pytest.raises(OSError, match="it has format 99"):
        embed(store=url)


def test_each_risky_setting_is_logged_once(cleanup, embed, caplog):
    def risks():
        return re.findall(r"the store \S+ has (.*), so ", caplog.text)

    cluster = cleanup.enter_context(Postgres.started())
    embed(store=cluster.new_url()).shutdown()
    assert risks() == []
    cluster.crash()
    cluster.configure(fsync="off", full_page_writes="off", autovacuum="off", track_activities="off")
    cluster.start()
    host = f"127.0.0.1:{cluster.port}"
    caplog.set_level(logging.INFO)
    server = embed(store=cluster.new_url().replace(host, f"{host},{host}"))
    cluster.admin("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'router'")
    until(lambda: logged(caplog, "leading;") > 1)
    server.shutdown()
    assert risks() == [
        "fsync off",
        "full_page_writes off",
        "autovacuum or track_counts off",
        "track_activities off",
        "no synchronous_standby_names",
    ]


def test_a_frozen_leader_is_replaced_by_a_standby_with_no_power_over_it(postgres, serve, connect):
    url = postgres.new_url()
    leader, standby = (
        serve("--store", as_role(postgres.new_role(role="router"), url), "--group", "q=g")
        for _ in range(2)
    )
    until(lambda: CANNOT_END in standby.notice())
    with connect(leader) as client:
        client.publish("q", "before")
    leader.send_signal(signal.SIGSTOP)
    until(lambda: "leading;" in standby.notice())
    leader.send_signal(signal.SIGCONT)
    until(lambda: "standing by" in leader.notice())
    assert [job.payload for job in connect(standby).peek("q", "g")] == [b"before"]


def test_a_leader_that_falls_silent_in_a_transaction_can_stand_by(
    postgres, open_store, monkeypatch
):
    url = postgres.new_url()
    monkeypatch.setattr(postgres_lock, "SILENT_SECONDS", 1)
    leader, other = open_store(url), open_store(url)
    assert leader.try_lock(to_lead=True)
    with pytest.raises(SessionLost), leader.transaction(sync=True):
        until(other.try_lock)


@pytest.mark.parametrize("has_own_login", [False, True])
def test_a_standby_with_set_role_ends_a_silent_session(
    postgres, open_store, embed, caplog, monkeypatch, has_own_login
):
    """Its power comes from the role that it logs in as, or else from the one that it sets."""
    url, role = postgres.new_url(), postgres.new_role(role="router")
    assert open_store(as_role(role, url)).try_lock()
    if has_own_login:
        mighty = postgres.new_role("IN ROLE router, pg_read_all_stats, pg_signal_backend")
        role = postgres.new_role(f"NOINHERIT IN ROLE {mighty}", role=mighty)
    monkeypatch.setattr(postgres_lock, "SILENT_SECONDS", 1)
    standby = embed(store=as_role(role, url))
    until(lambda: leads(standby))
    standby.shutdown()
    assert not logged(caplog, CANNOT_END)


@pytest.mark.parametrize(
    ("leader", "grants"),
    [
        ({}, "pg_read_all_stats"),
        ({}, "pg_signal_backend"),
        ({"clauses": "SUPERUSER"}, "pg_read_all_stats, pg_signal_backend"),
        ({"track_activities": "off"}, "pg_read_all_stats, pg_signal_backend"),
    ],
)
def test_a_standby_that_cannot_end_a_silent_session_says_so_and_stays(
    postgres, open_store, monkeypatch, leader, grants
):
    url = postgres.new_url()
    assert open_store(as_role(postgres.new_role(**leader | {"role": "router"}), url)).try_lock()
    monkeypatch.setattr(postgres_lock, "SILENT_SECONDS", 0)
    standby = open_store(as_role(postgres.new_role(f"IN ROLE router, {grants}"), url))
    assert not standby.try_lock(to_lead=True)
    assert CANNOT_END in standby.risks()[-1]


def test_a_standby_that_may_not_call_the_function_says_so_too(postgres, own_database, open_store):
    postgres.admin("REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC", "own")
    assert open_store(own_database).try_lock()
    standby = open_store(own_database)
    assert not standby.try_lock(to_lead=True)
    assert CANNOT_END in standby.risks()[-1]


def test_a_pooler_in_transaction_mode_is_refused(postgres, spawn):
    url = postgres.new_url()
    with postgres.pooler(pool_mode="transaction") as port:
        pooled = url.replace(f":{postgres.port}/", f":{port}/")
        line = one_line(spawn(["slot-router", "--ephemeral", "--store", pooled]).finish(), 3)
    assert "is behind a pooler in transaction or statement mode" in line
    assert in_database(url, "SELECT current_schema()") == [(None,)]


@pytest.mark.parametrize("size", [2, 20])
def test_a_pooler_in_session_mode_works_even_with_no_session_to_spare(postgres, embed, size):
    with postgres.pooler(pool_mode="session", default_pool_size=size) as port:
        url = postgres.new_url().replace(f":{postgres.port}/", f":{port}/")
        leader, standby = (embed(store=url, groups=["q=g"]) for _ in range(2))
        assert (leads(leader), leads(standby)) == (True, False)
        with standby, router.connect(f"{leader.addr},{standby.addr}", timeout=PATIENCE) as client:
            client.publish("q", "before")
            leader.shutdown()
            client.publish("q", "after")
            assert [job.payload for job in client.peek("q", "g")] == [b"before", b"after"]


class Before14(Relay):
    """Those versions do not announce that they take writes, so libpq asks as it connects."""

    def _pump(self, source, sink):
        def send(data):
            sink.sendall(data.replace(b"in_hot_standby", b"something_else"))

        changed = SimpleNamespace(sendall=send, setsockopt=sink.setsockopt, shutdown=sink.shutdown)
        super()._pump(source, changed)


def test_before_14_a_standby_starts_behind_a_pooler_with_no_session_to_spare(
    postgres, cleanup, open_store, monkeypatch
):
    monkeypatch.setattr(pooler, "WAIT_SECONDS", 0.2)
    port = cleanup.enter_context(postgres.pooler(pool_mode="session", default_pool_size=2))
    relay, direct = cleanup.enter_context(Before14(port)), postgres.new_url()
    url = direct.replace(f":{postgres.port}/", f":{relay.port}/")
    open_store(url)  # it takes the other session of the pool
    assert open_store(direct).try_lock()
    assert not open_store(url).try_lock()
