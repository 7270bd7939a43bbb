"""Which handler each of a client's frames goes to. The base protocol's Send is not among them."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from router.core.connections.inbound import Inbound
from router.core.direct.messages import DirectMessages
from router.core.direct.replies import Replies
from router.core.protocol.commands import Commands
from router.core.protocol.handshake import Handshake
from router.core.protocol.queries import Queries
from router.core.protocol.subscribing import Subscribing
from router.core.scheduler import Verb
from router.wire import frames
from router.wire.frames import Layout

MAY_BE_LARGE = {
    layout.type
    for layout in (
        *(frames.SEND_BUNDLE, frames.REQUEST, frames.REPLY, frames.PUBLISH),
        *(frames.SEND_WITH, frames.REQUEST_WITH, frames.REPLY_WITH),
    )
}


class Handler(Struct, frozen=True):
    """Both functions get the connection, and then the frame's fields."""

    layout: Layout
    handle: Callable[..., Verb[None] | None]  # if it has to wait, it gives a verb to be run
    needs_flush: Callable[..., bool] | None = None


def list_handlers(
    handshake: Handshake,
    inbound: Inbound,
    direct: DirectMessages,
    replies: Replies,
    publish: Callable[..., Verb[None] | None],
    subscribing: Subscribing,
    commands: Commands,
    run_command: Callable[..., Verb[None]],
    queries: Queries,
    kick: Callable[..., None],
) -> dict[int, Handler]:
    """By the frame's type."""
    send_with, request_with, reply_with = (
        partial(handle, has_headers=True)
        for handle in (direct.send_bundle, direct.request, replies.reply)
    )
    handlers = [
        Handler(frames.HELLO, handshake.hello),
        Handler(frames.PING, queries.ping),
        Handler(frames.HEARTBEAT, queries.heartbeat),
        Handler(frames.LARGE, inbound.large),
        Handler(frames.PART, inbound.part),
        # Direct messages.
        Handler(frames.SEND_BUNDLE, direct.send_bundle, direct.needs_flush),
        Handler(frames.SEND_WITH, send_with, direct.needs_flush),
        Handler(frames.REQUEST, direct.request, direct.needs_flush),
        Handler(frames.REQUEST_WITH, request_with, direct.needs_flush),
        Handler(frames.REPLY, replies.reply, replies.needs_flush),
        Handler(frames.REPLY_WITH, reply_with, replies.needs_flush),
        Handler(frames.DECLINE, replies.decline),
        Handler(frames.FAIL, replies.fail),
        Handler(frames.RESIGN, direct.resign),
        Handler(frames.CREDIT, direct.credit),
        Handler(frames.CANCEL, direct.cancel),
        # Queues.
        Handler(frames.PUBLISH, publish),
        Handler(frames.SUBSCRIBE, subscribing.subscribe),
        Handler(frames.RESIZE, subscribing.resize),
        Handler(frames.UNSUBSCRIBE, subscribing.unsubscribe),
        Handler(frames.ACK_JOBS, subscribing.ack_jobs),
        Handler(frames.ACK_RESULT, subscribing.ack_result),
        Handler(frames.PROGRESS, subscribing.progress),
        Handler(frames.SETTLE_JOB, subscribing.settle_job),
        Handler(frames.RECLAIM, subscribing.reclaim),
        Handler(frames.SYNC, subscribing.sync),
        Handler(frames.HOLD, subscribing.hold),
        Handler(frames.ACK, subscribing.ack),
        Handler(frames.NACK, subscribing.nack),
        Handler(frames.RELEASE, subscribing.release),
        Handler(frames.REJECT, subscribing.reject),
        Handler(frames.REQUEUE, subscribing.requeue),
        Handler(frames.COMMAND, run_command),
        # An operator's.
        Handler(frames.GROUPS, commands.groups),
        Handler(frames.DECLARE_GROUP, commands.declare_group),
        Handler(frames.DELETE_GROUP, commands.delete_group),
        Handler(frames.PAUSE, commands.pause),
        Handler(frames.PURGE, commands.purge),
        Handler(frames.SWEEP_DEAD, commands.sweep_dead),
        Handler(frames.PEERS, queries.peers),
        Handler(frames.STATS, queries.stats),
        Handler(frames.KICK, kick),
    ]
    return {handler.layout.type: handler for handler in handlers}
