"""The asyncio shell's transport, and the task that keeps time and dials."""

import asyncio
import math
import os
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, cast

from router.client.aio.dialling import open_socket
from router.client.connection.dialer import Dial
from router.client.connection.options import Options
from router.client.errors import RouterError, TlsError
from router.client.pending import Pending, Signal
from router.client.session import ABANDONED, Session, Shell

if TYPE_CHECKING:
    from router.client.connection.tls import Cipher

T = TypeVar("T")
A = TypeVarTuple("A")
P = TypeVar("P", bound=Pending[Any])

_drivers: "weakref.WeakSet[AsyncDriver]" = weakref.WeakSet()


class AsyncDriver:
    def __init__(self, options: Options, shell: Callable[["AsyncDriver"], Shell]) -> None:
        self._loop = asyncio.get_running_loop()
        self.clock = self._loop.time
        self.session = Session(options, shell(self))
        self._transport: asyncio.Transport | None = None
        self._encode: Callable[[bytearray], bytes] = bytes  # for that transport
        self._given_up: asyncio.Transport | None = None  # which the session wants kept open
        self._is_paused = False  # the transport has enough to write
        self._dials: set[asyncio.Task[None]] = set()
        self._keeper = self._loop.create_task(self._keep(), name="router client")

    async def open(self) -> None:
        _drivers.add(self)
        if self.session.options.lazy:
            return
        try:
            (await self.finish(self.session.first_connection)).result()
        except BaseException:
            self._shut()
            raise

    def step(self, action: Callable[[*A], T], *args: *A) -> T:
        """Run `action`, and send what results. Nothing else changes the session."""
        session, channel = self.session, self.session.channel
        if asyncio._get_running_loop() is not self._loop:
            channel.check_open()
            raise RuntimeError("this client belongs to another event loop: connect in this one")
        channel.now = self.clock()
        result = action(*args)
        if transport := self._transport:
            while channel.outgoing and not (self._is_paused or transport.is_closing()):
                transport.write(self._encode(channel.outgoing))
                channel.written(len(channel.outgoing))
            if session.closing and session.take_eof():
                with suppress(OSError):  # the connection has just ended, which we shall hear
                    transport.write_eof()
        return result

    def soon(self, action: Callable[[], None]) -> None:
        self._loop.call_soon(self.step, action)

    def own_session(self) -> Session:
        return self.session

    def start(self, action: Callable[[*A], T], *args: *A) -> T:
        """A step that begins a call, unless the client is closed."""
        self.session.channel.check_ready()
        return self.step(action, *args)

    async def finish(self, pending: P) -> P:
        """Wait for what a step has just begun."""
        while not pending.done:
            woken = self._loop.create_future()
            pending.add_listener(wake := partial(_wake, woken))
            try:
                await woken
            except BaseException:
                self.step(pending.abandon)
                raise
            finally:
                pending.remove_listener(wake)
        return pending

    async def wait(
        self, signal: Signal, attempt: Callable[[], T | None], timeout: float = math.inf
    ) -> T:
        """Wait until `attempt` gives something. Nothing is awaited after that, so none is lost."""
        deadline, looked = self.clock() + timeout, False
        while (value := self.step(attempt)) is None:
            if self.clock() >= deadline and looked:
                raise TimeoutError(f"no message came within {timeout:g} s")
            woken, looked = asyncio.Event(), True
            timer = self._loop.call_at(deadline, woken.set) if deadline < math.inf else None
            signal.add_listener(woken.set)
            try:
                await woken.wait()
            finally:
                signal.remove_listener(woken.set)
                if timer:
                    timer.cancel()
        return value

    async def unless_closed(self, work: Awaitable[T]) -> T | None:
        """Await `work`. If the client is closed first, cancel it and return None."""

        def interrupt() -> None:
            if not cutoff.expired():
                cutoff.reschedule(0)

        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self.session.closed.done else None) as cutoff:
                self.session.closed.add_listener(interrupt)
                try:
                    return await work
                finally:
                    self.session.closed.remove_listener(interrupt)
        return None

    async def close(self, error: BaseException | None = None) -> None:
        try:
            await self.finish(self.step(self.session.close, error))
        finally:
            self._shut()
        self.session.log_dropped()

    def drop(self) -> None:
        """The client object is gone."""
        self.session.close_soon(ABANDONED)

    def leave_parent(self) -> None:
        """In a forked child, let go of the socket, or the server would never see it close."""
        self.session.leave_to_parent()
        for transport in filter(None, (self._transport, self._given_up)):
            # The number stays taken, since the parent's objects here would close it again.
            with open(os.devnull) as nothing:
                descriptor = transport.get_extra_info("socket").fileno()
                with suppress(OSError):  # it was being closed
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)

    # The events of a connection. Those of one that we have given up are ignored.

    def connection_made(
        self,
        dial: Dial,
        transport: asyncio.Transport,
        encode: Callable[[bytearray], bytes],
        greeting: bytes,
    ) -> None:
        if not self.step(self.session.accepts, dial, greeting):
            return transport.abort()
        if self._transport:
            self._disconnect(self.session.replaced())
        self._transport, self._encode, self._is_paused = transport, encode, False
        self.step(self.session.connected, dial)
        return self.data_received(greeting)

    def data_received(self, data: bytes) -> None:
        try:
            self.step(self.session.receive, data)
        except RouterError as error:
            self._disconnect(error)

    def set_paused(self, transport: asyncio.Transport, is_paused: bool) -> None:
        if transport is self._transport:
            self._is_paused = is_paused
            self.soon(lambda: None)  # any step writes

    def connection_lost(self, transport: asyncio.Transport, error: Exception | None) -> None:
        if transport is self._transport:
            self._disconnect(error if isinstance(error, OSError) else None)

    async def _keep(self) -> None:
        try:
            await self._tick_until_closed()
        except asyncio.CancelledError:  # the loop is ending
            self.step(self.session.close, ABANDONED)
            await self._tick_until_closed()
            raise
        finally:
            self._shut()
            self.session.log_dropped()

    async def _tick_until_closed(self) -> None:
        session = self.session
        while not session.closed.done:
            if session.channel.epoch:
                self._keep_open(None)
            for dial in self.step(session.start_dials):
                self._dials.add(task := self._loop.create_task(self._dial(dial)))
                task.add_done_callback(self._dials.discard)
            with suppress(TimeoutError):
                await self.wait(session.closed, session.closed.if_done, session.tick_interval() / 2)
            try:
                self.step(session.tick)
            except RouterError as error:
                self._disconnect(error)

    async def _dial(self, dial: Dial) -> None:
        try:
            sock, cipher, greeting = await open_socket(dial)
            terms = self, dial, greeting
            protocol = _TlsProtocol(*terms, cipher) if cipher else _Protocol(*terms)
            await self._loop.create_connection(lambda: protocol, sock=sock)
        except OSError as error:
            self.step(self.session.dial_failed, dial, error)

    def _disconnect(self, cause: RouterError | OSError | None) -> None:
        transport, self._transport = self._transport, None
        if transport and self.session.must_keep_open(cause):
            transport.pause_reading()
            self._keep_open(transport)
        elif transport:
            transport.abort()
        self.step(self.session.lost, cause)

    def _keep_open(self, transport: asyncio.Transport | None) -> None:
        last, self._given_up = self._given_up, transport
        if last:
            last.abort()

    def _shut(self) -> None:
        """End everything now. The keeper then ends by itself."""
        self.step(self.session.close_now)
        self._disconnect(None)
        self._keep_open(None)
        for task in self._dials:
            task.cancel()


