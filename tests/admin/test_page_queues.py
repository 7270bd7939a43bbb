"""Finding out about queues on the page, as the person on call does."""

import itertools
import re

import pytest
from playwright.sync_api import expect

import router
from router.core.queues.groups import group as groups
from router.core.status import diagnostics, findings


def column(page, label):
    return page.locator(f'#queues [data-label="{label}"]')


def test_one_of_150_busy_groups_is_found_by_paging_or_by_the_filter(
    embed, connect, visit, viewport, cleanup
):
    queues = [f"jobs.{n:03}" for n in range(150)]
    server = embed(admin=":0", store_size=2**28)
    client = connect(server)
    for n, queue in enumerate(queues):
        cleanup.enter_context(client.subscribe(queue, group=f"Équipe-{n}"))
    page = visit(server, viewport=viewport)
    for start in range(0, 150, 12):
        expect(column(page, "Pattern")).to_have_text(queues[start : start + 12])
        client.publish_many(queues[-1 - start], ["x"] * (start + 1))  # now the largest backlog
        page.get_by_label("Pages of queues").get_by_text("Next").press("Enter")

    page.get_by_label("Search").fill("equipe-137")
    expect(column(page, "Subscription")).to_have_text(["group Équipe-137"])
    expect(column(page, "Waiting")).to_have_text("12")
    page.get_by_label("Search").fill("nothing")
    expect(page.get_by_text("No subscription matches.")).to_be_visible()


def test_the_group_whose_dead_letters_are_kept_is_named(embed, connect, visit, viewport):
    server = embed(admin=":0")
    client = connect(server)
    first, second = client.subscribe("a", group="A"), client.subscribe("b", group="B")
    with client.dead_letters() as letters:
        for _ in range(2):
            client.publish("a", "x")
            first.receive().reject()
            letters.receive().requeue()
            first.receive().ack()
    client.publish("b", "a private payload")
    second.receive().reject()

    page = visit(server, viewport=viewport)
    expect(page.locator("#trouble li")).to_have_text(
        [re.compile(r"^1 dead letter of group B on b to look at: .* dead --pattern b --group B$")]
    )
    expect(column(page, "Subscription")).to_have_text(["group B", "group A"])
    expect(column(page, "State")).to_have_text(["dead letters", "ok"])
    expect(column(page, "Dead")).to_have_text(["1", "0"])
    column(page, "Pattern").first.scroll_into_view_if_needed()
    expect(column(page, "Dead").first).to_be_in_viewport()
    assert "private" not in page.content()


def test_a_group_that_has_drained_is_not_blamed_for_busy(embed, connect, visit, monkeypatch):
    monkeypatch.setattr(diagnostics, "RECENT_SECONDS", 0)
    server = embed(admin=":0", groups=["a=A", "b=B"])
    client = connect(server)

    def fill(queue):
        with pytest.raises(router.Busy):
            client.publish_many(queue, itertools.repeat(bytes(9_000)), timeout=0)

    fill("a")
    client.purge("a", "A")
    client.publish("a", "x", timeout=30)
    fill("b")
    page = visit(server)
    for name, state in {"group A": "unattended", "group B": "full"}.items():
        expect(page.locator("#queues tr", has_text=name).locator(".pill")).to_have_text(state)
    expect(page.locator("#trouble li", has_text="Busy")).to_have_text([re.compile("^Busy on b:")])
    metrics = page.request.get(f"http://{server.admin_addr}/metrics").text()
    assert 'router_group_full{group="A",pattern="a"} 0.0' in metrics


def test_only_a_healthy_group_is_green(embed, connect, visit, monkeypatch):
    monkeypatch.setattr("router.core.queues.member.HUNG_SECONDS", 0.01)
    monkeypatch.setattr(groups, "MAX_FAILURES", 1)
    server, states = embed(admin=":0"), ["paused", "failing", "hung", "ok"]
    client = connect(server)
    jobs = {state: client.subscribe(state, group="g", window=1) for state in states}
    client.publish("failing", "x")
    jobs["failing"].receive().nack(delay=3_600)
    client.publish_many("hung", ["x"] * 3)
    client.pause("paused", "g")
    client.publish("paused", "x")

    page = visit(server)
    expect(column(page, "State")).to_have_text(states)
    expect(column(page, "Waiting")).to_have_text(["1", "0", "2", "0"])
    expect(column(page, "Running")).to_have_text(["0", "0", "1", "0"])
    expect(column(page, "Delayed")).to_have_text(["0", "1", "0", "0"])
    *others, green = page.locator("#queues .pill").evaluate_all(
        "pills => pills.map((pill) => getComputedStyle(pill).color)"
    )
    assert green not in others
    expect(page.locator("#trouble code")).to_have_text(
        [
            f"routerctl --server {server.addr} {words}"
            for words in ("peek failing g", f"kick {client.id}", "resume paused g")
        ]
    )
    metrics = page.request.get(f"http://{server.admin_addr}/metrics").text()
    for state in states[:-1]:
        assert f'router_group_{state}{{group="g",pattern="{state}"}} 1.0' in metrics


def test_lost_messages_name_their_queue(embed, connect, visit, monkeypatch):
    monkeypatch.setattr(findings, "LOSS_SECONDS", 3_600)
    monkeypatch.setattr(diagnostics, "RECENT_SECONDS", 3_600)
    server = embed(admin=":0")
    client, page = connect(server), visit(server)
    with pytest.raises(router.Unavailable):
        client.publish("jobs.typo", "x", timeout=0)
    expect(page.locator("#trouble")).to_contain_text(re.compile(r"jobs\.typo are Unavailable"))
    with client.subscribe("jobs.mail", window=1):
        client.publish_many("jobs.mail", ["x"] * 3)
    expect(page.locator("#trouble")).to_contain_text(re.compile(r"jobs\.mail were discarded"))
