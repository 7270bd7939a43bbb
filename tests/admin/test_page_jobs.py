"""From a count to its jobs, and from a job to why it waits or has failed."""

import re
import uuid
from contextlib import suppress

from playwright.sync_api import expect

import router
from router.core.status import inside
from router.wire.names import hash_token
from tests.admin.conftest import column, fact, fits
from tests.admin.test_page import PasswordDialogs
from tests.support.processes import free_port, until

TRACEBACK = 'Traceback (most recent call last):\n  File "<b>.py", line 1\n    ' + "x" * 300

# The least contrast of any text with what is behind it.
CONTRAST = """() => {
    const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
    const light = (colours) => {
        for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => (c / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (e) =>
        e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
    const all = [...document.querySelectorAll("body *")];
    const texts = all.filter((e) => e.firstChild?.data?.trim());
    return Math.min(...texts.map((e) => {
        const both = [light(behind(e)), light([getComputedStyle(e).color])];
        return Math.max(...both) / Math.min(...both);
    }));
}"""


def test_each_count_leads_to_its_jobs_in_pages_and_causes_add_up(
    embed, connect, visit, viewport, monkeypatch
):
    monkeypatch.setattr(inside, "LETTER_BYTES", 9_000)
    client = connect(server := embed(admin=":0"))
    jobs = client.subscribe("shop.default.>", group="shop", retries=0)
    for n in range(92):
        task = "bill" if n < 86 else "celery.contrib.a_long_name.of_a_task_in_a_large_project"
        client.publish(f"shop.default.{task}", "x", key=str(uuid.uuid4()), partition=f"t{n % 2}")
        if n < 90:
            reasons = [f"LookupError: order {n} not found"] * 80 + ["timed out"] * 6
            jobs.receive().reject([*reasons, *[f"no user {n}"] * 4][n])
        else:
            jobs.receive().ack()
    until(lambda: (it := client.groups()[0]).dead == 90 and not it.in_flight)

    page = visit(server, viewport=viewport)
    column(page, "queues", "Subscription").get_by_role("link").click()
    for table, counts in (("deaths", "Jobs"), ("failures", "Attempts")):
        expect(column(page, table, "Cause")).to_have_text(["LookupError", "timed out", "no user N"])
        expect(column(page, table, counts)).to_have_text(["80", "6", "4"])
    expect(page.locator("#queues tbody tr").first.locator("td")).to_have_text(
        ["bill", "0", "86", "86", re.compile("s$"), re.compile("s$")]
    )
    expect(page.get_by_role("heading", name=re.compile(r"Tasks since \d\d:\d\d"))).to_be_visible()
    fact(page, "Done since").get_by_role("link").click()
    expect(column(page, "jobs", "State")).to_have_text(["done"] * 2)
    assert fits(page)

    page.go_back()
    column(page, "deaths", "Jobs").get_by_role("link", name="80").click()
    expect(column(page, "jobs", "Now")).to_have_text(reasons_of(range(50)))
    page.get_by_role("button", name="Next").click()
    expect(column(page, "jobs", "Now")).to_have_text(reasons_of(range(50, 80)))
    page.get_by_label("Partition").fill("t1")
    page.get_by_label("Queue").fill(" shop.default.bill")
    page.get_by_role("button", name="Narrow").click()
    expect(column(page, "jobs", "Now")).to_have_text(reasons_of(range(1, 80, 2)))
    expect(page.locator("#jobs-count")).to_contain_text("40 found")


def reasons_of(orders):
    return [f"LookupError: order {n} not found" for n in orders]


