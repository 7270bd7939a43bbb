"""TLS from end to end: the server, the status server, both clients and the commands."""

import http.client
import json
import logging
import random
import signal
import socket
import ssl
import sys
import threading
import urllib.error
import urllib.request
from contextlib import closing, suppress

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import router
from router.server import watching
from router.server.sockets import tls
from tests.client.conftest import connect as either_client  # noqa: F401
from tests.support import certificates
from tests.support.processes import PATIENCE, free_port, one_line, python, until

NO_CERTIFICATE = (
    "holds no certificate in PEM form: ASCII text, with BEGIN and END each at the start of a line"
)


@pytest.fixture
def files(tmp_path):
    return certificates.make(tmp_path / "ours")


@pytest.fixture
def strangers(tmp_path):
    return certificates.make(tmp_path / "theirs")


@pytest.fixture
def secure(embed, files):
    """Start a server with TLS, and give it an `address`."""

    def start(files=files, **fields):
        server = embed(tls_cert=files.cert, tls_key=files.key, **fields)
        server.address = f"tls://127.0.0.1:{server.port}"
        return server

    return start


@pytest.fixture
def reach(either_client, files):  # noqa: F811
    """Connect to an address, once with each client."""

    def start(address, **options):
        trust = {"tls_ca": files.ca} if address.startswith("tls://") else {}
        return either_client(type("To", (), {"port": address}), **trust | options)

    return start


@pytest.fixture
def warnings(caplog):
    """What the server has said of handshakes, without the peers' addresses."""
    caplog.set_level(logging.WARNING)
    return lambda: [
        line.partition(" failed: ")[2] for line in caplog.messages if "TLS handshake" in line
    ]


@pytest.fixture
def raw_socket(cleanup):
    return lambda port: cleanup.enter_context(
        socket.create_connection(("127.0.0.1", port), PATIENCE)
    )


@pytest.fixture
def renewals(caplog, monkeypatch):
    """What a server that looks at its files often has said of them."""
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.02)
    caplog.set_level(logging.INFO)
    return lambda: [line for line in caplog.messages if "TLS certificate" in line]


def showing(files):
    return {"tls_cert": files.cert, "tls_key": files.key}


def status_of(server, path, context, method="GET"):
    with closing(http.client.HTTPSConnection(server.admin_addr, context=context)) as connection:
        connection.request(method, path)
        return connection.getresponse().status


def context_of(trusted, shown=None):
    context = ssl.create_default_context(cafile=trusted.ca)
    if shown:
        context.load_cert_chain(shown.cert, shown.key)
    return context


def failure(call, *arguments, kind=router.Unreachable, **options):
    with pytest.raises(kind) as raised:
        call(*arguments, **options)
    return str(raised.value)


def test_messages_of_every_size_arrive_whole_and_a_close_sees_the_last_acks_through(secure, reach):
    server, rng = secure(groups=["q=g"]), random.Random(1)
    sizes = [0, 1, 16_383, 16_384, 16_385, 65_000, 2**20, *range(993)]
    payloads = [rng.randbytes(size) for size in sizes]
    assert reach(server.address).publish_many("q", payloads) == 1_000
    worker = reach(server.address)
    jobs = worker.subscribe("q", group="g", window=256)
    for payload in payloads:
        job = jobs.receive(timeout=PATIENCE)
        assert job.payload == payload
        job.ack()
    worker.close()
    assert server.snapshot()["messages"]["acked"] == 1_000


def test_a_reader_that_falls_behind_gets_all_that_was_accepted(secure, files, raw_socket):
    server = secure()
    reader = context_of(files).wrap_socket(raw_socket(server.port), server_hostname="localhost")
    with reader, reader.makefile("rb") as stream:
        to, payload = router.RouterId.unpack(stream.read(17)[5:]), bytes(range(250)) * 100
        with router.connect(server.address, tls_ca=files.ca) as sender:
            with pytest.raises(router.Busy) as busy:
                sender.send_many(to, iter(lambda: payload, None), timeout=0.2)
            assert busy.value.accepted > 4
            for _ in range(busy.value.accepted):
                assert stream.read(17 + len(payload))[17:] == payload


