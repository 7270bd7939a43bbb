"""The page, in a real browser."""

import itertools
import re

import pytest
from playwright.sync_api import expect, sync_playwright

import router
from tests.support.processes import tool

expect.set_options(timeout=30_000)

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def visit(cleanup):
    """Open a server's page. At the end, check that it raised no error and went nowhere else."""
    path = tool("chromium")
    browser = cleanup.enter_context(sync_playwright()).chromium.launch(
        executable_path=path, args=QUIET
    )
    cleanup.callback(browser.close)
    faults = []

    def open_page(server, **options):
        page, url = browser.new_page(**options), f"http://{server.admin_addr}/"
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request))
        page.goto(url)
        return page

    yield open_page
    assert faults == []


def test_a_client_comes_goes_and_comes_back_in_the_next_generation(embed, connect, visit):
    server = embed(admin=":0", first_generation=2**64 - 3)
    page = visit(server)
    expect(page.get_by_text("nobody has connected yet")).to_be_visible()
    cells, row = page.locator("#map .cell"), page.locator("#slots tbody td")
    expect(cells).to_have_count(32)

    client = connect(server, name="alice")
    expect(row).to_contain_text(["0", "active", "alice", "18446744073709551613", "0"])
    expect(cells.first).to_have_class("cell active")
    client.close()
    expect(row).to_contain_text(["0", "free"])
    expect(cells.first).to_have_class("cell free")
    connect(server, name="alice")
    expect(row).to_contain_text(["0", "active", "alice", "18446744073709551614", "1"])

    server.shutdown()
    expect(page.get_by_role("alert")).to_contain_text("The server is not answering")


def test_trouble_is_named_and_names_stay_text(embed, connect, visit):
    server, name = embed(admin=":0", token="t"), "<img/src=x/onerror=alert(1)>"
    client = connect(server, name=name, token="t")
    client.subscribe("jobs.*", group=name).close()
    with pytest.raises(router.Busy):
        client.publish_many("jobs.thumb", itertools.repeat(bytes(9_000)), timeout=0)
    page = visit(server, http_credentials={"username": "", "password": "t"})
    expect(page.locator("#trouble li")).to_contain_text(
        f"Busy on jobs.thumb: group {name} is full, has no members, and its oldest message is"
    )
    expect(page.get_by_role("status")).to_have_text("Trouble")
    expect(page.locator("#slots").get_by_text(name)).to_be_visible()
    expect(page.locator("[data-meter=store]")).to_contain_text(
        re.compile(r"4(\.\d)? MiB of 8 MiB\s*temporary · commits take [\d.]+ ms")
    )
    expect(page.locator("main img")).to_have_count(0)


def test_it_works_by_keyboard_and_fits_a_phone(embed, connect, visit):
    server = embed(admin=":0")
    for n in range(14):
        connect(server, name=f"worker-{n}-" + "x" * 200)
    page = visit(server, viewport={"width": 360, "height": 700}, color_scheme="dark")
    rows = page.locator("#slots tbody tr")
    expect(rows).to_have_count(12)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    for key in ("Tab", "Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(rows).to_have_count(2)
    for key in ("Shift+Tab", "Shift+Tab", *"R-7"):
        page.keyboard.press(key)
    expect(rows).to_contain_text(["worker-7-"])
    expect(rows).to_have_count(1)
