"""Every call of the API. The app checks each request by this table, and documents it from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from router.api import asking, publishing, requests, shapes, working
from router.api.fields import TEXT, Field, Kind, name, seconds
from router.core.queues.verbs.lending import Ticket
from router.wire.limits import MAX_RESULT, MAX_WAIT

BYTES = Kind({"type": "string", "format": "binary"}, lambda _, body: body)
MAX_JSON = 2**20  # of a body, so that parsing one holds up nobody


class Endpoint(NamedTuple):
    method: str
    path: str
    handle: Callable[..., Any]  # is given the Call, and then all that was sent, by name
    needs: str  # its entry in `Access`
    query: tuple[Field, ...] = ()
    body: Kind | None = None
    status: int = 204
    answer: Kind | None = None
    limit: int | None = MAX_JSON  # of the body. With None, it is a payload's
    if_repeated: str = ""  # why it can take no Idempotency-Key


IN_PATH = {
    "queue": Field("queue", TEXT, "The queue's name.", True),
    "name": Field("name", TEXT, "The service's name.", True),
    "id": Field(
        "id",
        TEXT._replace(schema={"type": "string", "pattern": "^[0-9a-f]{32}$"}),
        "The job's id.",
        True,
    ),
    "lease": Field("lease", name(Ticket.read), "As the take gave it.", True),
}
_PUBLISH = *shapes.OPTIONS, shapes.HEADER
_FOR_A_BATCH = tuple(each for each in _PUBLISH if each.name != "key")
_LOOK_UP = shapes.WAIT, shapes.GROUP[1]._replace(is_required=False, help="The group to answer.")
_KEY = IN_PATH["queue"], Field("key", TEXT, "The job's key.", True)
_REQUEST = shapes.HEADER, Field("timeout", seconds(0, MAX_WAIT), "For the reply: 5 s by default.")

ENDPOINTS = (
    Endpoint(
        "POST",
        "/v1/queues/{queue}",
        publishing.publish,
        "publish",
        _PUBLISH,
        BYTES,
        202,
        shapes.PUBLISHED,
        None,
    ),
    Endpoint(
        "POST",
        "/v1/batches/{queue}",
        publishing.publish_batch,
        "publish",
        _FOR_A_BATCH,
        shapes.BATCH,
        202,
        shapes.BATCH_PUBLISHED,
        if_repeated="give each job of a batch its own key",
    ),
    Endpoint(
        "POST",
        "/v1/take",
        working.take,
        "take",
        (),
        shapes.TAKE,
        200,
        shapes.TAKEN,
        if_repeated="a take that is repeated gets other jobs",
    ),
    Endpoint("POST", "/v1/leases/{lease}/ack", working.ack, "settle", (), BYTES, limit=MAX_RESULT),
    Endpoint(
        "POST",
        "/v1/leases/{lease}/nack",
        working.nack,
        "settle",
        (shapes.RETRY_DELAY, shapes.REASON),
    ),
    Endpoint(
        "POST", "/v1/leases/{lease}/release", working.release, "settle", (shapes.RETRY_DELAY,)
    ),
    Endpoint("POST", "/v1/leases/{lease}/reject", working.reject, "settle", (shapes.REASON,)),
    Endpoint("POST", "/v1/leases/{lease}/hold", working.hold, "settle", (shapes.PROGRESS,)),
    Endpoint("GET", "/v1/jobs/{id}", asking.job, "job", _LOOK_UP, None, 200, shapes.JOB),
    Endpoint("DELETE", "/v1/jobs/{id}", asking.cancel, "cancel", (), None, 200, shapes.CANCELLED),
    Endpoint("GET", "/v1/job", asking.job_by_key, "job", _KEY + _LOOK_UP, None, 200, shapes.JOB),
    Endpoint(
        "DELETE", "/v1/job", asking.cancel_by_key, "cancel", _KEY, None, 200, shapes.CANCELLED
    ),
    Endpoint("GET", "/v1/group", asking.group, "group", shapes.GROUP, None, 200, shapes.GROUP_INFO),
    Endpoint(
        "PUT",
        "/v1/group",
        asking.declare_group,
        "group",
        shapes.GROUP,
        shapes.POLICY,
        200,
        shapes.GROUP_INFO,
    ),
    Endpoint(
        "POST",
        "/v1/requests/{name}",
        requests.request,
        "request",
        _REQUEST,
        BYTES,
        200,
        BYTES,
        None,
        if_repeated="a request that is repeated reaches the service again",
    ),
)
