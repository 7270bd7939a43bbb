"""Messages from one client to another: sends, requests and replies."""
