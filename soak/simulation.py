"""The core and the client's state machine, under seeded faults, over the real store."""

import random
from contextlib import closing

from router.client.arguments import DEFAULT
from router.client.consuming.inbox import INBOX_BYTES
from router.client.consuming.jobs import BaseDeadLetter
from router.client.errors import Refused
from router.core.broker import Broker
from router.core.counters import Cause
from router.core.region import PAGE_BYTES
from router.core.settings import Settings
from router.store.records import DEAD, KEY_BYTES, Kept
from soak.actors import BaseClient, Client
from soak.invariants import Run, check_broker, check_store, unfinished
from soak.model import LARGEST, LASTING_GROUPS, Model
from soak.outsider import Outsider, accounts
from soak.rules import BATCHES, EVERY, SCHEDULED, Rules
from soak.web import WebCaller
from tests.support.stores import QuickStore

STEPS = 5_000  # of faults in one run; the draining comes after
EPOCH = 1_800_000_000
DRAINING_WINDOW = 64
AMOUNTS = (1, 2, 7, 100, 5_000, 70_000, 70_000, 70_000)
# Each one's name, whether that is shared, and its token.
CLIENTS = (("ann", False, "operator"), ("bob", False, "team"), *[("pool", True, "team")] * 2)
QUEUES = ("a.x", "a.y", "b", "c.c")
PATTERNS = {b"all": ">", b"ax": "*.x"}
TERMS = ((">", "all"), ("*.x", "ax"), ("a.*", "brief"), ("a.>", None), ("b", None))


def simulate(seed):
    """Run one seed, and return the number of steps."""
    try:
        with closing(QuickStore()) as store:
            return World(seed, store).run()
    except Exception as error:
        error.add_note(f"replay it with: make soak ARGS='simulation --seed {seed} --steps 1'")
        raise