def test_records_that_arrive_in_pieces(secure, reach, cleanup, raw_socket):
    def pump(source, sink):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(7):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def relay():
        ends = cleanup.enter_context(listener.accept()[0]), upstream
        threading.Thread(target=pump, args=ends, daemon=True).start()
        pump(*reversed(ends))

    upstream = raw_socket(secure().port)
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    threading.Thread(target=relay, daemon=True).start()
    client = reach(f"tls://127.0.0.1:{listener.getsockname()[1]}", name="me")
    client.send("me", bytes(20_000))
    assert client.receive(timeout=PATIENCE).payload == bytes(20_000)
    client.close()


def test_a_client_reconnects(secure, reach):
    address = secure().address
    client = reach(address)
    jobs, before = client.subscribe("q", group="g"), client.id
    reach(address).kick(before)
    client.publish("q", "again")
    assert jobs.receive(timeout=PATIENCE).payload == b"again"
    assert client.id != before


@pytest.mark.parametrize("patch", ["", "from gevent import monkey; monkey.patch_all()"])
def test_a_forked_child_leaves_its_parents_connection_alone(secure, files, spawn, patch):
    source = f"""
        import os, sys, router
        assert "ssl" not in sys.modules
        {patch}
        with router.connect(name="parent") as client:
            before = client.id
            if not os.fork():
                client.send("parent", "hello")
                client.close()
                os._exit(0)
            os.wait()
            client.send("parent", "again")
            print(client.receive(30).payload, client.receive(30).payload, client.id == before)
    """
    env = {"ROUTER_SERVER": secure().address, "ROUTER_TLS_CA": str(files.ca)}
    assert spawn(python(source), env=env).finish()[:2] == (0, b"b'hello' b'again' True\n")


@pytest.mark.parametrize(
    ("flaw", "said", "logged"),
    [
        ({"expired": True}, "certificate has expired", "it says that our certificate has expired"),
        (
            {"names": ["elsewhere"]},
            "IP address mismatch, certificate is not valid for '127.0.0.1'",
            "it rejects our certificate, perhaps for its host names",
        ),
    ],
)
def test_both_ends_name_a_certificates_flaw(secure, reach, tmp_path, warnings, flaw, said, logged):
    flawed = certificates.make(tmp_path / "flawed", **flaw)
    address = secure(flawed).address
    assert failure(reach, address, tls_ca=flawed.ca) == (
        f"TLS with {address} failed: its certificate is not accepted: {said}"
    )
    assert until(warnings) == [logged]


def test_an_unknown_issuer_is_not_trusted_by_default(secure, reach, warnings):
    address = secure().address
    assert failure(reach, address, tls_ca=None) == (
        f"TLS with {address} failed: its certificate is not accepted: unable to get local issuer "
        "certificate; name the issuer's certificate in ROUTER_TLS_CA, --tls-ca or tls_ca="
    )
    assert until(warnings) == ["it does not trust the issuer of our certificate"]


def test_client_certificates(secure, reach, files, strangers):
    server = secure(tls_client_ca=files.ca)
    start = f"TLS with {server.address} failed: it "
    assert failure(reach, server.address) == (
        f"{start}demands a client certificate, and none was given"
    )
    assert failure(reach, server.address, tls_ca=None, tls=context_of(files, strangers)) == (
        f"{start}does not trust the issuer of the client certificate"
    )
    client = reach(server.address, tls_ca=None, tls=context_of(files, files))
    assert client.stats()["slots"]["used"] == 1


