"""One task that does nothing, in the library that BENCH_LIBRARY names. `enqueue` calls it."""

import asyncio
import os

library, port = os.environ["BENCH_LIBRARY"], int(os.environ["BENCH_PORT"])
tally = os.open(os.environ["BENCH_TALLY"], os.O_WRONLY | os.O_APPEND)


def plain(rows: list[dict[str, str]]) -> None:
    os.write(tally, b".")


async def awaited(rows: list[dict[str, str]]) -> None:
    os.write(tally, b".")


function = globals()[os.environ["BENCH_FUNCTION"]]


def enqueue(count, rows):
    for _ in range(count):
        call(rows)


if library == "router":
    from router.tasks import App

    app = App("bench", port)
    call = app.task(function).enqueue

elif library == "django":
    import django
    from django.conf import settings

    backend = {
        "BACKEND": "router.contrib.django.RouterBackend",
        "OPTIONS": {"connect": {"addr": port}},
    }
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    settings.configure(
        INSTALLED_APPS=["router.contrib.django"],
        TASKS={"default": backend},
        DATABASES={"default": database},
    )
    django.setup()
    from router.contrib.django.interface import tasks

    call, app = tasks.task(function).enqueue, tasks.default_task_backend.app.load()

elif library in ("dramatiq", "dramatiq-router"):
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker

    from router.contrib.dramatiq import RouterBroker

    broker = RedisBroker(port=port) if library == "dramatiq" else RouterBroker(port)
    dramatiq.set_broker(broker)
    if function is awaited:
        broker.add_middleware(dramatiq.middleware.AsyncIO())
    call = dramatiq.actor(function).send

elif library == "huey":
    from huey import RedisHuey

    huey = RedisHuey(port=port)
    call = huey.task()(plain)  # it has no async tasks

elif library == "taskiq":
    from taskiq_redis import RedisStreamBroker

    broker = RedisStreamBroker(f"redis://127.0.0.1:{port}", consumer_id="0")
    task = broker.register_task(function, "task")

    def enqueue(count, rows):
        async def main():
            for _ in range(count):
                await task.kiq(rows)

        asyncio.run(main())
