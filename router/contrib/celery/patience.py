"""Waiting for the router without limit, but only inside a task."""

from collections.abc import Callable
from typing import TypeVar

from celery import current_task

from router.contrib.outages import through_outages

T = TypeVar("T")


def is_in_task() -> bool:
    return bool(current_task) and not (
        current_task.request.called_directly or current_task.request.is_eager
    )


def patiently(call: Callable[[], T]) -> T:
    return through_outages(call) if is_in_task() else call()
