"""No query of the store walks past jobs that it was not asked about."""

from contextlib import closing

import router
from router.store.reads import Reads, Scan
from router.store.records import ADMITTED, BEHIND, lane_of
from router.store.sqlite.database import SqliteDatabase
from router.store.tidying import Scrub
from tests.support.processes import until


def queries(database, job):
    reads, behind = Reads(database), Scan(job.group, lane_of(BEHIND), partition=job.partition)
    return {
        "a partition's next jobs": lambda: reads.partitions(job.group, [behind]),
        "the next partitions": lambda: reads.partitions_after(job.group, b"100"),
        "the next jobs": lambda: reads.scan(Scan(job.group, lane_of(ADMITTED), (0, job.turn))),
        "a job by id": lambda: reads.by_id([job.id]),
        "a job by number": lambda: reads.by_number([(job.group, job.number)]),
        "a job by key": lambda: reads.by_key([(job.queue, job.key)]),
        "a key in any queue": lambda: reads.with_key_anywhere(job.key, 9),
        "the rows to fold into": lambda: reads.rows_with({job.group: [job.id]}),
        "the scrub": lambda: Scrub(database).check_jobs(),
    }


def steps_among(embed, count, folder):
    """How many instructions SQLite runs for each query."""
    with embed(store=folder, groups=["q=g"]) as server, router.connect(server.addr) as client:
        jobs = (router.NewJob("", f"key {n}", partition=str(n // 3)) for n in range(count))
        client.declare_group("q", "g", partition_rate="1/s")
        client.publish_many("q", jobs)
        until(lambda: client.groups()[0].waiting == count // 3)  # each partition's first
        id = bytes.fromhex(client.job(queue="q", key=f"key {count // 2}").id)
    with closing(SqliteDatabase(folder)) as database:
        (job,), steps = Reads(database).by_id([id])[id], {}
        for name, query in queries(database, job).items():
            steps[name] = taken = []
            database._connection.set_progress_handler(lambda taken=taken: taken.append(1), 1)
            query()
        return {name: len(taken) for name, taken in steps.items()}


def test_five_times_the_jobs_make_no_query_longer(embed, tmp_path):
    few, many = (steps_among(embed, count, tmp_path / str(count)) for count in (1_800, 9_000))
    block = 4_000  # steps, for the rows whose ids are near. How many those are varies
    assert {name: steps for name, steps in many.items() if steps > 2 * few[name] + block} == {}
