"""A simulated HTTP caller. The API's own handlers run for it, each in a greenlet."""

from base64 import b64decode
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from router.api import publishing, working
from router.api.call import ApiError, Call
from router.api.fields import read_query
from router.api.shapes import OPTIONS
from router.core.accounts import ANYONE
from router.core.queues.verbs.lending import Ticket
from router.wire.errors import Refusal


class _Outcome(list):
    def get(self):
        while not self:
            getcurrent().parent.switch()
        return self[0]


class _Call(Call):
    def act(self, change):
        return change()

    def ask(self, begin):
        begin((outcome := _Outcome()).append)
        return outcome.get()

    def waiting(self, on_gone):
        return nullcontext()


class _Line:
    peer = "web:0"

    def __init__(self, is_gone):
        self.is_gone = lambda: is_gone

    def reserve(self, size):
        return True

    def if_unsent(self, undo):
        pass


class WebCaller:
    """After a crash it repeats each call that was not answered, but for a take."""

    def __init__(self, world):
        self._world, self._model, self._rng = world, world.model, world.rng
        self.calls, self.holding = {}, []

    def go_on(self):
        for call in list(self.calls):
            call.switch()
            if call.dead:
                del self.calls[call]

    def server_crashed(self):
        cut_off, self.calls = self.calls, {}
        for again in filter(None, cut_off.values()):
            again()

    def is_taking(self):
        return None in self.calls.values()

    def publish(self, _):
        options = {"key": f"once web {len(self._model.sent)}"}
        options |= self._rng.choice([{}, {"delay": 0.3}, {"partition": "p"}])
        (payload,) = self._model.make(1, "a.x", None, self._world.now, options, published=True)
        self._publish(payload, options, is_repeat=False)

    def take(self, terms):
        def act(call):
            timeout = 3_600 if is_patient else self._rng.choice((0.2, 1))
            body = dict(zip(("pattern", "group"), map(str.encode, terms), strict=True))
            body |= {"retry_timeout": timeout, "count": self._rng.choice((1, 8))}
            body["wait"] = 0 if is_patient else self._rng.choice((0, 0.3))
            for record in working.take(call, body)["jobs"]:
                self.holding.append(job := _as_job(record, body["group"]))
                self._model.lent(job, self._world.now)

        is_patient = self._world.only_restarts
        if len(self.calls) < 6:
            self._begin(act, None, is_gone=self._rng.random() < 0.1 and not is_patient)

    def settle(self, luck):
        """Ack the oldest job, or with more luck do something else with it."""
        if not self.holding:
            return
        job = self.holding.pop(0)
        if luck < 0.6:
            self._model.done.add((job.group, job.payload[:4]))
            self._repeating(partial(working.ack, lease=job.lease, body=b"r" * (luck < 0.2)))
        elif luck < 0.95:  # the rest time out
            nack = partial(working.nack, delay=self._rng.choice((0, 0.5)))
            how = self._rng.choice((nack, working.release, working.reject, working.hold))
            self._repeating(partial(how, lease=job.lease))
            self.holding += [job] * (how is working.hold)

    def _publish(self, payload, options, is_repeat):
        pairs = [(name, str(value)) for name, value in options.items()]

        def act(call):
            try:
                id = publishing.publish(call, "a.x", payload, **read_query(OPTIONS, pairs))["id"]
            except ApiError:
                return None if is_repeat else self._model.answered([payload], False)
            self._model.rules.answered(options["key"], id)
            return self._model.answered([payload], True)

        self._begin(act, partial(self._publish, payload, options, is_repeat=True))

    def _repeating(self, act):
        self._begin(act, partial(self._repeating, act))

    def _begin(self, act, again, is_gone=False):
        def run():
            try:
                act(_Call(SimpleNamespace(broker=self._world.broker), _Line(is_gone), ANYONE, ""))
            except (ApiError, Refusal) as error:
                answer = error if isinstance(error, ApiError) else ApiError.of(error)
                assert answer.body["code"] in ("busy", "not_held", "no_group", "cancelled"), (
                    answer.body
                )

        self.calls[greenlet(run)] = again


def _as_job(record, group):
    text = record.pop("payload", None)
    payload = b64decode(record["payload_base64"]) if text is None else text.encode()
    lease = Ticket.read(record["lease"])
    return SimpleNamespace(**record | {"payload": payload, "lease": lease, "group": group})
