"""HTTP itself, as RFC 9112 has it and as real clients write it."""

import json
from http.client import HTTPResponse

from router.server.http import line
from tests.support.web import a_take, raw, status_from

POST = b"POST /v1/queues/q HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
LIMIT = 4 * 2**20
MALFORMED = {
    POST + b"Content-Length: 9\r\n\r\nshort": "without sending complete message body",
    POST + b"Content-Length: -1\r\n\r\n": "bad Content-Length",
    POST + b"Content-Length: +2\r\n\r\nhi": "bad Content-Length",
    POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nhi": "conflicting Content-Length",
    POST + b"Content-Length : 2\r\n\r\nhi": "'Content-Length : 2'",
    POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": "no Content-Length",
    CHUNKED.replace(b"1.1", b"1.0") + b"0\r\n\r\n": "needs HTTP/1.1",
    CHUNKED + b"5\r\nwhole\r\n": "without sending complete message body",
    CHUNKED + b"zz\r\n": "illegal chunk header",
    CHUNKED + b"1\r\nlong\r\n0\r\n\r\n": "malformed chunk footer",
    POST + b"Transfer-Encoding: gzip\r\n\r\nunknown length": "Only Transfer-Encoding: chunked",
    POST + b"Expect: a miracle\r\n\r\n": "only Expect: 100-continue",
    POST + b"Host: other\r\n\r\n": "multiple Host",
    b"POST /v1/queues/q HTTP/1.1\r\n\r\n": "Missing mandatory Host",
    b"POST /v1/queues/q HTTP/2.0\r\n\r\n": "only HTTP/1.1",
    b"POST v1/queues/q HTTP/1.0\r\n\r\n": "neither a path nor a URL",
    b"POST /v1/queues/q?key=%s HTTP/1.0\r\n\r\n" % (b"k" * 8_192): "line is over 8,192 bytes",
    POST + b"Long: " + b"x" * 40_000 + b"\r\n\r\n": "head is over 32,768 bytes",
    POST + b"A: b\r\n" * 100 + b"\r\n": "over 100 headers",
    POST + b"Idempotency-Key: cut-o": "cut short",
    b"\x16\x03\x01\x02\x00": "not plain HTTP",
}


def statuses_until_the_end(sock):
    return [int(each[:3]) for each in sock.makefile("rb").read().split(b"HTTP/1.1 ")[1:]]


def test_a_request_that_is_cut_short_or_malformed_is_told_why_and_does_nothing(server, web, write):
    for data, said in MALFORMED.items():
        (sock := write(server, data)).shutdown(1)
        (response := HTTPResponse(sock)).begin()
        assert (response.status, response.will_close) == (400, True), data[:200]
        assert said in json.load(response)["error"]
    assert web.counts()["waiting"] == 0


def test_a_body_is_asked_for_only_if_it_will_be_taken(server, web, write):
    expecting = POST + b"Expect: %s\r\nContent-Length: %d\r\n\r\n"
    for spelling in (b"100-continue", b"100-Continue"):
        sock = write(server, expecting % (spelling, 2))
        assert sock.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        sock.sendall(b"hi")
        assert status_from(sock) == 202
    assert statuses_until_the_end(write(server, expecting % (spelling, LIMIT + 1))) == [413]
    assert web.post("queues/q", iter([bytes(LIMIT), b"1"])).error == (413, "too_large")
    assert web.post("queues/q", bytes(LIMIT)).status == 202


def test_a_body_that_stalls_may_be_sent_again(server, web, write, monkeypatch):
    monkeypatch.setattr(line, "STALL_SECONDS", 0.05)
    assert statuses_until_the_end(write(server, raw("POST", "queues/q", b"whole")[:-1])) == [408]
    assert web.counts()["waiting"] == 0


def test_every_form_of_a_request_gives_the_same_job(server, web, write):
    length = b"Content-Length: 2\r\n\r\nhi"
    forms = [
        b"\r\n\r\n" + POST + length + b"\r\n",
        b"POST HTTP://localhost:1/v1/queues/%71?priority=0 HTTP/1.1\r\nHost: a.example\r\n"
        + length,
        POST + b"Content-Length: 2\r\nContent_Length: 1\r\n" + length,
        POST + b"transfer-encoding: Chunked\r\n\r\n1;a=b\r\nh\r\n01\r\ni\r\n0\r\nSum: 1\r\n\r\n",
        POST.replace(b"\r\n", b"\n") + b"Content-Length:2\n\nhi",
        b"POST /v1/queues/q HTTP/1.0\r\nConnection: Keep-Alive\r\n" + length,
        "POST /v1/queues/q?key=é HTTP/1.0\r\n".encode() + length,  # as curl sends it
    ]
    assert statuses_until_the_end(write(server, b"".join(forms))) == [202] * 7
    jobs = web.take(count=9)
    assert ([job["payload"] for job in jobs], jobs[-1]["key"]) == (["hi"] * 7, "é")
    foreign = b"POST http://a.example/v1/queues/q HTTP/1.1\r\nHost: localhost\r\n" + length
    assert statuses_until_the_end(write(server, foreign)) == [403]


def test_a_body_may_come_in_many_small_chunks(server, web, write):
    assert status_from(write(server, CHUNKED + b"1\r\nx\r\n" * 40_000 + b"0\r\n\r\n")) == 202
    assert [job["payload"] for job in web.take()] == ["x" * 40_000]


def test_requests_that_are_sent_far_ahead_wait_in_the_socket(
    server, web, write, background, monkeypatch
):
    answer_next, kept = line.HttpLine.answer_next, []

    def noting(self, *arguments):
        kept.append(len(self._incoming))
        return answer_next(self, *arguments)

    monkeypatch.setattr(line.HttpLine, "answer_next", noting)
    sock, padding = write(server, b""), "Padding: " + "x" * 4_000
    background(sock.sendall, a_take(padding, wait=0.001) * 60 + a_take("Connection: close"))
    assert statuses_until_the_end(sock) == [200] * 61
    assert max(kept) <= 2 * line.MAX_HEAD


def test_requests_that_come_together_are_answered_in_order(server, write):
    sock = write(server, raw("POST", "queues/q", b"hi") + a_take(wait=30))
    sock.sendall(raw("HEAD", "openapi.json") + raw("GET", "nothing", b"", "Connection: TE, Close"))
    answers = sock.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [int(each[:3]) for each in answers] == [202, 200, 200, 404]
    assert (b'"hi"' in answers[1], answers[2].endswith(b"\r\n\r\n")) == (True, True)