def test_an_authority_from_plain_openssl_is_trusted(secure, reach, tmp_path, monkeypatch):
    def as_in_python_3_13(*arguments, create=ssl.create_default_context, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    plain = certificates.make_with_openssl(tmp_path / "plain")
    address = secure(plain, tls_client_ca=plain.ca).address
    assert reach(address, tls_ca=plain.ca, **showing(plain)).ping() > 0
    assert "is not accepted" in failure(reach, address, tls_ca=None, tls=context_of(plain, plain))


def test_an_intermediate_is_trusted_without_its_root_or_its_siblings(secure, reach, tmp_path):
    root = trustme.CA()
    ours, siblings = (
        certificates.make(tmp_path / name, authority=root.create_child_ca()) for name in "ab"
    )
    siblings.cert.write_text(siblings.cert.read_text() + siblings.ca.read_text())
    address = secure(ours, tls_client_ca=ours.ca).address
    assert reach(address, tls_ca=ours.ca, **showing(ours)).ping() > 0
    assert failure(reach, address, tls_ca=ours.ca, **showing(siblings)).endswith(
        "it does not trust the issuer of the client certificate"
    )


def test_tls_at_one_end_only(secure, server, reach, monkeypatch):
    address = f"tls://127.0.0.1:{server.port}"
    assert failure(reach, address) == (
        f"TLS with {address} failed: it does not speak TLS; drop tls://, or give the server "
        "--tls-cert"
    )
    address = f"127.0.0.1:{secure().port}"
    assert failure(reach, address, timeout=0.1).endswith(f"only TLS, write tls://{address}")
    monkeypatch.setattr(tls, "FIRST_BYTE_DEADLINE", 0.05)
    assert failure(reach, address) == f"{address} takes only TLS: write tls://{address}"


def test_a_full_server_says_so(secure, reach):
    address = secure(slots=1).address
    _holder = reach(address)
    assert failure(reach, address, kind=router.Refused).startswith(f"{address} has no free slot")


def test_stalled_handshakes_hold_no_slot_and_give_way(
    secure, files, raw_socket, monkeypatch, warnings
):
    monkeypatch.setattr(tls, "MAX_HANDSHAKES", 4)
    monkeypatch.setattr(tls, "FIRST_BYTE_DEADLINE", PATIENCE)
    server = secure(slots=1)
    stalled = [raw_socket(server.port) for _ in range(6)]
    with router.connect(server.address, tls_ca=files.ca) as client:
        assert client.stats()["slots"]["used"] == 1
    assert [sock.recv(100) for sock in stalled[:3]] == [b""] * 3
    assert until(warnings) == ["it was the oldest of 4 unfinished handshakes"]


def test_a_handshake_has_a_deadline(secure, raw_socket, monkeypatch, warnings):
    monkeypatch.setattr(tls, "HANDSHAKE_DEADLINE", 0.1)
    sock = raw_socket(secure().port)
    sock.sendall(b"\x16\x03\x01")
    assert sock.recv(100) == b""
    assert until(warnings) == ["it did not finish within 0.1 s"]


def test_files_that_the_server_cannot_use(files, strangers, tmp_path):
    def refusal(cert, key, client_ca=None):
        return failure(tls.Tls, cert, key, client_ca, print, kind=ValueError)

    _, cert, key = files
    missing, locked = tmp_path / "missing", tmp_path / "locked"
    locked.write_bytes(
        serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"secret"),
        )
    )
    assert refusal(cert, None) == "--tls-cert needs --tls-key as well"
    assert refusal(None, None, cert) == "--tls-client-ca needs --tls-cert and --tls-key as well"
    for given in (missing, key), (cert, missing), (cert, key, missing):
        assert refusal(*given) == f"cannot read {missing}: No such file or directory"
    assert refusal(key, cert) == refusal(cert, key, key) == f"{key} {NO_CERTIFICATE}"
    assert refusal(cert, cert) == f"{cert} holds no private key in PEM form"
    assert refusal(cert, strangers.key) == (
        f"the key in {strangers.key} does not belong to the first certificate in {cert}"
    )
    assert refusal(cert, locked).startswith(f"the key in {locked} has a password;")


