import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import tool

expect.set_options(timeout=30_000)

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="package")
def browser():
    path = tool("chromium-headless-shell")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser, cleanup):
    """Open a server's page. At the end, check that it raised no error and went nowhere else."""
    faults = []

    def open_page(server, query="", prepare=None, **options):
        page, url = browser.new_page(**options), f"http://{server.admin_addr}/"
        cleanup.callback(page.close)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request))
        if prepare:
            prepare(page)
        page.goto(url + query)
        return page

    yield open_page
    assert faults == []


@pytest.fixture(params=[1280, 360], ids=["desktop", "phone"])
def viewport(request):
    return {"width": request.param, "height": 800}


def column(page, table, label):
    return page.locator(f'#{table} [data-label="{label}"]')


def fact(page, name):
    return page.locator(f'dt:has(:text-matches("^{name}")) + dd').first


def fits(page):
    """Neither the page nor any table runs off the side."""
    boxes = "[document.documentElement, ...document.querySelectorAll('.scroll')]"
    return page.evaluate(f"{boxes}.every((box) => box.scrollWidth <= box.clientWidth)")
