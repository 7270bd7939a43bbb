"""The page, in a real browser."""

import itertools
import os
import re
from contextlib import suppress

import pytest
from playwright.sync_api import Error, expect

import router
from tests.support.processes import free_port, until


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
    expect(page.locator("#trouble li").first).to_contain_text(
        f"Busy on jobs.thumb: group {name} is full, has no members, and its oldest message is"
    )
    expect(page.get_by_role("status")).to_have_text("Trouble")
    expect(page.locator("#slots").get_by_text(name)).to_be_visible()
    expect(page.locator("[data-meter=store]")).to_contain_text(
        re.compile(r"4(\.\d)? MiB of 8 MiB\s*temporary · commits take [\d.]+ ms")
    )
    expect(page.locator("[data-meter=store]")).to_have_class("full")
    expect(page.locator("main img")).to_have_count(0)


def test_it_works_by_keyboard_and_fits_a_phone(embed, connect, visit):
    server = embed(admin=":0")
    for n in range(14):
        connect(server, name=f"worker-{n}-" + "x" * 200)
    page = visit(server, viewport={"width": 360, "height": 700}, color_scheme="dark")
    rows = page.locator("#slots tbody tr")
    expect(rows).to_have_count(12)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    for key in (*["Tab"] * 7, "Enter"):
        page.keyboard.press(key)
    expect(rows).to_have_count(2)
    for key in ("Shift+Tab", "Shift+Tab", *"R-7"):
        page.keyboard.press(key)
    expect(rows).to_contain_text(["worker-7-"])
    expect(rows).to_have_count(1)


def test_a_client_is_found_by_whatever_is_known_of_it(embed, connect, visit):
    server = embed(admin=":0", first_generation=1_700_000_000_000_000_000)
    _, alice, *_ = [connect(server, name=name) for name in ("1001", "Alice", "café", "web-1")]
    port = server.snapshot()["slots"]["rows"][3]["peer"].rpartition(":")[2]
    page = visit(server)
    names, box = page.locator("#slots [data-label=Name]"), page.get_by_label("Search")
    searches = {
        "1001": "1001",
        f"Alice ({alice.id})": "Alice",
        "cafe": "café",
        "Alice (1:17…)": "Alice",
        port: "web-1",
    }
    for text, name in searches.items():
        box.fill(text)
        expect(names).to_have_text([name])
    page.locator("#map .cell").nth(1).click()
    expect(box).to_have_value("slot 1")
    expect(names).to_have_text(["Alice"])
    expect(page.locator("#slots [data-label=Process]")).to_contain_text(f"pid {os.getpid()}")


def test_long_names_and_generations_are_shown_whole(embed, connect, visit, viewport):
    server, pods = embed(admin=":0"), ["w" * 61 + end for end in "ab"]
    for pod in pods:
        connect(server, name=pod).declare_group("jobs", pod)
    page = visit(server, viewport=viewport)
    expect(page.locator("#slots [data-label=Name]")).to_have_text(pods)
    cut_short = """cells => cells.filter((cell) => {
        const text = document.createRange();
        text.selectNodeContents(cell);
        const edges = [cell, cell.closest(".scroll")].map((e) => e.getBoundingClientRect().right);
        return text.getBoundingClientRect().right > Math.min(...edges) + 1;
    }).map((cell) => cell.textContent)"""
    assert page.locator("td.text, [data-label=Generation]").evaluate_all(cut_short) == []


def test_filters_and_pages_survive_a_look_at_the_json(embed, connect, visit):
    server = embed(admin=":0", groups=[f"q&a.{n:02}=g" for n in range(14)] + ["other=g"])
    for name in ("alice", "q&a-bob"):
        connect(server, name=name)
    page = visit(server, "?page=nonsense&queue_page=-1")
    patterns = page.locator("#queues [data-label=Pattern]")
    page.get_by_label("Search").fill("q&a")
    expect(page.locator("#slots [data-label=Name]")).to_have_text(["q&a-bob"])
    page.get_by_label("Pages of queues").get_by_text("Next").click()
    expect(patterns).to_have_text(["q&a.12", "q&a.13"])
    page.get_by_role("link", name="JSON").click()
    page.wait_for_url("**/api/status")
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("q&a")
    expect(patterns).to_have_text(["q&a.12", "q&a.13"])
    expect(page.locator("#slots [data-label=Name]")).to_have_text(["q&a-bob"])


def test_a_name_neither_reverses_text_nor_passes_for_a_command(embed, connect, visit):
    server, name = embed(admin=":0"), "`a`\u202eb"
    client = connect(server, name=name)
    jobs = client.subscribe("jobs", group=name)
    client.publish("jobs", "x")
    jobs.receive().reject()
    connect(server, name="gone\u202e").close()
    page = visit(server)
    expect(page.locator("#trouble code")).to_have_text(
        [rf"routerctl --server {server.addr} dead --pattern jobs --group '`a`\u202eb'"]
    )
    expect(page.locator("#trouble span")).to_contain_text(r"group `a`\u202eb")
    expect(page.locator("#disconnects")).to_contain_text(r"gone\u202e")
    assert "\u202e" not in page.content()


class PasswordDialogs:
    """Stands in for the browser's own dialog, which stays open until it is answered."""

    def __init__(self, *passwords):
        """These are typed at once."""
        self.open, self._passwords = [], list(passwords)

    def attach(self, page):
        self._tools = page.context.new_cdp_session(page)
        self._tools.on("Fetch.requestPaused", self._let_through)
        self._tools.on("Fetch.authRequired", self._ask)
        self._tools.send("Fetch.enable", {"handleAuthRequests": True})

    def answer(self, password):
        login = {"response": "ProvideCredentials", "username": "", "password": password}
        answer = {"requestId": self.open.pop()["requestId"], "authChallengeResponse": login}
        self._tools.send("Fetch.continueWithAuth", answer)

    def are_open(self):
        self._tools.send("Browser.getVersion")  # events arrive only during a call
        return bool(self.open)

    def _let_through(self, event):
        with suppress(Error):  # the page may have given up on it
            self._tools.send("Fetch.continueRequest", {"requestId": event["requestId"]})

    def _ask(self, event):
        self.open.append(event)
        if self._passwords:
            self.answer(self._passwords.pop(0))


def test_after_the_token_changes_it_asks_to_log_in_again(embed, visit):
    admin, dialogs = f":{free_port()}", PasswordDialogs("old")
    server = embed(admin=admin, token="old")
    page = visit(server, "?q=mail", prepare=dialogs.attach)
    expect(page.get_by_role("status")).to_have_text("Healthy")
    server.shutdown()
    embed(admin=admin, token="new", groups=["mail=g", "other=g"])
    expect(page.get_by_role("status")).to_have_text("Logged out")
    assert not dialogs.are_open()

    # The dialog belongs to the loading of the page, which no poll's timeout can end.
    page.get_by_role("button", name="Log in again").click(no_wait_after=True)
    until(dialogs.are_open)
    assert [dialog["resourceType"] for dialog in dialogs.open] == ["Document"]
    dialogs.answer("new")
    expect(page.locator("#queues [data-label=Pattern]")).to_have_text(["mail"])
    expect(page.get_by_role("alert")).to_be_hidden()