def test_settings_that_a_client_cannot_use(files, server):
    def refusal(address, **options):
        return failure(router.connect, address, kind=(ValueError, TypeError), **options)

    plain, address = server.addr, f"tls://{server.addr}"
    assert refusal(address, tls_ca=files.key) == f"{files.key} {NO_CERTIFICATE}"
    assert refusal(address, tls_ca=files.ca.parent / "no").endswith("No such file or directory")
    assert refusal(address, tls_ca=files.ca, tls=context_of(files)).startswith("give tls or tls_ca")
    assert refusal(address, tls=True).startswith("tls must be an ssl.SSLContext")
    assert refusal(plain, tls_ca=files.ca).endswith(f"would be unencrypted: write {address}")
    assert refusal(f"{address},{plain}").startswith("tls:// covers one address only")
    assert "--tls-cert" in failure(router.start_server, "tls://127.0.0.1:0", kind=ValueError)


def test_sighup_reloads_the_certificate_even_if_nothing_has_changed(serve, files):
    server = serve("--tls-cert", files.cert, "--tls-key", files.key)
    server.send_signal(signal.SIGHUP)
    until(lambda: server.notice().endswith(f"reloaded the TLS certificate from {files.cert}"))


def test_renewed_files_are_used_once_they_fit_and_each_flaw_is_logged_once(
    secure, files, strangers, renewals
):
    def replace(file, text):
        """Return what the server says to it."""
        count, beside = len(renewals()), file.with_suffix(".new")
        beside.write_text(text)
        beside.replace(file)
        return until(lambda: renewals()[count:])

    server = secure(admin="127.0.0.1:0")
    cert, key, issuer = (file.read_text() for file in (strangers.cert, strangers.key, strangers.ca))
    keeping = "keeping the old TLS certificate:"
    with router.connect(server.address, tls_ca=files.ca) as early:
        before = early.id
        assert replace(files.cert, cert) == [
            f"{keeping} the key in {files.key} does not belong to the first certificate in "
            f"{files.cert}"
        ]
        assert replace(files.key, key[:100]) == [
            f"{keeping} {files.key} holds no private key in PEM form"
        ]
        for file, text in (files.cert, cert + issuer[:200]), (files.key, key):
            assert replace(file, text) == [f"{keeping} {files.cert} {NO_CERTIFICATE}"]
            router.connect(server.address, tls_ca=files.ca).close()
        assert replace(files.cert, cert) == [f"reloaded the TLS certificate from {files.cert}"]
        router.connect(server.address, tls_ca=strangers.ca).close()
        assert status_of(server, "/metrics", context_of(strangers)) == 200
        early.ping()
        assert (early.id, sum(keeping in line for line in renewals())) == (before, 4)


def test_a_renewal_by_moving_a_link_covers_the_client_authority(
    secure, files, strangers, tmp_path, renewals
):
    """That is how Kubernetes and certbot renew."""
    (live := tmp_path / "live").symlink_to(files.ca.parent)
    linked = certificates.Files(*(live / file.name for file in files))
    address = secure(linked, tls_client_ca=linked.ca).address
    (tmp_path / "next").symlink_to(strangers.ca.parent)
    (tmp_path / "next").replace(live)
    assert until(renewals) == [f"reloaded the TLS certificate from {linked.cert}"]
    router.connect(address, tls_ca=strangers.ca, **showing(strangers)).close()
    assert failure(router.connect, address, tls_ca=strangers.ca, **showing(files)).endswith(
        "it does not trust the issuer of the client certificate"
    )


def test_a_running_worker_uses_renewed_files(secure, files, spawn):
    def run(job):
        with router.connect(server.address, tls_ca=files.ca, **showing(files)) as client:
            client.publish("q", f"{job}\n")
        return worker.line()

    server = secure(tls_client_ca=files.ca, groups=["q=g"])
    to = "--server", server.address, "--tls-ca", files.ca
    shown = "--tls-client-cert", files.cert, "--tls-client-key", files.key
    worker = spawn(["routerctl", "work", "q", "--group", "g", *to, *shown, "--", "cat"])
    assert run("before") == "before"
    until(lambda: server.snapshot()["messages"]["acked"] == 1)
    server.shutdown()
    certificates.make(files.ca.parent)
    server = secure(tls_client_ca=files.ca, groups=["q=g"], port=server.port)
    assert run("after") == "after"


