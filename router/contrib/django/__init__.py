"""A backend for Django's Tasks. Add this package to INSTALLED_APPS, and name it in TASKS."""

from router.contrib.django.backend import RouterBackend, drain
from router.contrib.django.interface import using

__all__ = ["RouterBackend", "drain", "using"]
