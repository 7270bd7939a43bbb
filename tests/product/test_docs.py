"""Every example in the docs, run as it is written. The runbook and tasks are tested apart."""

import configparser
import itertools
import json
import os
import re
import signal
import sqlite3
import ssl
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import yaml

import router
from router.api.endpoints import OPERATIONS
from router.cli.ctl import routerctl
from router.cli.serve import serve
from router.wire import frames
from tests.product.manual import PAGES, blocks, follows
from tests.support import certificates
from tests.support.postgres import Postgres
from tests.support.processes import BIN, ROOT, free_port, one_line, tool, until


@pytest.fixture
def server(page, embed):
    return embed(page.port, store_size=2**26)


def await_subscribers(server, count):
    until(lambda: server.snapshot()["subscriptions"]["subscribers"] == count)


@follows("README.md")
def test_the_readme(page, tmp_path):
    venv = BIN.parent  # as it is, whatever its age
    page.changes["make "] = f"make -s VENV={venv} -o {venv}/.installed -o {venv}/.installed-dev "
    page.env |= {"MAKEFLAGS": "", "ARGS": ""}
    assert page.shell("make run", cwd=ROOT).line() == str(page.port)
    page.save("hello.py")
    page.changes[".venv/bin/"] = ""
    both = page.shell("routerctl worker")
    assert (both.line(), both.line(), both.wait()) == ("sent Ada an invoice for 120", "True", 0)
    page.env["ARGS"] = f"-n 0 -p no:cacheprovider --basetemp {tmp_path}/t tests/wire -k ranges"
    code, output, _ = page.shell("make test", cwd=ROOT).finish()
    assert (code, b"1 passed" in output) == (0, True)


@follows("docs/how-to/queues.md")
def test_queues_and_groups(page):
    page.shell("slot-router").line()
    code, _, said = page.shell("pub jobs.square 7").finish()
    assert (code, page.shows(said)) == (5, True), said
    assert page.shell("declare-group").finish() == (0, b"", "")

    page.save("worker.py")
    worker = page.shell("worker.py &")
    assert (worker.line(), worker.line()) == ("attempt 1", "49")
    assert page.shell("seven").finish()[0] == 0
    assert (worker.line(), worker.line()) == ("attempt 1", "attempt 2")
    list_dead = page.take("routerctl dead").split()
    until(lambda: b"ValueError: invalid literal" in page.start(*list_dead).finish()[1])
    assert re.search(b"key +dozen", page.shell("--key dozen").finish()[1])
    assert page.python("greet.py").finish() == (0, b"hello, Ada\n", "")


@follows("docs/how-to/workers.md")
def test_workers(page, server, connect):
    squares = [str(n * n) for n in (100, *range(10))]
    for runs, file in enumerate(("worker.py", "tasks.py"), 1):
        assert page.python("submit.py").finish() == (0, b"", "")
        worker = page.python(file)
        until(lambda runs=runs: server.snapshot()["messages"]["acked"] == 11 * runs)
        worker.terminate()
        code, printed, errors = worker.finish()
        assert (code, errors, sorted(printed.decode().split())) == (0, "", sorted(squares))
        assert file != "worker.py" or printed.decode().split() == squares
    assert connect(server).groups()[0].delayed == 2
    assert page.shell("routerctl work").finish()[:2] == (0, b"ONE\nTWO\nTHREE\n")