def test_a_running_client_uses_renewed_files(secure, files, reach):
    server = secure(tls_client_ca=files.ca)
    client = reach(server.address, **showing(files))
    server.shutdown()
    certificates.make(files.ca.parent)
    secure(tls_client_ca=files.ca, groups=["q=g"], port=server.port)
    client.publish("q", "x")
    assert [job.payload for job in client.peek("q", "g")] == [b"x"]


def test_only_the_probes_answer_without_a_client_certificate(secure, files, strangers):
    server, anonymous = secure(tls_client_ca=files.ca, admin="127.0.0.1:0"), context_of(files)
    for path in "/healthz", "/readyz?full=1":
        assert status_of(server, path, anonymous) == 200
        assert status_of(server, path, anonymous, "HEAD") == 200
    for path in "/", "/api/status", "/metrics", "/static/page.js":
        assert status_of(server, path, anonymous) == 403
        assert status_of(server, path, context_of(files, files)) == 200
    for path in "/none", "/healthz/../metrics", "/metrics?/healthz":
        assert status_of(server, path, anonymous) == 403
    with pytest.raises(OSError):
        status_of(server, "/metrics", context_of(files, strangers))


def test_a_probes_session_does_not_open_the_routers_port(secure, files, raw_socket):
    server, context = secure(tls_client_ca=files.ca, admin="127.0.0.1:0"), context_of(files)
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # which resumes without a ticket
    admin = raw_socket(int(server.admin_addr.rpartition(":")[2]))
    with context.wrap_socket(admin, server_hostname="localhost") as probe:
        resuming = {"server_hostname": "localhost", "session": probe.session}
        with pytest.raises(ssl.SSLError):
            context.wrap_socket(raw_socket(server.port), **resuming)


def test_the_status_server(secure, files):
    port = free_port()
    secure(admin=f"127.0.0.1:{port}")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context_of(files))
    )
    with opener.open(f"https://127.0.0.1:{port}/metrics") as answer:
        assert answer.read().count(b"\nrouter_") > 50
    with pytest.raises(urllib.error.HTTPError) as refused:
        opener.open(f"http://127.0.0.1:{port}/metrics")
    assert refused.value.code == 426
    assert refused.value.read() == b"This port takes only TLS: write https://, not http://.\n"


@pytest.mark.parametrize("has_admin", [True, False])
def test_the_probe_needs_no_certificate(secure, files, spawn, warnings, has_admin):
    admin = f"127.0.0.1:{free_port()}"
    server = secure(tls_client_ca=files.ca, admin=admin if has_admin else None)
    env = {"ROUTER_ADMIN": admin, "ROUTER_LISTEN": str(server.port)}
    assert spawn([sys.executable, "-m", "router.cli.probe"], env=env).finish() == (0, b"", "")
    assert warnings() == []


def test_routerctl_and_the_load_tool(secure, files, spawn):
    def run(*words):
        return spawn(["routerctl", *words, "--server", address, "--tls-ca", files.ca]).finish()

    address = secure(tls_client_ca=files.ca).address
    assert one_line(run("listen"), 3).endswith("demands a client certificate, and none was given\n")
    shown = "--tls-client-cert", files.cert, "--tls-client-key", files.key
    assert one_line(run("ping", *shown[:2]), 2).endswith("holds no private key in PEM form\n")
    code, output, _ = run(
        "load", "--clients", 4, "--count", 2_000, "--size", "8k", "--json", *shown
    )
    assert (code, json.loads(output)["delivered"]) == (0, 2_000)
