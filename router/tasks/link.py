"""An app's connections, and the making of its groups."""

import asyncio
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import router
import router.aio

declared: set[tuple["Link", str]] = set()  # the queues whose groups this process has seen to


class Link:
    """It connects at first use: once for all threads, and once for each event loop."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options = check_word("app", name), options
        self._client: router.Client | None = None
        self._clients: dict[tuple[int, asyncio.AbstractEventLoop], router.aio.Client] = {}
        self._lock = threading.Lock()

    @property
    def client(self) -> router.Client:
        if self._client is None:
            with self._lock:
                self._client = self._client or router.connect(**self.terms(lazy=True))
        return self._client

    async def aclient(self) -> router.aio.Client:
        if (client := self._clients.get(key := (os.getpid(), asyncio.get_running_loop()))) is None:
            client = await router.aio.connect(**self.terms(lazy=True))  # which never waits
            with self._lock:
                left = {its: each for its, each in self._clients.items() if not its[1].is_closed()}
                self._clients = left | {key: client}
        return client

    def terms(self, **more: Any) -> dict[str, Any]:
        """The arguments of `connect`."""
        return self.options | more

    def pattern(self, queue: str) -> str:
        return f"{self.name}.{queue}.>"

    def make_group(self, queue: str) -> None:
        with self._declaring(queue):
            self.client.declare_group(self.pattern(queue), self.name)

    async def amake_group(self, queue: str) -> None:
        with self._declaring(queue):
            await (await self.aclient()).declare_group(self.pattern(queue), self.name)

    def publish(self, queue: str, to: str, payload: bytes, options: dict[str, Any]) -> str:
        if (self, queue) in declared:
            with suppress(router.Unavailable):  # its group has been deleted since
                return cast(str, self.client.publish(to, payload, **options))
        self.make_group(queue)
        return cast(str, self.client.publish(to, payload, **options))

    async def apublish(self, queue: str, to: str, payload: bytes, options: dict[str, Any]) -> str:
        client = await self.aclient()
        if (self, queue) in declared:
            with suppress(router.Unavailable):
                return cast(str, await client.publish(to, payload, **options))
        await self.amake_group(queue)
        return cast(str, await client.publish(to, payload, **options))

    @contextmanager
    def _declaring(self, queue: str) -> Iterator[None]:
        """An account that may only publish leaves that to the workers."""
        try:
            yield
        except router.Refused as error:
            if error.code != "forbidden":
                raise
        except router.ConnectionLost as error:  # the caller's own job has not been sent
            raise router.Unreachable(str(error)) from None
        declared.add((self, queue))


def check_word(what: str, word: str) -> str:
    if not (isinstance(word, str) and re.fullmatch(r"[\w-]+", word)):
        raise ValueError(f"the {what} {word!r} must be named with only letters, digits, _ and -")
    return word
