"""The pages of a group, a job and the schedules, and what a standby shows."""

import re
from urllib.parse import urlencode

from playwright.sync_api import expect

from router.server import history
from router.store import reads
from tests.admin.conftest import column, fact, fits
from tests.support.postgres import as_role
from tests.support.processes import until
from tests.support.web import Web

ODD = "<b>&é/#?"
SECRETS = {"headers": {"h": "private"}}


def test_a_groups_page(embed, connect, visit, viewport, monkeypatch):
    monkeypatch.setattr(history, "GROUP_STEP", 0.1)
    server = embed(admin=":0")
    client = connect(server, name="sender")
    jobs = client.subscribe("hooks.*", group=ODD.replace(">", ""), retries=0, rate="600/min")
    for reason in ("gone", ODD, ODD):
        client.publish("hooks.send", "private", **SECRETS)
        jobs.receive().nack(reason=reason)
    id = client.publish("hooks.send", "private", key="order 17", partition="big")
    (running := jobs.receive()).progress("40%")
    for partition, count in (("small", 3), (ODD, 5), ("big", 9)):
        client.publish_many("hooks.send", ["private"] * count, partition=partition)
    until(lambda: client.groups()[0].waiting)

    page = visit(server, viewport=viewport, color_scheme="dark")
    page.get_by_role("link", name="group <b").press("Enter")
    page.wait_for_url("**/group?*")
    page.reload()  # its address alone is enough
    expect(fact(page, "Rate")).to_have_text("10/s")
    expect(fact(page, "Held back by their partitions")).to_have_text("5")
    expect(page.locator("[data-chart=backlog] strong")).to_have_text("18")
    expect(page.locator("[data-chart=published] polyline")).to_have_attribute(
        "points", re.compile(" ")
    )
    expect(page.locator("#running tbody td")).to_have_text(
        [
            f"…{id[-10:]}",
            "running",
            re.compile(r"On sender for \d+ s: 40%"),
            "hooks.send",
            "order 17",
            "big",
            "1",
            re.compile(" ago"),
        ]
    )
    expect(column(page, "members", "Process")).to_have_text([re.compile(r". pid \d+")])
    expect(page.locator("#partitions tbody td")).to_have_text(["big", "10", ODD, "5", "small", "3"])
    for table in ("failures", "deaths"):
        expect(page.locator(f"#{table} tbody td:nth-child(-n+2)")).to_have_text(
            [ODD, "2", "gone", "1"]
        )
    assert fits(page)

    page.get_by_role("link", name=id).press("Enter")
    expect(page.locator(".timeline li").last).to_contain_text(re.compile("running on sender.*40%"))
    running.ack(result="private")
    expect(page.locator("#places .pill")).to_have_text("done")
    expect(page.locator(".timeline li").last).to_contain_text("Attempt 1 was done on sender")
    assert fits(page)
    which = urlencode({"pattern": "hooks.*", "name": ODD.replace(">", "")})
    for path in (
        "search?q=order+17",
        f"job?id={id}",
        *(f"jobs?{which}&state={state}" for state in ("waiting", "dead", "done")),
        f"group?{which}",
    ):
        answer = page.request.get(f"http://{server.admin_addr}/api/{path}")
        assert (answer.status, "private" in answer.text()) == (200, False)


def test_one_box_finds_a_job_a_queue_a_worker_and_a_schedule(embed, connect, visit):
    server = embed(admin=":0", groups=["mail.*=audit", "sms=texters"])
    client = connect(server, name="mailer-7")
    jobs = client.subscribe("mail.*", group="mailers", backoff=[3_600])
    id = client.publish("mail.welcome", "x", key="User 4")
    jobs.receive().nack(delay=3_600, reason="no such mailbox")
    client.publish("sms", "x", key="User 4")
    client.publish("sms", "x", key="User 44")
    client.schedule(
        "mail.digest", "private", name="weekly", cron="0 3 * * 1", timezone="Asia/Tokyo"
    )

    page = visit(server, "schedules", viewport={"width": 360, "height": 700})
    expect(column(page, "schedules", "When")).to_have_text(["0 3 * * 1 Asia/Tokyo"])
    expect(column(page, "schedules", "Last")).to_have_text(["\N{EN DASH}"])
    expect(column(page, "schedules", "Next")).to_have_text([re.compile(r":00:00 .*\(in \d+")])
    assert fits(page) and "private" not in page.content()
    box = page.get_by_label("Search")
    box.fill(" User 4 ")
    box.press("Enter")
    expect(column(page, "jobs", "Group")).to_have_text(["audit", "mailers", "texters"])
    for text, groups in {"mail.digest": ["audit", "mailers"], "Mailer-7": ["mailers"]}.items():
        box.fill(text)
        expect(column(page, "queues", "Subscription")).to_have_text([f"group {g}" for g in groups])
    box.fill("weekly")
    expect(column(page, "schedules", "Queue")).to_have_text(["mail.digest"])

    box.fill(f"{id.upper()} ")
    expect(column(page, "jobs", "State")).to_have_text(["waiting", "delayed"])
    page.get_by_role("link", name=id).last.click()
    card = page.locator("#places section").last
    expect(card.locator("li")).to_contain_text(["no such mailbox", "Attempt 2 waits for its retry"])
    expect(fact(card, "Due")).to_contain_text("(in 59 min)")
    for path, text in {
        "job?id=7": "is not a job's id",
        f"job?id={'1' * 32}": "cannot tell whether it was purged",
        "batch?name=x": "No batch x is known",
        "jobs?name=x": "no group x",
        "group?name=x": "no group x",
    }.items():
        page.goto(f"http://{server.admin_addr}/{path}")
        expect(page.locator("#missing")).to_contain_text(text)


def test_partitions_are_counted_in_steps_and_jobs_over_http_are_running(
    embed, connect, visit, store, monkeypatch
):
    monkeypatch.setattr(
        reads, "_COUNT_PARTITIONS", re.sub(r"LIMIT \d+", "LIMIT 14", reads._COUNT_PARTITIONS)
    )
    server = embed(admin=":0", http=":0", store=store, groups=["q=g"])
    client, sizes = connect(server), {f"p{n:02}": 2 + n * (n % 2) for n in range(16)}
    for partition, size in sizes.items():
        for _ in range(size):
            client.publish("q", "x", partition=partition)
    until(lambda: client.groups()[0].held_back == 0)
    Web(server.http_addr).take()
    page = visit(server, "group?pattern=q&name=g")
    expect(column(page, "running", "Now")).to_have_text([re.compile(r"1 over HTTP for \d+ s$")])
    expect(column(page, "partitions", "Waiting or running")).to_have_text(
        [str(size) for size in sorted(sizes.values(), reverse=True)[:10]]
    )


def test_a_standby_says_only_what_it_knows(embed, visit, postgres):
    url, role = postgres.new_url(), postgres.new_role()
    embed(store=url)
    page = visit(embed(admin=":0", store=as_role(role, url)))
    expect(page.get_by_role("status")).to_have_text("Standing by")
    assert not re.search("routerctl|Ready|subscription|Slots", page.locator("main").inner_text())
    postgres.admin(f"ALTER ROLE {role} NOLOGIN")
    postgres.admin(
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'"
    )
    expect(page.get_by_role("status")).to_have_text("Trouble")
    expect(page.locator("#trouble")).to_contain_text("is not permitted to log in")
    postgres.admin(f"ALTER ROLE {role} LOGIN")
    expect(page.get_by_role("status")).to_have_text("Standing by")
