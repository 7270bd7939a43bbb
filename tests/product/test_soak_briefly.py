"""A few seconds of each long trial."""

import re

import pytest

from soak import chaos, crew, damage, fuzz, memory, migration, replicas, restarts, vanishing
from soak.simulation import STEPS, simulate
from tests.core.rig import Rig

test_fuzz_the_servers_parser = fuzz.server_parser
test_fuzz_the_clients_parser = fuzz.client_parser
test_fuzz_the_stored_rows = damage.stored_rows


@pytest.mark.parametrize("seeds", [(0, 1, 2, 3), (112, 113, 114, 115), (1_638, 2_214, 419_402_212)])
def test_the_simulation_finds_no_fault(seeds):
    assert sum(map(simulate, seeds)) > len(seeds) * STEPS


def test_chaos_loses_no_accepted_job():
    assert chaos.chaos(seconds=2)["accepted"] > 0


@pytest.mark.long
def test_nobody_notices_a_restart():
    assert restarts.restarts(4, long_job=3)["jobs that each ran once"] > 100


@pytest.mark.soak
def test_jobs_flow_again_after_a_crash_on_a_slow_disk_with_thousands_of_acks_owed():
    figures = restarts.crashes_with_acks_owed(1, long_job=3)
    assert figures["jobs that each ran once"] > crew.FLOOD


def test_a_machine_that_vanishes_is_dropped_and_a_client_that_does_not_read_is_not():
    if not vanishing.can_run():
        pytest.skip("this machine cannot make network namespaces, or has no `ip`")
    assert vanishing.vanishing(quick=True)["s until it was dropped"] >= 0.5


@pytest.mark.soak
def test_reconnections_leave_nothing_behind():
    assert chaos.reconnections(3_000)["bytes grown"] < 2**19


@pytest.mark.soak
def test_queue_names_cost_no_memory():
    assert memory.many_names(50_000)["bytes grown"] < 2**19


def test_with_everything_full_memory_is_within_the_documented_sum():
    figures = memory.everything_full(slots=24, queue_memory=8 * 2**20)
    assert figures["MiB resident"] < 96  # the documented sum allows for far more jobs in flight


@pytest.mark.soak
def test_a_backlog_may_be_larger_than_the_memory_allowed():
    assert memory.large_backlog(200 * 10**6)["MB stored"] >= 200


@pytest.mark.soak
def test_a_start_does_not_read_the_backlog():
    assert memory.long_backlog(100_000)["MB resident"] < 50


def test_no_call_fails_while_replicas_are_restarted_in_turn():
    assert replicas.restart_replicas(4)["answered"] > 100


@pytest.mark.soak
def test_a_frozen_replica_fails_at_most_its_share_of_the_calls_in_flight():
    assert replicas.freeze_a_replica()["NoReply"] >= 1


def test_no_flipped_bit_is_silent_or_beyond_saving():
    figures = damage.stored_bits(60, seed=0)
    assert min(figures[verdict] for verdict in ("harmless", "reported", "lost commits")) > 0


def test_a_due_time_that_is_later_in_an_index_than_in_its_row_is_noticed():
    files, due = damage.filled()[1], (Rig.epoch + 1).to_bytes(4)
    data, verdicts = files["store.db"], []
    for match in re.finditer(re.escape(due), data):
        later = data[: match.start()] + (Rig.epoch + 10**6).to_bytes(4) + data[match.end() :]
        verdicts.append(damage.try_damage(files | {"store.db": later}, lambda _: None)["server"])
    assert verdicts.count("reported") >= 2  # for the table, and for the index


@pytest.mark.parametrize("format", [1, 2])
def test_a_migration_does_not_hold_the_store_in_memory(format):
    assert migration.single_jobs(format, 5_000, size=20_000)["MB resident at most"] < 90