@follows("docs/how-to/jobs.md")
def test_finding_jobs(page, server, connect, tmp_path):
    page.python("exporter.py")
    code, output, errors = page.python("poll.py").finish()
    assert (code, errors, output.splitlines()[-1]) == (0, "", b"b's3://exports/17.csv'")
    assert b"in_flight 50%" in output
    shown = page.shell("routerctl job ").finish()[1].decode()
    assert re.search(
        "state +done.*result +s3://exports/17.csv.*exports +done +1 +report-17", shown, re.S
    )
    assert page.python("button.py").finish() == (0, b"cancelled cancelled\n", "")
    remind, debounce, traced = map(page.python, ("remind.py", "debounce.py", "traced.py"))
    assert remind.finish() == (0, b"b'in 7 days'\nTrue\n", "")
    assert debounce.finish() == (0, b"doc-9 b'edit 4'\n", "")
    published, taken = traced.finish()[1].split()
    assert published == taken != b"0"

    page.save("relay.py")
    (client := connect(server)).declare_group("orders", "g")
    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as database:
        database.execute(
            "CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, queue, payload)"
        )
        add = "INSERT INTO outbox (queue, payload) VALUES ('orders', ?)"
        database.executemany(add, [[str(n)] for n in range(20)])
        dies_before_its_delete = (
            "import os, relay, router, sqlite3; database = sqlite3.connect('shop.db'); "
            "database.set_trace_callback(lambda sql: 'DELETE' in sql and os.kill(os.getpid(), 9)); "
            "relay.relay(database, router.connect())"
        )
        assert page.start(sys.executable, "-c", dies_before_its_delete).finish()[0] == -9
        page.python("relay.py"), page.python("relay.py")
        database.executemany(add, [[str(n)] for n in range(20, 200)])
        until(lambda: not database.execute("SELECT 1 FROM outbox").fetchall())
    assert sorted(int(job.payload) for job in client.peek("orders", "g", 999)) == list(range(200))
    assert client.stats()["messages"]["duplicates"] >= 21


@follows("docs/how-to/batches.md")
def test_a_fan_out_whose_publisher_worker_and_server_are_killed(page, connect):
    def has_done(count):
        return lambda: (batch := client.batch("doc-17")) and batch.done >= count

    (server := page.start("slot-router")).line()
    client, publisher = connect(page), page.python("split.py")
    until(has_done(0))
    publisher.end()
    worker, publisher = page.python("reader.py"), page.python("split.py")
    until(has_done(30))
    worker.end()
    page.python("reader.py")
    until(has_done(80))
    server.end()
    page.start("slot-router")
    assert publisher.finish() == (0, b"997 words, and 1 unreadable\n", "")
    assert page.shell("routerctl batch").finish()[:2] == (
        0,
        b"0 unfinished, 201 done, 1 dead, 0 cancelled\n",
    )


@follows("docs/how-to/when.md")
def test_choosing_when(page, server, connect):
    hooks, tenants, nightly = map(page.python, ("hooks.py", "tenants.py", "nightly.py"))
    assert hooks.finish() == (0, b"ada created\nbo created\nada paid\nbo paid\n", "")
    assert tenants.finish()[1] == b"['large', 'large', 'large', 'small', 'large']\n"
    assert page.shell("--rate").finish() == (0, b"", "")
    assert page.python("caller.py").line() == "200"
    (job,) = connect(server).find_jobs("calls", "callers", state="delayed")
    assert (job.attempt, nightly.finish()) == (1, (0, b"", ""))
    listed = page.shell("unschedule").finish()[1].decode()
    assert re.search(
        r"nightly +0 3 \* \* \* Europe/Berlin +- +in .*often +every 5min", listed, re.S
    )
    assert [each.name for each in connect(server).schedules()] == ["nightly"]


@follows("docs/how-to/web-app.md")
def test_the_web_app(page, server, connect, tmp_path):
    tool("curl")
    page.save("shop.py")
    with (tmp_path / "shop.py").open("a") as module:
        module.write("router = 'as FastAPI has it'\n")
    page.env["HOME"] = "."  # for gunicorn's control socket
    page.shell("gunicorn")
    page.await_port(8000)
    assert page.shell("curl").finish() == (0, b"The order is placed.\n", "")
    client = connect(server)
    urlopen(f"http://127.0.0.1:{page.ports[8000]}/orders", b"id=17&item=teapot").close()
    (job,) = client.peek("orders.*", "billing")
    assert job.payload == b'{"id": "17", "item": "teapot"}'
    client.delete_group("orders.*", "billing")
    with pytest.raises(HTTPError, match="503") as refused:
        urlopen(f"http://127.0.0.1:{page.ports[8000]}/orders", b"id=18&item=cup")
    refused.value.close()


