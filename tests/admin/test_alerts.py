"""The example alerts, as Prometheus evaluates them."""

import re
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest
import yaml

from tests.support.postgres import as_role
from tests.support.processes import free_port, tool, until
from tests.support.slow_disk import SlowDisk

ALERTS = Path(__file__).parents[2] / "docs/alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]

# For each alert, a series with its values when all is well, and when the alert should fire.
# "0+5x70" starts at 0 and rises by 5 a minute for 70 minutes.
CAUSES = {
    "RouterDown": ('up{job="slot-router"}', "1x70", "0x70"),
    "NoLeader": ('router_leading{instance="b"}', "1x70", "0x70"),
    "SlotsNearlyTaken": ("router_slots_used", "90x70", "91x70"),
    "PublishersGetBusy": ("router_subscriptions_full", "0x70", "1x70"),
    "JobsWaitTooLong": ('router_group_oldest_seconds{group="g"}', "599x70", "601x70"),
    "JobsKeepFailing": ('router_subscriptions_by_state{state="failing"}', "0x70", "1x70"),
    "WorkerHangs": ('router_subscriptions_by_state{state="hung"}', "0x70", "1x70"),
    "GroupLeftPaused": ('router_subscriptions_by_state{state="paused"}', "0x20 1x50", "1x70"),
    "ScheduleNotFiring": ("router_schedule_late_seconds", "1x70", "2x70"),
    "MessagesDie": ("router_died_total", "5x70", "0+1x70"),
    "DeadLettersAreDropped": (
        'router_discards_total{reason="dead_letters_full"}',
        "5x70",
        "0+1x70",
    ),
    "StoreNearlyFull": ("router_store_used_bytes", "79x70", "81x70"),
    "StoreDiskNearlyFull": ("router_store_disk_free_bytes", f"{2**31}x70", f"{2**29}x70"),
    "StoreCommitsAreSlow": ("router_store_slow_seconds", "0x70", "1x70"),
    "StoreDamaged": ('router_discards_total{reason="store_damaged"}', "0x70", "1x70"),
}
HEALTHY = {series: well for series, well, _ in CAUSES.values()} | {
    "router_store_limit_bytes": "100x70",
    "router_slots": "100x70",
    'router_leading{instance="a"}': "0x70",
    'router_store_info{instance="a",location="postgresql://one@db/r?schema=mail"}': "1x70",
    'router_store_info{instance="b",location="postgresql://other@db/r?schema=mail"}': "1x70",
    # Another pair, whose leader must not hide that the first has none.
    'router_leading{instance="c"}': "1x70",
    'router_leading{instance="d"}': "0x70",
    'router_store_info{instance="c",location="postgresql://one@db/r?schema=images"}': "1x70",
    'router_store_info{instance="d",location="postgresql://one@db/r?schema=images"}': "1x70",
}


def promtool(*arguments):
    done = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def scene(series, firing):
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "interval": "1m",
        "input_series": [{"series": s, "values": v} for s, v in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "65m", "exp_samples": expected}],
    }


def check(scenes, folder):
    tests = folder / "tests.yml"
    tests.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": scenes}))
    promtool("test", "rules", tests)


def scrape(address):
    """Each series with its value, as Prometheus would store them."""
    try:
        with urlopen(f"http://{address}/metrics") as response:
            lines = response.read().decode().splitlines()
    except OSError:
        return {'up{job="slot-router"}': "0"}
    samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {'up{job="slot-router"}': "1"} | dict(samples)


def test_each_alert_fires_for_its_own_cause_and_no_other(tmp_path):
    assert list(CAUSES) == [rule["alert"] for rule in RULES]
    scenes = [scene(HEALTHY | {series: bad}, [name]) for name, (series, _, bad) in CAUSES.items()]
    old_but_paused = {
        'router_group_oldest_seconds{group="g"}': "601x70",
        'router_group_paused{group="g"}': "1x70",
    }
    promtool("check", "rules", ALERTS)
    check([*scenes, scene(HEALTHY, []), scene(HEALTHY | old_but_paused, [])], tmp_path)


@pytest.fixture
def fires(tmp_path):
    """Check that nothing fires for one scrape, and one alert if it is followed by the other."""

    def compare(well, ill, alert):
        def minutes(figures, name, count):
            return f"{float(figures[name]):f}x{count}" if name in figures else f"stale _x{count}"

        both = {name: f"{minutes(well, name, 50)} {minutes(ill, name, 20)}" for name in well | ill}
        only_well = {name: minutes(well, name, 70) for name in well}
        check([scene(only_well, []), scene(both, [alert])], tmp_path)

    return compare


def scrape_when(address, condition):
    return until(lambda: condition(figures := scrape(address)) and figures)


def test_a_router_that_is_down(embed, fires):
    server = embed(admin=":0", groups=["q=g"])
    well = scrape(server.admin_addr)
    named = {name for rule in RULES for name in re.findall(r"router_\w+(?:{.*?})?", rule["expr"])}
    missing = {name for name in named if not any(each.startswith(name) for each in well)}
    assert missing == {"router_schedule_late_seconds"}
    server.shutdown()
    fires(well, scrape(server.admin_addr), "RouterDown")


def test_no_leader_while_postgresql_is_out_of_reach(embed, postgres, fires):
    role = postgres.new_role()
    server = embed(admin=":0", store=as_role(role, postgres.new_url()), groups=["q=g"])
    well = scrape(server.admin_addr)
    postgres.admin(f"ALTER ROLE {role} NOLOGIN")
    postgres.admin(
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'"
    )
    ill = scrape_when(server.admin_addr, lambda figures: figures["router_leading"] == "0.0")
    assert (ill["router_trouble"], "router_backlog_messages" in ill) == ("1.0", False)
    fires(well, ill, "NoLeader")


def test_a_disk_that_hangs(spawn, connect, background, fires, tmp_path):
    disk, admin = SlowDisk(tmp_path), f"127.0.0.1:{free_port()}"
    options = "--ephemeral", "--admin", admin, "--store", tmp_path / "store", "--group", "q=g"
    server = spawn(["slot-router", *options], env=disk.env)
    server.port = int(server.line())
    client = connect(server)
    well = scrape_when(admin, lambda figures: figures["router_trouble"] == "0.0")
    disk.set(600)
    background(client.publish, "q", "x", timeout=1)
    ill = scrape_when(admin, lambda figures: figures["router_trouble"] == "1.0")
    assert client.stats()["trouble"][0].startswith("The store's disk is slow or hangs")
    until(lambda: "WARNING the store's disk is slow or hangs" in server.notice())
    server.kill()
    fires(well, ill, "StoreCommitsAreSlow")


def test_a_schedule_whose_queue_takes_nothing(embed, connect, fires):
    server = embed(admin=":0")
    well = scrape(server.admin_addr)
    connect(server).schedule("reports", "x", name="often", every=1)
    series = 'router_schedule_late_seconds{name="often",queue="reports"}'
    ill = scrape_when(server.admin_addr, lambda figures: float(figures.get(series, 0)) > 1)
    fires(well, ill, "ScheduleNotFiring")


def test_all_slots_taken(embed, connect, fires):
    server = embed(admin=":0", slots=2)
    well = scrape(server.admin_addr)
    connect(server), connect(server)
    fires(well, scrape(server.admin_addr), "SlotsNearlyTaken")
