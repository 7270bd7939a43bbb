import base64
import json
import os
import pty
import signal
import socket
import time

import psutil
import pytest

from router.cli.ctl import routerctl
from tests.support.processes import free_port, one_line, until
from tests.support.raw import LARGEST

OK = (0, b"", "")


def records(outcome):
    assert outcome[0] == 0, outcome
    return [json.loads(line) for line in outcome[1].splitlines()]


def test_every_command_has_an_example_and_json():
    for name, command in routerctl.commands.items():
        assert f"routerctl {name}" in command.help.partition("Example:")[2]
        assert any("--json" in parameter.opts for parameter in command.params)


def test_send_reaches_listen_by_name_and_by_id(ctl, ready):
    listener = ready("listen", "--name", "alice", "--count", 2)
    (peer,) = records(ctl("peers", "--json").finish())
    assert listener.greeting == f"listening as {peer['id']}, named alice"
    assert ctl("send", "alice", "héllo").finish() == OK
    assert records(ctl("send", peer["id"], "--json").finish(b"a\nb")) == [{"accepted": 1}]
    assert listener.finish() == (0, "héllo\na\nb\n".encode(), "")


def test_every_byte_survives(ctl, ready):
    plain, encoded = ready("sub", "q", "--count", 3), ready("sub", "q", "--count", 3, "--json")
    assert ctl("pub", "q").finish(LARGEST) == ctl("pub", "q", b"\xff").finish() == OK
    assert ctl("pub", "q").finish("\0é\r\n".encode()) == OK
    assert plain.finish()[1] == LARGEST + b"\n\xff\n\0\xc3\xa9\r\n\n"
    facts, printed = {"queue": "q", "attempt": 1, "headers": {}}, records(encoded.finish())
    assert len({record.pop("id") for record in printed}) == 3
    assert printed == [
        facts | {"payload_base64": base64.b64encode(LARGEST).decode()},
        facts | {"payload_base64": "/w=="},
        facts | {"payload": "\0é\r\n"},
    ]


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        (b"a\nb", [b"a", b"b"]),
        (b"\xef\xbb\xbfa\r\n\r\n b \r\n", [b"a", b" b "]),
        (b"a\rb\r\r", [b"a", b"b"]),
        (b"\na\n \t\nb\n\n\n", [b"a", b"b"]),
        (b"caf\xe9\x0c\xe2\x80\xa8\x00\n\xc3", [b"caf\xe9\x0c\xe2\x80\xa8\x00", b"\xc3"]),
        (b"", []),
        (b"x" * 2**22 + b"\r\ny\n", [b"x" * 2**22, b"y"]),
    ],
    ids=["no-final-lf", "windows", "cr", "blank", "bytes", "empty", "longest"],
)
def test_lines_are_messages(ctl, server, connect, background, text, messages):
    sink = connect(server, name="sink")
    sending = background(ctl("send", "sink", "--lines", "--json").finish, text)
    assert [sink.receive(30).payload for _ in messages] == messages
    assert records(sending.result()) == [{"accepted": len(messages)}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_lines_in_utf_16_are_refused(ctl, encoding):
    outcome = ctl("pub", "q", "--lines").finish("\ufeffa\r\nb\r\n".encode(encoding))
    assert "standard input is UTF-16" in one_line(outcome, 2)


def test_a_slow_source_is_not_held_back_and_a_long_line_fails_by_number(ctl, server, connect):
    jobs, publisher = connect(server).subscribe("q"), ctl("pub", "q", "--lines")
    for line in (b"one", b"two"):
        publisher.stdin.write(line + b"\n")
        assert jobs.receive(30).payload == line
    line = one_line(publisher.finish(b"three\n" + b"x" * (2**22 + 1) + b"\nfive\n"), 2)
    assert line == "routerctl: line 4 is over the limit of 4,194,304 bytes; lines accepted: 3\n"
    assert server.snapshot()["messages"]["accepted"] == 3


def test_pub_makes_no_job_of_a_blank_line_and_a_failure_says_where_to_go_on(spawn, embed, connect):
    server = embed(groups=["q=g"], store_size=2**20)
    lines = [b"%04d" % n * 250 for n in range(2_000)]
    command = "routerctl", "pub", "q", "--lines", "--timeout", 0, "--server", server.addr
    line = one_line(spawn(command).finish(b"\r\r".join(lines)), 4)
    jobs = [job.payload for job in connect(server).peek("q", "g", 1_000)]
    assert (jobs, line.split("; ")[-1]) == (
        lines[: len(jobs)],
        f"lines accepted: {2 * len(jobs)}\n",
    )


def test_endless_input_is_refused_at_the_limit(ctl):
    for options in ((), ("--lines",)):
        with open("/dev/zero", "rb") as zeros:
            outcome = ctl("send", "a", *options, stdin=zeros).finish()
        assert "over the limit of 4,194,304 bytes" in one_line(outcome, 2)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["send"], 2, "Missing argument 'TO'"),
        (["pub", "jobs.*", "x"], 2, "has a wildcard"),
        (["sub", "q", "--window", 5_000], 2, "the window is 5,000; it must be 1 to 4,096"),
        (["ping", "--server", "a:b:c"], 2, "'a:b:c' is not an address"),
        (["reply", "--name", "a"], 2, "COMMAND is missing"),
        (["work", "q", "--", "no-such-program"], 2, "'no-such-program' is not found"),
        (["pub", "q", "x", "--priority", 10], 2, "the priority is 10; it must be 0 to 9"),
        (["pub", "q", "x", "--header", "a"], 2, "write a header as NAME=VALUE"),
        (
            ["pub", "q", "x", "--delay", "1d"],
            5,
            "no group takes it, and a delayed message needs one",
        ),
        (["declare-group", "q", "g", "--backoff", "1,soon"], 2, "'soon' is not a time"),
        (["send", "nobody", "x"], 5, "nobody is unavailable"),
        (["pub", "q", "x"], 5, "no subscription takes it"),
        (["delete-group", "q", "g"], 1, "there is no group g on q"),
    ],
)
def test_a_failure_is_one_line_and_an_exit_code(ctl, arguments, code, words):
    assert words in one_line(ctl(*arguments).finish(), code)