@follows("docs/how-to/idempotent.md")
def test_the_idempotent_handler(page, server, connect, tmp_path):
    client = connect(server)
    client.declare_group("orders.*", "billing")
    client.publish_many("orders.placed", [f'{{"id": "{n}", "item": "teapot"}}' for n in (1, 2, 2)])
    page.save("billing.py")
    dies_before_its_ack = (
        "import billing, os, router; jobs = router.connect().subscribe('orders.*', group='billing')"
        "; billing.bill(jobs.receive()); os._exit(1)"
    )
    assert page.start(sys.executable, "-c", dies_before_its_ack).finish() == (1, b"", "")
    page.python("billing.py")
    until(lambda: server.snapshot()["messages"]["acked"] == 3)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        invoices = database.execute("SELECT item FROM invoices").fetchall()
    assert (invoices, server.snapshot()["messages"]["retries"]) == ([("teapot",)] * 2, 1)


@follows("docs/how-to/telemetry.md")
def test_the_telemetry_feed(page, server):
    dashboard = page.python("dashboard.py")
    await_subscribers(server, 1)
    assert page.python("sensor.py").finish() == (0, b"", "")
    assert dashboard.line() == "telemetry.pump 0 missed 0"
    until(lambda: not dashboard.line().endswith("missed 0"))
    assert server.snapshot()["messages"]["busy"] == 0


@follows("docs/how-to/services.md")
def test_the_replicas(page, server, connect, background):
    replicas, watcher = [page.python("replica.py") for _ in range(3)], connect(server)
    until(lambda: sum(peer.shared for peer in watcher.peers()) == 3)
    words = page.python("caller.py").finish()[1].split()
    assert words[::3] == [b"ONE", b"TWO", b"THREE"]
    assert set(map(int, words[2::3])) == {replica.pid for replica in replicas}

    with pytest.raises(router.RemoteError) as failed:
        watcher.request("upper", b"\xff")
    assert failed.value.reason.startswith("UnicodeDecodeError: ")

    # Each has calls waiting when it is told to stop.
    accepted = server.snapshot()["messages"]["accepted"]
    for replica in replicas:
        replica.send_signal(signal.SIGSTOP)
        os.waitpid(replica.pid, os.WUNTRACED)
    calls = [background(watcher.request, "upper", "late") for _ in range(6)]
    until(lambda: server.snapshot()["messages"]["accepted"] == accepted + 6)
    for replica in replicas:
        replica.terminate()
        replica.send_signal(signal.SIGCONT)
    assert [call.result().split()[0] for call in calls] == [b"LATE"] * 6
    assert [replica.finish()[0] for replica in replicas] == [0] * 3


@follows("docs/how-to/frameworks.md")
def test_celery_and_dramatiq(page, server):
    page.save("shop.py", "mail.py")
    celery = page.shell("celery -A")
    until(lambda: celery.line() == "5")
    dramatiq = page.shell("dramatiq mail")
    until(lambda: dramatiq.notice() == "hello, Ada")
    celery.signal_all(signal.SIGKILL)
    assert page.python("gains.py").finish() == (0, b"REVOKED\ndelayed True\n", "")


@follows("docs/how-to/deploy.md")
def test_a_token_and_a_backup_of_a_busy_server(page, embed, connect, tmp_path):
    page.changes["0.0.0.0"] = "127.0.0.1"
    page.shell("--token-file token --store").line()
    assert page.shell("routerctl ping").finish()[1].startswith(b"answered in ")
    client, numbers = connect(page, token=(tmp_path / "token").read_text()), itertools.count()
    client.declare_group("q", "g")
    accepted = client.publish_many("q", map(str, itertools.islice(numbers, 50_000)))
    backup = page.shell("VACUUM")
    while backup.poll() is None:
        client.publish("q", str(next(numbers)))
    assert backup.finish() == (0, b"", "")

    client = connect(embed(store=next(tmp_path.glob("backup-*"))))
    count = client.stats()["subscriptions"]["backlog"]
    jobs = client.subscribe("q", group="g", window=1_024)
    assert count >= accepted
    for n, job in zip(range(count), jobs, strict=False):
        assert int(job.payload) == n
        job.ack()


@pytest.mark.parametrize("files", [None, {}, {"store.db": b""}, {"store.db": b"other" * 999}])
def test_a_backup_of_no_store_fails_and_makes_nothing(spawn, tmp_path, files):
    if files is not None:
        (tmp_path / "store").mkdir()
        for name, content in files.items():
            (tmp_path / "store" / name).write_bytes(content)
    (command,) = (block for block in blocks("docs/how-to/deploy.md") if "VACUUM" in block)
    before = set(tmp_path.rglob("*"))
    line = one_line(spawn(["sh", "-c", command], cwd=tmp_path).finish(), 1)
    assert line.startswith(f"cannot back up the store in {tmp_path}/store: ")
    assert set(tmp_path.rglob("*")) == before


