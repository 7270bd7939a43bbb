"""Reading the policy that a client gives for a group, and recording a change to it."""

from collections.abc import Iterator
from contextlib import contextmanager

from router.core.accounts import Forbidden
from router.core.audit import Audit, Caller
from router.core.protocol.access import need_group
from router.core.queues.engine import Engine, Key
from router.wire.errors import BadValue
from router.wire.policy import Changes, check_changes, unpack_changes


@contextmanager
def recording_policy(
    engine: Engine, audit: Audit, source: Caller, key: Key, changes: Changes
) -> Iterator[None]:
    """Log it if the block makes the group or changes its policy. `into` needs a grant too."""
    try:
        if into := changes.get("into"):
            need_group(source.account, into.encode(), key[1])
    except Forbidden as error:
        audit.refused(source, "declare_group", error)
        raise
    before = engine.groups[key].given if key in engine.groups else None
    yield
    if (group := engine.groups.get(key)) and group.given != before:
        audit.record(source, "declare_group", pattern=key[0], group=key[1], policy=group.given)


def read_policy(packed: memoryview) -> Changes:
    try:
        return check_changes(unpack_changes(packed))
    except TypeError as error:
        raise BadValue(str(error)) from None
