"""The gevent side: sockets, greenlets, timers and shutdown around the core."""
