"""Getting sends, publishes and requests accepted."""
