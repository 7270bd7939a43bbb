"""Defining tasks, enqueueing them, and running them with `drain`."""

import asyncio
import dataclasses
import enum
import sys
import time
from contextlib import asynccontextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest

import router
from router.store.store import Store
from router.tasks import App, Snooze, attempts, current_job
from router.wire.names import hash_token
from tests.support.processes import ROOT, python


class Colour(enum.Enum):
    RED = "red"


class Customer(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name", min_length=1)
    since: date


@dataclasses.dataclass
class Order:
    id: UUID
    price: Decimal
    at: datetime
    colour: Colour
    customers: list[Customer]


@pytest.fixture
def app(server):
    yield (app := App("shop", server.addr, timeout=30))
    app.client.close()


def test_arguments_and_results_are_converted_by_their_annotations(app):
    @app.task
    async def double(order: Order, times: int = 2, *, note=None) -> list[Order]:
        assert note == {"a": [1.5, None]}
        return [order] * times

    customer = Customer(Name="é", since=date(2020, 1, 2))
    order = Order(uuid4(), Decimal("1.10"), datetime.now(UTC), Colour.RED, [customer])
    call = double.enqueue(order, note={"a": (1.5, None)})
    assert call.info().queue == "shop.default.double"
    assert b'"price":"1.10"' in call.info().payload
    assert (app.drain(), call.result(), double.call(call.id).result()) == (
        1,
        [order] * 2,
        [order] * 2,
    )


@pytest.mark.parametrize(
    ("arguments", "named", "why"),
    [
        (("7",), {}, r"Expected `int`, got `str` - at `\$.number`"),
        ((), {}, "missing required field `number`"),
        ((1, None, None, 4), {}, "too many positional arguments"),
        ((1,), {"number": 1}, "multiple values"),
        ((1,), {"other": 1}, "unknown field `other`"),
        ((1, object()), {}, "cannot be sent as JSON"),
        ((1, date.today()), {}, "`anything` would not arrive as it is"),
        ((1, {1: 2}), {}, "`anything` would not arrive as it is"),
        ((1, None, {"Name": ""}), {}, "validation error"),
    ],
)
def test_a_bad_call_fails_where_it_is_enqueued(arguments, named, why):
    @App("shop", "127.0.0.1:1").task
    def work(number: int, anything=None, customer: Customer | None = None): ...

    with pytest.raises(TypeError, match=f"cannot enqueue work: .*{why}"):
        work.enqueue(*arguments, **named)


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr = pydantic.SecretStr("")
    tries: int = pydantic.Field(0, exclude=True)
    at: list[datetime] = []


TWICE = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize(
    ("type", "value", "arrives"),
    [
        (Login, Login(password="hunter2"), False),
        (Login, Login(tries=7), False),
        (str, b"hello", False),
        (float | None, float("inf"), False),
        (dict, {1: date.today()}, False),
        (Login, Login(at=[TWICE]), True),
        (list[date], (date.today(),), True),
        (set[Colour], [Colour.RED], True),
        (UUID, "0" * 32, True),
    ],
)
def test_an_argument_never_changes_on_its_way(app, type, value, arrives):
    @app.task
    def work(it: type): ...

    with nullcontext() if arrives else pytest.raises(TypeError, match="would not arrive as it is"):
        assert work.enqueue(value).id


def test_a_task_waits_for_another_only_with_a_timeout(app):
    child = app.task(lambda: 1, name="child")
    app.task(lambda: child.enqueue().result(), name="parent").enqueue()
    with pytest.raises(RuntimeError, match="enqueue a step with after="):
        app.drain()


@pytest.mark.parametrize(
    ("define", "why"),
    [
        (
            lambda app: app.task(lambda: 1, name="a") and app.task(lambda: 2, name="a"),
            "already has a task a",
        ),
        (lambda app: app.task(lambda *many: 1, name="a"), r"cannot take \*many"),
        (lambda app: app.task(lambda: (yield), name="a"), "is a generator"),
        (lambda app: app.task(lambda it: 1, name="a", every=5), "`it` needs a default"),
        (lambda app: app.task(print, queue="a.b"), "the queue 'a.b' must be named"),
        (lambda app: app.task(lambda: 1, name="a", backoff=[]), "backoff not empty"),
        (lambda app: app.task("mail"), "takes a function"),
        (lambda app: app.queue("q", worker_concurrency="4"), "must be 1 to 4,096"),
        (lambda app: app.queue("q", retries=1), "a queue has no retries"),
        (lambda app: app.task(lambda: 1, name="a").using(kye="k"), "'kye'"),
        (lambda app: app.task(lambda: 1, name="a").using(key="k").enqueue_many([]), "one job"),
    ],
)
def test_a_bad_definition_names_its_cause(define, why):
    with pytest.raises((TypeError, ValueError), match=why):
        define(App("shop", "127.0.0.1:1"))


def test_a_call_is_found_by_its_key_and_another_tasks_is_unknown(app):
    first, second = (app.task(lambda: current_job().id, name=name) for name in ("first", "second"))
    call, again = (first.using(key="k", delay=60).enqueue() for _ in range(2))
    assert (call.duplicate, again.duplicate, first.call(key="k").id) == (False, True, call.id)
    assert (second.call(call.id).info(), second.call(call.id).cancel(), first()) == (
        None,
        False,
        "",
    )
    with pytest.raises(router.UnknownJob):
        second.call(call.id).result()
    assert (app.drain(), first.call(key="k").cancel(), call.info().state) == (0, True, "cancelled")


def test_drain_runs_what_tasks_enqueue_and_the_steps_after_them(app):
    @app.task(queue="parts")
    def square(n: int) -> int:
        if n == 2:
            square.using(batch="b", partition="p").enqueue(3)
        return n * n

    @app.task
    def total() -> int:
        return sum(call.result() for call in square.calls(batch="b"))

    assert square.using(batch="b", partition="p").enqueue_many({"n": n} for n in range(3)) == 3
    call = total.using(after="b").enqueue()
    assert (app.drain(), call.result()) == (5, 14)


def test_drain_waits_for_a_step_that_a_slow_store_has_yet_to_let_go(app, monkeypatch):
    @app.task
    def part() -> None:
        run = Store.run
        monkeypatch.setattr(Store, "run", lambda *given: time.sleep(0.3) or run(*given))

    part.using(batch="b").enqueue()
    app.task(lambda: None, name="step", queue="steps").using(after="b").enqueue()
    assert app.drain() == 2


def test_drain_raises_the_first_exception_and_can_run_what_is_delayed(app):
    ran = []

    @app.task
    def note(name: str):
        ran.append(name)
        if name == "snoozes":
            raise Snooze(600)
        if current_job().attempt == 1 and name == "fails":
            raise KeyError(name)

    note.using(delay=3_600).enqueue("last"), note.enqueue("fails"), note.enqueue("snoozes")
    with pytest.raises(KeyError):
        app.drain()
    assert (app.drain(), app.drain(delayed=True)) == (1, 3)
    assert ran == ["fails", "snoozes", "fails", "snoozes", "last"]


def test_each_event_loop_has_a_client_and_an_async_test_can_drain(server):
    session = ContextVar("session")

    @asynccontextmanager
    async def around():
        session.set(current_job().task)
        yield

    app = App("shop", server.addr, around=around)
    plain = app.task(lambda: session.get(), name="plain")

    @app.task
    async def awaits() -> int:
        return id(asyncio.get_running_loop())

    async def main(batch):
        await plain.using(batch=batch).aenqueue_many([{}])
        call, doomed = await awaits.aenqueue(), await awaits.aenqueue()
        assert (await doomed.acancel(), await app.adrain()) == (True, 2)
        assert await awaits.call(call.id).aresult() == id(asyncio.get_running_loop())
        return [await each.aresult() async for each in plain.acalls(batch=batch)]

    assert [asyncio.run(main(batch)) for batch in "ab"] == [["plain"]] * 2
    app.client.close()


def test_an_enqueue_makes_a_missing_group_if_it_may_and_changes_no_policy(app, embed, tmp_path):
    task = app.task(lambda: 1, name="a")
    app.client.declare_group("shop.default.>", "shop", rate=5)
    task.enqueue()
    assert app.client.groups()[0].rate == 5
    app.client.delete_group("shop.default.>", "shop")
    assert task.enqueue().info().state == "waiting"

    (file := tmp_path / "accounts").write_text(
        f'[web]\ntokens = ["{hash_token(b"t")}"]\nwrite = ["shop.>"]'
    )
    confined = App(
        "shop", (server := embed(accounts=file, groups=["shop.default.>=shop"])).addr, token="t"
    )
    assert confined.task(lambda: 1, name="a").enqueue().info().state == "waiting"
    with pytest.raises(router.Unavailable):
        confined.task(lambda: 1, name="b", queue="other").enqueue()
    confined.client.close()
    assert server.snapshot()["messages"]["published"] == 1


def test_a_task_that_nobody_has_known_for_a_day_is_a_dead_letter(app, monkeypatch):
    app.queue("default")
    app.drain()
    id, now = app.client.publish("shop.default.gone", "{}"), time.time()
    for hours, state in ((30, "delayed"), (31, "dead")):  # it has only just come due, at first
        monkeypatch.setattr(
            attempts, "time", type("", (), {"time": lambda h=hours: now + 3_600 * h})
        )
        with pytest.raises(LookupError, match="no task gone"):
            app.drain(delayed=True)
        assert app.client.job(id).state == state


def test_importing_connects_to_nothing_and_forks_share_an_app(server, spawn, connect):
    source = """
        import os, sys, threading
        from router.tasks import App
        task = App("shop", sys.argv[1]).task(lambda n: n, name="a")
        assert threading.active_count() == 1 and len(os.listdir("/proc/self/fd")) == 4
        task.enqueue(0)
        for n in (1, 2):
            if not os.fork():
                task.enqueue(n), sys.exit()
            os.wait()
    """
    assert spawn(python(source, server.addr)).finish() == (0, b"", "")
    assert len(connect(server).peek("shop.default.>", "shop")) == 3


def test_the_pytest_plugin_takes_every_client_and_begins_each_test_empty(server, spawn, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import router\n"
        f"early = router.connect({server.addr!r}, token='ignored')\n"
        "early.declare_group('at', 'import')"
    )
    (tmp_path / "test_it.py").write_text(f"""
import pytest
from conftest import early
from router.tasks import App
task = (app := App("shop", {server.addr!r})).task(lambda: 7, name="a")

@pytest.mark.parametrize("_", range(5))
def test_it(_, router_client):
    assert (router_client.groups(), router_client.schedules(), early.batch("b")) == ([], [], None)
    router_client.declare_group(">", "audit")
    router_client.schedule("q", "", name="n", every=60)
    call = task.using(key="k", batch="b").enqueue()
    assert (call.duplicate, app.drain(), call.result()) == (False, 1, 7)
""")
    code, output, _ = spawn(
        [sys.executable, "-m", "pytest", "-p", "router.testing"], cwd=tmp_path
    ).finish()
    assert (code, b"5 passed" in output) == (0, True), output.decode()
    assert server.snapshot()["subscriptions"]["total"] == 0


TYPED = """
from typing import assert_type
import router
from router.tasks import App

app = App("shop")

@app.task
def plain(count: int, *, name: str = "") -> list[str]: return [name] * count

@app.task(retries=2)
async def awaited(name: str) -> int: return len(name)

async def main() -> None:
    assert_type(plain.using(key="k").enqueue(1, name="a").result(), list[str])
    assert_type(await (await awaited.aenqueue("a")).aresult(), int)
    assert_type((plain(1), await awaited("a")), tuple[list[str], int])
    assert_type(awaited.call("id").result(), int)
    assert_type(router.start_server(":0").addr, str)
    router.conect()  # wrong
    plain.enqueue("1")  # wrong
    plain.using(key="k").enqueue(1, nmae="a")  # wrong
    plain.using(kye="k")  # wrong
    await awaited.aenqueue()  # wrong
    awaited.enqueue("a").result().upper()  # wrong
"""


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--cache-dir", "cache"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda it: it[0],
)
def test_type_checkers_catch_a_wrong_argument_and_know_the_result(checker, spawn, tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    env = {"MYPYPATH": f"{ROOT}:{ROOT / 'admin'}", "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    output = spawn([*checker, "typed.py"], cwd=tmp_path, env=env).finish(patience=80)[1].decode()
    found = {
        line.split("typed.py:")[1].split(":")[0] for line in output.splitlines() if "error:" in line
    }
    assert found == {str(n) for n, line in enumerate(TYPED.splitlines(), 1) if "# wrong" in line}, (
        output
    )
