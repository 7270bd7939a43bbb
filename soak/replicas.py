"""Three replicas under flat-out callers: restarted in turn, or with one of them frozen."""

import signal
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

import router
from tests.support.processes import Process, python, started_server, until

CALLERS = 12
REPLICA = """
    import router, signal, sys
    with router.connect(sys.argv[1], name="svc", shared=True) as client:
        signal.signal(signal.SIGTERM, lambda *_: client.stop())
        print(client.id, flush=True)
        for message in client:
            message.reply(message.payload)
"""


def restart_replicas(restarts=50):
    with _service(timeout=30) as (start, replicas, _, outcomes):
        for turn in range(restarts):
            replicas[turn % 3].terminate()
            assert replicas[turn % 3].finish() == (0, b"", "")
            replicas[turn % 3] = start()
    assert set(outcomes) == {"answered"}, outcomes
    return {"restarts": restarts, **outcomes}


def freeze_a_replica():
    with _service(timeout=2) as (_, replicas, client, outcomes):
        replicas[0].send_signal(signal.SIGSTOP)
        (line,) = until(lambda: client.stats()["trouble"])
        assert line.startswith(f"Client svc ({replicas[0].address}) has let")
        _await_calls(outcomes, 3_000)
    assert set(outcomes) == {"answered", "NoReply"}, outcomes
    assert outcomes["NoReply"] <= CALLERS // 3, outcomes
    return dict(outcomes)


@contextmanager
def _service(timeout):
    outcomes, counting, done = Counter(), threading.Lock(), threading.Event()

    def start():
        replica = Process(python(REPLICA, server.port))
        stack.callback(replica.end)
        replica.address = replica.line()
        return replica

    def call():
        while not done.is_set():
            try:
                outcome = "answered" if client.request("svc", "x", timeout=timeout) else "empty"
            except router.RouterError as error:
                outcome = type(error).__name__
            with counting:
                outcomes[outcome] += 1

    with started_server() as server, router.connect(server.port) as client, ExitStack() as stack:
        replicas = [start() for _ in range(3)]
        callers = [threading.Thread(target=call) for _ in range(CALLERS)]
        for caller in callers:
            caller.start()
        try:
            _await_calls(outcomes, 100)
            yield start, replicas, client, outcomes
        finally:
            done.set()
            for caller in callers:
                caller.join()


def _await_calls(outcomes, count):
    goal = outcomes["answered"] + count
    until(lambda: outcomes["answered"] >= goal)
