"""The raw-socket driver. All bytes are made beforehand, and all that come back are checked."""

import random
import select
import time

from benchmarks.dialects import expect

CHUNK_BYTES = 48 * 1024  # written at once
CHUNKS_IN_FLIGHT = 4  # for each sender
CHUNKS = 16  # and then they repeat
WARM_UP = 0.2


class Stream:
    """What one socket must read: a cycle of bytes."""

    def __init__(self, flow, sock):
        self.flow, self.sock = flow, sock
        self.cycle = bytearray()
        self.ends = []  # of each chunk, in the cycle
        self.position = 0

    def read(self, buffer):
        at = self.position % len(self.cycle)
        count = self.sock.recv_into(buffer, min(len(buffer), len(self.cycle) - at))
        assert count and self.cycle.startswith(buffer[:count], at), "wrong bytes came back"
        self.position += count

    def has(self, chunk):
        laps, index = divmod(chunk, CHUNKS)
        return self.position >= laps * len(self.cycle) + self.ends[index]


class Flow:
    """One sender, pipelining to its receivers in a seeded random order."""

    def __init__(self, dialect, port, receivers, sizes, seed):
        rng = random.Random(seed)
        self.sender = dialect.connect(port, receives=False)
        targets = [dialect.connect(port, receives=True) for _ in range(receivers)]
        self.streams = [Stream(self, client.sock) for client in (self.sender, *targets)]
        self.per_chunk = round(CHUNK_BYTES / (17 + sum(sizes) / 2))
        self.chunks = []
        for chunk in range(CHUNKS):
            sends = []
            for number in range(chunk * self.per_chunk, (chunk + 1) * self.per_chunk):
                index, payload = rng.randrange(receivers), rng.randbytes(rng.randint(*sizes))
                send, answer, arrival = dialect.message(
                    self.sender, targets[index], number, payload
                )
                sends.append(send)
                self.streams[0].cycle += answer
                self.streams[1 + index].cycle += arrival
            self.chunks.append(b"".join(sends))
            for stream in self.streams:
                stream.ends.append(len(stream.cycle))
        self.sent = self.done = 0

    def advance(self):
        while self.done < self.sent and all(stream.has(self.done) for stream in self.streams):
            self.done += 1
        while self.sent < self.done + CHUNKS_IN_FLIGHT:
            self.sender.sock.sendall(self.chunks[self.sent % CHUNKS])
            self.sent += 1


def throughput(dialect, port, seconds, senders=4, receivers=1, sizes=(16, 256)):
    """Messages a second that were both answered and received."""
    flows = [Flow(dialect, port, receivers, sizes, seed) for seed in range(senders)]
    streams = {stream.sock.fileno(): stream for flow in flows for stream in flow.streams}
    dialect.settle(streams.values())
    buffer = memoryview(bytearray(256 * 1024))

    def run(duration):
        before, began = sum(flow.done for flow in flows), time.perf_counter()
        while (elapsed := time.perf_counter() - began) < duration:
            ready = [streams[descriptor] for descriptor, _ in poll.poll(10)]
            assert ready, "the server has fallen silent"
            for stream in ready:
                stream.read(buffer)
            for flow in {stream.flow for stream in ready}:
                flow.advance()
        return (sum(flow.done for flow in flows) - before) * flows[0].per_chunk / elapsed

    with select.epoll() as poll:
        for descriptor, stream in streams.items():
            if stream.cycle:
                poll.register(descriptor, select.EPOLLIN)
        for flow in flows:
            flow.advance()
        run(WARM_UP)
        rate = run(seconds)
    for stream in streams.values():
        stream.sock.close()
    return rate


def round_trips(dialect, port, seconds, going=lambda: True):
    """The sorted times from A to B and back to A, with 64 bytes of payload."""
    a, b = dialect.connect(port, receives=True), dialect.connect(port, receives=True)
    dialect.settle((a, b))
    there, a_answer, b_gets = dialect.message(a, b, 0, bytes(64))
    back, b_answer, a_gets = dialect.message(b, a, 0, bytes(64))
    times, b_owed, ends = [], b"", time.perf_counter() + seconds
    with a.sock, b.sock:
        while (began := time.perf_counter()) < ends and going():
            a.sock.sendall(there)
            expect(b.sock, b_owed + b_gets)
            b.sock.sendall(back)
            expect(a.sock, a_answer + a_gets)
            times.append(time.perf_counter() - began)
            b_owed = b_answer
    return sorted(times)
