"""Everything that can happen to a job, as one list of verbs."""

from random import Random

from router.core.queues.admission import Admission
from router.core.queues.commands.dead_letters import DeadLetterCommands
from router.core.queues.commands.groups import GroupCommands
from router.core.queues.commands.jobs import JobCommands
from router.core.queues.keys import Keys
from router.core.queues.lending import Lending
from router.core.queues.membership import Memberships
from router.core.queues.publishing import Publishing
from router.core.queues.registry import Registry
from router.core.queues.rewriting import Rewriting
from router.core.queues.schedules import Schedules
from router.core.queues.settling import Settling
from router.core.queues.subscription import Context
from router.core.region import Region
from router.core.settings import Settings
from router.store.transaction import Contents


class Engine:
    """Its verbs take plain values.

    One that may have to wait for the store takes `then`, and calls that once with its result.
    If it raises Refusal instead, it has changed nothing.
    """

    def __init__(
        self, settings: Settings, region: Region, context: Context, stored: Contents, random: Random
    ) -> None:
        self.registry = registry = Registry(settings, region, context, stored, random)
        self.transactions = registry.transactions  # which the server runs
        self.memberships = memberships = Memberships(settings, registry, context)
        self._admission = Admission(registry.transactions, context)
        keys = Keys(registry)
        self._publishing = Publishing(registry, self._admission, keys, context)
        self.schedules = Schedules(registry, self._publishing, self._admission, stored.schedules)
        jobs = JobCommands(registry, keys)
        settling = Settling(registry, context.counters)
        groups = GroupCommands(registry, memberships, context)
        letters = DeadLetterCommands(registry, self._admission, context)

        # A publisher's.
        self.publish = self._publishing.publish
        self.recall = self._publishing.recall
        self.look_up = jobs.look_up
        self.cancel = jobs.cancel
        self.schedule = self.schedules.set
        self.unschedule = self.schedules.remove
        self.list_schedules = self.schedules.describe

        # A consumer's. Outside a group, it settles through its Membership's own subscription.
        self.attach = memberships.attach
        self.once_stored = memberships.once_stored
        self.detach = memberships.detach
        self.ack = settling.ack
        self.settle = settling.settle
        self.rewrite = Rewriting(registry, self._admission).rewrite
        self.reclaim = settling.reclaim
        self.after_lookups = settling.after_lookups
        self.sync = settling.sync

        # Those of a consumer that keeps no connection. It acks as any other does.
        lending = Lending(registry, memberships)
        self.take = lending.take
        self.settle_loan = lending.settle

        # An operator's.
        self.list_groups = groups.list_groups
        self.describe_group = groups.describe
        self.policy_of = groups.policy_of
        self.declare_group = groups.declare
        self.delete_group = groups.delete
        self.pause = groups.pause
        self.find_jobs = groups.find_jobs
        self.peek = groups.peek
        self.purge = groups.purge
        self.sweep_dead_letters = letters.sweep
        self.requeue = letters.requeue

    def tick(self) -> None:
        self.registry.tick()
        self.memberships.tick()
        self._publishing.tick()
        self.schedules.tick()

    def drain(self) -> None:
        """For a shutdown: hand out no more jobs, and take only what the store will keep."""
        self._admission.drain()
        self.registry.stop_groups()
        self.schedules.stop()

    def refuse_publishes(self) -> None:
        self._admission.close()
