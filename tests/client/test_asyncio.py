"""What only the asyncio shell has."""

import asyncio
import inspect
from contextlib import suppress

import pytest

import router
import router.aio
from tests.support.raw import LARGEST


def test_a_cancelled_send_does_not_shift_the_answers(server):
    async def main():
        async with router.aio.connect(server.addr) as client:
            for _ in range(50):
                sending = asyncio.create_task(client.send(client.id, "x"))
                await asyncio.sleep(0)
                sending.cancel()
                with pytest.raises(router.Unavailable):
                    await client.send("9:9", "x")

    asyncio.run(main())


def test_a_cancelled_receive_loses_nothing(server):
    async def main():
        async with router.aio.connect(server.addr) as client:
            got = []
            for n in range(100):
                receiving = asyncio.create_task(client.receive())
                sending = asyncio.create_task(client.send(client.id, str(n)))
                for _ in range(n % 5):
                    await asyncio.sleep(0)
                receiving.cancel()
                await asyncio.wait([receiving, sending])
                got.append(
                    await client.receive(30) if receiving.cancelled() else receiving.result()
                )
            return [int(message.payload) for message in got]

    assert asyncio.run(main()) == list(range(100))


def test_a_cancelled_wait_for_room_sends_nothing_later(server):
    async def main():
        async with router.aio.connect(server.addr) as client:
            with pytest.raises(router.Busy) as refusal:
                await client.send_many(client.id, [LARGEST] * 99, timeout=0.2)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.send(client.id, LARGEST, timeout=None), 0.2)
            for _ in range(refusal.value.accepted):
                await client.receive(30)
            await client.send(client.id, "next")
            return (await client.receive(30)).payload

    assert asyncio.run(main()) == b"next"


def test_a_job_that_always_hangs_uses_its_retries_and_those_behind_it_run(server):
    async def handle(job):
        async with job:
            await asyncio.sleep(30 * (job.payload == b"hangs"))

    async def main():
        async with (
            router.aio.connect(server.addr) as client,
            client.subscribe("q", group="g", backoff=0) as jobs,
        ):
            await client.publish_many("q", ["hangs", "behind"])
            for _ in range(5):
                with suppress(TimeoutError):
                    await asyncio.wait_for(handle(await jobs.receive(30)), 0.05)
            return [(d.attempt, d.reason) async for d in client.list_dead_letters()]

    assert asyncio.run(main()) == [(4, "CancelledError")]
    assert server.snapshot()["messages"]["acked"] == 1


def test_a_slow_async_iterable_is_not_held_back(server):
    async def main():
        async def source():
            for n in range(3):
                yield str(n)
                assert (await client.receive(30)).payload == b"%d" % n

        async with router.aio.connect(server.addr) as client:
            return await client.send_many(client.id, source())

    assert asyncio.run(main()) == 3


def test_more_requests_than_the_limit_wait_their_turn(server):
    async def main():
        async def echo():
            batch = [await callee.receive(30) for _ in range(256)]
            for message in batch:
                await message.reply(message.payload)
            async for message in callee:
                await message.reply(message.payload)

        async with router.aio.connect(server.addr, timeout=30) as caller:
            callee = await router.aio.connect(server.addr)
            echoing = asyncio.create_task(echo())
            replies = await asyncio.gather(*(caller.request(callee.id, str(n)) for n in range(600)))
            await callee.close()
            await asyncio.gather(echoing, return_exceptions=True)
            return replies

    assert asyncio.run(main()) == [b"%d" % n for n in range(600)]


def public_names(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


@pytest.mark.parametrize("name", sorted({*router.aio.__all__} - {"to_thread"}))
def test_both_shells_have_the_same_names(name):
    blocking = public_names(getattr(router, name)) - {"wait", "wake", "fileno", "poll"}
    assert blocking == public_names(getattr(router.aio, name))  # which has tasks for those


@pytest.mark.parametrize("module", [router, router.aio])
def test_every_public_name_has_a_docstring(module):
    things = [thing for name in module.__all__ if callable(thing := getattr(module, name))]
    members = [getattr(thing, name) for thing in things for name in public_names(thing)]
    things += [m for m in members if inspect.isfunction(m) or isinstance(m, property)]
    assert [thing for thing in things if not thing.__doc__] == []


def test_200_concurrent_publishes_go_in_one_batch_and_in_order(server):
    async def main():
        async with router.aio.connect(server.addr) as client:
            jobs = await client.subscribe("q", group="g", window=200)
            before = server.snapshot()["store"]["commits"]
            await asyncio.gather(*(client.publish("q", str(n)) for n in range(200)))
            assert server.snapshot()["store"]["commits"] == before + 1
            return [int((await jobs.receive(30)).payload) for _ in range(200)]

    assert asyncio.run(main()) == list(range(200))


def test_a_close_ends_a_bulk_call_that_awaits_its_iterable(embed):
    async def main():
        async def source():
            yield "accepted"
            await asyncio.Event().wait()

        client = await router.aio.connect(server.addr)
        publishing = asyncio.create_task(client.publish_many("q", source()))
        while not (await client.stats())["messages"]["accepted"]:
            pass
        await client.close()
        with pytest.raises(router.Closed) as error:
            await publishing
        return error.value.accepted

    server = embed(groups=["q=g"])
    assert asyncio.run(main()) == 1


def test_a_client_says_that_it_belongs_to_another_loop(server):
    async def main():
        async with router.aio.connect(server.addr) as client:
            with pytest.raises(RuntimeError, match="belongs to another event loop"):
                await asyncio.to_thread(asyncio.run, client.ping())
            return await client.ping()

    assert asyncio.run(main()) > 0
