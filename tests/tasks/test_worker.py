"""`routerctl worker`, with real processes."""

import json
import signal
import time

import psutil
import pytest

from tests.support.processes import until
from tests.tasks.conftest import is_gone, kill


def test_each_task_has_its_own_retries_and_ways_to_end(shop):
    shop.write("""
        @app.task(retries=2, backoff=[0.01, 0.02])
        def flaky(): raise KeyError(current_job().attempt)

        @app.task(retries=0, timeout=0.2)
        async def hangs(): await asyncio.sleep(60)

        @app.task(retries=0, timeout=0.2)
        def spins():
            while True: time.sleep(0.01)

        @app.task(retries=9)
        async def hopeless(): raise Reject("no such customer")

        @app.task(retries=0)
        def exits(): raise SystemExit(0)

        @app.task
        def large(): return "x" * 70_000

        @app.task(retries=0)
        def snoozes():
            note("snoozes")
            if len(open("notes").read().split()) < 3: raise Snooze(0.01)
    """)
    shop.hire()
    names = "flaky", "hangs", "spins", "hopeless", "exits", "large", "snoozes"
    jobs = [shop.ended(id) for id in [*map(shop.enqueue, names)]]
    assert [(job.state, job.attempt, job.reason) for job in jobs] == [
        ("dead", 3, "KeyError: 3"),
        ("dead", 1, "timed out"),
        ("dead", 1, "timed out"),
        ("dead", 1, "no such customer"),
        ("dead", 1, "SystemExit: 0"),
        ("dead", 1, "it has run, but its result cannot be kept: it is over 61,440 bytes as JSON"),
        ("done", 1, None),
    ]
    assert all(
        f"in {name}" in job.failures[-1].traceback
        for name, job in zip(names[:5], jobs, strict=False)
    )
    assert jobs[0].failures[0].traceback.count("File ") == 1
    assert shop.log().count(" failed, and ") == 8 and "has ended" not in shop.log()
    assert shop.client.groups()[0].retries == 9


def test_a_task_may_be_wrapped_end_its_own_children_and_move_to_another_queue(shop):
    shop.write("""
        import functools, multiprocessing

        def logged(function):
            return functools.wraps(function)(lambda: function())

        @app.task
        @logged
        async def wrapped(): return "ran"

        @app.task
        def forks():
            (child := multiprocessing.Process(target=time.sleep, args=[600])).start()
            child.terminate(), child.join()
            return child.exitcode
    """)
    shop.client.declare_group("shop.former.>", "shop")
    moved = shop.client.publish("shop.former.wrapped", "{}")
    shop.hire()
    worker = shop.result("pid")
    assert (shop.client.result(moved, timeout=30), shop.result("forks")) == (b'"ran"', b"-15")
    assert shop.result("pid") == worker


def test_a_bad_payload_or_an_unknown_task_runs_nothing_and_stops_nobody(shop):
    shop.hire()
    payloads = "", "[]", "{", '{"name": 1}', '{"name": "a", "more": 1}', b"\xff", "[" * 99_999
    for job in map(shop.ended, [shop.enqueue("gated", each) for each in payloads]):
        assert (job.state, job.attempt) == ("dead", 1)
        assert job.reason.startswith("the payload does not fit gated: ")
    unknown = [shop.enqueue(name) for name in ("os.abort", "note", "app")]
    until(lambda: all(shop.client.job(id).due_at for id in unknown))
    assert {shop.client.job(id).attempt for id in unknown} == {1}
    assert (shop.notes(), "no task 'os.abort'" in shop.log()) == ([], True)
    assert shop.result("pid") and "has ended" not in shop.log()


def test_a_running_task_says_how_far_it_is_and_can_be_cancelled(shop):
    shop.write("""
        @app.task
        def plain():
            while True: current_job().progress("busy"); time.sleep(0.001)

        @app.task
        async def awaits():
            current_job().progress("busy")
            await asyncio.sleep(60)
    """)
    shop.hire()
    for id in map(shop.enqueue, ("plain", "awaits")):
        until(lambda id=id: shop.client.job(id).progress == "busy")
        assert (shop.client.cancel(id, running=True), shop.ended(id).state) == (True, "cancelled")
    assert "failed" not in shop.log()


