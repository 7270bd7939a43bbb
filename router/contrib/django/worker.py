"""What each process of `manage.py router_worker` loads."""

import os

import django

django.setup()

from router.contrib.django.interface import tasks  # noqa: E402

app = tasks.task_backends[os.environ.get("ROUTER_TASK_BACKEND", "default")].app.load()
app.lifespan = app.outbox.relaying
