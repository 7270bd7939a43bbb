"""Control of a job, and batches, through both clients and a real server."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import router
from router.wire.names import hash_token
from tests.support.processes import until


@pytest.fixture
def client(server, connect):
    (client := connect(server)).declare_group("q", "g")
    return client


def test_a_running_job_learns_that_it_is_cancelled_and_a_buffered_one_is_dropped(client):
    jobs = client.subscribe("q", group="g", window=3)
    ids = [client.publish("q", name) for name in ("running", "buffered", "next")]
    job = jobs.receive()
    assert [client.cancel(id, running=True) for id in ids[:2]] == [True, True]
    until(lambda: job.cancelled and client.job(ids[1]).state == "cancelled")
    with pytest.raises(router.JobCancelled):
        job.hold()
    with pytest.raises(router.JobCancelled), job:
        job.progress("half")
    with pytest.raises(router.JobFailed, match=r"is cancelled$") as failed:
        client.result(ids[0])
    assert (failed.value.job.failures, jobs.receive().payload) == ([], b"next")


def test_a_replaced_job_may_finish(client):
    jobs = client.subscribe("q", group="g", window=2)
    old, job = client.publish("q", "old", key="k"), jobs.receive()
    client.publish("q", "new", key="k", replace=True)
    until(lambda: job.superseded)
    job.progress("nearly"), job.ack("r")
    assert (job.cancelled, client.result(old), jobs.receive().payload) == (False, b"r", b"new")


def test_a_failure_has_its_traceback_with_its_causes_and_no_local_variable(client):
    client.declare_group("q", "g", backoff=[0])
    id, jobs, secret = client.publish("q", ""), client.subscribe("q", group="g"), "hunter" + "2"
    with pytest.raises(ValueError, match="outer"), jobs.receive():
        raise ValueError("outer") from KeyError("é" * 9_000, len(secret))
    jobs.receive().nack(reason="mine", traceback="a\nb")
    jobs.receive().reject("no")
    first, *rest = client.job(id).failures
    assert (first.attempt, first.reason, first.at) == (
        1,
        "ValueError: outer",
        pytest.approx(time.time(), abs=30),
    )
    assert first.traceback.startswith("KeyError: ('éé") and first.traceback.endswith(
        "ValueError: outer\n"
    )
    assert 8_000 < len(first.traceback.encode()) <= 8_192 and secret not in first.traceback
    assert [each[3:] for each in rest] == [("mine", "a\nb"), ("no", None)]
    assert [len(list(client.list_dead_letters(reason=text))) for text in ("N", "mine")] == [1, 0]


def test_expires_is_a_duration_or_a_time(client):
    past = client.publish("q", "", expires=datetime.now(UTC) - timedelta(days=1))
    client.publish_many("q", ["a", router.NewJob("b", expires=60)], expires=timedelta(hours=1))
    with pytest.raises(router.JobFailed, match="is cancelled: expired"):
        client.result(past)
    assert [round(it.expires_at - it.published_at) for it in client.peek("q", "g")] == [3_600, 60]


def test_retry_gives_the_job_that_will_run_or_says_why_there_is_none(client):
    client.cancel(forgotten := client.publish("q", "a"))
    client.declare_group("q", "g", keep_payloads=True)
    client.cancel(kept := client.publish("q", "b"))
    for id, why in ((forgotten, "keep_payloads"), ("0" * 32, "no group has")):
        with pytest.raises(router.UnknownJob, match=why):
            client.retry(id)
    assert client.job(client.retry(kept)).payload == client.job(kept).payload == b"b"


def test_find_jobs_with_no_limit_goes_through_them_all(client):
    client.publish_many("q", map(str, range(3_000)), batch="b")
    assert [int(it.payload) for it in client.find_jobs("q", "g", limit=None)] == [*range(3_000)]
    assert client.cancel(batch="b")
    assert sum(1 for _ in client.find_jobs("q", "g", state="cancelled", limit=None)) == 3_000


def test_a_step_reads_its_batch_and_is_told_if_some_of_that_is_gone(client):
    client.publish_many("q", [*"abc"], batch="doc.17")
    step, jobs = client.publish("q", "", after="doc.17"), client.subscribe("q", group="g")
    for _ in range(3):
        (job := jobs.receive()).ack(job.payload.upper())
    assert (jobs.receive().id, client.job(step).after) == (step, "doc.17")
    assert client.batch("doc.17") == router.BatchInfo("doc.17", 0, 3, 0, 0)
    assert [job.result for job in client.batch_jobs("doc.17")] == [b"A", b"B", b"C"]
    assert (client.batch("other"), list(client.batch_jobs("other"))) == (None, [])
    client.declare_group("q", "g", keep=0)
    with pytest.raises(router.UnknownJob, match="3 of the 3 jobs"):
        list(client.batch_jobs("doc.17"))


def test_a_partition_has_a_rate_and_can_be_purged(client):
    client.declare_group("q", "g", partition_rate="1/h")
    for name in "aabb":
        client.publish("q", name, partition=name)
    jobs = client.subscribe("q", group="g")
    jobs.receive().ack(), jobs.receive().ack()
    until(lambda: client.groups()[0].delayed == 2)
    assert (client.purge("q", "g", partition="a"), client.groups()[0].partition_rate) == (
        1,
        1 / 3_600,
    )


def test_an_account_needs_write_for_a_batch_and_read_for_a_traceback(embed, connect, tmp_path):
    grants = {"web": 'write = ["q", "web.>"]', "crew": 'read = ["q"]\ngroups = ["g"]'}
    (file := tmp_path / "accounts.toml").write_text(
        "".join(
            f'[{name}]\ntokens = ["{hash_token(name.encode())}"]\n{its}\n'
            for name, its in grants.items()
        )
    )
    server = embed(accounts=file, groups=["q=g"])
    web, crew = (connect(server, token=name) for name in grants)
    id = web.publish("q", "secret", batch="web.1")
    crew.subscribe("q", group="g").receive().reject("no", traceback="secret")
    until(lambda: crew.job(id).failures)
    assert "secret" not in repr((web.job(id), list(web.batch_jobs("web.1"))))
    for call in (
        lambda: web.publish("q", "", batch="theirs"),
        lambda: web.publish("q", "", after="theirs"),
        lambda: web.batch("theirs"),
        lambda: crew.cancel(batch="web.1"),
        lambda: list(crew.batch_jobs("web.1")),
    ):
        with pytest.raises(router.Refused, match="write for"):
            call()
    with pytest.raises(router.Refused) as refused:
        web.publish_many("q", [router.NewJob("", batch=name) for name in ("web.1", "theirs")])
    assert (refused.value.accepted, web.retry(id)) == (1, id)
