"""The asyncio shell's transport, and the task that keeps time and reconnects."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from router.client.errors import Closed, RouterError
from router.client.options import Options
from router.client.pending import Pending, Signal
from router.client.session import ABANDONED, Session, Shell
from router.wire import tcp

T = TypeVar("T")
P = ParamSpec("P")


class AsyncLink:
    def __init__(self, options: Options, shell: Callable[["AsyncLink"], Shell]) -> None:
        self.session = Session(options, shell(self))
        self.loop = asyncio.get_running_loop()
        self.transport: asyncio.Transport | None = None
        self.dropped = False  # the client object is gone
        self._disconnected = Signal()
        self._keeper = self.loop.create_task(self._keep(), name="router client")

    async def open(self) -> None:
        try:
            await self.finish(self.session.first_connection)
        except BaseException:
            self._keeper.cancel()
            raise

    def do(self, action: Callable[Concatenate[Session, P], T], *a: P.args, **k: P.kwargs) -> T:
        """Act on the session, and send what results."""
        if self.session.closing:
            raise Closed("the client is closed")
        return self.settle(action, self.session, *a, **k)

    def settle(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """As `do`, for what needs no connection and is harmless after `close`."""
        exchange = self.session.exchange
        exchange.now = self.loop.time()
        result = action(*args, **kwargs)
        if exchange.outgoing and self.transport:
            self.transport.write(bytes(exchange.outgoing))
            exchange.outgoing.clear()
        return result

    async def run(
        self, call: Callable[Concatenate[Session, P], Pending[T]], *a: P.args, **k: P.kwargs
    ) -> T:
        return await self.finish(self.do(call, *a, **k))

    async def finish(self, pending: Pending[T]) -> T:
        try:
            await self.wait(pending, pending.if_done)
        except BaseException:
            self.settle(pending.abandon)
            raise
        return pending.result()

    async def wait(
        self, signal: Signal, attempt: Callable[[], T | None], timeout: float = math.inf
    ) -> T:
        """Wait until `attempt` gives something. Nothing is awaited after that, so none is lost."""
        deadline, looked = self.loop.time() + timeout, False
        while (value := self.settle(attempt)) is None:
            if self.loop.time() >= deadline and looked:
                raise TimeoutError(f"no message came within {timeout:g} s")
            woken, looked = asyncio.Event(), True
            timer = self.loop.call_at(deadline, woken.set) if deadline < math.inf else None
            signal.listeners.append(woken.set)
            try:
                await woken.wait()
            finally:
                signal.listeners.remove(woken.set)
                if timer:
                    timer.cancel()
        return value

    async def close(self, error: BaseException | None = None) -> None:
        """Say goodbye, and wait for the server to end the stream: then it has read everything."""
        if self.session.closing:
            return
        patience = self.settle(self.session.close, error)
        transport, self.transport = self.transport, None  # nothing more is written
        try:
            if transport:
                with suppress(TimeoutError, OSError):
                    transport.write_eof()
                    await self.wait(
                        self._disconnected, lambda: transport.is_closing() or None, patience
                    )
        finally:
            self.transport = transport
            self.disconnect(None)
            self._keeper.cancel()

    def guarded(self, action: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Run a step of the session that may end the connection."""
        try:
            self.settle(action, *args, **kwargs)
        except RouterError as error:
            self.disconnect(error)

    def disconnect(self, cause: RouterError | OSError | None) -> None:
        transport, self.transport = self.transport, None
        if transport:
            transport.abort()
        self.session.lost(cause)
        self._disconnected.notify()

    async def _keep(self) -> None:
        dialling, dial_at = None, 0.0
        try:
            while not (self.session.closing or self.dropped):
                idle = not self.transport and (dialling is None or dialling.done())
                if idle and self.loop.time() >= dial_at:
                    dialling = self.loop.create_task(self._dial())
                    dial_at = self.loop.time() + self.session.backoff()
                await asyncio.sleep(self.session.tick_interval() / 2)
                self.guarded(self.session.tick)
        finally:
            if dialling:
                dialling.cancel()
            if not self.session.closing:  # the client was dropped, or the loop is ending
                await self.close(ABANDONED)

    async def _dial(self) -> None:
        options = self.session.options
        try:
            async with asyncio.timeout(options.patience):
                await self.loop.create_connection(lambda: _Protocol(self), *options.endpoint)
        except OSError as error:
            self.disconnect(error)


class _Protocol(asyncio.Protocol):
    """One connection's events. Those of a connection that the link has given up are ignored."""

    def __init__(self, link: AsyncLink) -> None:
        self._link = link

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._link.session.closing:
            return self._transport.abort()
        tcp.tune(transport.get_extra_info("socket"))
        self._link.transport = self._transport
        return self._link.settle(self._link.session.connected)

    def data_received(self, data: bytes) -> None:
        self._link.guarded(self._link.session.receive, data)

    def connection_lost(self, error: Any) -> None:
        if self._link.transport is self._transport or self._link.session.closing:
            self._link.disconnect(error if isinstance(error, OSError) else None)
