"""The base protocol and Hello, spelled out so that tests do not lean on the code under test."""

import os
import socket
import struct

ACCEPTED = bytes.fromhex("00000001 03")
BUSY = bytes.fromhex("00000001 04")
UNAVAILABLE = bytes.fromhex("00000001 05")
LARGEST = bytes(range(256)) * 255 + bytes(243)


def frame(body):
    return len(body).to_bytes(4) + body


def pack_id(slot, generation):
    return struct.pack(">IQ", slot, generation)


def register(id):
    return frame(b"\1" + id)


def send(id, payload=b""):
    return frame(b"\2" + id + payload)


def deliver(id, payload=b""):
    return frame(b"\6" + id + payload)


def error(reason):
    return frame(bytes([7, reason]))


def hello(name=b"", shared=False, credit=0, id=None, token=b""):
    """As the Python client says it. The client id is random, unless a number is given."""
    client_id = os.urandom(16) if id is None else id.to_bytes(16)
    fixed = struct.pack(">B8sHIBI16sI", 29, b"SLOTROUT", 1, 31, shared, credit, client_id, 0)
    return frame(fixed + b"".join(bytes([len(text)]) + text for text in (name, token, b"")))


def split(stream):
    """The whole frames at the start of `stream`."""
    found, at = [], 0
    while (end := at + 4 + int.from_bytes(stream[at : at + 4])) <= len(stream):
        found.append(bytes(stream[at:end]))
        at = end
    return found


class Raw:
    """A client on a plain socket."""

    def __init__(self, port, registers=True, receive_buffer=None):
        self.sock = socket.socket()
        if receive_buffer:
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.sock.settimeout(30)
        self.sock.connect(("127.0.0.1", port))
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.write = self.sock.sendall
        if registers:
            self.id = self.read(17)[5:]
            self.slot, self.generation = struct.unpack(">IQ", self.id)
            self.address = b"%d:%d" % (self.slot, self.generation)

    def read(self, count):
        data = bytearray()
        while len(data) < count and (chunk := self.sock.recv(count - len(data))):
            data += chunk
        return bytes(data)

    def frame(self):
        length = self.read(4)
        return length + self.read(int.from_bytes(length))

    def expect(self, wanted):
        assert self.read(len(wanted)) == wanted

    def ask(self, id, payload=b""):
        self.write(send(id, payload))
        return self.read(5)

    def ask_many(self, id, payloads):
        self.write(b"".join(send(id, payload) for payload in payloads))
        return split(self.read(5 * len(payloads)))

    def fill(self, id):
        """Send the largest payloads until the answer is Busy, and return how many were accepted."""
        accepted = 0
        while (answer := self.ask(id, LARGEST)) == ACCEPTED:
            accepted += 1
        assert answer == BUSY
        return accepted

    def half_close(self):
        self.sock.shutdown(socket.SHUT_WR)

    def rest(self):
        return b"".join(iter(lambda: self.sock.recv(65_536), b""))

    def leave(self):
        """Close, and wait until the server has."""
        self.half_close()
        self.rest()
        self.close()

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self):
        self.sock.close()


def pack_bundle(payloads):
    """A large message is alone, and has a count of 0."""
    lengths = [len(payload) for payload in payloads if len(payloads[0]) <= len(LARGEST)]
    return struct.pack(f">{len(lengths) + 1}H", len(lengths), *lengths) + b"".join(payloads)
