"""The commands for the person on call, in a pipe and on a terminal."""

import os
import pty
import re
import termios
from contextlib import suppress

import pytest

from tests.cli.test_routerctl import records
from tests.support.processes import one_line, until, without_progress

GROUP = "images.resize.*", "thumbnailers"
QUEUE = "images.resize.large"


@pytest.fixture
def client(server, connect):
    """Its group has two dead letters and three jobs."""
    client = connect(server, name="api")
    with client.subscribe(GROUP[0], group=GROUP[1], backoff=[0.5, 90, 600, 7_200]) as jobs:
        client.publish_many(QUEUE, ["dead 0", "dead 1"])
        for _ in range(2):
            jobs.receive(30).reject("KeyError: 'size'")
    client.publish_many(QUEUE, ["x" + "é" * 60, "b", "c"])
    return client


@pytest.fixture
def on_terminal(ctl, monkeypatch):
    """Run a command on 80 columns, and give its exit code and the lines that it showed."""
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments, typed=""):
        terminal, side = pty.openpty()
        modes = termios.tcgetattr(side)
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(side, termios.TCSANOW, modes)
        process, shown = ctl(*arguments, stdin=side, stdout=side, stderr=side), b""
        os.close(side)
        os.write(terminal, f"{typed}\n".encode())
        with open(terminal, "rb", buffering=0) as screen, suppress(OSError):
            while more := screen.read(4_096):
                shown += more
        text = re.sub(r"\x1b\[[\d;]*m", "", without_progress(shown.decode()))
        return process.wait(30), re.sub(r"\d+ s ago", "0 s ago", text).splitlines()

    return run


def counts(client):
    return [(group.waiting, group.dead) for group in client.groups()]


@pytest.mark.parametrize(
    ("command", "question", "report", "left"),
    [
        (
            ("purge", *GROUP),
            "Drop 3 jobs of group thumbnailers on images.resize.*?",
            "purged 3 jobs",
            [(0, 2)],
        ),
        (
            ("dead", "--purge", "--count", 1),
            "Delete 1 dead letter?",
            "purged 1 of 2 dead letters",
            [(3, 1)],
        ),
        (
            ("delete-group", *GROUP, "--force"),
            "The group thumbnailers on images.resize.* holds 3 messages. Delete it anyway?",
            "deleted it, and discarded 3 messages",
            [],
        ),
    ],
    ids=["purge", "dead", "delete-group"],
)
def test_destroying_says_how_many_and_asks(client, on_terminal, command, question, report, left):
    assert on_terminal(*command) == (1, [f"{question} [y/N]: routerctl: nothing was changed"])
    assert counts(client) == [(3, 2)]
    assert on_terminal(*command, typed="y") == (0, [f"{question} [y/N]: {report}"])
    assert counts(client) == left


def test_yes_skips_the_question(client, on_terminal):
    assert on_terminal("purge", *GROUP, "--yes") == (0, ["purged 3 jobs"])


def test_a_narrow_terminal_breaks_no_name_id_or_command(client, on_terminal):
    def at_any_age(*words):
        return [re.sub(r"\d+ s ago", "0 s ago", line) for line in on_terminal(*words)[1]]

    job, letter = client.peek(*GROUP)[0], next(client.list_dead_letters())
    assert at_any_age("peek", *GROUP, "--count", 1) == [
        f"{job.id}  {QUEUE}",
        "  attempt 1, priority 0, published 0 s ago",
        f"  payload x{'é' * 59}…",
    ]
    assert at_any_age("dead", "--id", letter.id) == [
        f"{letter.id}  {QUEUE}",
        "  group thumbnailers, attempts 1, died 0 s ago",
        "  reason KeyError: 'size'",
        "  payload dead 0",
    ]
    assert on_terminal("groups")[1][1].split() == [*GROUP, "3", "0", "0", "2", "0"]
    assert any(line.endswith(" --group thumbnailers`") for line in on_terminal("stats")[1])


def test_a_pipe_gets_every_column_or_json(client, ctl):
    assert records(ctl("pause", *GROUP, "--json").finish()) == [{"paused": True}]
    row = " ".join(ctl("groups").finish()[1].decode().splitlines()[1].split())
    assert row == "images.resize.* thumbnailers (paused) 3 0 0 2 0 3 0.5s,90s,10min,2h 1d -"
    assert records(ctl("groups", "--json").finish()) == [client.groups()[0]._asdict()]
    jobs = [job._asdict() | {"payload": job.payload.decode()} for job in client.peek(*GROUP)]
    assert records(ctl("peek", *GROUP, "--json").finish()) == jobs


def test_a_mistyped_name_gets_a_suggestion(client, ctl):
    assert one_line(ctl("kick", "apii").finish(), 1).endswith("apii; did you mean api?\n")
    assert one_line(ctl("dead", "--group", "thumbnailer").finish(), 0) == (
        "no dead letter matches, and there is no group thumbnailer; did you mean thumbnailers?\n"
    )


def test_a_tap_prints_what_is_accepted_and_takes_nothing(client, ctl):
    tap = ctl("tap", ">", "--count", 1)
    assert tap.notice() == "watching >"
    assert client.publish("elsewhere", "unwanted", optional=True) is False
    client.publish(QUEUE, "seen")
    assert tap.finish() == (0, b"seen\n", "")
    until(lambda: counts(client) == [(4, 2)])
