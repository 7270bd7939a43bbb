"""While nobody leads, no router is calm."""

import time
from contextlib import ExitStack, contextmanager

import pytest

import router
from tests.support.postgres import Postgres, session
from tests.support.processes import free_port, until
from tests.support.slow_disk import SlowDisk


@contextmanager
def hung_disk(cluster, url, disk):
    with disk.taking(12):
        yield "waits for PostgreSQL's disk"


@contextmanager
def lost_replica(cluster, url, disk):
    def wait_for(names):
        cluster.configure(synchronous_standby_names=names)
        cluster.admin("SELECT pg_reload_conf()")

    wait_for("*")
    until(lambda: cluster.admin("SHOW synchronous_standby_names") == [("*",)])
    yield "waits for PostgreSQL's synchronous replica"
    wait_for("")


@contextmanager
def locked_tables(cluster, url, disk):
    with session(url) as other:
        other.execute("LOCK TABLE store, log")
        yield "locked"


@pytest.mark.long
@pytest.mark.parametrize("fault", [hung_disk, lost_replica, locked_tables])
def test_each_router_names_the_cause_for_the_whole_of_a_hang(fault, embed, background):
    with ExitStack() as stack:
        cluster = stack.enter_context(Postgres.started())
        disk = SlowDisk(cluster.folder.parent)
        cluster.crash()
        cluster.start(disk.env)
        url = cluster.new_url()
        routers = [stack.enter_context(embed(free_port(), store=url, groups=["q=g"])) for _ in "ab"]
        said = [set(), set()]
        assert [each.snapshot()["health"] for each in routers] == ["ok", "standby"]
        with fault(cluster, url, disk) as cause:
            began = time.monotonic()
            published = background(publish, routers)
            while (seconds := time.monotonic() - began) < 12:
                for each, lines in zip(routers, said, strict=True):
                    status = each.snapshot()
                    assert seconds < 5 or status["health"] == "trouble", (seconds, said)
                    lines.update(status["trouble"])
                time.sleep(0.1)
        assert all(any(cause in line for line in lines) for lines in said), said
        assert published.result(60)
        until(lambda: sum(each.snapshot()["health"] == "standby" for each in routers) == 1)


def publish(routers):
    with router.connect(",".join(each.addr for each in routers), timeout=60) as client:
        return client.publish("q", "x")
