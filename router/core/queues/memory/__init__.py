"""Plain and lossy subscriptions. They end with their connection, so they live in pages."""
