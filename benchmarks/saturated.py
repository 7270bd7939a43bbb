"""The most jobs that a server carries when nobody batches.

One process drives every connection over raw sockets, so that the server has a core to itself. Each
publisher has one call in flight, and each worker one job.
"""

import json
import os
import re
import select
import socket
import time
from itertools import count

from benchmarks.dialects import bulk, dial, expect
from router.wire import frames
from router.wire.options import JobOptions
from router.wire.vocabulary import Status
from tests.support import raw

PUBLISHERS = WORKERS = 64
MOST_AHEAD = 512  # jobs, by which publishers may lead the workers or trail them
PAYLOAD = bytes(100)
WARM_UP = 0.5  # seconds


class SlotRouter:
    def __init__(self, with_keys=False, partitions=0):
        self._serials, self._partitions = count(1), partitions
        options = JobOptions(key=b"?" * 16 * with_keys, partition=b"?" * 4 * bool(partitions))
        options = options.pack() if with_keys or partitions else b""
        flags, batch = frames.HAS_OPTIONS * bool(options), raw.pack_bundle([options + PAYLOAD])
        frame = frames.PUBLISH.pack(1, 0, 1, 0, 2**62, 0, 0, flags, b"jobs", batch)
        self._start, _, self._end = frame.partition(b"?" * (4 if partitions else 16))
        self._with_keys = with_keys

    def publisher(self, port):
        sock = dial(port).sock
        sock.sendall(raw.hello())
        while _read_frame(sock)[0] != frames.ANSWER.type:
            pass
        return sock

    def worker(self, port):
        sock = self.publisher(port)
        sock.sendall(frames.SUBSCRIBE.pack(1, 0, 1, 0, b"jobs", b"workers", b""))
        identity = int(json.loads(_read_frame(sock)[14:])["identity"])
        self._ack = frames.ACK_JOBS.pack(identity, 0, 1)[:13]
        return sock

    def publish(self):
        if self._with_keys:
            return self._start + os.urandom(8).hex().encode() + self._end
        if self._partitions:
            return self._start + b"%04d" % (next(self._serials) % self._partitions) + self._end
        return self._start

    def is_accepted(self, data):
        return data[4] == frames.ANSWER.type and data[13] == Status.ACCEPTED

    def ack(self, data):
        assert data[4] in (frames.JOBS.type, frames.NAMED_JOBS.type)
        return self._ack + data[13:21] + b"\0\1"


class Redis:
    _ID = re.compile(rb"\r\n(\d+-\d+)\r\n")

    def __init__(self):
        self._add = _command(b"XADD jobs * payload", PAYLOAD)
        self._read = _command(b"XREADGROUP GROUP workers w COUNT 1 BLOCK 0 STREAMS jobs >")
        self._ack, self._has_group = b"*4\r\n" + bulk(b"XACK", b"jobs", b"workers"), False

    def publisher(self, port):
        return dial(port).sock

    def worker(self, port):
        sock = dial(port).sock
        if not self._has_group:
            sock.sendall(_command(b"XGROUP CREATE jobs workers 0 MKSTREAM"))
            expect(sock, b"+OK\r\n")
        self._has_group = True
        sock.sendall(self._read)
        return sock

    def publish(self):
        return self._add

    def is_accepted(self, data):
        return data.startswith(b"$")

    def ack(self, data):
        """In one write with the request for the next job."""
        found = self._ID.search(data)
        return found and self._ack + bulk(found[1]) + self._read


def rate(dialect, port, seconds):
    """Jobs that are published, taken and acked in each second."""
    workers = {sock.fileno(): sock for sock in (dialect.worker(port) for _ in range(WORKERS))}
    resting = [dialect.publisher(port) for _ in range(PUBLISHERS)]
    publishers, poller = {sock.fileno(): sock for sock in resting}, select.epoll()
    for number in workers | publishers:
        poller.register(number, select.EPOLLIN)
    sent, accepted, taken, acks = 0, 0, 0, []
    began, marks = time.perf_counter(), []
    for until in (began + WARM_UP, began + WARM_UP + seconds):
        while (now := time.perf_counter()) < until:
            while resting and sent < taken + MOST_AHEAD:
                resting.pop().send(dialect.publish())
                sent += 1
            while acks and taken < sent + MOST_AHEAD:
                socket.socket.send(*acks.pop())
                taken += 1
            for number, _ in poller.poll(1):
                if sock := publishers.get(number):
                    assert dialect.is_accepted(answer := sock.recv(4096)), answer
                    resting.append(sock)
                    accepted += 1
                elif ack := dialect.ack((sock := workers[number]).recv(4096)):
                    acks.append((sock, ack))
        marks.append((now, accepted, taken))
    for each in (poller, *workers.values(), *publishers.values()):
        each.close()
    elapsed, *counts = (after - before for before, after in zip(*marks, strict=True))
    return min(counts) / elapsed


def _read_frame(sock):
    return sock.recv(int.from_bytes(sock.recv(4, socket.MSG_WAITALL)), socket.MSG_WAITALL)


def _command(words, *more):
    parts = *words.split(), *more
    return b"*%d\r\n" % len(parts) + bulk(*parts)