def test_a_job_says_why_it_waits(embed, connect, visit):
    client = connect(server := embed(admin=":0"))
    policies = {
        "slow": {"rate": "1/h"},
        "one": {"concurrency": 1},
        "paced": {"partition_rate": "1/h"},
    }
    held = [
        client.subscribe(q, group="g", window=9, **policies.get(q, {})) for q in (*policies, "q")
    ]
    client.declare_group("idle", "g")
    running = []
    for jobs, queue in zip(held, (*policies, "q"), strict=True):
        client.publish(queue, "x", partition="p", key="k", batch="first" if queue == "q" else None)
        running.append(jobs.receive())
    running[2].ack()
    ids = {
        "the group's rate": client.publish("slow", "x"),
        "the group's limit on concurrency": client.publish("one", "x"),
        "its partition's rate, in": client.publish("paced", "x", partition="p"),
        "earlier jobs of its partition": client.publish("q", "x", partition="p"),
        "the batch first": client.publish("q", "x", after="first"),
        "a running job with its key": client.publish("q", "x", key="k", replace=True),
        "its time, in 9 min": client.publish("q", "x", delay=599),
        "a worker, and the group has none": client.publish("idle", "x"),
    }
    page = visit(server)
    for why, id in ids.items():
        page.goto(f"http://{server.admin_addr}/job?id={id}")
        expect(page.locator(".timeline li").last).to_contain_text(f"Attempt 1 waits for {why}")
    client.pause("idle", "g")
    expect(page.locator(".timeline li").last).to_contain_text("its group, which is paused")

    page.goto(f"http://{server.admin_addr}/group?pattern=q&name=g")
    for limit in ("their partitions", "their keys", "a batch"):
        expect(fact(page, f"Held back by {limit}")).to_have_text("1")
    fact(page, "Held back by a batch").get_by_role("link").click()
    expect(column(page, "jobs", "Now")).to_have_text(["Waits for the batch first"])


def test_a_jobs_attempts_are_a_timeline_and_its_command_works_after_its_group_has_gone(
    embed, connect, visit, viewport, spawn
):
    client = connect(server := embed(admin=":0"), name="worker-1")
    with client.subscribe("q", group="g", retries=1) as jobs:
        id = client.publish("q", "x")
        for _ in range(2):
            jobs.receive().nack(reason="KeyError: 1", traceback=TRACEBACK)
    for n in range(8):
        client.declare_group(f"paused.{n}", "g"), client.pause(f"paused.{n}", "g")
    page = visit(server, f"job?id={id}", viewport=viewport)
    expect(page.locator(".timeline strong")).to_have_text(
        ["Published", *(f"Attempt {n} failed on worker-1" for n in "12"), "It became a dead letter"]
    )
    assert page.locator(".timeline pre").nth(1).inner_text() == TRACEBACK
    expect(page.locator("#places .pill")).to_be_in_viewport()
    assert fits(page)
    page.get_by_role("button", name="Show 4 more").click()
    expect(page.locator("#trouble li").last).to_be_visible()
    expect(page.locator(".command code")).to_have_text(
        f"routerctl --server {server.addr} retry {id}"
    )

    client.delete_group("q", "g")
    expect(page.locator("#places h2")).to_have_text("group g on q, which has been deleted")
    client.declare_group("q", "g")
    assert spawn(["sh", "-c", page.locator(".command code").inner_text()]).finish()[0] == 0
    expect(page.locator("#places .pill")).to_have_text(["waiting"])
    assert spawn(["sh", "-c", page.locator(".command code").inner_text()]).finish()[0] == 0
    expect(page.locator("#places .pill")).to_have_text(["cancelled"])


def test_a_team_can_log_in_again_and_a_monitor_sees_no_traceback(embed, connect, visit, tmp_path):
    (file := tmp_path / "accounts").write_text(
        f'[team]\ntokens = ["{hash_token(b"team")}"]\nwrite = ["q"]\n'
        f'[watch]\ntokens = ["{hash_token(b"watch")}"]\nrole = "monitor"'
    )
    client = connect(server := embed(admin=":0", accounts=file, token="root"), token="root")
    jobs, id = client.subscribe("q", group="g"), client.publish("q", "x")
    jobs.receive().reject("no", traceback="a secret")
    until(lambda: client.job(id).failures)
    dialogs = PasswordDialogs("team", "watch")
    page = visit(server, f"job?id={id}", prepare=dialogs.attach)
    expect(page.locator(".timeline pre").nth(1)).to_contain_text("could quote a payload")
    for token, is_shown in (("watch", False), ("root", True)):
        url, headers = (
            f"http://{server.admin_addr}/api/job?id={id}",
            {"Authorization": f"Bearer {token}"},
        )
        assert ("a secret" in page.request.get(url, headers=headers).text()) == is_shown


