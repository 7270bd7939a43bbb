"""The client in whole programs: memory, exit, fork, signals and gunicorn."""

import itertools
import os
import signal
import socket
from urllib.request import urlopen

import pytest

import router
from tests.support.processes import python, until

PRELUDE = "import os, resource, signal, sys, time, router, router.aio\n"
# uWSGI forks without running Python's hooks.
NO_FORK_HOOKS = "import logging, os, random; os.register_at_fork = lambda **hooks: None\n"


@pytest.fixture
def program(spawn):
    def start(server, source, fork_hooks=True):
        command = python(source)
        command[2] = ("" if fork_hooks else NO_FORK_HOOKS) + PRELUDE + command[2]
        return spawn(command, env={"ROUTER_SERVER": str(server.port)})

    return start


def test_connecting_loads_neither_gevent_nor_flask(server, program):
    source = "router.connect().ping(); print({'gevent', 'flask', 'rich'} & set(sys.modules))"
    assert program(server, source).finish() == (0, b"set()\n", "")


def test_200000_messages_reach_a_slow_receiver_in_flat_memory(serve, program, connect):
    server = serve()
    receiver = program(
        server,
        """
        client = router.connect(name="slow"); print(flush=True)
        for n in range(200_000):
            assert client.receive(30).payload == b"%-1000d" % n
            if n % 2_000 == 0:
                time.sleep(0.01)
        print(flush=True); input()
        """,
    )
    sender = program(
        server,
        """
        client = router.connect(timeout=30); print(flush=True); input()
        print(client.send_many("slow", (b"%-1000d" % n for n in range(200_000))), flush=True)
        input()
        """,
    )
    receiver.line(), sender.line()
    before = [process.resident() for process in (server, sender, receiver)]
    sender.stdin.write(b"\n")
    assert (sender.line(), receiver.line()) == ("200000", "")
    for process, earlier in zip((server, sender, receiver), before, strict=True):
        assert process.resident() - earlier < 10 * 2**20  # of 200 MB sent
    # Spinning would be Busy after Busy. Here each one is followed by room for 128 KiB.
    assert 0 < connect(server).stats()["messages"]["busy"] < 5_000


@pytest.mark.parametrize("payload", [b"", bytes(60_000)], ids=["empty", "large"])
def test_a_flooded_client_stays_small(serve, program, connect, payload):
    server = serve("--queue-memory", "8MiB")
    source = "c = router.connect(name='z'); s = c.subscribe('q'); print(flush=True); input()"
    sleeper, flooder = program(server, source), connect(server)
    sleeper.line()
    before = sleeper.resident()
    for flood, to in ((flooder.send_many, "z"), (flooder.publish_many, "q")):
        with pytest.raises(router.Busy):
            flood(to, itertools.repeat(payload), timeout=0.5)
    assert sleeper.resident() - before < 24 * 2**20


def test_what_is_published_or_acked_just_before_exit_counts(embed, program, connect):
    server = embed(groups=["q=g"])
    publish = "c = router.connect()\nfor n in range(10): c.publish('q', str(n))"
    ack = "c = router.connect(); s = c.subscribe('q', group='g', window=128)\n"
    ack += "a, b = s.receive(), s.receive(); a.ack(); b.ack()"
    assert program(server, publish).finish() == program(server, ack).finish() == (0, b"", "")
    jobs = connect(server).subscribe("q", group="g", window=8)
    got = [jobs.receive(30) for _ in range(8)]
    assert [(job.payload, job.attempt) for job in got] == [(b"%d" % n, 1) for n in range(2, 10)]


