"""The asyncio client's calls for looking after a server."""

from collections.abc import AsyncIterator
from typing import Any, TypeVar

from router.client import calls, oncall
from router.client.aio.driver import AsyncDriver
from router.client.errors import RouterError
from router.client.oncall import LetterFilter, Procedure, Progress
from router.client.options import Address, Timeout
from router.client.queries import DeadLetterInfo, GroupInfo, JobInfo, Peer, Swept
from router.wire.frames import Sweep

T = TypeVar("T")


class OnCall:
    """A part of Client. A `progress` callback is given the count so far, after each step."""

    _driver: AsyncDriver

    async def stats(self) -> dict[str, Any]:
        """The server's snapshot, with only the ten worst rows of each table."""
        return await self._driver.run(calls.stats)

    async def peers(self) -> list[Peer]:
        """List the connected clients, this one included."""
        return await self._perform(oncall.peers())

    async def kick(self, name_or_id: Address) -> None:
        """End a client's connection. Its name is free at once, and its jobs go to others."""
        await self._perform(oncall.kick(name_or_id))

    async def groups(self) -> list[GroupInfo]:
        """List every group, by pattern and then by name."""
        return await self._perform(oncall.groups())

    async def peek(self, pattern: str, group: str, limit: int = 10) -> list[JobInfo]:
        """Read a group's next jobs, and then its delayed ones. It changes nothing."""
        return await self._perform(oncall.peek(pattern, group, limit))

    async def purge(
        self,
        pattern: str,
        group: str,
        queue: str | None = None,
        *,
        dry_run: bool = False,
        progress: Progress = None,
    ) -> int:
        """Drop the jobs that wait or are delayed, and return the count. `dry_run` only counts."""
        return await self._perform(oncall.purge(pattern, group, queue, dry_run, progress))

    async def pause(self, pattern: str, group: str) -> None:
        """Have a group go on collecting, and hand out nothing. It stays so over restarts."""
        await self._perform(oncall.pause(pattern, group, True))

    async def resume(self, pattern: str, group: str) -> None:
        """Have a paused group hand out its jobs again."""
        await self._perform(oncall.pause(pattern, group, False))

    async def delete_group(self, pattern: str, group: str, *, if_empty: bool = False) -> int:
        """Delete a group, and return how many messages went with it. Its members get Refused."""
        return await self._perform(oncall.delete_group(pattern, group, if_empty))

    async def list_dead_letters(
        self,
        *,
        pattern: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        id: str | None = None,
    ) -> AsyncIterator[DeadLetterInfo]:
        """Read the dead letters that match with `async for`, oldest first, and leave them there."""
        wanted = LetterFilter.read(pattern, group, queue, id)
        last: Swept | None = None
        while not (last and last.is_last):
            last = await self._driver.run(oncall.sweep_step(Sweep.LIST, wanted, last, None))
            assert last is not None
            for letter in last.letters:
                yield letter

    async def requeue_dead_letters(
        self,
        *,
        pattern: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        id: str | None = None,
        limit: int | None = None,
        timeout: Timeout = ...,
        progress: Progress = None,
    ) -> int:
        """Return those that match to their own groups, and return the count.

        If some have no group to go back to, it does the rest and then raises Unavailable.
        """
        wanted, driver = LetterFilter.read(pattern, group, queue, id), self._driver
        patience = driver.session.options.resolve(timeout), driver.clock
        return await self._perform(oncall.sweep(Sweep.REQUEUE, wanted, limit, progress, *patience))

    async def purge_dead_letters(
        self,
        *,
        pattern: str | None = None,
        group: str | None = None,
        queue: str | None = None,
        id: str | None = None,
        limit: int | None = None,
        dry_run: bool = False,
        progress: Progress = None,
    ) -> int:
        """Delete those that match, and return the count. `dry_run` only counts."""
        wanted, action = (
            LetterFilter.read(pattern, group, queue, id),
            Sweep.COUNT if dry_run else Sweep.PURGE,
        )
        return await self._perform(
            oncall.sweep(action, wanted, limit, progress, 0, self._driver.clock)
        )

    async def _perform(self, procedure: Procedure[T]) -> T:
        try:
            step = next(procedure)
            while True:
                try:
                    answer = await self._driver.run(step)
                except RouterError as error:
                    step = procedure.throw(error)
                else:
                    step = procedure.send(answer)
        except StopIteration as end:
            value: T = end.value
            return value
