"""What the server and its clients agree on: frames, ids, names, addresses and limits."""
