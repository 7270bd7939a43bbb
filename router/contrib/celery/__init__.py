"""Importing this lets Celery and kombu use `slotrouter://` and `slotrouters://` URLs."""

from kombu.transport import TRANSPORT_ALIASES

from router.contrib.celery import canvas, endings, sending, shutdown, worker
from router.contrib.celery.sending import cancel, find

__all__ = ["cancel", "find"]

TRANSPORT_ALIASES["slotrouter"] = "router.contrib.celery.transport:Transport"
TRANSPORT_ALIASES["slotrouters"] = "router.contrib.celery.transport:TlsTransport"
worker.connect_signals(shutdown.ColdShutdown)
endings.wrap_request()
canvas.wrap_canvas()
sending.wrap_send_task()
