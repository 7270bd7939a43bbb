"""An operator's calls. A `progress` callback is given the count so far, after each step."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeAlias, TypeVar

from router.client.answers import (
    DeadLetterInfo,
    GroupInfo,
    Peer,
    Swept,
    read_groups,
    read_peers,
    read_swept,
)
from router.client.arguments import Address, Duration, Setting, Timeout, to_address, to_policy
from router.client.connection.channel import Question
from router.client.errors import Busy, ConnectionLost, Refused, RouterError, Unavailable
from router.client.pending import Pending
from router.client.twins import Items, Local, Procedure, call, listing
from router.units import plural
from router.wire import frames
from router.wire.frames import Layout
from router.wire.limits import check_count
from router.wire.names import check_job_id, check_label, check_name, check_pattern, check_queue
from router.wire.policy import pack_changes
from router.wire.text import cut_text
from router.wire.vocabulary import Sweep

T = TypeVar("T")

Progress: TypeAlias = Callable[[int], object] | None

_NO_LIMIT = 2**32 - 1


def _letter_filter(
    pattern: str | None, group: str | None, queue: str | None, id: str | None, reason: str | None
) -> tuple[bytes, ...]:
    return (
        b"" if pattern is None else check_pattern(pattern),
        b"" if group is None else check_name(group, "group name"),
        b"" if queue is None else check_queue(queue),
        b"" if id is None else check_job_id(id).to_bytes(16),
        b"" if reason is None else cut_text(reason),
    )


class Operating(Local):
    _driver: Any

    @call
    def ping(self) -> Procedure[float]:
        """Time a round trip to the server, in seconds."""
        began = time.perf_counter()
        yield from self._ask(_nothing, frames.PING)
        return time.perf_counter() - began

    @call
    def stats(self) -> Procedure[dict[str, Any]]:
        """The server's snapshot, with only the ten worst rows of each table."""
        return dict((yield from self._ask(lambda _, detail: json.loads(detail), frames.STATS)))

    @call
    def peers(self) -> Procedure[list[Peer]]:
        """List the connected clients, this one included."""
        return self._peers()

    def _peers(self) -> Procedure[list[Peer]]:
        found, slot = list[Peer](), 0
        while page := (yield from self._ask(read_peers, frames.PEERS, slot)):
            found += page
            slot = found[-1].id.slot + 1
        return found

    @call
    def groups(self) -> Procedure[list[GroupInfo]]:
        """List every group, by pattern and then by name."""
        return self._groups()

    def _groups(self) -> Procedure[list[GroupInfo]]:
        found: list[GroupInfo] = []
        after = b"", b""
        while page := (yield from self._ask(read_groups, frames.GROUPS, *after)):
            found += page
            after = found[-1].pattern.encode(), found[-1].group.encode()
        return found

    @call
    def declare_group(
        self,
        pattern: str,
        group: str,
        *,
        retries: Setting[int] = None,
        backoff: Setting[Sequence[Duration] | Duration] = None,
        expires: Setting[Duration] = None,
        keep: Setting[Duration] = None,
        rate: Setting[str | float] = None,
        concurrency: Setting[int] = None,
        per_partition: Setting[int] = None,
        into: Setting[str] = None,
        partition_rate: Setting[str | float] = None,
        keep_payloads: Setting[bool] = None,
    ) -> Procedure[None]:
        """Make a group if there is none, and set its policy.

        A value that is left out stays as it is, and `router.DEFAULT` puts one back to its default.

        Args:
            retries: How often a job is sent again before it becomes a dead letter.
            backoff: The delay after each exception in `with job:`. The last one repeats.
            expires: Delete the group, with its jobs, once it has had no member for this long.
            keep: How long a job that is done or cancelled is remembered: a day by default.
            rate: The most jobs to hand out, such as `"600/min"`. A bare number is for each second.
            concurrency: The most jobs in flight, over all its workers.
            per_partition: The most jobs of one partition in the group's line: 1 by default.
            into: The pattern of a group of the same name, which then gets this one's new jobs.
            partition_rate: As `rate`, for each partition on its own.
            keep_payloads: Remember the payload of a job that is done or cancelled, for `retry`.
        """
        retrying = {"retries": retries, "backoff": backoff, "expires": expires, "keep": keep}
        limits = {"rate": rate, "concurrency": concurrency, "per_partition": per_partition}
        rest = {"into": into, "partition_rate": partition_rate, "keep_payloads": keep_payloads}
        policy = to_policy(**retrying, **limits, **rest)
        fields = frames.DECLARE_GROUP, *group_key(pattern, group), pack_changes(policy)
        yield from self._repeat(lambda left: self._ask(_nothing, *fields, patience=left))

    @call
    def purge(
        self,
        pattern: str,
        group: str,
        queue: str | None = None,
        *,
        partition: str | None = None,
        dry_run: bool = False,
        progress: Progress = None,
    ) -> Procedure[int]:
        """Drop the jobs that wait or are delayed, and return the count. `dry_run` only counts."""
        key, total, cursor = group_key(pattern, group), 0, b""
        only = b"" if queue is None else check_queue(queue)
        part = b"" if partition is None else frames.pack_texts(check_label(partition, "partition"))
        flags = frames.ONLY_COUNTS * bool(dry_run) | frames.HAS_PARTITION * bool(part)
        while True:
            with _counting(total):
                step = self._ask(lambda *it: it, frames.PURGE, flags, *key, only, part + cursor)
                count, cursor = yield from self._about_group(key, step)
            total += int(count)
            if not cursor:
                return total
            if progress:
                progress(total)

    @call
    def pause(self, pattern: str, group: str) -> Procedure[None]:
        """Have a group go on collecting, and hand out nothing. It stays so over restarts."""
        key = group_key(pattern, group)
        yield from self._about_group(key, self._ask(_nothing, frames.PAUSE, True, *key))

    @call
    def resume(self, pattern: str, group: str) -> Procedure[None]:
        """Have a paused group hand out its jobs again."""
        key = group_key(pattern, group)
        yield from self._about_group(key, self._ask(_nothing, frames.PAUSE, False, *key))

    @call
    def delete_group(self, pattern: str, group: str, *, if_empty: bool = False) -> Procedure[int]:
        """Delete a group, and return how many messages went with it. Its members get Refused."""
        key = group_key(pattern, group)
        step = self._ask(lambda count, _: count, frames.DELETE_GROUP, bool(if_empty), *key)
        return int((yield from self._about_group(key, step)))

    @call
    def kick(self, name_or_id: Address) -> Procedure[None]:
        """End a client's connection. Its name is free at once, and its jobs go to others."""
        address = to_address(name_or_id)
        try:
            yield from self._ask(_nothing, frames.KICK, address)
        except Refused as error:
            if error.code != "no_client":
                raise
            names = {peer.name or str(peer.id) for peer in (yield from self._peers())}
            raise _with_suggestion(error, address.decode(), names) from None

    @listing
    def list_dead_letters(
        self,
        *,
        pattern: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        id: str | None = None,
        reason: str | None = None,
    ) -> Items[DeadLetterInfo]:
        """Read the dead letters that match, oldest first, and leave them where they are.

        `reason` is any part of theirs, in any letter case.
        """
        wanted, last = _letter_filter(pattern, group, queue, id, reason), None
        while not (last and last.is_last):
            last = yield from self._sweep_step(Sweep.LIST, wanted, last, None)
            yield from last.letters

    @call
    def requeue_dead_letters(
        self,
        *,
        pattern: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        id: str | None = None,
        reason: str | None = None,
        limit: int | None = None,
        timeout: Timeout = ...,
        progress: Progress = None,
    ) -> Procedure[int]:
        """Return those that match to their own groups, and return the count.

        If some have no group to go back to, it does the rest and then raises Unavailable.
        """
        wanted = _letter_filter(pattern, group, queue, id, reason)
        patience = self._driver.session.options.resolve(timeout)
        return self._sweep(Sweep.REQUEUE, wanted, limit, progress, patience)

    @call
    def purge_dead_letters(
        self,
        *,
        pattern: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        id: str | None = None,
        reason: str | None = None,
        limit: int | None = None,
        dry_run: bool = False,
        progress: Progress = None,
    ) -> Procedure[int]:
        """Delete those that match, and return the count. `dry_run` only counts."""
        wanted = _letter_filter(pattern, group, queue, id, reason)
        return self._sweep(Sweep.COUNT if dry_run else Sweep.PURGE, wanted, limit, progress, 0)

    def _sweep(
        self,
        action: Sweep,
        wanted: tuple[bytes, ...],
        limit: int | None,
        progress: Progress,
        timeout: float,
    ) -> Procedure[int]:
        if limit is not None:
            check_count("the limit", limit, 1, 2**63)
        last: Swept | None = None
        total, homeless, moved_at = 0, 0, self._driver.clock()
        while not (last and last.is_last) and total != limit:
            with _counting(total):
                last = yield from self._sweep_step(action, wanted, last, limit and limit - total)
            total, homeless = total + last.done, homeless + last.homeless
            if last.done or not last.is_full:
                moved_at = self._driver.clock()
            elif self._driver.clock() - moved_at >= timeout:
                with _counting(total):
                    raise Busy("the next dead letter's subscription is full")
            if progress:
                progress(total)
        if homeless:
            with _counting(total):
                raise Unavailable(
                    f"{plural(homeless, 'dead letter')} stayed: the subscription is gone"
                )
        return total

    def _about_group(self, key: tuple[bytes, bytes], step: Pending[Any]) -> Procedure[Any]:
        try:
            return (yield from step)
        except Refused as error:
            if error.code != "no_group":
                raise
            pattern, name = (text.decode() for text in key)
            known = [f"{found.group} on {found.pattern}" for found in (yield from self._groups())]
            is_swapped = f"{pattern} on {name}" in known
            wanted = f"{pattern} on {name}" if is_swapped else f"{name} on {pattern}"
            raise _with_suggestion(error, wanted, known) from None

    def _sweep_step(
        self, action: Sweep, wanted: tuple[bytes, ...], last: Swept | None, limit: int | None
    ) -> Pending[Swept]:
        place = (last.following, last.end) if last else (0, 0)
        most = _NO_LIMIT if limit is None else min(limit, _NO_LIMIT)
        return self._ask(read_swept, frames.SWEEP_DEAD, action, *place, most, *wanted)

    def _ask(
        self,
        read: Callable[[int, bytes], T],
        layout: Layout,
        *fields: object,
        patience: float = math.inf,
    ) -> Pending[T]:
        channel = self._driver.own_session().channel
        ask = partial(Question, channel, read, layout, *fields, patience=patience)
        question: Pending[T] = self._driver.start(ask)
        return question

    def _repeat(
        self, ask: Callable[[float], Pending[T]], patience: float | None = None
    ) -> Procedure[T]:
        """For what is safe to repeat: `ask` again until an outage has lasted `patience`."""
        clock, timeout = self._driver.clock, self._driver.session.options.timeout
        deadline = clock() + (timeout if patience is None else patience)
        while True:
            try:
                return (yield from ask(max(0.0, deadline - clock())))
            except ConnectionLost:
                if clock() >= deadline:
                    raise


def _nothing(*_: object) -> None:
    pass


@contextmanager
def _counting(so_far: int) -> Iterator[None]:
    """If a step fails, the error says how many the earlier ones did."""
    try:
        yield
    except RouterError as error:
        error.accepted = so_far
        raise


def group_key(pattern: str, group: str) -> tuple[bytes, bytes]:
    return check_pattern(pattern), check_name(group, "group name")


def _with_suggestion(error: Refused, wanted: str, known: Iterable[str]) -> Refused:
    by_folded = {text.casefold(): text for text in known}
    near = get_close_matches(wanted.casefold(), by_folded, n=1, cutoff=0.7)
    return Refused(f"{error}; did you mean {by_folded[near[0]]}?", error.code) if near else error
