"""The manual's pages about tasks, run as they are written."""

import json
import re
import signal
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

from tests.product.manual import PAGES, blocks, follows
from tests.support.processes import tool, until


@follows("docs/start.md")
def test_getting_started(page):
    command = page.take("slot-router").split()
    (first := page.start(*command)).line()
    page.save("maths.py")
    id = page.shell("dinner").line()
    first.end()
    page.start(*command).line()
    assert re.search(f"{id}.*state +waiting", page.shell("job").finish()[1].decode(), re.S)
    assert page.shell("worker").line() == "22.5"
    assert page.shell("people=0").finish() == (0, b"", "")
    list_dead = page.take("routerctl dead").split()
    until(lambda: b"ZeroDivisionError" in page.start(*list_dead).finish()[1])


@follows("docs/how-to/tasks.md")
def test_the_shop(page, embed, connect, tmp_path):
    def call(method, path):
        url = f"http://127.0.0.1:{page.ports[8000]}/{path}"
        with urlopen(Request(url, method=method)) as answer:
            text = answer.read().decode()
        return json.loads(text) if text.startswith(("[", "{")) else text

    client = connect(embed(page.port))
    page.save("shop.py", "web.py")
    page.env["HOME"] = "."  # for gunicorn's control socket
    both = page.shell("gunicorn")
    page.await_port(8000)
    for path in ("ada/orders/1/placed", "gone/orders/2/placed", "ada/orders/1/paid"):
        call("POST", path)
    sent = [both.line() for _ in range(3)]
    assert [line for line in sent if line != "gone placed"] == ["ada placed", "ada paid"]
    (letter,) = until(lambda: list(client.list_dead_letters()))
    assert letter.reason == "the tenant has removed its hook"

    call("PUT", "baskets/4"), call("PUT", "baskets/4")
    assert [call("DELETE", f"baskets/{user}")["cancelled"] for user in (4, 5)] == [True, False]

    kept, doomed = call("POST", "ada/exports"), call("POST", "bo/exports")
    until(lambda: call("GET", f"exports/{doomed}")[1])
    assert call("DELETE", f"exports/{doomed}") == {"cancelled": True}
    until(lambda: call("GET", f"exports/{kept}") == ["done", "s3://exports/ada/2026.csv"])
    assert call("GET", f"exports/{doomed}")[0] == "cancelled"
    for id in (letter.id, "no-id"):
        with pytest.raises(HTTPError, match="404") as refused:
            call("GET", f"exports/{id}")
        refused.value.close()
    assert [(it.queue, it.cron) for it in client.schedules()] == [
        ("shop.default.tidy", "0 3 * * *")
    ]

    both.signal_all(signal.SIGKILL)
    watching = page.shell("watchfiles")
    until(lambda: "at work" in watching.notice())
    (tmp_path / "shop.py").write_text((tmp_path / "shop.py").read_text().replace("0 3 *", "0 4 *"))
    until(lambda: client.schedules()[0].cron == "0 4 * * *")
    assert page.python("traced.py").finish() == (0, b"begin charge\ncharging 17\ncommit\n", "")


@follows("docs/how-to/testing.md")
def test_the_shop_is_tested_apart_from_the_developers_own_router(page, embed, tmp_path):
    own = embed(page.port)
    page.save("test_shop.py")
    for name, source in zip(
        ("shop", "web"), blocks("docs/how-to/tasks.md", "python"), strict=False
    ):
        (tmp_path / f"{name}.py").write_text(source)
    code, output, _ = page.shell("pytest -p").finish()
    assert (code, b"3 passed" in output) == (0, True), output.decode()
    assert own.snapshot()["subscriptions"]["total"] == 0


@follows("docs/how-to/fastapi.md")
def test_the_pipeline(page, embed):
    tool("curl"), embed(page.port)
    page.save("pipeline.py")
    page.shell("uvicorn")
    page.await_port(8000)
    code, output, _ = page.shell("curl").finish()
    assert (code, page.shows(output.decode().removeprefix("null") + "\n")) == (0, True), output


@follows("docs/how-to/django.md")
def test_a_new_django_project(page, embed, connect, tmp_path):
    import django

    client = connect(embed(page.port))
    if django.VERSION < (6,):
        assert "Before Django 6.0, import `task` from `django_tasks`." in PAGES[page.name]
        page.changes["django.tasks"] = "django_tasks"
    assert page.shell("startproject").finish() == (0, b"", "")
    with (tmp_path / "shop/settings.py").open("a") as settings:
        settings.write(page.take("INSTALLED_APPS") + page.take('["OPTIONS"]'))
    page.save("orders/tasks.py", "orders/test_tasks.py")
    worker = page.shell("router_worker")
    until(lambda: "at work" in worker.notice())
    assert page.shell("shell").finish() == (0, b"sent for order 17\n", "")
    assert [(it.rate, it.retries) for it in client.groups()] == [(None, 8), (10, 8)]
    code, output, _ = page.shell("pytest -p").finish()
    assert (code, b"1 passed" in output) == (0, True), output.decode()
    assert client.stats()["messages"]["published"] == 1
