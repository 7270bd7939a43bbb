"""The client: one state machine without I/O (`session`), under a blocking and an asyncio shell."""
