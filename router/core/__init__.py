"""The router itself, with no socket, no clock and no gevent.

Nothing here yields, so nothing runs between a check and its commit, and no lock is needed.
"""
