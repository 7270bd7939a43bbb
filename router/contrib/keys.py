"""Tasks with a key or a partition, and telling whoever waits for one that will never run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import router
from router.contrib.follow_ups import persist

OPTIONS = "key", "replace", "partition"
POLICY = "rate", "concurrency", "per_partition", "partition_rate", "keep"
TASK_ID = "task_id"  # a header. A finished job loses those, so `ack` stores this one as its result

Drop = Callable[[bytes, str], object]  # is given a task's payload, and why it will never run


class Naming(NamedTuple):
    task_id: str
    options: dict[str, Any]  # of `client.publish`

    @classmethod
    def read(cls, task_id: str, given: Mapping[str, Any]) -> "Naming | None":
        options = {name: given[name] for name in OPTIONS if given.get(name) is not None}
        if not options.get("replace"):
            options.pop("replace", None)
        elif "key" not in options:
            raise ValueError("replace needs a key, which names the task to be replaced")
        return cls(task_id, options) if options else None

    @property
    def headers(self) -> dict[str, str]:
        return {TASK_ID: self.task_id}

    def after(self, key: str | None) -> "Naming":
        """For a task that one with `key` sends to its own queue. It is no duplicate of that one."""
        is_successor = key is not None and self.options.get("key") == key
        return self._replace(options=self.options | {"replace": True}) if is_successor else self

    def publish(
        self, client: router.Client, queue: str, payload: bytes, drop: Drop, **terms: Any
    ) -> bool:
        """Return False if no queue takes it.

        It replaces a job by its id, and so knows which task to drop even if others send at once.
        """

        def look_up(id: str) -> router.JobInfo | None:
            """A follow-up that failed here would be published again."""
            return persist(partial(client.job, id)) if terms.get("follow_up") else client.job(id)

        send = partial(
            client.publish, queue, payload, headers=self.headers, **self.options, **terms
        )
        id, old, key = send(replace=False), None, self.options.get("key")
        while id and id.duplicate and "replace" in self.options:
            old, id = look_up(id), send(replace=id)
        # The same task may be sent twice, as when a framework repeats a publish that timed out.
        if id and id.duplicate and not self._is(look_up(id)):
            drop(payload, f"it is a duplicate: the job {id} has the key {key!r}")
        if id and old and old.payload and not self._is(old):
            now = look_up(old.id)
            if old.state != "in_flight" and (now is None or now.state == "cancelled"):
                drop(old.payload, f"it was replaced by a later task with the key {key!r}")
        return bool(id)

    def _is(self, job: router.JobInfo | None) -> bool:
        result = job and job.result and job.result.decode(errors="replace")
        return job is not None and self.task_id in (job.headers.get(TASK_ID), result)


def publish_successor(
    client: router.Client,
    queue: str,
    payload: bytes,
    key: str | None,
    of: str,
    headers: dict[str, str],
    **terms: Any,
) -> object:
    """It takes the key from the job with the id `of`, unless a newer job has done so first."""
    send = partial(client.publish, queue, payload, headers=headers, **terms)
    id = send(key=key, replace=of) if key else None
    return id if id and not id.duplicate else send()


def why_stopped(job: router.Job) -> str:
    """Why its task is not to be started or retried, if that is so."""
    return "it was cancelled" if job.cancelled else "it was replaced" * job.superseded


def hold(job: router.Job) -> router.Job:
    with suppress(router.JobCancelled):  # its task will not start
        job.hold()
    return job


def ack(job: router.Job) -> None:
    job.ack(result=job.headers.get(TASK_ID) if job.key else None)


def cancel(client: router.Client, job: router.JobInfo | None, drop: Drop, running: bool) -> bool:
    """If a worker has the task, that one tells whoever waits for it."""
    if job and client.cancel(job.id):
        if job.payload:
            drop(job.payload, "it was cancelled")
        return True
    return bool(job and running and client.cancel(job.id, running=True))