def test_a_start_sets_the_whole_policy_and_removes_only_its_own_schedules(shop):
    shop.write("""
        app.queue("hooks", rate="5/s", worker_concurrency=2)

        @app.task(cron="0 3 * * *", timezone="Europe/Berlin")
        def tidy(): pass

        @app.task(every=0.2, queue="hooks")
        def often(): note("often")
    """)
    supervisor, client = shop.hire(), shop.client
    for line in (
        "default runs 8 at once: pid, gated, tidy",
        "hooks runs 2 at once: often",
        "tidy runs at 0 3 * * * in Europe/Berlin",
    ):
        assert line in shop.log()
    until(shop.notes)
    client.schedule("shop.default.pid", "{}", name="an operator's", every=3_600)
    assert [(it.rate, it.keep_payloads) for it in client.groups()] == [(None, True), (5, True)]
    shop.write('app.queue("hooks")')
    supervisor.send_signal(signal.SIGHUP)
    until(lambda: "reloaded" in shop.log())
    assert [it.rate for it in client.groups()] == [None, None]
    assert [it.name for it in client.schedules()] == ["an operator's"]


def test_no_queue_starves_another_and_nothing_is_fetched_ahead(shop):
    shop.write('@app.task(queue="other")\ndef quick(): return 7')
    shop.hire("--concurrency", 2)
    for name in "abcd":
        shop.enqueue("gated", json.dumps({"name": name}))
    assert shop.client.result(shop.client.publish("shop.other.quick", "{}"), timeout=30) == b"7"
    until(lambda: len(shop.notes()) == 2)
    assert shop.client.groups()[0][2:4] == (2, 2)


def test_lifespan_and_around_wrap_each_process_and_each_job(shop):
    shop.write("""
        import contextlib, threading

        @contextlib.asynccontextmanager
        async def lifespan():
            note("up"); yield; note("down")

        @contextlib.contextmanager
        def around():
            mine.task = current_job().task
            yield
            note(f"after-{mine.task}")

        mine, app = threading.local(), App("shop", lifespan=lifespan, around=around)

        @app.task
        def plain(): return mine.task

        @app.task
        async def awaits(): return (await plain.aenqueue()).id
    """)
    supervisor = shop.hire()
    assert shop.client.result(json.loads(shop.result("awaits")), timeout=30) == b'"plain"'
    supervisor.terminate()
    assert (supervisor.wait(), sorted(shop.notes())) == (
        0,
        ["after-awaits", "after-plain", "down", "up"],
    )


def test_a_rolling_deploy_brings_a_new_task_and_cuts_no_job_short(shop):
    supervisor = shop.hire("--processes", 2, "--grace", "0.1s")
    until(lambda: shop.client.groups()[0].members == 2)  # or the second could load later code
    slow, early = shop.enqueue("gated", '{"name": "slow"}'), shop.enqueue("new")
    until(lambda: shop.notes() and shop.client.job(early).due_at)
    shop.write("def broken(:")
    supervisor.send_signal(signal.SIGHUP)
    until(lambda: "the reload has failed" in shop.log())
    assert "SyntaxError" in shop.log() and shop.result("pid")
    shop.write("note('hangs'); time.sleep(600)")
    supervisor.send_signal(signal.SIGHUP)
    until(lambda: "hangs" in shop.notes())
    shop.write("@app.task\ndef new(): return 'new'")
    supervisor.send_signal(signal.SIGHUP)
    assert shop.client.result(early, timeout=30) == b'"new"'
    shop.open_gate()
    old = int(shop.client.result(slow, timeout=30))
    until(lambda: is_gone(old) and len(psutil.Process(supervisor.pid).children()) == 2)
    assert (shop.notes(), shop.client.job(early).attempt) == (["slow", "hangs"], 1)


