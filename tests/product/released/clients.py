"""Usage: clients.py blocking|asyncio SCENE...

Each scene is written once, in the blocking client's terms.
"""

import asyncio
import inspect
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import router
import router.aio

PATIENCE = 20  # less than the test's, so that a failure shows its traceback
HEADERS = {"trace": "17"}
LARGE = bytes(range(256)) * 1_000


class Awaited:
    """An object of the asyncio client, whose calls are run to their end on another thread."""

    loop = asyncio.new_event_loop()

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return (lambda *a, **k: self._run(value, *a, **k)) if callable(value) else value

    def __enter__(self):
        return self._run(self._target.__aenter__)

    def __exit__(self, *error):
        return self._run(self._target.__aexit__, *error)

    def _run(self, function, *arguments, **options):
        async def call():
            result = function(*arguments, **options)
            if inspect.isasyncgen(result):
                return [item async for item in result]
            return await result if inspect.isawaitable(result) else result

        result = asyncio.run_coroutine_threadsafe(call(), self.loop).result()
        return Awaited(result) if hasattr(result, "__aenter__") else result


def same(got, wanted):
    assert got == wanted, f"{got!r:.500} is not {wanted!r:.500}"


def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except router.RouterError as error:
        return error
    raise AssertionError("it raised nothing")


def counts(client, pattern):
    """The jobs of its group that are waiting, in flight, delayed and dead."""
    (group,) = [group for group in client.groups() if group.pattern == pattern]
    return group[2:6]


def direct(connect):
    with connect(name="a") as a, connect() as b:
        same(b.send_many("a", ["one", bytes(65_523)]), 2)
        b.send(a.id, LARGE, headers=HEADERS)
        got = [a.receive(PATIENCE) for _ in range(3)]
        same([message.payload for message in got], [b"one", bytes(65_523), LARGE])
        same([(m.sender, m.headers) for m in got], [(b.id, {}), (b.id, {}), (b.id, HEADERS)])
        same(type(error_of(b.send, "nobody", "x")), router.Unavailable)
        same(error_of(connect, token="wrong").code, "bad_token")


def requests(connect):
    with connect(name="service", shared=True) as a, connect() as b, ThreadPoolExecutor() as pool:
        for payload, headers in ((b"ping", {}), (b"ping", HEADERS), (LARGE, HEADERS)):
            call = pool.submit(b.request, "service", payload, headers=headers)
            message = a.receive(PATIENCE)
            same((message.payload, message.headers, message.is_request), (payload, headers, True))
            same(message.reply(payload[::-1], headers=headers), True)
            same((call.result(), call.result().headers), (payload[::-1], headers))
        call = pool.submit(b.request, "service", "fails")
        a.receive(PATIENCE).fail("why")
        same(error_of(call.result).reason, "why")
        call = pool.submit(b.request, "service", "is declined")
        a.receive(PATIENCE).decline()
        same(type(error_of(call.result)), router.NoReply)
        a.stop()
        same(type(error_of(a.receive, PATIENCE)), router.Closed)
        same(type(error_of(b.request, "service", "too late")), router.Unavailable)


def subscriptions(connect):
    with connect() as a, connect() as b:
        kinds = {"group": "g", "window": 64}, {}, {"lossy": True, "window": 256}
        joined = [a.subscribe("all.*", **kind) for kind in kinds]
        tap = a.subscribe("all.x", tap=True, window=256)
        same(b.publish_many("all.x", map(str, range(200))), 200)
        b.publish("all.y", LARGE, headers=HEADERS)
        wanted = [*(("all.x", b"%d" % n, {}) for n in range(200)), ("all.y", LARGE, HEADERS)]
        ids = []
        for subscription in joined:
            for message in wanted:
                with subscription.receive(PATIENCE) as job:
                    same((job.queue, job.payload, job.headers, job.attempt), (*message, 1))
                    ids.append(job.id)
            same(subscription.missed, 0)
            subscription.close()
        same((len(set(ids)), ids), (201, ids[:201] * 3))
        same([tap.receive(PATIENCE).id for _ in range(200)], ids[:200])
        same(counts(b, "all.*"), (0, 0, 0, 0))
        same(b.publish("nobody", "x", optional=True), False)


