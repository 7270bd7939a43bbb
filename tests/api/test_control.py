"""Control of a job, and batches, over HTTP."""

from tests.support.processes import until


def test_a_hold_says_that_its_job_is_cancelled_and_any_end_but_an_ack_leaves_it_so(web, client):
    ids = [web.post("queues/q", "", key=key).body["id"] for key in "ab"]
    nacked, acked = web.take(count=2)
    assert web("DELETE", f"jobs/{ids[0]}").body == {"cancelled": False}
    assert web("DELETE", f"jobs/{ids[0]}", running="true").body == {"cancelled": True}
    assert web("DELETE", "job", queue="q", key="b", running="true").body == {"cancelled": True}
    assert web.post(f"leases/{nacked['lease']}/hold").error == (409, "cancelled")
    assert (web.settle(nacked, "nack"), web.settle(acked, "ack")) == (204, 204)
    assert [client.job(id).state for id in ids] == ["cancelled", "done"]


def test_a_job_fails_with_a_traceback_is_retried_and_expires(web, client):
    id = web.post("queues/q", "x", expires="1h").body["id"]
    assert web.settle(*web.take(), "reject", b"Error: no\n  at \xff", reason="no") == 204
    (failure,) = web("GET", f"jobs/{id}").body["failures"]
    assert (failure["reason"], failure["traceback"]) == ("no", "Error: no\n  at \ufffd")
    assert web.post(f"jobs/{id}/retry").body == {"id": id}
    assert web.settle(*web.take(), "ack") == 204
    assert web.post(f"jobs/{id}/retry").error == (404, "unknown_job")
    late = web.post("queues/q", "", expires="2020-01-01T00:00Z").body["id"]
    until(lambda: client.job(late).reason == "expired")
    assert web.post("queues/q", "", expires=0).error == (400, "bad_value")


def test_a_batch_is_counted_listed_and_cancelled(web):
    assert web.post("batches/q", ["a", "b", "c"], batch="doc").status == 202
    web.post("queues/q", "sum", after="doc")
    assert web.settle(*web.take(), "ack", b"\xff") == 204
    assert web("DELETE", "batch", batch="doc").body == {"cancelled": True}
    counts = {"name": "doc", "unfinished": 0, "done": 1, "dead": 0, "cancelled": 2}
    assert (web("GET", "batch", batch="doc").body, web.take()) == (counts, [])
    page = web("GET", "batch/jobs", batch="doc").body
    assert (page["total"], page["cursor"], page["jobs"][0]["result_base64"]) == (3, None, "/w==")
    assert web("GET", "batch", batch="other").error == (404, "not_found")


def test_a_partition_has_a_rate_and_can_be_purged(web):
    group = {"pattern": "q", "group": "g"}
    assert web("PUT", "group", {"partition_rate": "60/h"}, **group).body["partition_rate"] == 1 / 60
    web.post("batches/q", [{"payload": "", "partition": name} for name in "aab"])
    assert web("DELETE", "group/jobs", **group, partition="a").body == {"purged": 2}
    assert [job["partition"] for job in web.take(count=9)] == ["b"]
