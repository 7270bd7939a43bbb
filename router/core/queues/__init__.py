"""Publishing and subscribing: subscriptions, groups, windows and retries."""
