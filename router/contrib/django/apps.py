"""The Django app, which has the outbox's table and two commands."""

from django.apps import AppConfig


class RouterConfig(AppConfig):
    name, label, verbose_name = "router.contrib.django", "slot_router", "Slot Router"