CRASHING_WORKERS = {
    "at exit": """
        client = router.connect()
        for job in client.subscribe("q", group="g", window=16):
            print(int(job.payload)); job.ack()
            if job.payload == b"2": break
    """,
    "dropped": """
        try:
            for job in router.connect().subscribe("q", group="g", window=16):
                print(int(job.payload)); job.ack()
                if job.payload == b"2": break
        finally:
            time.sleep(0.25)
    """,
    "asyncio": """
        import asyncio
        async def main():
            client = await router.aio.connect()
            async for job in await client.subscribe("q", group="g", window=16):
                print(int(job.payload)); await job.ack()
                if job.payload == b"2": break
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("source", CRASHING_WORKERS.values(), ids=CRASHING_WORKERS)
def test_a_job_that_crashes_its_program_dies_alone(embed, program, connect, source):
    server = embed(groups=["q=g"])
    client = connect(server)
    client.publish_many("q", ["1", "poison", "2"])
    outcomes = [program(server, source).finish()[:2] for _ in range(5)]
    assert sorted(outcomes) == [(0, b"2\n"), (1, b""), (1, b""), (1, b""), (1, b"1\n")]
    assert [letter.payload for letter in client.list_dead_letters()] == [b"poison"]


def test_a_killed_client_gets_its_name_back_at_once(server, program, connect):
    first = program(server, "c = router.connect(name='a'); print(c.id, flush=True); input()")
    old_id = first.line()
    first.kill()
    second = connect(server, name="a")
    second.send("a", "mine")
    assert second.receive(30).payload == b"mine"
    with pytest.raises(router.Unavailable):
        second.send(old_id, "x")


def test_a_forked_child_and_its_parent_both_work(server, program, connect):
    sink = connect(server, name="sink")
    source = """
        client = router.connect(name="parent"); jobs = client.subscribe("q"); id = client.id
        for closes in (True, False):
            if not os.fork():
                client.send("sink", "child")
                if closes: client.close()
                sys.exit()
            assert os.wait()[1] == 0
        client.send("sink", "parent"); client.publish("q", "x")
        print(client.id == id, jobs.receive(30).payload)
    """
    assert program(server, source).finish()[:2] == (0, b"True b'x'\n")
    got = [sink.receive(30) for _ in range(3)]
    assert [message.payload for message in got] == [b"child", b"child", b"parent"]
    assert len({message.sender for message in got}) == 3


def test_stop_is_safe_in_a_signal_handler(server, program):
    worker = program(
        server,
        """
        jobs = router.connect().subscribe("q", group="g")
        signal.signal(signal.SIGTERM, lambda *_: jobs.stop()); print(flush=True)
        print(list(jobs))
        """,
    )
    worker.line()
    worker.send_signal(signal.SIGTERM)
    assert worker.finish() == (0, b"[]\n", "")


def test_a_dropped_client_gives_up_its_slot(server):
    router.connect(server.addr).ping()
    until(lambda: server.snapshot()["slots"]["used"] == 0)


def test_gunicorn_workers_publish_through_one_preloaded_client(
    server, spawn, connect, background, tmp_path
):
    (tmp_path / "app.py").write_text(
        "import os, time, flask, router\n"
        "app, client = flask.Flask(__name__), router.connect(timeout=30)\n"
        "@app.get('/<n>')\n"
        "def submit(n):\n"
        "    client.publish('jobs', n); time.sleep(0.01)\n"
        "    return str(os.getpid())\n"
    )
    jobs = connect(server).subscribe("jobs", group="g", window=500)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = ["gunicorn", "--preload", "-w", 4, "-b", f"fd://{fd}", "app:app"]
        env = {"ROUTER_SERVER": server.addr, "HOME": str(tmp_path)}
        gunicorn = spawn(command, env=env, cwd=tmp_path, pass_fds=[fd])
    workers, sent = set(), 0
    try:
        while len(workers) < 4 or sent < 200:
            calls = [
                background(lambda n: urlopen(f"{url}/{n}").read(), n)
                for n in range(sent, sent + 20)
            ]
            workers |= {call.result() for call in calls}
            sent += 20
    finally:
        gunicorn.terminate()
    assert gunicorn.finish()[0] == 0
    done = []
    for job in itertools.islice(jobs, sent):
        done.append(int(job.payload))
        job.ack()
    assert sorted(done) == list(range(sent))
    assert server.snapshot()["messages"]["published"] == sent


def test_a_forked_child_takes_no_calls_until_it_receives(server, program, connect):
    source = """
        client = router.connect(name="svc", shared=True)
        role = "child"
        if os.fork():
            role = "parent"
        else:
            client.ping(); print(flush=True); input()
        for message in client:
            message.reply(role)
            if message.payload == b"stop" and role == "child": break
    """
    service, caller = program(server, source), connect(server)
    service.line()
    assert {caller.request("svc", "?") for _ in range(4)} == {b"parent"}
    service.stdin.write(b"\n")
    until(lambda: caller.request("svc", "stop") == b"child")


def test_an_exception_from_a_signal_handler_comes_through_and_wedges_nothing(server, program):
    source = """
        class Alarm(Exception): pass
        def ring(*_): raise Alarm
        signal.signal(signal.SIGALRM, ring)
        client = router.connect(timeout=30)
        for n in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + n / 100_000)
                while True:
                    client.publish("q", "x", optional=True)
            except Alarm:
                client.publish("q", "x", optional=True)
    """
    assert program(server, source).finish(patience=80) == (0, b"", "")


def test_close_is_safe_in_a_signal_handler(server, program):
    source = """
        signal.signal(signal.SIGALRM, lambda *_: client.close())
        for n in range(30):
            client = router.connect(timeout=30)
            signal.setitimer(signal.ITIMER_REAL, 0.001 + n / 100_000)
            try:
                while True:
                    client.publish("q", "x", optional=True)
            except router.RouterError:
                pass
    """
    assert program(server, source).finish() == (0, b"", "")


def test_a_log_handler_may_use_the_client(embed, program, connect):
    server = embed()
    source = """
        import logging
        class Publisher(logging.Handler):
            def emit(self, record): client.publish("log", record.getMessage())
        client = router.connect(timeout=30)
        logging.getLogger().addHandler(Publisher()); print(flush=True); input()
    """
    program(server, source).line()
    server.shutdown()
    log = connect(embed(server.port, groups=["log=g"])).subscribe("log", group="g")
    assert log.receive(30).payload.endswith(b"reconnecting")


def test_greenlets_may_time_out_and_fork(server, spawn):
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, os, sys, router
        client = router.connect(sys.argv[1], timeout=30)
        def hurry():
            for _ in range(50):
                with gevent.Timeout(0.002, False):
                    client.receive()
        gevent.joinall([gevent.spawn(hurry) for _ in range(20)], raise_error=True)
        if not os.fork():
            client.ping(); gevent.sleep(0.3); os._exit(0)
        print(os.wait()[1], client.ping() > 0)
    """
    assert spawn(python(source, server.addr)).finish()[:2] == (0, b"0 True\n")


