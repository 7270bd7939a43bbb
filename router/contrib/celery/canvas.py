"""Keys and partitions in Celery's groups, chords and replacements."""

from collections.abc import Iterator
from functools import wraps
from typing import Any

import celery

from router.contrib.celery.messages import HELD, SUCCESSOR_OF

MANY = "group", "chord", "chunks"  # signatures that give their options to several tasks at once
FOLLOWERS = "chain", "chord", "link", "link_error"  # the options that hold signatures


def is_ours(app: celery.Celery) -> bool:
    return "slotrouter" in str(app.conf.broker_write_url)


def refuse_shared_keys(app: celery.Celery, *signatures: Any) -> None:
    for each in (part for signature in signatures for part in _parts(signature)):
        key = each["options"].get("key")
        if key is not None and each.get("subtask_type") in MANY and is_ours(app):
            raise ValueError(
                f"all the tasks of a {each['subtask_type']} would have the key {key!r}, so only "
                "one would run: give each a key of its own, with its signature's `set`"
            )


def wrap_canvas() -> None:
    """A group's members are sent one by one, and by then it is too late to refuse it."""
    send_group, send_chord = celery.group.apply_async, celery.chord.run
    replace = celery.Task.replace

    @wraps(send_group)
    def send(group: Any, /, *arguments: Any, **options: Any) -> Any:
        refuse_shared_keys(group.app, {**group, "options": group.options | options})
        return send_group(group, *arguments, **options)

    @wraps(send_chord)
    def run(chord: Any, /, header: Any, body: Any, *arguments: Any, **options: Any) -> Any:
        refuse_shared_keys(chord.app, {**chord, "options": chord.options | options}, header, body)
        return send_chord(chord, header, body, *arguments, **options)

    @wraps(replace)
    def replace_in_place(task: Any, sig: Any) -> Any:
        if held := (task.request.get("properties") or {}).get(HELD):
            _bequeath(sig, held["key"], held["partition"])
        return replace(task, sig)

    celery.group.apply_async, celery.chord.run = send, run
    celery.Task.replace = replace_in_place


def _bequeath(signature: Any, key: str | None, partition: str | None) -> None:
    """Have the job of a task that is replaced go to its replacement, from each step to the next."""
    kind, options = signature.get("subtask_type"), signature["options"]
    if kind == "chain":
        for step in signature["kwargs"]["tasks"]:
            _bequeath(step, key, partition)
    elif kind in MANY and partition:
        raise ValueError(
            f"a {kind} cannot keep one task's place in the partition {partition!r}: "
            "replace it with a task or a chain"
        )
    elif kind not in MANY:
        own = options.get("key") or key, options.get("partition") or partition
        if own == (key, partition):
            options[SUCCESSOR_OF] = key, partition


def _parts(value: Any) -> Iterator[Any]:
    """The signatures in it, at any depth. A group that is still a generator is left unread."""
    if type(value) in (list, tuple):
        for each in value:
            yield from _parts(each)
    elif isinstance(value, dict) and "options" in value:
        yield value
        yield from _parts([value["options"].get(name) for name in FOLLOWERS])
        if value.get("subtask_type"):
            yield from _parts([value["kwargs"].get(name) for name in ("tasks", "header", "body")])
