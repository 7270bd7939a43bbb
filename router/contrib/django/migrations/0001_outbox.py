"""The outbox's table."""

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("backend", models.CharField(max_length=100)),
                ("transaction", models.CharField(db_index=True, max_length=32)),
                ("result_id", models.CharField(db_index=True, max_length=600)),
                ("queue", models.CharField(max_length=255)),
                ("payload", models.TextField()),
                ("options", models.JSONField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("error", models.TextField(default="")),
                ("retry_at", models.DateTimeField(db_index=True, null=True)),
            ],
            options={
                "db_table": "slot_router_outbox",
                "default_permissions": (),
            },
        ),
    ]
