"""The calls that both clients have. Each checks its arguments, and begins its work."""
