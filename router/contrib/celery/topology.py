"""The exchanges, queues and bindings that one connection has declared."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from kombu.exceptions import ChannelError, OperationalError

import router
from router.contrib.celery.background import RetryPolicy
from router.contrib.celery.bindings import TRANSIENT_SECONDS, Binding, Names, Queue
from router.contrib.keys import POLICY

EXCHANGE_TYPES = frozenset(("direct", "topic", "fanout"))
MAX_EXPIRES = 86_400
# The first two are obeyed. The others ask for what every queue has: priorities, and a disk.
QUEUE_ARGUMENTS = "x-expires", "x-message-ttl", "x-max-priority", "x-queue-mode", "x-queue-type"

log = logging.getLogger(__name__)


def refuse_arguments(what: str, arguments: dict[str, Any] | None, *known: str) -> None:
    if unknown := sorted(set(arguments or ()).difference(known)):
        raise ChannelError(f"Slot Router cannot obey {', '.join(unknown)}: take it off {what}")


class Topology:
    def __init__(self, client: router.Client, virtual_host: str, retrying: RetryPolicy) -> None:
        self.client, self.names, self.retrying = client, Names(virtual_host), retrying
        self._exchanges: dict[str, str] = {}
        self._queues: dict[str, Queue] = {}
        # A group with a member does not expire. These take no jobs, and end with the connection.
        self._keepers: dict[Binding, router.Subscription[router.Job]] = {}

    def declare_exchange(self, name: str, kind: str) -> None:
        if kind not in EXCHANGE_TYPES:
            raise ChannelError(f"Slot Router has no {kind} exchanges")
        self._exchanges[name] = kind

    def declare_queue(self, name: str, goes_with_consumer: bool, arguments: dict[str, Any]) -> None:
        refuse_arguments(f"the queue {name!r}", arguments, *QUEUE_ARGUMENTS, *POLICY)
        expires, ttl = (arguments.get(key) for key in ("x-expires", "x-message-ttl"))
        queue = self.queue(name)
        queue.goes_with_consumer = goes_with_consumer
        queue.expires = expires and min(expires / 1000, MAX_EXPIRES)
        if goes_with_consumer:
            queue.awaits_consumer_for, queue.expires = queue.expires, TRANSIENT_SECONDS
        elif expires and expires / 1000 > MAX_EXPIRES:
            queue.expires = None  # or its tasks would go before their time
        queue.policy = {key: arguments[key] for key in POLICY if key in arguments}
        queue.message_ttl = None if ttl is None else ttl / 1000
        self._declare(queue, queue.bindings[0])

    def queue(self, name: str) -> Queue:
        if name not in self._queues:
            self._queues[name] = Queue(bindings=[self.names.own_binding(name)])
        return self._queues[name]

    def bind(self, name: str, exchange: str, key: str) -> None:
        queue, binding = self.queue(name), self._binding(name, exchange, key)
        if binding.key_filter and queue.policy.keys() - {"keep"}:
            raise ChannelError(
                f"the queue {name!r} has a limit, so no word may follow # in {key!r}"
            )
        if binding not in queue.bindings:
            if any(map(binding.overlaps, queue.bindings)):
                raise ChannelError(
                    f"the queue {name!r} has another binding to {exchange!r} that overlaps "
                    f"{key!r}, so it would get some messages twice"
                )
            queue.bindings.append(binding)
        self._declare(queue, binding)

    def unbind(self, name: str, exchange: str, key: str) -> Binding:
        queue, binding = self.queue(name), self._binding(name, exchange, key)
        queue.bindings = [other for other in queue.bindings if other != binding]
        queue.found = None
        self._keepers.pop(binding, None)
        if any(group[:2] == binding[:2] for group in self.groups_of(name)):
            self.client.delete_group(binding.pattern, binding.group)
        return binding

    def declare_again(self, destination: str) -> None:
        """Bring back the groups that should take a message, in case they have been deleted."""
        for queue in list(self._queues.values()):
            for binding in filter(Binding(destination, "").overlaps, queue.bindings):
                self._make_group(queue, binding)

    def bindings_to_read(self, name: str) -> list[Binding]:
        """A queue's own, and those that others have declared, as under an earlier routing key."""
        queue = self.queue(name)
        queue.was_consumed = True
        if queue.found is None:
            queue.found = [] if queue.goes_with_consumer else self._find(name, queue)
        return list(dict.fromkeys(queue.bindings + queue.found))

    def groups_of(self, name: str) -> list[router.GroupInfo]:
        """All that the router has for a queue, whoever declared them."""
        return [g for g in self.client.groups() if self.names.is_of(name, g.pattern, g.group)]

    def delete_queue(self, name: str, if_empty: bool) -> int:
        groups = self.groups_of(name)
        if if_empty and any(g.waiting + g.held_back + g.in_flight + g.delayed for g in groups):
            raise ChannelError(f"PRECONDITION_FAILED - the queue {name!r} is not empty")
        for binding in self._queues.pop(name, Queue()).bindings:
            self._keepers.pop(binding, None)
        return sum(self.client.delete_group(g.pattern, g.group) for g in groups)

    def close(self) -> None:
        """A queue that was only declared here may get its consumer on a later connection.

        That is how `rpc://` results are fetched when Celery has no pool of connections.
        """
        with suppress(router.RouterError):
            for queue in () if self.retrying.has_run_out else self._queues.values():
                if (expires := queue.awaits_consumer_for) and not queue.was_consumed:
                    for pattern, group, _ in queue.bindings:
                        self.client.declare_group(pattern, group, expires=expires)
        self.client.close()

    def _find(self, name: str, queue: Queue) -> list[Binding]:
        found = list[Binding]()
        for group in self.groups_of(name):
            queue.has_turns |= bool(group.concurrency or group.per_partition > 1)
            binding = Binding(group.pattern, group.group)
            if any(binding[:2] == declared[:2] for declared in queue.bindings):
                continue
            has_filter = "+" in binding.group
            if has_filter or any(map(binding.overlaps, queue.bindings + found)):
                log.warning(
                    "the queue %r leaves its group %s on %s unread, since that may hold copies or "
                    "messages for others. Delete it with routerctl once it is not needed",
                    *(name, binding.group, binding.pattern),
                )
            else:
                found.append(binding)
        return found

    def _binding(self, name: str, exchange: str, key: str) -> Binding:
        if not exchange:
            return self.names.own_binding(name)
        return self.names.binding(
            name, exchange, self._exchanges.get(exchange, "direct"), key or ""
        )

    def _declare(self, queue: Queue, binding: Binding) -> None:
        try:
            self.retrying.run(partial(self._make_group, queue, binding))
        except router.ConnectionLost as error:
            if queue.goes_with_consumer:
                # rpc:// would retry a connection error for ever, whatever its caller has asked.
                raise OperationalError(str(error)) from error
            raise

    def _make_group(self, queue: Queue, binding: Binding) -> None:
        (pattern, group, key_filter), own = binding, queue.bindings[0]
        policy: dict[str, Any] = {"expires": queue.expires}
        if binding == own:
            policy |= queue.policy
        elif not (key_filter or queue.goes_with_consumer):
            policy["into"] = own.pattern
        if not queue.goes_with_consumer:
            self.client.declare_group(pattern, group, **policy)
        elif binding not in self._keepers:  # control, events and replies need no history
            policy = {"keep": 0} | policy
            self._keepers[binding] = self.client.subscribe(pattern, group=group, window=0, **policy)