def test_the_systemd_unit_keeps_trying_while_postgresql_is_away(spawn, tmp_path):
    tool("systemd-analyze")
    (unit,) = blocks("docs/how-to/deploy.md", "ini")
    (file := tmp_path / "slot-router.service").write_text(
        unit.replace("/opt/slot-router/bin", str(BIN))
    )
    done = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert (done.returncode, file.name in done.stderr) == (0, False), done.stderr

    (settings := configparser.ConfigParser()).read_string(unit)
    service, away = settings["Service"], f"postgresql://router@127.0.0.1:{free_port()}/router"
    code = spawn(["slot-router", "--ephemeral", "--store", away]).finish()[0]
    assert (code, service["Restart"], service["RestartPreventExitStatus"]) == (3, "on-failure", "2")
    assert (settings["Unit"]["StartLimitIntervalSec"], service["RestartSec"]) == ("0", "2")


def test_the_kubernetes_probes_pass_under_tls_with_no_token_or_certificate(embed, tmp_path):
    files = certificates.make(tmp_path)
    tls = {"tls_cert": files.cert, "tls_key": files.key, "tls_client_ca": files.ca}
    server = embed(admin=":0", token="secret", **tls)
    as_the_kubelet = ssl.create_default_context()
    as_the_kubelet.check_hostname, as_the_kubelet.verify_mode = False, ssl.CERT_NONE
    (probes,) = map(yaml.safe_load, blocks("docs/how-to/deploy.md", "yaml"))
    assert list(probes) == ["livenessProbe", "readinessProbe"]
    for probe in (each["httpGet"] for each in probes.values()):
        url = f"{probe['scheme'].lower()}://{server.admin_addr}{probe['path']}"
        with urlopen(Request(url, headers={"Host": "pod:9004"}), context=as_the_kubelet) as answer:
            assert answer.status == 200


@follows("docs/how-to/accounts.md")
def test_accounts(page):
    server = page.shell("new-token")
    server.line()
    code, _, said = page.shell("ROUTER_TOKEN_FILE").finish()
    assert (code, page.shows(said)) == (1, True), said
    records = (json.loads(line) for line in iter(server.notice, None))
    actions = (each["action"] for each in records if each.get("account") == "shop")
    assert list(itertools.islice(actions, 2)) == ["declare_group", "forbidden"]


@follows("docs/how-to/tls.md")
def test_tls(page, tmp_path):
    tool("openssl")
    server = page.shell("openssl req")
    server.line()
    assert page.shell("routerctl ping").finish()[1].startswith(b"answered in ")
    assert float(page.python("secure.py").finish()[1]) > 0
    server.signal_all(signal.SIGKILL)
    page.await_port(9003, is_open=False)

    clients = certificates.make(tmp_path / "clients")
    clients.cert.rename(tmp_path / "worker.pem")
    clients.key.rename(tmp_path / "worker.key")
    files = "--tls-cert", "cert.pem", "--tls-key", "key.pem", "--tls-client-ca", clients.ca
    page.start("slot-router", "--store", "temporary", "--no-admin", *files).line()
    assert float(page.python("certified.py").finish()[1]) > 0
    assert "demands a client certificate" in page.python("secure.py").finish()[2]


@follows("docs/how-to/failover.md")
def test_a_standby(page, cleanup, embed, connect, tmp_path):
    cluster = cleanup.enter_context(Postgres.started(durable=False))
    for statement in ("DROP DATABASE router", "DROP ROLE router", *page.take("ROLE").splitlines()):
        cluster.admin(statement)
    page.changes |= {"db1": f"127.0.0.1:{cluster.port}", "0.0.0.0": "127.0.0.1"}
    embed(store=tmp_path / "store", groups=["jobs.*=g"]).shutdown()
    assert "copied 1 group" in page.shell("--copy-to").finish()[2]

    (tmp_path / "token").write_text("t")
    page.env |= {"PGPASSWORD": "secret", "ROUTER_TOKEN": "t"}
    command, other = page.take("--token-file"), str(page.ports[9013])
    leader = page.start(*command.split())
    leader.line()
    standby = page.start(*command.replace(str(page.port), other).split(), "--no-admin")
    standby.line()
    leader.end()
    page.changes |= {"router-a": "localhost", "router-b:9003": f"localhost:{other}"}
    assert page.python("publish.py").finish() == (0, b"", "")
    standby.end()

    both = page.shell("schema=mail")
    assert {both.line(), both.line()} == {str(page.port), other}
    assert connect(page, token="t").stats()["store"]["location"].endswith("schema=mail")


