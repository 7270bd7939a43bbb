"""The project that the tests and the trial run. SHOP_DATABASE is its database's settings."""

import json
import os

SECRET_KEY, ROOT_URLCONF, USE_TZ = "secret", "shop.urls", True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": json.loads(os.environ["SHOP_DATABASE"]) | {"ATOMIC_REQUESTS": True}}
INSTALLED_APPS = ["shop", "router.contrib.django"]
TASKS = {
    "default": {
        "BACKEND": "router.contrib.django.RouterBackend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {"tasks": {"shop.tasks.flaky": {"retries": 2, "backoff": 0.01}}},
    }
}