class World:
    def __init__(self, seed, store):
        self.rng = rng = random.Random(seed)
        self.seed = seed
        self.only_restarts = seed % 4 == 3  # the one fault is that the server stops or crashes
        self.has_accounts = bool(seed & 32)  # and so no base client, which can give no token
        self.settings = Settings(
            slots=7,
            queue_memory=rng.choice((9, 12, 20)) * PAGE_BYTES,
            store_size=rng.choice((1, 1, 64)) * 2**20,
            max_payload=LARGEST,
            max_queued=rng.choice((None, None, 1, 3)),
            groups=[f"{PATTERNS[group]}={group.decode()}" for group in LASTING_GROUPS],
            subscriber_retry_timeout=3_600 if self.only_restarts else 1,
        )
        limits = {"rate": rng.choice((None, 0.1, 0.1, 20)), "concurrency": rng.choice((None, 1, 5))}
        limits |= {"partition_rate": rng.choice((None, 0.5, 20)), "keep_payloads": bool(seed & 128)}
        self.rules = Rules({b"ax": limits}, EPOCH)
        self.store, self.model = store, Model(rng, self.only_restarts, self.rules)
        self.now, self.steps, self.wires, self.every_wire = 1.0, 0, [], {}
        self.start_server()
        self.clients = [Client(self, *each) for each in CLIENTS]
        self.base, self.web = BaseClient(self), WebCaller(self)
        self.outsider = Outsider(self)
        self.actors = [*self.clients, self.outsider if self.has_accounts else self.base]

    def start_server(self):
        stored, first_generation = self.store.load(), 1 + 10**6 * self.steps
        self.broker = Broker(
            self.settings,
            first_generation,
            (self.now, EPOCH + self.now),
            stored,
            self.rng,
            lambda *_: None,
            accounts=accounts("spare") if self.has_accounts else None,
        )
        self.transaction = self.outcome = None
        # A start folds the whole log, so history may be over its share until the first tidying.
        self.history_at_start = sum(each.history for each in stored.totals.values())
        self.server_run = Run(self.broker)
        # So small that what groups have read ahead is often dropped.
        self.broker.engine.commons.heads.limit = self.rng.choice((2_000, 100_000, 2**22))

    def run(self):
        # Each seed leans on other moves, so that some runs are calm and others are all crashes.
        moves = {
            **dict.fromkeys((self.serve, self.write, self.read, self.commit), 120),
            **dict.fromkeys((self.dispatch, self.take_job, self.settle), 40),
            **dict.fromkeys((self.publish, self.take_message, self.tick, self.dial), 15),
            **dict.fromkeys((self.send, self.send_raw, self.request, self.subscribe), 6),
            **dict.fromkeys((self.stall, self.unsubscribe, self.abandon, self.fill_disk), 1),
            **dict.fromkeys((self.cut, self.crash, self.half_close), 0.4),
            **dict.fromkeys((self.pause, self.crash_server, self.stop_server), 0.2),
            **dict.fromkeys(
                (self.publish_named, self.cancel, self.look_up), 4 * (self.seed % 5 > 0)
            ),
            **dict.fromkeys((self.declare, self.schedule), 1 * (self.seed % 5 > 1)),
            **dict.fromkeys((self.publish_linked, self.control), 5 * (self.seed % 7 > 1)),
            self.delete_group: 1,
            self.resize: 1,
            self.stop: 0.3,
            self.operate: 3 * (self.seed % 3 == 1),
        }
        if self.seed & 16:
            moves |= {self.web.publish: 4, self.take_over_http: 10, self.settle_over_http: 30}
        if self.has_accounts:
            moves |= {self.outsider.trespass: 4, self.reload_accounts: 0.5}
        if self.only_restarts:
            faults = self.stall, self.unsubscribe, self.cut, self.crash, self.half_close, self.pause
            moves |= dict.fromkeys(
                (*faults, self.delete_group, self.fill_disk, self.resize, self.operate, self.stop),
                0,
            )
            moves |= {self.crash_server: 0.7, self.stop_server: 0.5, self.tick: 60}
        weights = [weight * self.rng.choice((0.3, 1, 1, 3)) for weight in moves.values()]
        for move in self.rng.choices(list(moves), weights, k=STEPS):
            self.step(move, self.rng.choice(self.clients))
        if self.seed % 4 == 1:
            self.purge_on_a_full_disk()
        self.drain()
        self.model.check_at_end(self.every_wire)
        self.rules.check_batches(self.store, self.model.jobs)
        self.forget_history()
        assert not self.broker.engine.room.used, "room is left taken"
        return self.steps

    def step(self, move, *arguments):
        move(*arguments)
        self.steps += 1
        self.web.go_on()
        self.outsider.flush()
        for client in self.clients:
            client.flush()
            inbox = client.session.inbox
            assert inbox._arrived - inbox._taken <= INBOX_BYTES + LARGEST, (
                "a client was sent too much"
            )
        check_broker(self.broker, self.server_run)
        self.rules.check_leases(self.broker.engine.groups.values(), self.now)

    def while_unanswered(self, is_unanswered):
        """A `while` loop that fails where it would go on for ever."""
        for _ in range(3_000):
            if not is_unanswered():
                return
            yield
        raise AssertionError("a call over HTTP is never answered")

    def purge_on_a_full_disk(self):
        """With no room at all and nobody at work, an operator can still empty the store."""
        operator, disk, engine = self.clients[0], self.store.disk, self.broker.engine
        for _ in self.while_unanswered(lambda: self.web.calls):
            disk.is_full = disk.is_stalled = False
            disk.resize(10**6)
            self.step(self.connect_and_commit)
        disk.is_full, disk.is_stalled = True, False
        self.model.purged |= {group.encode() for _, group in TERMS[:3]}
        for client in self.clients:
            client.restart()
        self.base.cut()
        for _ in range(1_000):
            self.step(self.connect_and_commit)
            if not operator.procedures and operator.is_back():
                if not (self.has_jobs() or engine.journal.error or engine.journal.dirty):
                    break
                operator.perform(operator.calls.unschedule(SCHEDULED, "it"))
                operator.perform(operator.calls.purge_dead_letters())
                for key in engine.groups:
                    operator.perform(operator.calls.purge(*map(bytes.decode, key)))
        else:
            raise AssertionError("purging made no room")
        self.model.purged_before = len(self.model.sent)
        assert not unfinished(check_store(self.store)), "purging made no room"

    def drain(self):
        """With no more faults, every call must end, and all room come free."""
        keeper = self.clients[0]
        self.store.disk.is_full = self.store.disk.is_stalled = False
        self.store.disk.resize(10**6)
        for _ in range(3_000):
            self.step(self.be_healthy, keeper)
            outputs = [wire.connection.output for wire in self.wires]
            if not (
                self.broker.engine.pool.used
                or self.has_jobs()
                or self.web.calls
                or self.broker.engine.schedules.by_key
                or self.broker.large_memory.held + self.broker.large_memory.in_transfer
                or not self.broker.engine.journal.is_idle()
                or any(client.session.consumers.settlements for client in self.clients)
                or any(
                    client.sends or client.holding or client.procedures for client in self.clients
                )
                or any(wire.up or wire.down or wire.broken for wire in self.wires)
                or any(wire.connection.start < wire.connection.end for wire in self.wires)
                or any(output.waiting for output in outputs)
            ):
                return
        raise AssertionError("it did not drain")

    def has_jobs(self):
        engine = self.broker.engine
        return len(engine.dead_letters) or any(map(len, engine.groups.values()))

    def forget_history(self):
        keeper = self.clients[0]
        for key in self.broker.engine.groups:
            keeper.perform(keeper.calls.declare_group(*map(bytes.decode, key), keep=0))
        for step in range(400):
            self.pass_time(86_400 * (step == 60))  # for the batches
            self.step(self.connect_and_commit)
            room = self.broker.engine.room
            if not (room.used or room.history or check_store(self.store)):
                break
        assert not (room.history or check_store(self.store)), "the store has rows left"
        self.step(self.connect_and_commit)

    def be_healthy(self, keeper):
        self.join_every_group(keeper)
        self.connect_and_commit()
        self.web.settle(luck=0)
        for client in (*self.clients, self.outsider):
            while client.take_message() or any(map(client.take_job, client.session.consumers)):
                pass
            while client.holding:
                client.ack(client.holding.pop())

    def join_every_group(self, keeper):
        # A member that is left from the faults may have a window of 1, too slow to drain in time.
        wide = [
            consumer
            for consumer in keeper.session.consumers
            if consumer.options.window == DRAINING_WINDOW
        ]
        joined = {consumer.options.group for consumer in wide if not consumer.ended}
        for pattern, group in TERMS[:3]:
            if group.encode() not in joined:
                keeper.calls._subscribe(pattern, group=group, window=DRAINING_WINDOW, max_hold=None)
        for group in self.broker.engine.groups.values():
            if group.is_paused() and not keeper.procedures:
                keeper.perform(keeper.calls.resume(group.pattern.decode(), group.name.decode()))
            if (group.policy.rate or group.policy.partition_rate) and not keeper.procedures:
                unlimited = {"rate": DEFAULT, "partition_rate": DEFAULT}
                keeper.perform(keeper.calls.declare_group("*.x", "ax", **unlimited))
        if self.broker.engine.schedules.by_key and not keeper.procedures:
            keeper.perform(keeper.calls.unschedule(SCHEDULED, "it"))
        if b"_dead" not in joined:
            keeper.calls._dead_letters(window=DRAINING_WINDOW)

    def connect_and_commit(self):
        for wire in list(self.wires):
            if wire.broken:
                wire.end(Cause.IO_ERROR)
            else:
                self.write_to(wire, AMOUNTS[-1])
                wire.serve(AMOUNTS[-1])
        for actor in self.actors:
            actor.read(AMOUNTS[-1]) if actor.wire else actor.dial()
        self.note_wires()
        if not self.only_restarts or all(client.is_back() for client in self.clients):
            self.pass_time(0.02)
        for _ in range(6):
            self.run_tasks(1_000)
            self.commit(None)
        self.run_tasks(1_000)

    def run_tasks(self, most):
        while self.broker.scheduler.tasks and (most := most - 1) >= 0:
            self.broker.scheduler.set_time(self.now)
            self.broker.scheduler.run_next()

    def note_wires(self):
        self.every_wire |= {str(wire.connection.id): wire for wire in self.wires}

    def pass_time(self, seconds):
        self.now += seconds
        self.broker.tick(self.now, EPOCH + self.now)
        for client in (*self.clients, self.outsider):
            client.session.channel.now = self.now
            client.tick()

    def write_to(self, wire, most):
        if data := wire.connection.output.next_bytes():
            wire.write(data, most)

    def address(self):
        """A name, or the id of a connection that may be long gone."""
        return self.rng.choice([*list(self.every_wire)[-8:], "ann", "bob", "pool"])

    def headers(self):
        return {"headers": {"é": "x" * 300}} if self.rng.random() < 0.3 else {}

    def timeout(self):
        return self.rng.choice((0, 0.3, 2, None))

    # The moves. Each is given a client, which it need not use.

    def serve(self, _):
        if self.wires:
            wire = self.rng.choice(self.wires)
            if wire.broken and self.rng.random() < 0.2:
                wire.end(Cause.IO_ERROR)
            else:
                wire.serve(self.rng.choice(AMOUNTS))

    def write(self, _):
        if self.wires:
            self.write_to(self.rng.choice(self.wires), self.rng.choice(AMOUNTS))

    def read(self, _):
        if not (actor := self.rng.choice(self.actors)).stalled:
            actor.read(self.rng.choice(AMOUNTS))

    def dispatch(self, _):
        self.run_tasks(self.rng.choice((1, 3, 100)))

    def commit(self, _):
        """A transaction takes three steps, and a crash may come between any two."""
        journal = self.broker.engine.journal
        if self.outcome:
            journal.finish(self.outcome)
            self.outcome = None
        elif self.transaction:
            transaction, self.transaction = self.transaction, None
            self.rules.check_leases(self.broker.engine.groups.values(), self.now)
            self.outcome = self.store.run(transaction)
            assert not self.outcome.damage, self.outcome.damage
            self.model.stored(transaction, self.outcome.kept)
            self.rules.forgets_batches |= transaction.history_limit < 50_000
            is_kept = self.outcome.kept >= Kept.ENDINGS or self.store.disk.is_stalled
            assert is_kept, "finishing a job needed room"
            if transaction.tidy:
                self.history_at_start = 0
            share = max(self.settings.store_size // 8, self.history_at_start)
            is_within = self.outcome.history <= share or self.outcome.is_untidy
            assert is_within, "history has passed its share"
        elif journal.ready:
            self.transaction = journal.begin()

    def fill_disk(self, _):
        """Another program takes all the disk or nearly all, or gives it back."""
        disk, luck = self.store.disk, self.rng.random()
        disk.is_full, disk.is_stalled = 0.25 < luck < 0.35, 0.35 < luck < 0.4
        disk.resize(10**6)
        if luck < 0.25:
            disk.fill(but_for=self.rng.choice((0, 0, 2, 30)))

    def stop_server(self, client):
        self.answer_takes()
        self.broker.drain()
        for move in self.rng.choices((self.serve, self.write, self.dispatch, self.commit), k=50):
            move(client)
        self.broker.engine.refuse_publishes()
        for move in self.rng.choices((self.serve, self.write, self.dispatch, self.commit), k=20):
            move(client)
        for wire in list(self.wires):
            wire.broken = True
            wire.end(Cause.SHUTDOWN)
        self.broker.engine.note_stop()
        self.broker.engine.journal.sync()
        for move in self.rng.choices((self.dispatch, self.commit), k=12):
            move(client)
        self.crash_server(client)

    def answer_takes(self):
        """A take that a crash leaves unanswered costs its jobs an attempt."""
        for _ in self.while_unanswered(lambda: self.only_restarts and self.web.is_taking()):
            self.step(self.commit, None)
            self.step(self.run_tasks, 1_000)
            self.broker.tick(self.now, EPOCH + self.now)
            # Run the tick's tasks now. A take that finds them pending waits for another commit.
            self.step(self.run_tasks, 1_000)

    def crash_server(self, _):
        self.answer_takes()
        for wire in self.wires:
            wire.broken = wire.ended = True
        self.wires = []
        stored = unfinished(check_store(self.store))
        assert stored == self.model.jobs, "the store has not what it was given"
        self.start_server()
        self.rules.check_batches(self.store, stored)
        for group in self.broker.engine.groups.values():
            jobs = [job for job in stored.values() if job.group == group.id]
            counts = sum(job.state < DEAD for job in jobs), sum(job.size for job in jobs)
            size = group.size() - KEY_BYTES * group.backlog.keys
            assert (len(group), size) == counts, "a start miscounts"
        self.web.server_crashed()

    def tick(self, _):
        if not self.only_restarts or all(client.is_back() for client in self.clients):
            self.pass_time(0.1)

    def pause(self, _):
        self.pass_time(60)

    def dial(self, _):
        for actor in self.actors:
            if not actor.wire:
                actor.dial()
        self.note_wires()

    def stall(self, _):
        self.rng.choice(self.actors).stalled = self.rng.random() < 0.3

    def cut(self, _):
        self.rng.choice(self.actors).cut()

    def half_close(self, _):
        self.rng.choice(self.actors).half_close()

    def crash(self, client):
        client.restart()

    def stop(self, client):
        client.session.stop_soon()

    def send(self, client):
        client.pour(
            self.address(),
            self.rng.choice((1, 3, 30)),
            self.timeout(),
            **self.headers(),
        )

    def send_raw(self, _):
        ids = [wire.connection.id for wire in list(self.every_wire.values())[-8:]]
        if ids:
            self.base.send(self.rng.choices(self.rng.choices(ids, k=2), k=self.rng.randint(1, 12)))

    def request(self, client):
        client.request(self.address(), self.rng.choice((0.3, 2, 10)), **self.headers())

    def publish(self, client):
        count = self.rng.choice((1, 1, 3, 20))
        options = self.headers()
        if self.rng.random() < 0.3:
            options |= {
                "delay": self.rng.choice((0, 0.3, 2)),
                "priority": self.rng.choice((0, 1, 9)),
            }
        timeout = None if self.only_restarts else self.timeout()
        client.publish(self.rng.choice(QUEUES), timeout, [options] * count)

    def publish_named(self, client):
        def options():
            key, luck = self.rng.randrange(8), self.rng.random()
            named = {"key": f"once {key}"} if luck < 0.3 else {}
            named |= {"key": f"moved {key // 3}", "replace": luck < 0.9} if luck > 0.7 else {}
            when = [{"delay": 0.3}, {"partition": "p"}, {"partition": "q", "priority": key}, {}]
            return named | self.rng.choice(when) | self.headers()

        timeout, count = None if self.only_restarts else self.timeout(), self.rng.choice((1, 1, 8))
        client.publish("a.x", timeout, [options() for _ in range(count)])

    def publish_linked(self, client):
        def options():
            batch, after = self.rng.sample([*BATCHES, None, None], 2)
            more = [{"expires": 0.2}, {"expires": 3}, {"delay": 0.3}, {"partition": "p"}, {}, {}]
            return {"batch": batch, "after": after} | self.rng.choice(more) | self.rng.choice(more)

        count = self.rng.choice((1, 1, 6))
        jobs = [options() for _ in range(count)]
        for job in jobs if self.only_restarts else ():  # where none may be refused for a circle
            if job["batch"] and job["after"]:
                job["after"], job["batch"] = sorted((job["after"], job["batch"]))
        client.publish("a.x", None if self.only_restarts else self.timeout(), jobs)

    def control(self, client):
        luck, batch = self.rng.random(), self.rng.choice(BATCHES)
        if luck < 0.1:
            self.model.cancelled_batches = True
            client.perform(client.calls.cancel(batch=batch, running=luck < 0.05))
        elif luck < 0.3:
            client.perform(client.calls.batch(batch))
        elif not (self.only_restarts or self.seed & 128) and (id := self.model.to_retry()):
            client.perform(client.calls.retry(id))

    def cancel(self, client):
        if self.model.known_ids:
            id, is_running = self.rng.choice(self.model.known_ids[-5:]), self.rng.random() < 0.5
            client.cancel(id, is_running)

    def look_up(self, client):
        if self.model.known_ids and self.rng.random() < 0.7:
            id = self.rng.choice(self.model.known_ids)
            client.perform(client.calls.result(id, timeout=0.3))
        else:
            client.perform(client.calls.find_jobs(">", "all", limit=20))

    def declare(self, client):
        count = self.rng.choice((1, 1, 3)) if self.seed % 2 else 1
        self.rules.per_partition[b"all"] = max(count, self.rules.per_partition[b"all"])
        client.perform(client.calls.declare_group(">", "all", per_partition=count))
        client.perform(client.calls.declare_group("*.x", "ax", **self.rules.policies[b"ax"]))

    def schedule(self, client):
        terms = {"name": "it", "every": EVERY, "replace": self.rng.random() < 0.5}
        client.perform(client.calls.schedule(SCHEDULED, "tick", **terms))

    def abandon(self, client):
        if client.sends:
            client.sends.pop(self.rng.randrange(len(client.sends)))[0].abandon()

    def take_message(self, client):
        client.take_message()

    def subscribe(self, client):
        if len(client.session.consumers) >= 3:
            return
        if self.rng.random() < 0.15:
            client.calls._dead_letters(window=4)
        else:
            pattern, group = self.rng.choice(TERMS)
            lossy, window = not group and self.rng.random() < 0.5, self.rng.choice((1, 4, 40))
            tap = lossy and window == 4
            terms = {"group": group, "lossy": lossy, "tap": tap, "window": window}
            client.calls._subscribe(pattern, **terms, max_hold=self.timeout())

    def unsubscribe(self, client):
        if client.session.consumers:
            self.rng.choice(list(client.session.consumers)).close()

    def resize(self, client):
        if consumers := [c for c in client.session.consumers if c.live and not c._stopping]:
            consumer = self.rng.choice(consumers)
            if self.rng.random() < 0.2:
                consumer.stop()
            else:
                consumer.resize(self.rng.choice((1, consumer.options.window)))

    def delete_group(self, client):
        client.perform(client.calls.delete_group("a.*", "brief"))
        if self.rng.random() < 0.5:
            client.calls._subscribe("a.*", group="brief", window=40, max_hold=None)

    def operate(self, client):
        terms, luck = self.rng.choice(TERMS[:3]), self.rng.random()
        if luck < 0.3:
            client.perform((client.calls.pause if luck < 0.1 else client.calls.resume)(*terms))
        elif luck < 0.5:
            client.perform(client.calls.peek(*terms, 30))
        elif luck < 0.7:
            self.model.purged.add(b"brief")
            queue = self.rng.choice((None, "a.x"))
            client.perform(client.calls.purge("a.*", "brief", queue))
        elif luck < 0.8:
            client.perform(client.calls.kick(self.address()))
        else:
            self.model.keeps_order = False
            queue = self.rng.choice((None, "b"))
            client.perform(client.calls.requeue_dead_letters(queue=queue, timeout=1))

    def reload_accounts(self, _):
        self.broker.set_accounts(accounts(f"spare {self.steps}"))

    def take_over_http(self, _):
        self.web.take(self.rng.choice(TERMS[:3]))

    def settle_over_http(self, _):
        self.web.settle(0 if self.only_restarts else self.rng.random())

    def take_job(self, client):
        for consumer in list(client.session.consumers) * 2:
            client.take_job(consumer)

    def settle(self, client):
        for _ in range(min(3, len(client.holding))):
            job = self.rng.choice(client.holding)
            if job.payload[3] % 8 == 0 and self.rng.random() < 0.97:  # a long one
                continue
            client.holding.remove(job)
            luck = 0 if self.only_restarts else self.rng.random()
            if luck < 0.6:
                client.ack(job)
            elif isinstance(job, BaseDeadLetter):
                self.requeue(client, job)
            elif luck < 0.8:
                job.nack(self.rng.choice((0, 0, 0.5)))
            elif luck < 0.82 and job.attempt == 1:
                job._fail(KeyError(luck))
            elif luck < 0.85:
                job.reject("no")
            elif luck < 0.9:
                list(job.release(0.2 * (luck < 0.87 and bool(client.group_of(job._delivery)))))
            elif luck < 0.94 and self.seed & 64 and client.group_of(job._delivery):
                client.rewrite(job, 0.2 * (luck < 0.92))  # the rest time out

    def requeue(self, client, letter):
        self.model.requeued.add(int.from_bytes(letter.payload[:4]))
        try:
            next(letter.requeue(timeout=0))
        except Refused:
            return
        client.holding.append(letter)
