"""A task, and one call of it."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from datetime import tzinfo
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, Self, TypeVar, Unpack

import router
from router.tasks.codec import Codec
from router.tasks.link import Link, check_word
from router.tasks.running import DAY, current_job, to_seconds

P = ParamSpec("P")
R = TypeVar("R")  # what the function gives
T = TypeVar("T")  # the same, once that has been awaited


class Task(Generic[P, R, T]):
    """A function that workers can run. `App.task` makes one, and explains the arguments."""

    def __init__(
        self,
        link: Link,
        function: Callable[P, R],
        *,
        name: str | None = None,
        queue: str = "default",
        retries: int = 3,
        backoff: Sequence[router.Duration] | router.Duration = (1, 10, 60),
        timeout: router.Duration | None = 3_600,
        priority: int = 0,
        expires: router.Duration | None = None,
        cron: str | None = None,
        every: router.Duration | None = None,
        timezone: str | tzinfo = "UTC",
    ) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{function.__name__} is a generator, so calling it runs nothing")
        update_wrapper(self, function, updated=())
        self.link, self.function, self.queue = link, function, check_word("queue", queue)
        self.name: str = name or function.__name__
        for word in self.name.split("."):
            check_word("task", word)
        self.codec = Codec(self.name, function)
        self.is_async = inspect.iscoroutinefunction(function)
        self.may_be_async = inspect.iscoroutinefunction(inspect.unwrap(function))  # under a wrapper
        steps = backoff if isinstance(backoff, Sequence) else [backoff]
        self.retries, self.backoff = retries, [to_seconds("a backoff", it, DAY) for it in steps]
        self.timeout = None if timeout is None else to_seconds("the timeout", timeout, 366 * DAY)
        if not (isinstance(retries, int) and retries >= 0 and self.backoff and self.timeout != 0):
            raise ValueError(
                f"{self.name}: retries must be 0 or more, backoff not empty, and timeout not 0"
            )
        self.options: dict[str, Any] = {"priority": priority, "expires": expires}
        self.times: dict[str, Any] | None = None
        if cron is not None or every is not None:
            self.times = {"cron": cron, "every": every, "timezone": timezone}
            if self.codec.required:
                raise TypeError(
                    f"{self.name} has a schedule, so `{self.codec.required[0]}` needs a default"
                )

    def __call__(self, *arguments: P.args, **named: P.kwargs) -> R:
        """Run it here and now, as a plain function."""
        return self.function(*arguments, **named)

    def __repr__(self) -> str:
        return f"<Task {self.destination}>"

    @property
    def destination(self) -> str:
        """The name of the router's queue that it is published to."""
        return f"{self.link.name}.{self.queue}.{self.name}"

    def using(self, **options: Unpack[router.PublishOptions]) -> Self:
        """A copy that is enqueued with these options of `client.publish`."""
        if unknown := options.keys() - router.PublishOptions.__optional_keys__:
            raise TypeError(f"using() got an unexpected keyword argument {min(unknown)!r}")
        changed = copy(self)
        changed.options = self.options | options
        return changed

    def enqueue(self, *arguments: P.args, **named: P.kwargs) -> "Call[T]":
        """Return once the job is on disk. Raises TypeError if the arguments do not fit."""
        payload = self.codec.pack(arguments, named)
        return Call(self, self.link.publish(self.queue, self.destination, payload, self._terms()))

    async def aenqueue(self, *arguments: P.args, **named: P.kwargs) -> "Call[T]":
        """As `enqueue`."""
        payload = self.codec.pack(arguments, named)
        id = await self.link.apublish(self.queue, self.destination, payload, self._terms())
        return Call(self, id)

    def enqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> int:
        """Each is a call's arguments by name. Return the count. An error has `.accepted`."""
        payloads = self._pack_all(calls)
        self.link.make_group(self.queue)
        return self.link.client.publish_many(self.destination, payloads, **self._terms())

    async def aenqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> int:
        """As `enqueue_many`."""
        payloads = self._pack_all(calls)
        await self.link.amake_group(self.queue)
        client = await self.link.aclient()
        return await client.publish_many(self.destination, payloads, **self._terms())

    def call(self, id: str | None = None, *, key: str | None = None) -> "Call[T]":
        """A call that was enqueued earlier, by its id or its key. It is looked up at first use."""
        if (id is None) == (key is None):
            raise TypeError("name a call by either its id or its key")
        return Call(
            self, None, {"id": id} if key is None else {"queue": self.destination, "key": key}
        )

    def calls(self, *, batch: str) -> Iterator["Call[T]"]:
        """Its calls in a batch, in the order in which they were enqueued."""
        jobs = self.link.client.batch_jobs(batch)
        return (Call(self, job.id, job=job) for job in jobs if self.has(job))

    async def acalls(self, *, batch: str) -> AsyncIterator["Call[T]"]:
        """As `calls`."""
        async for job in (await self.link.aclient()).batch_jobs(batch):
            if self.has(job):
                yield Call(self, job.id, job=job)

    def has(self, job: router.JobInfo) -> bool:
        """Whether that is a call of it, in whichever queue."""
        return job.queue.split(".", 2)[::2] == [self.link.name, self.name]

    def _terms(self) -> dict[str, Any]:
        """If a running task had to wait for room, and all others too, none would ever be made."""
        return {"follow_up": True} | self.options if current_job().id else self.options

    def _pack_all(self, calls: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
        if self.options.keys() & {"key", "replace"}:
            raise TypeError("a key names one job, so it cannot go with enqueue_many")
        return (self.codec.pack((), each) for each in calls)


class Call(Generic[T]):
    """One job of a task. Another task's job counts as unknown, so an id may come from a user.

    Attributes:
        duplicate: Its key was taken, so nothing was enqueued, and this is the earlier call.
    """

    def __init__(
        self,
        task: Task[..., Any, T],
        id: str | None,
        wanted: dict[str, Any] | None = None,
        job: router.JobInfo | None = None,
    ) -> None:
        self._task, self._link, self._id, self._job = task, task.link, id, job
        self._wanted, self.duplicate = wanted or {"id": id}, bool(getattr(id, "duplicate", False))

    def __repr__(self) -> str:
        return f"<Call of {self._task.name}: {self._id or self._wanted}>"

    @property
    def id(self) -> str:
        """Its job's. For a call that was named by its key, this looks it up."""
        return str(self._id or self._wanted.get("id") or self._known(self.info()))

    def info(self) -> router.JobInfo | None:
        """What has become of it, or None if that is not known."""
        client = self._link.client
        with suppress(ValueError):  # no job could have such an id or key
            return self._note(client.job(**self._wanted, group=self._link.name))
        return None

    async def ainfo(self) -> router.JobInfo | None:
        """As `info`."""
        client = await self._link.aclient()
        with suppress(ValueError):
            return self._note(await client.job(**self._wanted, group=self._link.name))
        return None

    def cancel(self, *, running: bool = False) -> bool:
        """As `client.cancel`."""
        return bool(self._id or self.info()) and self._link.client.cancel(self._id, running=running)

    async def acancel(self, *, running: bool = False) -> bool:
        """As `cancel`."""
        client, is_known = await self._link.aclient(), bool(self._id or await self.ainfo())
        return is_known and await client.cancel(self._id, running=running)

    def result(self, timeout: router.Duration | None = None) -> T:
        """Wait for what the task returns. Raises JobFailed, UnknownJob or TimeoutError."""
        if self._job and self._job.state == "done":
            return self._read(self._job.result)
        id = self._id or self._known(self.info())
        with self._waiting(timeout) as limit:
            return self._read(self._link.client.result(id, timeout=limit, group=self._link.name))

    async def aresult(self, timeout: router.Duration | None = None) -> T:
        """As `result`."""
        if self._job and self._job.state == "done":
            return self._read(self._job.result)
        id, client = self._id or self._known(await self.ainfo()), await self._link.aclient()
        with self._waiting(timeout) as limit:
            return self._read(await client.result(id, timeout=limit, group=self._link.name))

    @contextmanager
    def _waiting(self, timeout: router.Duration | None) -> Iterator[router.Duration | None]:
        """If every running task waited for another, none would be left to run those."""
        if timeout is not None or not current_job().id:
            yield timeout
            return
        try:
            yield 0
        except TimeoutError:
            why = "a task that waits for another can stall its worker"
            raise RuntimeError(f"{why}: enqueue a step with after=, or give a timeout") from None

    def _note(self, job: router.JobInfo | None) -> router.JobInfo | None:
        if not (job and self._task.has(job)):
            return None
        self._id, self._wanted = job.id, {"id": job.id}
        return job

    def _known(self, job: router.JobInfo | None) -> str:
        if job is None:
            raise router.UnknownJob(f"no such call of {self._task.name} is remembered")
        return job.id

    def _read(self, result: bytes | None) -> T:
        value: T = self._task.codec.unpack_result(result)
        return value