def test_no_connection_exits_3_and_names_the_cause(ctl, embed, server, connect, tmp_path):
    port, guarded = free_port(), embed(token="s3cret", admin=":0")
    connect(server, name="taken")
    for arguments, words in [
        (["--server", port, "ping"], f"no server answers at 127.0.0.1:{port} (Connection refused)"),
        (["ping", "--server", guarded.addr], "this server needs a token"),
        (["ping", "--server", guarded.admin_addr, "--timeout", 1], "an HTTP server"),
        (["listen", "--name", "taken"], "the name taken is taken"),
    ]:
        assert words in one_line(ctl(*arguments).finish(), 3)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret \r\n")
    ping = ctl("ping", "--json", "--server", guarded.addr, "--token-file", tmp_path / "token")
    assert records(ping.finish())[0]["seconds"] > 0


def test_busy_is_waited_out_unless_there_is_a_timeout(ctl, server, connect):
    sink, lines = connect(server, name="sink"), (b"x" * 60_000 + b"\n") * 20
    line = one_line(ctl("send", "sink", "--lines", "--timeout", "200ms").finish(lines), 4)
    assert line.endswith("is full; lines accepted: 8\n")
    busy, sender = server.snapshot()["messages"]["busy"], ctl("send", "sink", "x" * 60_000)
    until(lambda: server.snapshot()["messages"]["busy"] > busy)
    sink.receive(30)
    assert sender.finish() == OK


def test_waiting_in_vain_exits_6(ready):
    outcome = ready("listen", "--timeout", "50ms").finish()
    assert one_line(outcome, 6) == "routerctl: no message came within 0.05 s\n"


def test_ctrl_c_ends_every_wait_without_a_traceback(ctl, ready, server, connect):
    connect(server, name="full").send_many("full", [LARGEST] * 7)
    receiving, reconnecting = ready("listen"), ready("sub", "q")
    waiting = ctl("send", "full", "x" * 65_523)
    until(lambda: server.snapshot()["messages"]["busy"] and len(connect(server).peers()) > 4)
    for process in (receiving, waiting):
        process.send_signal(signal.SIGINT)
        assert process.finish() == (130, b"", "\n")
    server.shutdown()
    assert "reconnecting" in reconnecting.notice() + reconnecting.notice()
    reconnecting.send_signal(signal.SIGINT)
    code, _, errors = reconnecting.finish()
    assert (code, "Traceback" in errors) == (130, False)


