"""The server's end of TLS: its certificate, the handshake, and the stream that results.

OpenSSL works on buffers here and never sees the socket, which stays an ordinary non-blocking one.
"""

import errno
import logging
import os
import socket
import ssl
from contextlib import suppress
from time import monotonic
from typing import NoReturn, TypeAlias

from gevent.socket import wait_read, wait_write

from router.core.counters import Log

File: TypeAlias = str | os.PathLike[str]

MAX_HANDSHAKES = 256  # one more ends the oldest, so stalled peers cannot shut out a client
HANDSHAKE_DEADLINE = 10.0
FIRST_BYTE_DEADLINE = 3.0  # under a client's default timeout, so that a plain one learns the cause
LOG_INTERVAL = 10.0  # for each cause of a failed handshake
RECORD_BYTES = 16_384  # the most that one TLS record holds
READ_BYTES = 65_536

_ALERT = b"\x15\x03\x03\x00\x02\x02\x28"  # fatal: handshake failure
_USE_HTTPS = (
    b"HTTP/1.1 426 Upgrade Required\r\nUpgrade: TLS/1.2, HTTP/1.1\r\nConnection: Upgrade, close\r\n"
    b"Content-Type: text/plain\r\nContent-Length: 55\r\n\r\n"
    b"This port takes only TLS: write https://, not http://.\n"
)
_CAUSES = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it has no certificate, and --tls-client-ca demands one",
    "SSLV3_ALERT_BAD_CERTIFICATE": "it rejects our certificate, perhaps for its host names",
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": "it says that our certificate has expired",
    "TLSV1_ALERT_UNKNOWN_CA": "it does not trust the issuer of our certificate",
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
}


class TlsStream:
    """Stands in for a non-blocking socket. `raw` is that socket."""

    def __init__(self, raw: socket.socket, context: ssl.SSLContext) -> None:
        self.raw, self.fileno = raw, raw.fileno
        self.has_input = True  # there may be something to read, even if the socket is quiet
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._unsent = b""  # what the socket has not taken of the last record
        self._record_size = 0  # of that record, before it was encrypted

    def shake_hands(self, deadline: float) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                self._flush_by(deadline)
                wait_read(self.fileno(), max(0.0, deadline - monotonic()))
                with suppress(BlockingIOError):
                    if not self._fill():
                        raise ConnectionAbortedError(0, "it closed the connection") from None
            except ssl.SSLError:
                with suppress(OSError):
                    self.raw.send(self._outgoing.read())  # the alert that tells the peer why
                raise
            else:
                return self._flush_by(deadline)

    def recv_into(self, room: memoryview) -> int:
        """The stream ends with or without TLS's own notice, since a cut frame shows either way."""
        if not (self.has_input or self._fill()):
            return 0
        count, self.has_input = 0, True
        try:
            while count < len(room) and (more := self._tls.read(len(room) - count, room[count:])):
                count += more  # type: ignore[operator]  # given a buffer, `read` returns a count
        except ssl.SSLWantReadError:
            self.has_input = False
            if self._outgoing.pending > RECORD_BYTES:
                raise OSError(errno.EPROTO, "it keeps asking for a new TLS handshake") from None
            if not count:
                raise BlockingIOError from None
        except ssl.SSLError as error:
            raise OSError(errno.EPROTO, f"TLS failed: {_explain(error)}") from None
        return count

    def send(self, data: bytes | memoryview) -> int:
        """Return how many bytes have left. After a short count, the rest must be offered next.

        Bytes count only once the socket has their whole record. So the caller knows that more
        waits for as long as anything does, and the peer can read exactly what was counted.
        """
        count = 0
        while count < len(data):
            if not self._unsent:
                self._record_size = self._tls.write(data[count : count + RECORD_BYTES])
                self._unsent = self._outgoing.read()
            if not self._flush():
                break
            count += self._record_size
        return count

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest := rest[self.send(rest) :]:
            wait_write(self.fileno())

    def recv(self, size: int) -> bytes:
        """Wait for some bytes, or for the end."""
        room = memoryview(bytearray(size))
        while True:
            if not self.has_input:
                wait_read(self.fileno())
            with suppress(BlockingIOError):
                return bytes(room[: self.recv_into(room)])

    def unwrap(self) -> socket.socket:
        """Tell the peer that no more will come, if there is room to, and return the socket."""
        with suppress(ssl.SSLError):  # we do not wait for the peer to say the same
            self._tls.unwrap()
        if not self._unsent:
            with suppress(OSError):
                self.raw.send(self._outgoing.read())
        return self.raw

    def _fill(self) -> int:
        return self._incoming.write(self.raw.recv(READ_BYTES))

    def _flush(self) -> bool:
        try:
            self._unsent = self._unsent[self.raw.send(self._unsent) :]
        except BlockingIOError:
            return False
        return not self._unsent

    def _flush_by(self, deadline: float) -> None:
        self._unsent = self._outgoing.read()
        while self._unsent and not self._flush():
            wait_write(self.fileno(), max(0.0, deadline - monotonic()))