class _Protocol(asyncio.Protocol):
    def __init__(self, driver: AsyncDriver, dial: Dial, greeting: bytes) -> None:
        self._driver, self._dial, self._greeting = driver, dial, greeting
        self._encode: Callable[[bytearray], bytes] = bytes

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._driver.connection_made(self._dial, self._transport, self._encode, self._greeting)

    def data_received(self, data: bytes) -> None:
        self._driver.data_received(data)

    def pause_writing(self) -> None:
        self._driver.set_paused(self._transport, True)

    def resume_writing(self) -> None:
        self._driver.set_paused(self._transport, False)

    def connection_lost(self, error: Any) -> None:
        self._driver.connection_lost(self._transport, error)


class _TlsProtocol(_Protocol):
    def __init__(self, driver: AsyncDriver, dial: Dial, greeting: bytes, cipher: "Cipher") -> None:
        super().__init__(driver, dial, greeting)
        self._cipher, self._encode = cipher, self._encrypt

    def data_received(self, data: bytes) -> None:
        try:
            data = self._cipher.decrypt(data)
        except TlsError as error:
            self.connection_lost(error)
            return
        if data:
            self._driver.data_received(data)
        if self._cipher.has_ended:
            self.connection_lost(None)

    def _encrypt(self, data: bytearray) -> bytes:
        try:
            return self._cipher.encrypt(data)
        except TlsError:  # as for any failed write, the driver hears of it after its step
            self._transport.abort()
            return b""


def _wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _after_fork() -> None:
    for driver in list(_drivers):
        driver.leave_parent()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)
