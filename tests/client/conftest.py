"""`connect` gives each test the blocking client once, and the asyncio client once."""

import asyncio
import inspect
import threading

import pytest

import router.aio

_WRAPPED = router.aio.Client, router.aio.Message, router.aio.Job, router.aio.Subscription


class Blocking:
    """An asyncio object behind the blocking client's interface."""

    def __init__(self, loop, inner):
        self._loop, self._inner = loop, inner

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        return (lambda *a, **k: on_loop(self._loop, value, *a, **k)) if callable(value) else value

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *error):
        return self.__aexit__(*error)

    def __iter__(self):
        items = aiter(self._inner)
        try:
            while (item := on_loop(self._loop, anext, items, None)) is not None:
                yield item
        finally:
            if self._loop.is_running():
                on_loop(self._loop, items.aclose)


def on_loop(loop, function, *arguments, **keywords):
    async def call():
        result = function(*arguments, **keywords)
        return await result if inspect.isawaitable(result) else result

    result = asyncio.run_coroutine_threadsafe(call(), loop).result()
    wrapped = isinstance(result, _WRAPPED) or inspect.isasyncgen(result)
    return Blocking(loop, result) if wrapped else result


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, cleanup, connect):
    if request.param == "blocking":
        return connect
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    cleanup.callback(loop.close)
    cleanup.callback(thread.join)
    cleanup.callback(loop.call_soon_threadsafe, loop.stop)
    cleanup.callback(on_loop, loop, asyncio.sleep, 0.01)
    return lambda to, **options: cleanup.enter_context(
        on_loop(loop, router.aio.connect, to.port, **{"timeout": 30} | options)
    )
