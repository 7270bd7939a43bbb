"""Which job has a key. So which messages are duplicates, and which jobs they replace."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from router.core.queues.groups.backlog import REPLACED
from router.core.queues.groups.dead_letters import DeadLetters
from router.core.queues.groups.group import Group
from router.core.queues.groups.journal import Journal
from router.core.queues.messages import Publish
from router.core.scheduler import Alarm, Verb
from router.store.reads import Name, Named, Reads
from router.store.records import CANCELLED, DEAD, Job, KeyRow, newness
from router.wire.options import JobOptions

MAX_DUPLICATES = 16  # among new messages, since their receipt keeps the ids


class Copy(NamedTuple):
    """A job, with the group that has it."""

    group: Group
    job: Job

    def can_be_cancelled(self) -> bool:
        return self.job.state < DEAD and self.job.number not in self.group.backlog.holders

    def is_unwanted(self) -> bool:
        """Whether it is as good as cancelled."""
        has_expired = self.group.is_overdue(self.job) and self.can_be_cancelled()
        return bool(self.job.stopped) or (has_expired and not self.group.awaits_reclaims())


class Plan(Struct):
    """For the first `count` messages. Its maps are by their places in the publish."""

    count: int = 0
    duplicates: dict[int, bytes] = {}  # the id of each one's original
    repeats: dict[int, int] = {}  # the place of each one's original, if that is in this publish
    replaced: dict[int, list[Copy]] = {}
    taken: dict[Name, int] = {}  # the keys of the new jobs, each with its place

    def may_add(self, is_duplicate: bool) -> bool:
        """Any number of duplicates, as long as there is nothing else."""
        duplicates = len(self.duplicates) + len(self.repeats) + is_duplicate
        return not MAX_DUPLICATES < duplicates <= self.count


class Keys:
    def __init__(self, journal: Journal, groups: Mapping[int, Group], letters: DeadLetters) -> None:
        self._journal, self._groups, self._letters = journal, groups, letters
        self.uncommitted: set[Name] = set()  # which no query sees yet

    def find(self, queue: bytes, key: bytes) -> Verb[bytes]:
        """The id of the job that it names, or nothing."""
        found = yield from self._journal.ask_together(Reads.by_key, [(queue, key)])
        return next((entry.id for entry, _ in self._newest(found.get((queue, key), []))), b"")

    def plan(self, request: Publish) -> Verb[Plan]:
        """It is good until the verb next waits. If it is for no message, ask again."""
        queue, plan = request.queue, Plan()
        names = [(queue, options.key) for options in request.options if options.key]
        found = (yield from self._journal.ask_together(Reads.by_key, names)) if names else {}
        for index, options in enumerate(request.options):
            if (name := (queue, options.key)) in self.uncommitted:
                break
            if name in found or name in plan.taken:
                if not (yield from self._plan_known(plan, name, options, found.get(name, []))):
                    break
            elif not plan.may_add(is_duplicate=False):
                break
            elif options.key:
                plan.taken[name] = index
            plan.count += 1
        return plan

    def begin_replacing(self, copies: list[Copy]) -> None:
        for group, job in copies:
            group.backlog.replace(job)
            if job.state == DEAD:
                self._letters.take_back(job)

    def end_replacing(self, copies: list[Copy]) -> None:
        """Their successors have been committed. One that was running may have ended meanwhile."""
        for group, job in copies:
            if job.state == DEAD:
                self._letters.discard(job)
            elif job.state < DEAD and not (group.closed or job.stopped):
                group.stop_job(job, REPLACED)

    def _plan_known(self, plan: Plan, name: Name, options: JobOptions, named: Named) -> Verb[bool]:
        """For the next message, whose key has been used before. Return False if it has to wait."""
        named, index, is_repeat = self._newest(named), plan.count, name in plan.taken
        copies = [Copy(self._groups[job.group], job) for _, job in named if job]
        if any(job.id in it.backlog.changed or job.id in it.backlog.replaced for it, job in copies):
            return False  # its answer would depend on a change that is not committed
        copies = [Copy(group, group.current(job)) for group, job in copies]
        if options.replace and (is_repeat or awaits_reclaims(copies)):
            if not index:
                yield from Alarm(self._journal.scheduler).sleep(0.05)
            return False
        unwanted = {each.group.id for each in copies if each.is_unwanted()}
        wanted = (it for it, _ in named if it.state != CANCELLED and it.group not in unwanted)
        original = next((entry.id for entry in wanted), b"")
        if options.replace and options.only in (0, int.from_bytes(original)):
            original = b""
        if not plan.may_add(is_duplicate=bool(original or is_repeat)):
            return False
        if is_repeat:
            plan.repeats[index] = plan.taken[name]
        elif original:
            plan.duplicates[index] = original
        else:
            plan.taken[name] = index
            plan.replaced[index] = copies if options.replace else []
        return True

    def _newest(self, named: Named) -> Named:
        """The entries that still count, of the newest job that has any."""
        valid = [(entry, job) for entry, job in named if self._counts(entry, job)]
        newest = max((entry.id for entry, _ in valid), key=newness, default=b"")
        return [each for each in valid if each[0].id == newest]

    def _counts(self, entry: KeyRow, job: Job | None) -> bool:
        group = self._groups.get(entry.group)
        if group is None or (entry.state <= DEAD and job is None):  # damage may have taken it
            return False
        return entry.state < DEAD or group.remembers(entry.ended_at)


def awaits_reclaims(copies: list[Copy]) -> bool:
    """Whether one that seems to wait may be running. One that is not yet due cannot be."""
    due = (each for each in copies if each.job.due <= each.group.journal.scheduler.wall)
    return any(each.can_be_cancelled() and each.group.awaits_reclaims() for each in due)