Stream: TypeAlias = socket.socket | TlsStream


class Tls:
    """What the router's port and the status server's share."""

    def __init__(
        self, cert: File | None, key: File | None, client_ca: File | None, log: Log
    ) -> None:
        """Raises ValueError if an option is missing, or a file cannot be used."""
        if not (cert and key):
            given = "--tls-cert" if cert else "--tls-key" if key else "--tls-client-ca"
            missing = [o for o, file in (("--tls-cert", cert), ("--tls-key", key)) if not file]
            raise ValueError(f"{given} needs {' and '.join(missing)} as well")
        self._cert, self._key, self._client_ca, self._log = cert, key, client_ca, log
        self._context = self._load()
        self._handshakes: dict[socket.socket, None] = {}
        self._logged: dict[str, tuple[float, int]] = {}  # for a cause: when, and how many since

    def reload(self) -> None:
        """Read the files again, for new connections. If that fails, nothing changes."""
        try:
            self._context = self._load()
        except ValueError as error:
            self._log(logging.ERROR, f"keeping the old TLS certificate: {error}")
        else:
            self._log(logging.INFO, f"reloaded the TLS certificate from {self._cert}")

    def accept(self, sock: socket.socket, peer: str) -> TlsStream | None:
        """Do the handshake, or return None. Either way the caller closes the socket."""
        if len(self._handshakes) >= MAX_HANDSHAKES:
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._handshakes[sock], deadline = None, monotonic() + HANDSHAKE_DEADLINE
        try:
            if _begins_handshake(sock):
                stream = TlsStream(sock, self._context)
                stream.shake_hands(deadline)
                return stream
            cause = None
        except OSError as error:
            cause = _explain(error)
        finally:
            was_evicted = self._handshakes.pop(sock, True)
        if was_evicted:
            cause = f"it was the oldest of {MAX_HANDSHAKES} unfinished handshakes"
        if cause:
            self._report(peer, cause)
        return None

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
        context.num_tickets = 0
        load_certificate(context, self._cert, self._key)
        if self._client_ca:
            _trust(context, self._client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _report(self, peer: str, cause: str) -> None:
        logged_at, unlogged = self._logged.get(cause, (-LOG_INTERVAL, 0))
        if monotonic() < logged_at + LOG_INTERVAL:
            self._logged[cause] = logged_at, unlogged + 1
        else:
            self._logged[cause] = monotonic(), 0
            more = f" (and {unlogged:,} more since the last such line)" if unlogged else ""
            self._log(logging.WARNING, f"the TLS handshake with {peer} failed: {cause}{more}")


def load_certificate(context: ssl.SSLContext, cert: File, key: File) -> None:
    """Have `context` present this certificate. Raises ValueError, naming the file at fault."""

    def refuse_password() -> NoReturn:  # or OpenSSL would ask at the terminal
        raise ValueError(f"the key in {key} has a password; `openssl pkey` writes it without one")

    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), cert)  # OpenSSL does not say which file is bad
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            why = f"the key in {key} does not belong to the first certificate in {cert}"
        elif "PEM lib" in str(error):
            why = f"{key} holds no private key in PEM form"
        else:
            why = f"cannot use the certificate in {cert}: {_explain(error)}"
        raise ValueError(why) from None
    except OSError as error:
        raise ValueError(f"cannot read {key}: {error.strerror}") from None


def _trust(context: ssl.SSLContext, file: File) -> None:
    try:
        context.load_verify_locations(file)
    except ssl.SSLError:
        raise ValueError(f"{file} holds no certificate in PEM form") from None
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None


def _begins_handshake(sock: socket.socket) -> bool:
    """False for what health checks do, which is not worth a line: hanging up, or plain HTTP."""
    try:
        wait_read(sock.fileno(), FIRST_BYTE_DEADLINE)
        start = sock.recv(5, socket.MSG_PEEK)
    except TimeoutError:  # a plain client waits for us to speak first
        sock.send(_ALERT)
        why = f"it sent nothing for {FIRST_BYTE_DEADLINE:g} s; a client's address needs tls://"
        raise ConnectionAbortedError(0, why) from None
    except ConnectionResetError:
        return False
    if start.startswith((b"GET ", b"HEAD ")):
        sock.recv(READ_BYTES)
        sock.send(_USE_HTTPS)
        return False
    return bool(start)


def _explain(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not accepted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        reason = getattr(error, "reason", None) or "UNKNOWN_ERROR"
        return _CAUSES.get(reason) or reason.lower().replace("_", " ")
    return error.strerror or f"it did not finish within {HANDSHAKE_DEADLINE:g} s"
