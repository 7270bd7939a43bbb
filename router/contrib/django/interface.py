"""Django's interface for tasks, which before 6.0 is the package django-tasks."""

from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import Any, TypeVar, Unpack, cast

import django

import router

T = TypeVar("T")

PACKAGE = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
tasks, base, signals, exceptions, backends = (
    import_module(PACKAGE + name)
    for name in ("", ".base", ".signals", ".exceptions", ".backends.base")
)
import_module(f"{PACKAGE}.checks")  # so that django_tasks need not be in INSTALLED_APPS

_OPTIONS = "key", "replace", "partition", "expires", "batch", "after", "headers"


@dataclass(frozen=True, kw_only=True)
class TaskWithOptions(base.Task):  # type: ignore[name-defined]
    """Its own `using` keeps them."""

    options: dict[str, Any] = field(default_factory=dict, compare=False)


def using(task: T, **options: Unpack[router.PublishOptions]) -> T:
    """A copy of a Django task that is enqueued with these options of `client.publish`."""
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"using() takes {', '.join(_OPTIONS)}, and no {min(unknown)}")
    its = {each.name: getattr(task, each.name) for each in fields(base.Task)}
    return cast(T, TaskWithOptions(**its, options=getattr(task, "options", {}) | options))
