"""Every call of the API. The app checks each request by this table, and documents it from it."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from router.api import asking, publishing, requests, shapes, working
from router.api.fields import Field, Schema, seconds
from router.core.queues.verbs.lending import Ticket
from router.wire.limits import MAX_RESULT, MAX_WAIT

BYTES: Schema = {"type": "string", "format": "binary"}
MAX_JSON = 2**20  # of a body, so that parsing one holds up nobody


class Operation(NamedTuple):
    route: str  # its method, and its path after /v1/
    handle: Callable[..., Any]  # is given the Call, and then all that was sent, by name
    needs: str  # its entry in `Access`
    query: tuple[Field, ...] = ()
    body: Any = None  # BYTES, or in JSON one Field or an object's
    answer: Schema | None = None
    limit: int | None = MAX_JSON  # of the body. With None, it is a payload's
    if_repeated: str = ""  # why it can take no Idempotency-Key

    @property
    def method(self) -> str:
        return self.route.partition(" ")[0]

    @property
    def path(self) -> str:
        return f"/v1/{self.route.partition(' ')[2]}"

    @property
    def status(self) -> int:
        return 202 if self.needs == "publish" else 200 if self.answer else 204


IN_PATH = {
    "queue": Field("queue", str, "The queue's name.", is_required=True),
    "name": Field("name", str, "The service's name.", is_required=True),
    "id": Field("id", Annotated[str, Meta(pattern="^[0-9a-f]{32}$")], "The job's id.", str, True),
    "lease": Field("lease", str, "As the take gave it.", Ticket.read, True),
}
_PUBLISH = *shapes.OPTIONS, shapes.HEADER
_FOR_MANY = tuple(each for each in _PUBLISH if each.name != "key")
_LOOK_UP = shapes.WAIT, shapes.GROUP[1]._replace(is_required=False, help="The group to answer.")
_KEY = IN_PATH["queue"], Field("key", str, "The job's key.", is_required=True)
_BATCH = (shapes.BATCH,)
_REQUEST = shapes.HEADER, seconds("timeout", 0, MAX_WAIT, "For the reply: 5 s by default.")

OPERATIONS = (
    Operation(
        "POST queues/{queue}",
        publishing.publish,
        "publish",
        _PUBLISH,
        BYTES,
        shapes.PUBLISHED,
        None,
    ),
    Operation(
        "POST batches/{queue}",
        publishing.publish_batch,
        "publish",
        _FOR_MANY,
        shapes.MANY_JOBS,
        shapes.ALL_PUBLISHED,
        if_repeated="give each of the jobs its own key",
    ),
    Operation(
        "POST take",
        working.take,
        "take",
        (),
        shapes.TAKE,
        shapes.TAKEN,
        if_repeated="a take that is repeated gets other jobs",
    ),
    Operation("POST leases/{lease}/ack", working.ack, "settle", (), BYTES, limit=MAX_RESULT),
    Operation(
        "POST leases/{lease}/nack",
        working.nack,
        "settle",
        (shapes.RETRY_DELAY, shapes.REASON),
        BYTES,
    ),
    Operation("POST leases/{lease}/release", working.release, "settle", (shapes.RETRY_DELAY,)),
    Operation("POST leases/{lease}/reject", working.reject, "settle", (shapes.REASON,), BYTES),
    Operation("POST leases/{lease}/hold", working.hold, "settle", (shapes.PROGRESS,)),
    Operation("GET jobs/{id}", asking.job, "job", _LOOK_UP, None, shapes.JOB),
    Operation(
        "DELETE jobs/{id}", asking.cancel, "cancel", (shapes.RUNNING,), None, shapes.CANCELLED
    ),
    Operation(
        "POST jobs/{id}/retry",
        asking.retry,
        "retry",
        (),
        None,
        shapes.RETRIED,
        if_repeated="a job that has ended is published again each time",
    ),
    Operation("GET job", asking.job_by_key, "job", _KEY + _LOOK_UP, None, shapes.JOB),
    Operation(
        "DELETE job",
        asking.cancel_by_key,
        "cancel",
        (*_KEY, shapes.RUNNING),
        None,
        shapes.CANCELLED,
    ),
    Operation("GET batch", asking.batch, "batch", _BATCH, None, shapes.BATCH_INFO),
    Operation(
        "GET batch/jobs",
        asking.batch_jobs,
        "batch",
        (*_BATCH, shapes.CURSOR),
        None,
        shapes.BATCH_JOBS,
    ),
    Operation(
        "DELETE batch",
        asking.cancel_batch,
        "batch",
        (*_BATCH, shapes.RUNNING),
        None,
        shapes.CANCELLED,
    ),
    Operation("DELETE group/jobs", asking.purge, "group", shapes.PURGE, None, shapes.PURGED),
    Operation("GET group", asking.group, "group", shapes.GROUP, None, shapes.GROUP_INFO),
    Operation(
        "PUT group", asking.declare_group, "group", shapes.GROUP, shapes.POLICY, shapes.GROUP_INFO
    ),
    Operation(
        "POST requests/{name}",
        requests.request,
        "request",
        _REQUEST,
        BYTES,
        BYTES,
        None,
        "a request that is repeated reaches the service again",
    ),
)
