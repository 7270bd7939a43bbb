"""`make bench`: Slot Router beside its peers, on loopback. Nothing here is a test."""
