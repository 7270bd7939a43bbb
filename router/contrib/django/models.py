"""The outbox: tasks that belong to a transaction, until they have been published."""

from django.db import models


class OutboxRow(models.Model):
    id = models.BigAutoField(primary_key=True)
    backend = models.CharField(max_length=100)
    transaction = models.CharField(max_length=32, db_index=True)
    result_id = models.CharField(max_length=600, db_index=True)
    queue = models.CharField(max_length=255)  # the router's, which names the task too
    payload = models.TextField()
    options = models.JSONField()
    created_at = models.DateTimeField(auto_now_add=True)
    error = models.TextField(default="")  # why it was refused
    retry_at = models.DateTimeField(null=True, db_index=True)

    class Meta:
        db_table, default_permissions = "slot_router_outbox", ()
