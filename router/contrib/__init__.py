"""Adapters for task frameworks. They use only the public client."""
