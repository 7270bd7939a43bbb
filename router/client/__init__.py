"""The client: one state machine without I/O (`session`), and a blocking and an asyncio shell."""