def settling(connect):
    for queue, terms in (("grouped", {"group": "g", "backoff": 0.01}), ("plain", {})):
        with connect() as client, client.subscribe(queue, **terms) as jobs:

            def take(attempt, jobs=jobs):
                job = jobs.receive(PATIENCE)
                same((job.payload, job.headers, job.attempt), (b"x", HEADERS, attempt))
                return job

            client.publish(queue, "x", headers=HEADERS)
            take(1).release()
            take(1).nack()
            take(2).nack(delay=0.01)
            if terms:
                take(3).__enter__().__exit__(KeyError, KeyError("size"), None)
            else:
                take(3).nack()
            take(4).nack(reason="the last")
            with client.dead_letters() as letters:
                letter = letters.receive(PATIENCE)
                facts = letter.pattern, letter.group, letter.attempt, letter.reason, letter.headers
                same(facts, (queue, terms.get("group"), 4, "the last", HEADERS))
                letter.requeue()
                take(1).reject("why")
                letter = letters.receive(PATIENCE)
                same((letter.payload, letter.reason), (b"x", "why"))
                letter.ack()
            same(list(client.list_dead_letters()), [])
            client.publish(queue, "x", headers=HEADERS)
            job = take(1)
            job.hold()
            job.ack()
            jobs.resize(0)
    with connect() as client:
        same(counts(client, "grouped"), (0, 0, 0, 0))


def operating(connect):
    with connect(name="operator") as client:
        client.declare_group("ops.*", "g", retries=7, backoff=[2, 30])
        client.publish("ops.a", "low")
        client.publish("ops.b", LARGE, priority=5, headers=HEADERS)
        client.publish("ops.c", "later", delay=3_600)
        peeked = client.peek("ops.*", "g")
        same(
            [(job.queue, job.payload) for job in peeked[1:]],
            [("ops.a", b"low"), ("ops.c", b"later")],
        )
        same((peeked[0].payload, peeked[0].priority, peeked[0].headers), (LARGE, 5, HEADERS))
        client.pause("ops.*", "g")
        same(client.groups()[-1][:11], ("ops.*", "g", 2, 0, 1, 0, 0, True, 7, [2, 30], None))
        client.resume("ops.*", "g")

        for requeued in (2, 0):
            with client.subscribe("ops.*", group="g") as jobs:
                for _ in range(2):
                    jobs.receive(PATIENCE).reject("why")
            letters = [(d.queue, d.payload, d.reason) for d in client.list_dead_letters(group="g")]
            same(letters, [("ops.b", LARGE, "why"), ("ops.a", b"low", "why")])
            if requeued:
                same(client.requeue_dead_letters(pattern="ops.*"), requeued)
        same(client.purge_dead_letters(dry_run=True), 2)
        same(client.purge_dead_letters(queue="ops.a"), 1)
        same(counts(client, "ops.*"), (0, 0, 1, 1))
        same(client.purge_dead_letters(), 1)

        client.publish("ops.a", "purged")
        same(client.purge("ops.*", "g", queue="ops.a"), 1)
        same(error_of(client.delete_group, "ops.*", "g", if_empty=True).code, "not_empty")
        same(client.delete_group("ops.*", "g"), 1)
        same(error_of(client.peek, "ops.*", "g").code, "no_group")
        same(client.stats()["subscriptions"]["backlog"], 0)
        assert 0 < client.ping() < PATIENCE
        with connect(name="kicked") as other:
            id = other.id
            same({peer.name: peer.id for peer in client.peers()}["kicked"], id)
            client.kick("kicked")
            assert id not in [peer.id for peer in client.peers()]


def restart(connect):
    """The test kills the server and starts it again, while this waits for a line."""
    with connect(name="worker") as worker, connect() as publisher:
        jobs = worker.subscribe("q", group="g", window=2)
        publisher.publish_many("q", ["acked", "rejected"])
        acked, rejected = (jobs.receive(PATIENCE) for _ in range(2))
        print("holding", flush=True)
        sys.stdin.readline()
        publisher.publish("q", "after")
        deadline = time.monotonic() + PATIENCE
        while counts(publisher, "q") != (1, 2, 0, 0):
            assert time.monotonic() < deadline, "the jobs were not reclaimed"
            time.sleep(0.01)
        acked.ack()
        rejected.reject("why")
        with jobs.receive(PATIENCE) as job:
            same((job.payload, job.attempt), (b"after", 1))
        jobs.close()
        same(counts(publisher, "q"), (0, 0, 0, 1))
        same([(d.payload, d.attempt) for d in publisher.list_dead_letters()], [(b"rejected", 1)])
        publisher.send("worker", "it has its name")
        same(worker.receive(PATIENCE).payload, b"it has its name")


def main(kind, *scenes):
    assert Path(router.__file__).is_relative_to(Path(__file__).parent)
    threading.Thread(target=Awaited.loop.run_forever, daemon=True).start()
    library = {"blocking": router, "asyncio": Awaited(router.aio)}[kind]
    for scene in scenes:
        globals()[scene](lambda **options: library.connect(timeout=PATIENCE, **options))
    print("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
