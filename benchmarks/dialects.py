"""Each server's bytes, so that one driver can serve for all.

A dialect connects a client and gives it an address. For a message it gives three byte strings:
what the sender writes, what the sender must be answered, and what the receiver must read.
"""

import itertools
import socket
import struct
from typing import NamedTuple

_serials = itertools.count()


class Client(NamedTuple):
    sock: socket.socket
    address: bytes


def expect(sock, wanted):
    got = sock.recv(len(wanted), socket.MSG_WAITALL)
    assert got == wanted, f"expected {wanted[:60]}, got {got[:60]}"


def dial(port):
    sock = socket.create_connection(("127.0.0.1", port))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 10, 0))
    return Client(sock, b"%x" % next(_serials))


class Dialect:
    def settle(self, clients):
        """Deal with what the server says unasked, so that it does not come during the run."""


class SlotRouter(Dialect):
    def connect(self, port, receives):
        sock = dial(port).sock
        return Client(sock, sock.recv(17, socket.MSG_WAITALL)[5:])

    def message(self, source, target, number, payload):
        length = (13 + len(payload)).to_bytes(4)
        send = length + b"\2" + target.address + payload
        return send, b"\0\0\0\1\3", length + b"\6" + source.address + payload


class Nats(Dialect):
    def __init__(self, verbose):
        self._verbose = b"true" if verbose else b"false"
        self._ok = b"+OK\r\n" * verbose

    def connect(self, port, receives):
        sock, address = client = dial(port)
        while not sock.recv(4096).endswith(b"\r\n"):
            pass
        sock.sendall(b'CONNECT {"verbose":%s,"pedantic":false}\r\n' % self._verbose)
        sock.sendall(b"SUB %s 1\r\nPING\r\n" % address)
        expect(sock, self._ok * 2 + b"PONG\r\n")
        return client

    def settle(self, clients):
        for client in clients:
            expect(client.sock, b"PING\r\n")  # two seconds in; the next is two minutes later
            client.sock.sendall(b"PONG\r\n")

    def message(self, source, target, number, payload):
        rest = b" %d\r\n%s\r\n" % (len(payload), payload)
        return b"PUB " + target.address + rest, self._ok, b"MSG %s 1" % target.address + rest


class Redis(Dialect):
    def connect(self, port, receives):
        sock, address = client = dial(port)
        if receives:
            sock.sendall(b"*2\r\n" + bulk(b"SUBSCRIBE", address))
            expect(sock, b"*3\r\n" + bulk(b"subscribe", address) + b":1\r\n")
        return client

    def message(self, source, target, number, payload):
        rest = bulk(target.address, payload)
        return b"*3\r\n" + bulk(b"PUBLISH") + rest, b":1\r\n", b"*3\r\n" + bulk(b"message") + rest


class Mosquitto(Dialect):
    """MQTT 3.1.1. It is published at QoS 1, to be answered, and delivered at QoS 0."""

    def connect(self, port, receives):
        sock, address = client = dial(port)
        sock.sendall(_packet(0x10, _string(b"MQTT") + b"\4\2\0\0" + _string(address)))
        expect(sock, b"\x20\2\0\0")
        sock.sendall(_packet(0x82, b"\0\1" + _string(address) + b"\0"))
        expect(sock, b"\x90\3\0\1\0")
        return client

    def message(self, source, target, number, payload):
        topic, serial = _string(target.address), (number + 1).to_bytes(2)
        publish = _packet(0x32, topic + serial + payload)
        return publish, b"\x40\2" + serial, _packet(0x30, topic + payload)


def bulk(*strings):
    return b"".join(b"$%d\r\n%s\r\n" % (len(string), string) for string in strings)


def _string(text):
    return len(text).to_bytes(2) + text


def _packet(kind, body):
    head, left = bytes([kind]), len(body)
    while left > 127:
        head, left = head + bytes([left & 127 | 128]), left >> 7
    return head + bytes([left]) + body
