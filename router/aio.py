"""The asyncio client. Each name means what it does in the blocking client, and is awaited.

Cancelling any call is safe: no message is lost, and no answer goes to the wrong call.
"""

from router.client.aio.client import Client, connect
from router.client.aio.messages import DeadLetter, Job, Message, Subscription
from router.client.aio.threads import to_thread

__all__ = ["Client", "DeadLetter", "Job", "Message", "Subscription", "connect", "to_thread"]