@follows("docs/reference/commands.md")
def test_the_load_test(page, server):
    code, output, _ = page.shell("routerctl load").finish()
    assert (code, b"0 lost, 0 duplicated" in output) == (0, True)


@pytest.mark.parametrize(
    "transcript", blocks("docs/reference/protocol.md", "hex"), ids=["base", "queues"]
)
def test_the_protocols_example_bytes(embed, dial, transcript):
    client = dial(embed(first_generation=1), registers=False)
    for line in transcript.splitlines():
        groups = line[2:].partition("  ")[0]
        if line[0] == ">":
            client.write(bytes.fromhex(groups))
        else:
            assert re.fullmatch(groups.replace(" ", "").replace("...", ".*"), client.frame().hex())


@follows("docs/how-to/http.md")
def test_curl_and_the_node_worker_through_restarts(page, connect):
    tool("curl"), tool("jq"), tool("node")
    command = page.take("slot-router").split()
    (server := page.start(*command)).line()
    hello = json.loads(page.shell("PUT").finish()[1].splitlines()[1])["id"]
    server.end()
    patient = page.shell("--retry")
    patient.notice()
    (server := page.start(*command)).line()
    assert json.loads(patient.finish()[1])["duplicate"] is False
    assert page.shell("/take").finish() == (0, b"done by hand\n", "")

    worker, client = page.shell("worker.mjs", cwd=ROOT), connect(page)
    assert client.result(hello, timeout=30) == b"HELLO"
    server.end()
    page.start(*command)
    no_text, long, again = (client.publish("words", it) for it in (b"\xff", "a" * 70_000, "ünd"))
    assert client.result(again, timeout=30) == "ÜND".encode()
    until(lambda: client.job(no_text).state == client.job(long).state == "dead")
    assert ("TypeError" in client.job(no_text).reason, worker.poll()) == (True, None)


def test_the_node_worker_finishes_its_job_when_it_is_stopped(embed, connect, spawn, tmp_path):
    server = embed(http=f"127.0.0.1:{(port := free_port())}", groups=["q=g"])
    slow = "{ console.log(); await sleep(1000); return 'ok' }"
    source = (ROOT / "docs/worker.mjs").read_text().replace("job.payload.toUpperCase()", slow)
    (file := tmp_path / "worker.mjs").write_text(source)
    id = (client := connect(server)).publish("q", "x")
    worker = spawn([tool("node"), file, "q", "g"], env={"ROUTER_URL": f"http://127.0.0.1:{port}"})
    worker.line()
    worker.terminate()
    assert (worker.finish()[0], client.job(id).result) == (0, b"ok")


def test_every_frame_option_and_command_is_documented():
    for name, layout in vars(frames).items():
        if isinstance(layout, frames.Layout):
            assert (
                f"| {layout.type} | {name.title().replace('_', '')} |"
                in PAGES["docs/reference/protocol.md"]
            )
    for option in {option.opts[0] for option in serve.params} - {"--version", "-h"}:
        assert f"| `{option}" in PAGES["docs/reference/server.md"]
    for endpoint in OPERATIONS:
        path = re.sub("{(.*?)}", lambda match: match[1].upper(), endpoint.path)
        assert f"| `{endpoint.method} {path}`" in PAGES["docs/reference/http.md"]
    for name in routerctl.commands:
        assert f"`{name}" in PAGES["docs/reference/commands.md"]


def test_every_page_with_examples_has_a_test():
    sources = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    tested = {"docs/how-to/runbook.md", *re.findall(r'@follows\("(.*)"\)', sources)}
    assert {name for name in PAGES if blocks(name)} == tested


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for name, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / name).parent / (file or Path(name).name)
            assert target.exists(), (name, file)
            assert not anchor or anchor in anchors(target.read_text()), (name, file, anchor)
