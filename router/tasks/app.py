"""An app: its tasks, its queues, and the policies that those come to."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing, nullcontext
from contextvars import Context, copy_context
from datetime import tzinfo
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

import router
from router.tasks.attempts import AnyTask, Attempts, Manager
from router.tasks.draining import Await, drain
from router.tasks.link import Link, check_word
from router.tasks.task import Task

P = ParamSpec("P")
T = TypeVar("T")

MAX_AT_ONCE = 4_096  # which is the widest window
_POLICY = (
    "expires",
    "keep",
    "rate",
    "concurrency",
    "per_partition",
    "partition_rate",
    "into",
    "backoff",
)


class TaskOptions(TypedDict, total=False):
    name: str
    queue: str
    retries: int
    backoff: Sequence[router.Duration] | router.Duration
    timeout: router.Duration | None
    priority: int
    expires: router.Duration | None
    cron: str
    every: router.Duration
    timezone: str | tzinfo


class QueueOptions(TypedDict, total=False):
    worker_concurrency: int
    rate: str | float
    concurrency: int
    per_partition: int
    partition_rate: str | float
    keep: router.Duration
    keep_payloads: bool


class Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Task[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Task[P, T, T]: ...


class App:
    """A set of tasks. It connects at first use, and threads, loops and forks may all share it.

    Args:
        name: The first word of its jobs' queues, and the name of its groups.
        addr: This and any other arguments are those of `router.connect`.
        lifespan: Gives a context manager, plain or async, for the life of each worker process.
        around: Gives one for each job.
    """

    def __init__(
        self,
        name: str,
        addr: str | int | None = None,
        *,
        lifespan: Callable[[], Manager] = nullcontext,
        around: Callable[[], Manager] = nullcontext,
        **options: Any,
    ) -> None:
        self.name, self.link = name, Link(name, {"addr": addr, **options})
        self.lifespan, self.attempts = lifespan, Attempts(self.find, around)
        self.tasks: dict[str, AnyTask] = {}
        self.queues: dict[str, QueueOptions] = {}

    def __repr__(self) -> str:
        return f"<App {self.name}>"

    @property
    def client(self) -> router.Client:
        """Its blocking client, for all else that the router can do."""
        return self.link.client

    async def aclient(self) -> "router.aio.Client":
        """Its client for the running event loop."""
        return await self.link.aclient()

    @overload
    def task(
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Task[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def task(self, function: Callable[P, T], /) -> Task[P, T, T]: ...
    @overload
    def task(self, /, **options: Unpack[TaskOptions]) -> Decorator: ...
    def task(self, function: Any = None, /, **options: Unpack[TaskOptions]) -> Any:
        """Make a task of a function, as `@app.task` or `@app.task(...)`.

        Args:
            name: By default the function's.
            queue: By default `default`.
            retries: How often it is run again after a failure: 3 by default.
            backoff: The delays before those, of which the last repeats: 1, 10 and 60 s by default.
            timeout: After this long, an attempt fails: an hour by default.
            priority, expires: As for `client.publish`.
            cron, every, timezone: A schedule, as for `client.schedule`.
        """
        if function is None:
            return lambda function: self.add(Task(self.link, function, **options))
        if not callable(function):
            raise TypeError(f"app.task takes a function, and its options by name, not {function!r}")
        return self.add(Task(self.link, function, **options))

    def add(self, task: AnyTask) -> AnyTask:
        """For a framework that makes its own."""
        if (other := self.tasks.setdefault(task.name, task)) is not task:
            whose = other.function.__module__
            raise ValueError(f"{whose} already has a task {task.name}: give one of them a name=")
        self.queues.setdefault(task.queue, {})
        return task

    def find(self, name: str) -> AnyTask | None:
        """The task that a job with this name is to run."""
        return self.tasks.get(name)

    def queue(self, name: str, **options: Unpack[QueueOptions]) -> None:
        """Give a queue its limits, which are those of a group's policy.

        `worker_concurrency` is how many of its tasks each worker process runs at once.
        """
        if unknown := options.keys() - QueueOptions.__optional_keys__:
            known = ", ".join(QueueOptions.__annotations__)
            raise TypeError(f"a queue has no {min(unknown)}; it has {known}")
        most = options.get("worker_concurrency", 1)
        if not (type(most) is int and 0 < most <= MAX_AT_ONCE):
            raise ValueError(f"worker_concurrency is {most!r}; it must be 1 to {MAX_AT_ONCE:,}")
        self.queues[check_word("queue", name)] = options

    def policy(self, queue: str) -> dict[str, Any]:
        """The whole policy of a queue's group, so that what the code leaves out is the default."""
        retries = (task.retries for task in self.tasks.values() if task.queue == queue)
        policy: dict[str, Any] = dict.fromkeys(_POLICY, router.DEFAULT)
        policy |= {"retries": max(retries, default=3), "keep_payloads": True, **self.queues[queue]}
        policy.pop("worker_concurrency", None)
        return policy

    def drain(self, *, delayed: bool = False) -> int:
        """For tests: run the waiting tasks, and those that they enqueue, in this thread.

        It returns how many it has run, or raises the first exception. With `delayed`, it runs the
        delayed ones too, soonest first.
        """
        context = copy_context()
        with closing(asyncio.Runner(loop_factory=asyncio.new_event_loop)) as runner:
            return self.drain_with(delayed, lambda it: runner.run(it, context=context), context)

    async def adrain(self, *, delayed: bool = False) -> int:
        """As `drain`, for a test that is async. Async tasks run on its loop."""
        loop, context = asyncio.get_running_loop(), copy_context()

        async def in_context(coroutine: Coroutine[Any, Any, Any]) -> Any:
            return await loop.create_task(coroutine, context=context)

        def wait(coroutine: Coroutine[Any, Any, Any]) -> Any:
            return asyncio.run_coroutine_threadsafe(in_context(coroutine), loop).result()

        return await asyncio.to_thread(self.drain_with, delayed, wait, context)

    def drain_with(self, delayed: bool, wait: Await, context: Context) -> int:
        """For a framework that has its own way to `wait` for a coroutine, in `context`."""
        for queue in self.queues:
            kept = {name: self.policy(queue)[name] for name in ("retries", "keep_payloads")}
            self.client.declare_group(self.link.pattern(queue), self.name, **kept)
        return drain(self.link, self.attempts, self.lifespan(), delayed, wait, context)
