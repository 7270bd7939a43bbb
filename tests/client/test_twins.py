"""The blocking and the asyncio client differ only as docs/reference/client.md says."""

import inspect

import pytest

import router
import router.aio

CLASSES = "Client", "Subscription", "Job", "Message", "DeadLetter"
ONLY_BLOCKING = {"Client": {"wait", "wake", "fileno"}, "Subscription": {"poll"}}
ASYNC_FORMS = {"__enter__": "__aenter__", "__exit__": "__aexit__", "__iter__": "__aiter__"}

each_class = pytest.mark.parametrize("name", CLASSES)


def parameters(function):
    """Without their annotations, since the asyncio client also takes async iterables."""
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def public(cls):
    """The parameters of each method, and None for each other attribute."""
    members = {name: getattr(cls, name) for name in dir(cls) if not name.startswith("_")}
    return {name: parameters(it) if callable(it) else None for name, it in members.items()}


def test_both_have_the_same_classes_and_connect_takes_the_same_arguments():
    assert set(router.aio.__all__) - {"to_thread"} == {*CLASSES, "connect"} <= set(router.__all__)
    assert parameters(router.aio.connect) == parameters(router.connect)


@each_class
def test_a_class_has_the_same_names_and_parameters_in_both(name):
    blocking, aio = public(getattr(router, name)), public(getattr(router.aio, name))
    assert blocking.keys() - aio.keys() == ONLY_BLOCKING.get(name, set())
    assert aio == {member: blocking[member] for member in blocking.keys() & aio.keys()}


@each_class
def test_with_and_for_have_their_async_forms(name):
    blocking, aio = getattr(router, name), getattr(router.aio, name)
    wanted = {twin for form, twin in ASYNC_FORMS.items() if hasattr(blocking, form)}
    assert {form for form in (*ASYNC_FORMS, *ASYNC_FORMS.values()) if hasattr(aio, form)} == wanted


def test_every_asyncio_call_is_a_coroutine_but_stop_and_those_that_open_a_subscription():
    plain = {
        f"{name}.{member}"
        for name in CLASSES
        for member, call in inspect.getmembers(getattr(router.aio, name), callable)
        if not member.startswith("_")
        and not (inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call))
    }
    assert plain - {"Client.find_jobs"} == {
        "Client.stop",
        "Subscription.stop",
        "Client.subscribe",
        "Client.dead_letters",
    }