def test_sub_ends_quietly_with_its_reader(ready, server, connect):
    client, subscriber = connect(server), ready("sub", "q", "--group", "g")
    client.publish("q", "first")
    assert subscriber.line() == "first"
    subscriber.stdout.close()
    assert (subscriber.wait(30), subscriber.stderr.read()) == (0, b"")


def test_sub_acks_only_what_it_has_written(ready, server, connect):
    client = connect(server)
    with open("/dev/full", "wb") as full:
        subscriber = ready("sub", "q", "--group", "g", stdout=full)
    client.publish("q", "kept")
    code, _, errors = subscriber.finish()
    assert (code, "No space left on device" in errors) == (1, True)
    job = client.subscribe("q", group="g").receive(30)
    assert (job.payload, job.attempt) == (b"kept", 1)


def test_a_payload_cannot_steer_a_terminal(ready, server, connect, cleanup):
    terminal, side = pty.openpty()
    cleanup.callback(os.close, terminal)
    cleanup.callback(os.close, side)
    listener = ready("listen", "--name", "a", "--count", 1, stdout=side)
    connect(server).send("a", b"\x1b[2J\xff\tok")
    assert listener.wait(30) == 0
    assert os.read(terminal, 100).rstrip() == b"\\x1b[2J\\xff\tok"


def test_reply_answers_with_the_commands_output_or_its_failure(ctl, ready):
    script = 'read word; [ "$word" != bad ] && printf %s "$word" | tr a-z A-Z'
    replier = ready("reply", "--name", "upper", "--json", "--", "sh", "-c", script)
    outcome = ctl("request", "upper", "--lines").finish(b"one\n$(two)\n")
    assert outcome == (0, b"ONE\n$(TWO)\n", "")
    assert "upper failed: sh exited with 1" in one_line(ctl("request", "upper", "bad").finish(), 6)
    replier.terminate()
    assert [r["error"] for r in records(replier.finish())] == [None, None, "sh exited with 1"]


def test_work_retries_a_failure_later(ready, server, connect):
    script = 'echo "$ROUTER_QUEUE $ROUTER_ATTEMPT $(cat)"; [ "$ROUTER_ATTEMPT" = 2 ]'
    worker = ready("work", "q.*", "--group", "g", "--count", 2, "--", "sh", "-c", script)
    connect(server).publish("q.a", "; rm x")
    failure = "attempt 1 on q.a failed: sh exited with 1\n"
    assert worker.finish() == (0, b"q.a 1 ; rm x\nq.a 2 ; rm x\n", failure)
    assert server.snapshot()["subscriptions"]["backlog"] == 0


