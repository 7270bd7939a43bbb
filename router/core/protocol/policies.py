"""Reading the policy that a client gives for a group, and recording a change to it."""

from collections.abc import Iterator
from contextlib import contextmanager

from router.core.accounts import Forbidden
from router.core.audit import Audit, Caller
from router.core.protocol.access import need_group
from router.core.queues.engine import Engine
from router.wire.errors import BadValue
from router.wire.names import DEAD_LETTERS
from router.wire.policy import Changes, check_changes, unpack_changes


@contextmanager
def recording_policy(
    engine: Engine, audit: Audit, source: Caller, pattern: bytes, group: bytes, changes: Changes
) -> Iterator[None]:
    """Log it if the block makes the group or changes its policy. `into` needs a grant too."""
    try:
        if into := changes.get("into"):
            need_group(source.account, into.encode(), group)
    except Forbidden as error:
        audit.refused(source, "declare_group", error)
        raise
    before = engine.policy_of((pattern, group))
    if before is None and group not in (b"", DEAD_LETTERS):
        engine.registry.check_room_for_group(source.account)
    yield
    if (policy := engine.policy_of((pattern, group))) != before:
        audit.record(source, "declare_group", pattern=pattern, group=group, policy=policy)


def read_policy(packed: memoryview) -> Changes:
    try:
        return check_changes(unpack_changes(packed))
    except TypeError as error:
        raise BadValue(str(error)) from None
