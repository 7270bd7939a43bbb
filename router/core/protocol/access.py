"""What each frame and command needs of its sender's account. One that is not here needs an admin.

A list, a sweep or a lookup may be asked for by anyone, and shows only what the account may see.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from router.core.accounts import Account, Forbidden
from router.core.audit import Audit, Caller
from router.core.connections.connection import Connection
from router.core.connections.directory import Directory
from router.core.connections.output import Output
from router.core.queues.engine import Engine, Key
from router.wire import frames
from router.wire.errors import BadValue
from router.wire.frames import Layout
from router.wire.ids import ID_TEXT, RouterId
from router.wire.names import DEAD_LETTERS
from router.wire.options import JobOptions
from router.wire.policy import Changes, check_changes, unpack_changes

Check = Callable[..., None]  # is given the account, and then the fields or the arguments

_NAMES = {
    each.type: name.lower() for name, each in vars(frames).items() if isinstance(each, Layout)
}


class Access:
    def __init__(self, directory: Directory, engine: Engine, audit: Audit) -> None:
        self._directory, self._groups, self._audit = directory, engine.groups_by_id, audit
        needs: dict[Check, tuple[Layout, ...]] = {
            _nothing: (
                *(frames.HELLO, frames.PING, frames.HEARTBEAT, frames.SYNC),
                *(frames.CREDIT, frames.CANCEL, frames.RESIGN),
                *(frames.REPLY, frames.REPLY_WITH, frames.DECLINE, frames.FAIL),
                # What is inside these is checked in its turn.
                *(frames.LARGE, frames.PART, frames.COMMAND),
                # These name one of the connection's own subscribers.
                *(frames.RESIZE, frames.UNSUBSCRIBE, frames.RECLAIM, frames.HOLD, frames.PROGRESS),
                *(frames.ACK, frames.NACK, frames.RELEASE, frames.REJECT, frames.REQUEUE),
                *(frames.GROUPS, frames.SWEEP_DEAD),
            ),
            self._send: (frames.SEND_BUNDLE, frames.SEND_WITH, frames.REQUEST, frames.REQUEST_WITH),
            _publish: (frames.PUBLISH,),
            _subscribe: (frames.SUBSCRIBE,),
            self._settle: (frames.ACK_JOBS, frames.ACK_RESULT, frames.SETTLE_JOB),
            _declare: (frames.DECLARE_GROUP,),
            _look_after: (frames.DELETE_GROUP, frames.PAUSE, frames.PURGE),
            _monitor: (frames.PEERS, frames.STATS),
            _admin: (frames.KICK,),
        }
        self.needs: dict[int | str, Check] = {
            **{layout.type: check for check, layouts in needs.items() for layout in layouts},
            **dict.fromkeys(("job", "cancel", "retry"), _name_a_job),
            **dict.fromkeys(("batch", "batch_jobs", "cancel_batch"), _name_a_batch),
            **dict.fromkeys(("schedule", "unschedule"), _write_to_queue),
            "schedules": _nothing,
            "authenticate": _nothing,
            "find_jobs": _find_jobs,
            # The HTTP API's own.
            "publish": _write_to_queue,
            "take": lambda account, it: need_group(
                account, it["body"]["pattern"], it["body"]["group"]
            ),
            "group": lambda account, it: need_group(account, it["pattern"], it["group"]),
            "settle": lambda account, it: self._settle(account, it["lease"].identity),
            "request": lambda account, it: need_write(account, it["name"].encode()),
        }

    def check(self, source: Caller, what: int | str, *fields: Any) -> None:
        """`what` is a frame's type, or a command's name. Raises Forbidden, and logs that."""
        try:
            self.needs.get(what, _admin)(source.account, *fields)
        except Forbidden as error:
            self._audit.refused(source, _NAMES[what] if isinstance(what, int) else what, error)
            raise

    def count_permitted(self, source: Caller, options: Sequence[JobOptions]) -> int:
        """How many of the first name only batches that it may. Raises Forbidden if none."""
        may_write = source.account.may_write
        for count, each in enumerate(options):
            for name in filter(None, (each.batch, each.after)) if each.batch or each.after else ():
                if not may_write(name):
                    if not count:
                        self.check(source, "batch", {"batch": _text(name)})
                    return count or 1
        return len(options)

    def route(self, source: Connection, route: bytes) -> Output | None:
        """For a Send, whose only answer to a receiver that is forbidden can be Unavailable."""
        if (output := self._directory.routes.get(route)) is not None:
            try:
                self.check(
                    source, frames.SEND_BUNDLE.type, 0, str(RouterId.unpack(route[1:])).encode()
                )
            except Forbidden:
                return None
        return output

    def _send(self, account: Account, tag: int, address: bytes, *_: object) -> None:
        if not ID_TEXT.fullmatch(address.decode(errors="replace")):
            return need_write(account, address)
        for holder in self._directory.find(address):
            is_named = holder.name and account.write.has(holder.name)
            if not (is_named or holder.account.name == account.name):
                raise Forbidden(account, f"write for the name of client {holder.id}")
        return None

    def _settle(self, account: Account, identity: int, *_: object) -> None:
        if group := self._groups.get(identity):
            need_group(account, group.pattern, group.name)


def need_write(account: Account, name: bytes) -> None:
    if not account.write.has(name):
        raise Forbidden(account, f"write for {_text(name)}")


def need_group(account: Account, pattern: bytes, group: bytes) -> None:
    if not account.may_use(pattern, group):
        _need_read(account, pattern)
        raise Forbidden(account, f"{_text(group)} among its groups")


def _need_read(account: Account, pattern: bytes) -> None:
    if not account.read.covers(pattern):
        raise Forbidden(account, f"read for {_text(pattern)}")


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _monitor(account: Account, *_: object) -> None:
    if not account.is_monitor:
        raise Forbidden(account, "the role monitor")


def _admin(account: Account, *_: object) -> None:
    if not account.is_admin:
        raise Forbidden(account, "the role admin")


def _publish(account: Account, *fields: Any) -> None:
    need_write(account, fields[-2])


def _subscribe(account: Account, *fields: Any) -> None:
    pattern, group = fields[4:6]
    if not group:
        _need_read(account, pattern)
    elif not pattern == group == DEAD_LETTERS:
        need_group(account, pattern, group)


def _declare(account: Account, tag: int, pattern: bytes, group: bytes, *_: object) -> None:
    need_group(account, pattern, group)


def _look_after(
    account: Account, tag: int, how: int, pattern: bytes, group: bytes, *_: object
) -> None:
    need_group(account, pattern, group)


def _name_a_job(account: Account, arguments: dict[str, Any]) -> None:
    if (queue := arguments.get("queue")) and not account.read.has(queue.encode()):
        need_write(account, queue.encode())


def _name_a_batch(account: Account, arguments: dict[str, Any]) -> None:
    need_write(account, arguments["batch"].encode())


def _write_to_queue(account: Account, arguments: dict[str, Any]) -> None:
    need_write(account, arguments["queue"].encode())


def _find_jobs(account: Account, arguments: dict[str, Any]) -> None:
    need_group(account, arguments["pattern"].encode(), arguments["group"].encode())


def _text(name: bytes) -> str:
    return name[:255].decode(errors="replace")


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
