"""The asyncio shell: a transport and a task around the state machine."""
