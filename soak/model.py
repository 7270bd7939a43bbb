"""What the clients were told and what they got, kept apart from the server's own books."""

from collections import defaultdict
from dataclasses import dataclass

from router.client.errors import ConnectionLost, NoReply, RemoteError, Unreachable
from router.client.sending.requests import Request
from router.client.sending.sends import JobId
from router.store.records import DEAD, DONE, FAILURE, Kept, charge
from router.wire.headers import unpack_message
from router.wire.limits import MAX_PAYLOAD
from soak.rules import SCHEDULED

LARGEST = 150_000
SIZES = (4, 4, 4, 20, 20, 100, 300, 3_000, 20_000, MAX_PAYLOAD, 65_600, LARGEST)
LASTING_GROUPS = {b"all": ("a.x", "a.y", "b"), b"ax": ("a.x",)}  # declared, and never deleted


@dataclass(slots=True)
class Sent:
    size: int
    to: str
    wire: object  # the sender's at the time, if it had one
    published: bool
    is_request: bool
    options: dict  # as they were given to the call
    made_at: float
    accepted: bool | None = None  # None is unknown
    arrived: bool = False


class Model:
    def __init__(self, rng, only_restarts, rules):
        """With `only_restarts`, no publish may fail and no job may run twice."""
        self._only_restarts, self._started = only_restarts, set()
        self._stored, self._deleted, self._ids, self._serials = set(), set(), {}, {}
        self.jobs, self._names = {}, {}  # what the store has been given that is unfinished
        self._rng, self._noise = rng, rng.randbytes(LARGEST + 256)
        self.sent, self.rules = [], rules
        self.may_be_cancelled = set()  # ids
        self.cancelled_batches, self._retried = False, set()  # serials
        self.known_ids = []  # that publishers were told, and that may be cancelled
        self.done = set()  # (group, serial) of what a client has acked, as a job or a dead letter
        self.requeued = set()
        self.purged = set()  # the names of groups
        self.purged_before = 0  # the serial of the first message after a purge of them all
        self.keeps_order = True  # until dead letters are requeued without our knowing which
        self._latest, self._ended = {}, set()
        self._numbered = defaultdict(dict)  # for each membership, the serial of each number

    def make(self, count, to, wire, now, options=None, published=False, is_request=False):
        """Without `options` they are for a base client, which sends nothing large."""
        sizes = len(SIZES) - (2 if options is None else 0)
        first, largest = len(self.sent), self._rng.randrange(sizes) + 1
        self.sent += [
            Sent(
                self._rng.choice(SIZES[:largest]),
                to,
                wire,
                published,
                is_request,
                options or {},
                now,
            )
            for _ in range(count)
        ]
        return [self._payload(serial) for serial in range(first, first + count)]

    def answered(self, payloads, accepted):
        for payload in payloads:
            sent = self.sent[int.from_bytes(payload[:4])]
            sent.accepted = accepted
            assert accepted or not sent.arrived, "a message was delivered, and then refused"

    def concluded(self, send, payloads):
        self.answered(payloads[: send.accepted], True)
        error, sent = send.error, self.sent[int.from_bytes(payloads[0][:4])]
        if not error and len(payloads) == 1 and isinstance(id := send.value, JobId):
            if key := sent.options.get("key"):
                self.rules.answered(key, id)
            if not id.duplicate:
                assert self._ids.setdefault(int.from_bytes(payloads[0][:4]), id) == id, "a wrong id"
                self.known_ids += [id] * (not (key or "").startswith("once"))
        if self._only_restarts and sent.published:
            assert not error, f"a publish failed: {error}"
        if not isinstance(error, ConnectionLost) or isinstance(error, Unreachable):
            self.answered(payloads[send.accepted :], False)
        if isinstance(send, Request):
            assert error or send.value == payloads[0][::-1], "a reply went to the wrong call"
            assert send.accepted or not isinstance(error, NoReply)
            if isinstance(error, RemoteError):
                assert error.reason == payloads[0][:4].hex(), "a failure went to the wrong call"

    def to_retry(self):
        """The id of a job that is never stopped, and so will not be published anew."""
        serial = self._rng.choice(list(self._ids)[-20:] or [None])
        if serial is None or (id := self._ids[serial]) in self.may_be_cancelled:
            return None
        if any(map(self.sent[serial].options.get, ("key", "batch", "after"))):
            return None
        self.known_ids = [each for each in self.known_ids if each != id]
        self._retried.add(serial), self.requeued.add(serial)
        return id

    def request_ended(self, request):
        assert request not in self._ended, "a request ended twice"
        self._ended.add(request)

    def delivered(self, payload, wire, name, sender, headers=None):
        serial, sent = self._arrived(payload, twice=False)
        assert sent.to in (name, str(wire.connection.id)), "a message reached the wrong holder"
        if sent.to == name:  # an id can be sent to before its Hello has asked for headers
            assert headers == sent.options.get("headers", {}), "the headers are wrong"
        if sent.is_request:  # concurrent requests are pipelined, and have no order
            return
        stream = sender, sent.to, wire, "headers" in sent.options
        assert serial > self._latest.get(stream, -1), "direct messages are out of order"
        self._latest[stream] = serial

    def handed_out(self, job, now):
        delivery, number = job._delivery, job._number
        if job.queue == SCHEDULED:
            return
        serial = self._check_job(job, delivery.driver.group_of(delivery), now)
        numbers = self._numbered[delivery.session]
        if not delivery.driver.group_of(delivery) and number not in numbers:
            assert number > next(reversed(numbers), -1), "first deliveries are out of order"
        assert numbers.setdefault(number, serial) == serial, "a number changed its message"

    def lent(self, job, now):
        if job.queue != SCHEDULED:
            self._check_job(job, job.group, now)
            self.started(job, job.group)

    def _check_job(self, job, group, now):
        serial, sent = self._arrived(job.payload, twice=True)
        names = sent.options.get("key"), sent.options.get("partition")
        assert not group or (job.key, job.partition) == names, "the key or the partition is wrong"
        assert job.headers == sent.options.get("headers", {}), "the headers are wrong"
        is_due = now + 1e-6 >= sent.made_at + sent.options.get("delay", 0)
        assert is_due or serial in self._retried, "a delayed job came early"
        assert self._ids.setdefault(serial, job.id) == job.id, "a job's id changed"
        assert sent.to == job.queue, "a message changed its queue"
        assert job.attempt <= 4, "a message came too often"
        return serial

    def started(self, job, group):
        if self._only_restarts and group and job.queue != SCHEDULED:
            assert (group, job.payload) not in self._started, "a job ran twice"
            assert job.attempt == 1, "a restart cost an attempt"
            self._started.add((group, job.payload))

    def stored(self, transaction, kept):
        """The store has taken no message twice, and has lost only what a client has acked."""
        if not (transaction.changes and kept):
            return
        changes, bodies, rows = transaction.changes, dict(transaction.bodies), []
        self._names |= {id: group.name for id, group in changes.groups.items()}
        self._deleted |= {id for id, group in changes.groups.items() if group.deleted}
        jobs = [job for its in changes.jobs.values() for job in its.values()]
        jobs += [job for its in changes.published.values() for job in its if kept == Kept.ALL]
        self.rules.check_steps(jobs if kept == Kept.ALL else (), self.jobs)
        for job in jobs:
            if job.state != FAILURE and (kept == Kept.ALL or job.state >= DONE):
                is_new = job.state < DEAD and job.number.to_bytes(8) == job.id[8:]
                is_new &= (job.group, job.id) not in self.jobs
                message = (bodies[job.body.id] if job.body else job.message) if is_new else None
                rows.append((self.jobs.get((job.group, job.id)), job, message))
                self.jobs[job.group, job.id] = job
                self._check_change(*rows[-1])
        self.jobs = {
            key: job
            for key, job in self.jobs.items()
            if job.state == DEAD or (job.state < DEAD and job.group not in self._deleted)
        }
        self.rules.stored(rows, self.jobs, self._names)

    def _check_change(self, old, new, message):
        if new.state <= DEAD:
            length = new.body.length if new.body else len(new.message)
            assert new.size == charge(
                length, new.queue, new.key, new.partition, new.batch, new.after
            ), "a job is mischarged"
        if new.queue == SCHEDULED.encode():
            return
        if message is not None:
            serial = self._serials[new.id] = unpack_message(memoryview(message), new.has_headers)[
                1
            ][:4]
            assert (new.group, serial) not in self._stored, f"stored twice: {new}"[:400]
            self._stored.add((new.group, serial))
        if old and old.state < DEAD and new.state >= DONE:
            job = self._names[new.group], self._serials[new.id]
            is_dropped = new.group in self._deleted or job[0] in self.purged or self._may_go(job[1])
            assert is_dropped or job in self.done, "a job was removed that nobody had acked"

    def check_at_end(self, wires):
        """`wires` are all that there have been, by id."""
        for numbers in self._numbered.values() if self.keeps_order else ():
            latest = {}
            for _, serial in sorted(numbers.items()):
                sent = self.sent[serial]
                if sent.wire and sent.accepted and serial not in self.requeued:
                    stream = sent.wire, sent.to, sent.options.get("delay") and str(sent.options)
                    assert serial > latest.get(stream, -1), "a queue is out of order"
                    latest[stream] = serial
        missing = 0
        for serial, sent in enumerate(self.sent):
            if sent.accepted and sent.published:
                groups = {group for group, queues in LASTING_GROUPS.items() if sent.to in queues}
                if self._may_go(serial.to_bytes(4)) or self._was_a_duplicate(serial):
                    continue
                groups -= self.purged if serial < self.purged_before else set()
                missing += sum((group, serial.to_bytes(4)) not in self.done for group in groups)
            elif sent.accepted and sent.to in wires:
                assert sent.arrived or wires[sent.to].broken, "an Accepted message never arrived"
        assert not missing, "an Accepted group message was never done"

    def _may_go(self, serial):
        """Whether it expires, or someone has tried to cancel it or to replace it."""
        options = self.sent[int.from_bytes(serial)].options
        return (
            (options.get("key") or "").startswith("moved")
            or options.get("expires")
            or (self.cancelled_batches and (options.get("batch") or options.get("after")))
            or self._ids.get(int.from_bytes(serial)) in self.may_be_cancelled
        )

    def _was_a_duplicate(self, serial):
        key = self.sent[serial].options.get("key")
        return (
            key
            and self.rules.ids[key.encode()]
            and serial.to_bytes(4) not in self._serials.values()
        )

    def _payload(self, serial):
        return serial.to_bytes(4) + self._noise[serial % 256 :][: self.sent[serial].size - 4]

    def _arrived(self, payload, twice):
        serial = int.from_bytes(payload[:4])
        assert serial < len(self.sent) and payload == self._payload(serial), "a payload is damaged"
        sent = self.sent[serial]
        assert sent.accepted is not False, "a refused message was delivered"
        assert twice or not sent.arrived, "a direct message came twice"
        sent.arrived = True
        return serial, sent