@pytest.mark.parametrize("victim", ["worker", "supervisor", "router"])
def test_no_job_is_lost_when_a_process_is_killed(shop, victim):
    shop.write("""
        import subprocess

        @app.task
        def child() -> int: return subprocess.Popen(["sleep", "600"]).pid
    """)
    supervisor = shop.hire("--concurrency", 3)
    worker, child = int(shop.result("pid")), int(shop.result("child"))
    ids = [shop.enqueue("gated", json.dumps({"name": str(n)})) for n in range(9)]
    until(lambda: len(shop.notes()) == 3)
    if victim == "router":
        shop.router.restart()
    else:
        kill(worker if victim == "worker" else supervisor.pid)
        until(lambda: is_gone(worker) and is_gone(child))
    if victim == "supervisor":
        shop.hire()
    shop.open_gate()
    assert {shop.ended(id).state for id in ids} == {"done"}
    assert len(shop.notes()) == (9 if victim == "router" else 12)


@pytest.mark.parametrize("stuck_in", ["time.sleep(600)", 're.match("(a*)*b", "a" * 99)'])
def test_a_process_whose_task_is_stuck_in_c_is_replaced(shop, stuck_in):
    shop.write(f"@app.task(timeout=0.2, retries=0)\ndef stuck(): {stuck_in}")
    shop.hire()
    worker, beside = int(shop.result("pid")), shop.enqueue("gated", '{"name": "beside"}')
    until(shop.notes)
    id = shop.enqueue("stuck")
    until(lambda: "is replaced" in shop.log() or "is killed" in shop.log())
    shop.open_gate()
    job = shop.ended(id)
    assert (job.state, shop.ended(beside).state) == ("dead", "done")
    until(lambda: is_gone(worker))
    if "sleep" in stuck_in:
        assert (job.reason, "in stuck" in job.failures[0].traceback) == ("timed out", True)
        assert shop.notes() == ["beside"]


@pytest.mark.parametrize(("grace", "signals"), [("60s", 1), ("0.1s", 1), ("60s", 2)])
def test_a_stop_waits_for_the_grace_or_a_second_signal_and_costs_no_attempt(shop, grace, signals):
    supervisor, id = shop.hire("--grace", grace), shop.enqueue("gated", '{"name": "a"}')
    until(shop.notes)
    supervisor.terminate()
    until(lambda: "stopping" in shop.log())
    if signals == 2:
        supervisor.send_signal(signal.SIGINT)
    if finishes := (grace, signals) == ("60s", 1):
        shop.open_gate()
    assert supervisor.wait(30) == 0
    job = (
        shop.ended(id) if finishes else until(lambda: shop.client.peek("shop.default.>", "shop"))[0]
    )
    assert (job.state, job.attempt) == ("done" if finishes else "waiting", 1)


def test_a_process_that_dies_at_once_is_not_restarted_in_a_tight_loop(shop):
    shop.hire()
    worker = int(shop.result("pid"))
    shop.write("note(time.monotonic()); raise SystemExit(3)")
    kill(worker)
    until(lambda: len(shop.notes()) == 5)
    assert float(shop.notes()[4]) - float(shop.notes()[3]) >= 1.6
    assert time.monotonic() - float(shop.notes()[0]) >= 3


@pytest.mark.parametrize(
    ("source", "arguments", "said"),
    [
        ("import missing", ["shop"], 'File "{folder}/shop.py"'),
        ("", ["shops:app"], "routerctl: there is no module shops here"),
        ("", ["..:app"], "routerctl: '..:app' names no module"),
        ("", ["shop:note"], "routerctl: the module shop has no router.tasks.App named note"),
        (
            "",
            ["shop", "--queues", "default, mail"],
            "routerctl: shop has no queue mail, only default",
        ),
        (
            "app.queue('q', rate='fast')",
            ["shop"],
            "routerctl: a queue or a schedule of shop is wrong",
        ),
        (
            "@app.task\ndef odd(it: 'Missing'): pass",
            ["shop"],
            "routerctl: odd: an annotation is needed",
        ),
    ],
)
def test_a_start_that_fails_says_why(shop, source, arguments, said):
    shop.write(source)
    assert shop.start(*arguments[1:], app=arguments[0]).wait(30) == 1
    assert said.format(folder=shop.folder) in shop.log()
    assert ("Traceback" in shop.log()) == said.startswith("File")