def test_workers_that_are_forked_without_pythons_hooks_get_their_own_connections(server, program):
    source = """
        client = router.connect(timeout=30); ids = [client.id]
        for _ in range(3):
            if not os.fork():
                client.send(ids[0], "from a child")
                os._exit(0)
            os.wait()
            ids.append(client.receive(30).sender)
        print(len(set(ids)), client.id == ids[0])
    """
    assert program(server, source, fork_hooks=False).finish() == (0, b"4 True\n", "")


@pytest.mark.parametrize("connects", ["client = router.connect()", "pass"])
def test_the_acks_of_a_multiprocessing_child_count_without_a_close(embed, program, connects):
    source = f"""
        import multiprocessing
        shared = router.connect()
        shared.publish_many("q", map(str, range(60)))
        def work():
            client = shared
            {connects}
            jobs = client.subscribe("q", group="g", window=128)
            for job in [jobs.receive(30) for _ in range(50)]:
                job.ack()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start(); child.join()
        print(child.exitcode, shared.stats()["subscriptions"]["backlog"])
    """
    assert program(embed(groups=["q=g"]), source).finish() == (0, b"0 10\n", "")


@pytest.mark.parametrize("fork_hooks", [True, False])
def test_a_forked_child_cannot_settle_its_parents_job(server, program, fork_hooks):
    source = """
        client = router.connect(); jobs = client.subscribe("q", group="g")
        client.publish("q", "x"); job = jobs.receive(30)
        for settle in (job.ack, job.nack):
            if not os.fork():
                try: settle()
                except router.Closed as error: print(error, flush=True)
                os._exit(0)
            os.wait()
        print(client.stats()["subscriptions"]["rows"][0]["in_flight"])
    """
    why = b"this belongs to the parent process, and cannot be used in a forked child\n"
    assert program(server, source, fork_hooks).finish() == (0, why * 2 + b"1\n", "")


def test_the_pool_of_an_asyncio_client_does_not_hold_its_connection_open(server, program, cleanup):
    source = """
        import asyncio, concurrent.futures
        async def main():
            client = await router.aio.connect()
            pool = concurrent.futures.ProcessPoolExecutor(1)
            print(await asyncio.get_running_loop().run_in_executor(pool, os.getpid), flush=True)
            print(await client.ping() > 0, flush=True)
            os._exit(0)
        asyncio.run(main())
    """
    parent = program(server, source)
    cleanup.callback(os.kill, int(parent.line()), signal.SIGKILL)
    assert parent.line() == "True"
    until(lambda: server.snapshot()["slots"]["used"] == 0)


def test_a_subscriptions_close_is_safe_in_a_signal_handler(embed, program):
    source = """
        client = router.connect(timeout=30); id = client.id
        client.publish_many("q", [b""] * 20_000)
        signal.signal(signal.SIGALRM, lambda *_: jobs.close())
        for n in range(40):
            jobs = client.subscribe("q", group="g")
            signal.setitimer(signal.ITIMER_REAL, 0.001 + n / 50_000)
            for job in jobs:
                job.ack()
        client.ping()
        print(client.id == id)
    """
    assert program(embed(groups=["q=g"], store_size=2**25), source).finish() == (0, b"True\n", "")


@pytest.mark.long
def test_by_default_jobs_that_hold_the_gil_or_wait_in_a_pool_run_once(embed, program, connect):
    """Each takes longer than a plain subscriber's timeout, which was once a group's too."""
    holds_the_gil = """
        import ctypes
        for job in router.connect().subscribe("gil", group="g"):
            with job:
                print(job.attempt, flush=True); ctypes.PyDLL(None).sleep(11)
    """
    pool = """
        from concurrent.futures import ThreadPoolExecutor
        def handle(job):
            with job:
                os.write(1, b"%d\\n" % job.attempt); time.sleep(3)
        with ThreadPoolExecutor(2) as pool:
            for job in router.connect().subscribe("pool", group="g", window=10):
                pool.submit(handle, job)
    """
    server = embed(groups=["gil=g", "pool=g"])
    workers = [program(server, s) for s in (holds_the_gil, holds_the_gil, pool)]
    client = connect(server)
    client.publish("gil", "x"), client.publish_many("pool", ["x"] * 10)
    until(lambda: not server.snapshot()["subscriptions"]["backlog"], patience=60)
    for worker in workers:
        worker.kill()
    assert b"".join(worker.finish()[1] for worker in workers) == b"1\n" * 11