def test_sigterm_lets_the_current_job_finish(ready, server, connect, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    worker = ready("work", "q", "--group", "g", "--", "sh", "-c", 'cat; cat "$0"', gate)
    connect(server).publish_many("q", ["first\n", "second\n"])
    assert worker.line() == "first"
    worker.terminate()
    gate.write_text("finished")
    assert worker.finish() == (0, b"finished", "")
    messages = server.snapshot()["messages"]
    assert (messages["acked"], messages["retries"]) == (1, 0)


def test_dead_lists_requeues_and_purges(ctl, server, connect):
    client = connect(server)
    jobs = client.subscribe("q", group="g")
    for payload in (b"[bold]\x1b:smile:", b"\xff", b"c"):
        client.publish("q", payload)
        jobs.receive(30).reject("why\nnot")
    client.ping()
    rows = [line.split() for line in ctl("dead").finish()[1].decode().splitlines()]
    assert rows[1][1:4] + rows[1][-2:] == ["q", "g", "1", "why\\nnot", "[bold]\\x1b:smile:"]
    assert [r.get("payload_base64") for r in records(ctl("dead", "--json").finish())] == [
        None,
        "/w==",
        None,
    ]
    outcome = ctl("dead", "--requeue", "--count", 1, "--json").finish()
    assert records(outcome) == [{"requeued": 1, "left": 2}]
    assert "holds 1 message; --force" in one_line(ctl("delete-group", "q", "g").finish(), 1)
    outcome = ctl("delete-group", "q", "g", "--force", "--json").finish()
    assert records(outcome) == [{"discarded": 1}]
    assert ctl("dead", "--requeue").finish()[0] == 5
    assert ctl("dead", "--purge").finish() == (0, b"", "purged 2 of 2 dead letters\n")
    assert ctl("dead").finish() == (0, b"", "there are no dead letters\n")


def test_stats_names_the_trouble(ctl, server, connect):
    client = connect(server)
    client.subscribe("jobs.*", group="[red]workers").close()
    with pytest.raises(Exception, match="is full"):
        client.publish_many("jobs.thumb", [LARGEST] * 99, timeout=0)
    health, trouble, *_, row = ctl("stats").finish()[1].decode().splitlines()
    assert health.startswith("TROUBLE  Slot Router ")
    assert trouble.startswith("Busy on jobs.thumb: group [red]workers is full, has no members")
    assert row.split()[:4] == ["jobs.*", "group", "[red]workers", "(full)"]


def test_work_does_not_blame_a_job_for_a_reader_that_has_gone(ready, server, connect, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    client = connect(server)
    worker = ready("work", "q", "--group", "g", "--", "sh", "-c", 'cat; cat "$0"', gate)
    client.publish("q", "started\n")
    worker.line()
    worker.stdout.close()
    gate.write_text("into a broken pipe")
    assert (worker.wait(30), worker.stderr.read()) == (0, b"")
    assert client.subscribe("q", group="g").receive(30).attempt == 1


def test_a_closed_standard_output_is_not_given_to_the_socket(ctl, server, connect):
    client = connect(server)
    client.subscribe("q", group="g").close()
    client.publish("q", "kept")
    code, _, errors = ctl("sub", "q", "--group", "g", preexec_fn=lambda: os.close(1)).finish()
    assert (code, "cannot write to standard output" in errors) == (1, True)
    assert client.stats()["subscriptions"]["backlog"] == 1


def test_non_blocking_pipes_are_waited_for(ctl, ready, server):
    (from_listener, output), (input, to_sender) = os.pipe(), os.pipe()
    os.set_blocking(output, False)
    os.set_blocking(input, False)
    listener = ready("listen", "--name", "a", "--count", 3, stdout=output)
    sender = ctl("send", "a", "--lines", stdin=input)
    os.close(output)
    os.close(input)
    until(lambda: server.snapshot()["slots"]["used"] == 2)
    lines = (b"x" * 60_000 + b"\n") * 3
    with open(to_sender, "wb") as pipe:
        pipe.write(lines)
    assert sender.finish() == OK
    with open(from_listener, "rb") as pipe:
        assert pipe.read() == lines
    assert listener.wait(30) == 0


def test_commands_that_run_for_long_wait_for_the_server_and_ride_out_its_restart(spawn, embed):
    port = free_port()
    publisher = spawn(["routerctl", "pub", "q", "--lines", "--server", port])
    subscriber = spawn(["routerctl", "sub", "q", "--group", "g", "--server", port])
    for process in (publisher, subscriber):
        assert process.notice().startswith("waiting for the server: no server answers at")
    with embed(port, groups=["q=g"]):
        publisher.stdin.write(b"before\n")
        assert subscriber.line() == "before"
    assert "reconnecting" in publisher.notice()
    publisher.stdin.write(b"during\n")
    time.sleep(5.5)  # longer than the client's own timeout
    embed(port)
    assert (publisher.finish()[0], subscriber.line()) == (0, "during")


def test_pub_optional_goes_on_with_no_subscriber(ctl):
    assert records(ctl("pub", "q", "--lines", "--optional", "--json").finish(b"a\nb\n")) == [
        {"accepted": 0}
    ]


def test_pub_takes_a_priority_and_headers_and_work_passes_them_on(ctl, ready):
    assert ctl("declare-group", "q", "g", "--retries", 0, "--backoff", "1s, 2 MIN").finish() == OK
    assert ctl("pub", "q", "low").finish() == OK
    assert ctl("pub", "q", "high", "--priority", 1, "--header", "a=$(b)=c").finish() == OK
    script = 'echo "$(cat) $ROUTER_HEADERS ${#ROUTER_JOB_ID}"; exit 7'
    worker = ready("work", "q", "--group", "g", "--count", 2, "--", "sh", "-c", script)
    assert worker.finish()[1] == b'high {"a": "$(b)=c"} 32\nlow {} 32\n'
    reasons = [letter["reason"] for letter in records(ctl("dead", "--json").finish())]
    assert reasons == ["CommandFailed: sh exited with 7"] * 2


def test_a_time_limit_ends_a_command_that_hangs_and_uses_a_retry(ready, server, connect):
    script = 'read word; [ "$word" = next ] || { sleep 600 & echo $!; wait; }; echo "$word"'
    options = "--group", "g", "--time-limit", "1s", "--retries", 0, "--count", 2
    worker, client = ready("work", "q", *options, "--", "sh", "-c", script), connect(server)
    client.publish_many("q", ["hangs", "next"])
    grandchild, last = worker.finish()[1].split()
    assert last == b"next"
    until(lambda: has_ended(int(grandchild)))
    assert [letter.reason for letter in client.list_dead_letters()] == [
        "CommandFailed: sh was ended after its time limit of 1 s"
    ]


def test_whatever_a_command_does_to_its_processes_fails_only_its_job(ready, server, connect):
    def ignore_children():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    options = "--group", "g", "--retries", 0, "--count", 5, "--json"
    worker = ready("work", "q", *options, "--", "sh", preexec_fn=ignore_children)
    scripts = "exit 3", "kill 0", "kill -INT 0", "kill -KILL 0", "sleep 60 & kill -9 $!; wait"
    connect(server).publish_many("q", scripts)
    assert [record["error"] for record in records(worker.finish())] == [
        "sh exited with 3",
        *(f"sh was ended by signal {number}" for number in (15, 2, 9)),
        None,
    ]


@pytest.mark.parametrize("option", [("--time-limit", "30d"), ("--window", "0")])
def test_work_refuses_what_it_could_not_keep_to(spawn, server, option):
    command = "routerctl", "work", "q", *option, "--", "true"
    assert option[0] in one_line(spawn(command, env={"ROUTER_SERVER": server.addr}).finish(), 2)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_command_and_its_children_die_with_work(ready, server, connect, number):
    worker = ready("work", "q", "--group", "g", "--", "sh", "-c", "sleep 600 & echo $$ $!; wait")
    connect(server).publish("q", "x")
    pids = list(map(int, worker.line().split()))
    worker.send_signal(number)
    until(lambda: all(map(has_ended, pids)))


def test_sigterm_to_the_whole_process_group_lets_the_job_finish(ready, server, connect, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    command = "sh", "-c", 'cat; cat "$0"', gate
    worker = ready("work", "q", "--group", "g", "--", *command, process_group=0)
    connect(server).publish("q", "started\n")
    worker.line()
    os.killpg(worker.pid, signal.SIGTERM)
    gate.write_text("finished")
    assert worker.finish() == (0, b"finished", "")
    assert server.snapshot()["messages"]["acked"] == 1


def test_reply_answers_what_it_was_sent_after_sigterm_and_reports_a_failure(
    ready, server, connect, background, tmp_path
):
    gate = tmp_path / "gate"
    script = f'read n; until [ -e {gate} ]; do sleep 0.01; done; [ "$n" != 2 ] || exit 7; printf $n'
    replica, client = ready("reply", "--name", "svc", "--", "sh", "-c", script), connect(server)
    calls = [background(client.request, "svc", f"{n}\n") for n in range(4)]
    until(lambda: server.snapshot()["messages"]["accepted"] == 4)
    replica.terminate()
    gate.touch()
    assert calls.pop(2).exception().reason == "sh exited with 7"
    assert ([call.result() for call in calls], replica.finish()[0]) == ([b"0", b"1", b"3"], 0)


def test_the_way_to_pass_jobs_on_that_sub_names_loses_none(ctl, server, connect):
    (advice,) = [
        line for line in ctl("sub", "--help").finish()[1].splitlines() if b" work " in line
    ]
    client = connect(server)
    client.declare_group("orders", "movers", retries=1_000, backoff=0.05)
    client.publish_many("orders", ["a\nb", "c"])
    ctl(*advice.split()[1:])
    until(lambda: client.stats()["messages"]["retries"])  # since nothing takes `billing` yet
    client.declare_group("billing", "g")
    until(lambda: client.stats()["messages"]["acked"] == 2)
    assert sorted(job.payload for job in client.peek("billing", "g")) == [b"a\nb", b"c"]


def test_a_timeout_covers_the_wait_for_a_server(spawn, embed):
    with socket.create_server(("127.0.0.1", port := free_port())) as stopping:
        process = spawn(["routerctl", "pub", "q", "x", "--timeout", "30s", "--server", port])
        stopping.accept()[0].close()
    server = embed(port, groups=["q=g"])
    assert (process.finish(), server.snapshot()["messages"]["accepted"]) == ((0, b"", ""), 1)