def test_a_batch_has_its_progress_its_steps_and_its_jobs(embed, connect, visit, viewport):
    client, name = connect(server := embed(admin=":0", groups=["last=g"])), "it's<b&"
    jobs = client.subscribe("parts", group="g")
    client.publish_many("parts", map(str, range(60)), batch=name)
    step = client.publish("last", "x", after=name)
    jobs.receive().ack(), jobs.receive().reject("no good")
    page = visit(server, viewport=viewport)
    page.get_by_label("Search").fill(name)
    page.get_by_role("link", name=name).click()
    expect(page.locator("#progress")).to_have_text("2 of 60 jobs have ended")
    expect(page.locator("#steps").get_by_role("link", name=step)).to_be_visible()
    expect(column(page, "jobs", "State")).to_have_count(50)
    page.get_by_role("link", name="Dead 1").click()
    expect(column(page, "jobs", "Now")).to_have_text(["no good"])
    assert fits(page)
    client.cancel(batch=name, running=True), jobs.close()
    expect(page.locator("#progress")).to_have_text("60 of 60 jobs have ended")
    expect(page.get_by_text("No step waits for it.")).to_be_visible()


def test_a_schedule_leads_to_its_last_job_and_figures_say_since_when(
    embed, connect, visit, tmp_path
):
    options = {"port": free_port(), "admin": f":{free_port()}", "store": tmp_path / "store"}
    client = connect(server := embed(**options))
    jobs, long = client.subscribe("q", group="g"), client.subscribe("long", group="g")
    client.schedule("q", "x", name="nightly", every=0.1)
    (job := jobs.receive()).reject("no good")
    client.schedule("q", "x", name="nightly", cron="0 3 1 1 *")
    with suppress(TimeoutError):
        while True:
            (job := jobs.receive(0.3)).reject("no good")
    client.schedule("typo", "x", name="lost", cron="0 3 1 1 *")
    running, _ = client.publish("long", "x"), long.receive()
    server.shutdown()
    page = visit(embed(**options), "schedules")
    expect(column(page, "schedules", "Problem")).to_have_text(
        ["\N{EN DASH}", "no subscription takes it"]
    )
    column(page, "schedules", "Last job").get_by_role("link", name="dead").click()
    expect(page.locator("#name")).to_have_text(f"Job {job.id}")
    page.goto(f"http://{server.admin_addr}/job?id={running}")
    expect(fact(page, "Running for")).to_contain_text("since its worker reconnected")
    client.close()
    page = visit(embed(admin=":0", groups=["q=g"]))
    expect(page.locator("[data-chart=accepted] .total")).to_have_text(
        re.compile(r"0 since \d\d:\d\d")
    )
    expect(page.locator("#welcome")).to_be_hidden()


def test_a_search_puts_the_exact_match_first_and_counts_the_rest(embed, connect, visit):
    client = connect(server := embed(admin=":0", groups=["q.*=g"]))
    for n in (*range(20, 35), 2):
        connect(server, name=f"worker-{n}")
        client.declare_group(f"{99 - n}", f"worker-{n}")
        client.schedule(f"q.{99 - n}", "x", name=f"worker-{n}", every=3_600)
    for n in range(60):
        client.publish(f"q.{n}", "x", key="worker-2")
    page = visit(server, "?q=worker-2")
    expect(column(page, "slots", "Name").first).to_have_text("worker-2")
    expect(column(page, "queues", "Subscription").first).to_have_text("group worker-2")
    expect(column(page, "schedules", "Name").first).to_have_text("worker-2")
    expect(column(page, "jobs", "Key")).to_have_count(60)
    for id, found in {"jobs": 60, "slot": 11, "queue": 11, "schedules": 11}.items():
        expect(page.locator(f"#{id}-count")).to_have_text(f"{found} found")


def test_a_tenant_that_floods_is_first_focus_stays_with_its_job_and_text_is_legible(
    embed, connect, visit
):
    client = connect(server := embed(admin=":0"))
    jobs = client.subscribe("q", group="g", window=3, per_partition=1_000)
    client.publish_many("q", (router.NewJob("x", partition=it) for it in "ab" + "z" * 500))
    first, second, _ = (jobs.receive() for _ in range(3))
    page = visit(server, "group?pattern=q&name=g")
    expect(page.locator("#partitions tbody td")).to_contain_text(["z", "500"])
    (link := page.get_by_role("link", name=second.id)).focus()
    first.reject("no")
    expect(page.get_by_role("link", name=first.id)).to_have_count(0)
    expect(link).to_be_focused()

    tones = "ok", "trouble", "dead", "paused", "cancelled", "waiting"
    page.locator("#name").evaluate(
        """(name, tones) => tones.forEach((tone) => name.after(Object.assign(
            document.createElement("span"), { className: `pill ${tone}`, textContent: tone })))""",
        tones,
    )
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(CONTRAST) >= 4.5
