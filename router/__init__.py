"""Slot Router: direct messages, requests and acknowledged queues, in bounded memory.

`connect` gives a blocking client and `router.aio.connect` one for asyncio. `start_server` runs a
server inside your program; gevent is loaded only if you do that.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from router.client.answers import (
    BatchInfo,
    DeadLetterInfo,
    Failure,
    GroupInfo,
    JobInfo,
    Peer,
    ScheduleInfo,
)
from router.client.arguments import DEFAULT, Duration, PublishOptions
from router.client.blocking.client import Client, connect
from router.client.blocking.messages import DeadLetter, Job, Message, Subscription
from router.client.errors import (
    Busy,
    Closed,
    ConnectionLost,
    JobCancelled,
    JobFailed,
    JobTimedOut,
    NoReply,
    Refused,
    RemoteError,
    RouterError,
    Unavailable,
    UnknownJob,
    Unreachable,
    describe_error,
)
from router.client.sending.requests import Reply
from router.client.sending.sends import JobId, NewJob
from router.wire.ids import RouterId
from router.wire.limits import MAX_PAYLOAD, MAX_RESULT

if TYPE_CHECKING:
    from router import aio
    from router.server.config import ServerConfig
    from router.server.embedding import ServerHandle, start_server, start_server_random_port

__all__ = [
    "DEFAULT",
    "MAX_PAYLOAD",
    "MAX_RESULT",
    "BatchInfo",
    "Busy",
    "Client",
    "Closed",
    "ConnectionLost",
    "DeadLetter",
    "DeadLetterInfo",
    "Duration",
    "Failure",
    "GroupInfo",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobId",
    "JobInfo",
    "JobTimedOut",
    "Message",
    "NewJob",
    "NoReply",
    "Peer",
    "PublishOptions",
    "Refused",
    "RemoteError",
    "Reply",
    "RouterError",
    "RouterId",
    "ScheduleInfo",
    "ServerConfig",
    "ServerHandle",
    "Subscription",
    "Unavailable",
    "UnknownJob",
    "Unreachable",
    "aio",
    "connect",
    "describe_error",
    "start_server",
    "start_server_random_port",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def _load_lazily(name: str) -> Any:
    if name == "aio":
        return importlib.import_module("router.aio")
    if name == "ServerConfig":
        return importlib.import_module("router.server.config").ServerConfig
    if name in ("ServerHandle", "start_server", "start_server_random_port"):
        return getattr(importlib.import_module("router.server.embedding"), name)
    raise AttributeError(f"module 'router' has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would let any misspelt name pass
    __getattr__ = _load_lazily
