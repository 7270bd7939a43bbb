"""One client's state: its slot, its buffers, its address and its handshake."""
