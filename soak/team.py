"""What the trials with real processes share: an account, and the uses of named jobs."""

from pathlib import Path

from router.wire.names import hash_token

TOKEN = "team"
CONCURRENCY, PARTITIONS = 3, 4

_QUEUES = '["short", "long", "flood", "web", "named", "ticks", "probe", "jobs", "trial.>"]'


def server_options(folder):
    """Every client is in one account, which has only what it needs."""
    grants = (
        f'write = {_QUEUES}\nread = {_QUEUES}\ngroups = ["g", "probe", "trial"]\nrole = "monitor"'
    )
    (file := Path(folder, "accounts.toml")).write_text(
        f'[team]\ntokens = ["{hash_token(TOKEN.encode())}"]\n{grants}\n'
    )
    return "--accounts", file


def begin(client):
    client.declare_group("web", "g")
    client.declare_group("named", "g", rate="500/s", concurrency=CONCURRENCY)
    client.declare_group("ticks", "g")
    client.schedule("ticks", "tick", name="often", every=1)


def check_order(numbers):
    """Of the jobs in `named`, in the order in which they first ran."""
    for partition in range(PARTITIONS):
        its = [number for number in numbers if number % PARTITIONS == partition]
        assert its == sorted(its), "a partition ran out of order"


def check_schedule(client):
    """Nobody works on its jobs, so they are all there. Return how many."""
    client.unschedule("ticks", "often")
    times = [job.headers["scheduled-for"] for job in client.peek("ticks", "g", limit=1_000)]
    assert times and len(times) == len(set(times)), "a schedule's time has two jobs"
    return len(times)
