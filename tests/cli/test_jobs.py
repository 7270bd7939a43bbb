import json

import pytest

from router.units import format_rate, parse_rate


def as_json(process):
    code, output, errors = process.finish()
    assert (code, errors) == (0, "")
    return [json.loads(line) for line in output.splitlines()]


def test_a_job_is_published_by_key_looked_up_worked_on_and_cancelled(ctl, server, connect):
    assert ctl("declare-group", "q", "g", "--keep", "7d", "--rate", "1000 / hour").finish()[0] == 0
    (first,) = as_json(ctl("pub", "q", "a", "--key", "$(k) 1", "--json"))
    assert (
        ctl("pub", "q", "b", "--key", "$(k) 1").finish()[2]
        == f"published nothing: the job {first['id']} has this key\n"
    )
    work = ctl("work", "q", "--group", "g", "--count", 1, "--", "sh", "-c", 'echo "$ROUTER_KEY"')
    assert work.finish()[:2] == (0, b"$(k) 1\n")
    (shown,) = as_json(ctl("job", first["id"], "--json"))
    assert (shown["state"], shown["key"], shown["payload"]) == ("done", "$(k) 1", None)
    assert ctl("cancel", first["id"]).finish()[::2] == (
        1,
        "routerctl: it is too late: the job is done\n",
    )
    (second,) = as_json(ctl("pub", "q", "b", "--key", "$(k) 1", "--replace", "--json"))
    assert as_json(ctl("cancel", "--queue", "q", "--key", "$(k) 1", "--json")) == [
        {"cancelled": True}
    ]
    assert [
        job["id"] for job in as_json(ctl("jobs", "q", "g", "--state", "Canceled", "--json"))
    ] == [second["id"]]
    assert b"7d    1000/h" in ctl("groups").finish()[1]
    assert ctl("declare-group", "q", "g", "--rate", "Default").finish()[0] == 0
    assert connect(server).groups()[0].rate is None


@pytest.mark.parametrize(
    ("arguments", "code", "why"),
    [
        (["job", "0" * 32], 1, "no group has or remembers that job"),
        (["pub", "q", "--lines", "--key", "k"], 2, "a key names one job"),
        (["schedule", "q", "--name", "n", "--cron", "0 25 * * *"], 2, "bad hour"),
        (["unschedule", "q", "n"], 1, "there is no schedule n on q"),
    ],
)
def test_a_failure_is_one_line(ctl, arguments, code, why):
    got, _, errors = ctl(*arguments).finish()
    assert (got, why in errors, errors.count("\n")) == (code, True, 1), errors


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *(("10/s", "10/s"), ("600/min", "10/s"), ("5/m", "5/min"), ("1000 / hour", "1000/h")),
        *(
            ("0.5/s", "30/min"),
            (" 3 Per Day ", "3/d"),
            ("5/10s", "30/min"),
            ("5/.5s", "10/s"),
            ("7", "7/s"),
        ),
    ],
)
def test_a_rate_is_read_as_people_write_it(text, shown):
    assert format_rate(parse_rate(text)) == shown


@pytest.mark.parametrize("text", ["", "10/", "/s", "-1/s", "1/0s", "10/fortnight", "nan/s"])
def test_what_is_no_rate(text):
    with pytest.raises(ValueError, match="is not a rate"):
        parse_rate(text)


def test_a_rate_that_was_given_as_an_integer_is_shown(ctl, server, connect):
    connect(server).declare_group("q", "g", rate=7)
    assert b" 7/s" in ctl("groups").finish()[1]


def test_a_schedule_on_a_queue_that_nothing_takes_says_so_at_once(spawn, server):
    command = "routerctl", "schedule", "typo", "x", "--name", "n", "--cron", "@yearly"
    outcome = spawn(command, env={"ROUTER_SERVER": server.addr}).finish()
    assert outcome[0] == 0 and "cannot publish to typo yet: no subscription takes it" in outcome[2]


def test_a_failed_job_shows_its_traceback_and_is_retried_and_stopped(ctl, server, connect):
    assert (
        ctl(
            "declare-group", "q", "g", "--keep-payloads", "Yes", "--partition-rate", "5/s"
        ).finish()[0]
        == 0
    )
    id = as_json(ctl("pub", "q", "a", "--batch", "b", "--expires", "1h", "--json"))[0]["id"]
    jobs = connect(server).subscribe("q", group="g")
    jobs.receive().reject("KeyError: size", traceback="line one\n\x1b[2Jline two")
    shown = ctl("job", id).finish()[1].decode()
    assert ": KeyError: size\n  line one\n  \\x1b[2Jline two\n" in shown and "expires_at" in shown
    assert as_json(ctl("job", id, "--json"))[0]["failures"][0]["reason"] == "KeyError: size"
    assert [len(as_json(ctl("dead", "--reason", it, "--json"))) for it in ("keyerror", "x")] == [
        1,
        0,
    ]
    assert ctl("retry", id).finish() == (0, f"{id}\n".encode(), "")
    job = jobs.receive()
    assert "--running stops" in ctl("cancel", "--batch", "b").finish()[2]
    assert ctl("cancel", id, "--running").finish()[0] == 0
    job.release()
    assert ctl("batch", "b").finish()[1] == b"0 unfinished, 0 done, 0 dead, 1 cancelled\n"
    assert [each["payload"] for each in as_json(ctl("batch", "b", "--jobs", "--json"))] == ["a"]
