"""The blocking shell: a socket, a lock and a thread around the state machine."""
