"""A caller of the HTTP API."""

import itertools
import json
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any, NamedTuple
from urllib.parse import urlencode


def raw(method, path, body=b"", *headers):
    """A request's bytes."""
    body = json.dumps(body).encode() if isinstance(body, dict | list) else body
    lines = f"{method} /v1/{path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}"
    return "\r\n".join([*lines, *headers, "", ""]).encode() + body


def a_take(*headers, **terms):
    terms = {"pattern": "q", "group": "g", "retry_timeout": 600} | terms
    return raw("POST", "take", terms, *headers)


def status_from(sock):
    (response := HTTPResponse(sock)).begin()
    response.read()
    return response.status


class Answer(NamedTuple):
    status: int
    body: Any  # parsed, if it is JSON
    headers: Any

    @property
    def error(self):
        return self.status, self.body["code"]


class Web:
    """It keeps one connection alive."""

    def __init__(self, address, token=None, connection=None, timeout=70):
        """Of several addresses with commas between them, `insist` tries each in turn."""
        each = [HTTPConnection(one, timeout=timeout) for one in str(address).split(",")]
        self._connections = itertools.cycle([connection] if connection else each)
        self.connection = next(self._connections)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def __call__(self, method, path, body=None, headers=(), **query):
        if isinstance(body, dict | list):
            body = json.dumps(body)
        target = f"/v1/{path}?{urlencode(query, doseq=True)}"
        self.connection.request(method, target, body, self._headers | dict(headers))
        response = self.connection.getresponse()
        data, is_json = response.read(), response.getheader("Content-Type") == "application/json"
        return Answer(response.status, json.loads(data) if is_json else data, response.headers)

    def post(self, path, body=None, **query):
        return self("POST", path, body, **query)

    def insist(self, path, body=None, **query):
        """Post until a leader has answered anything but Busy."""
        while True:
            with suppress(OSError, HTTPException):
                if (answer := self.post(path, body, **query)).status not in (429, 503):
                    return answer
            self.close()
            self.connection = next(self._connections)
            time.sleep(0.05)

    def take(self, pattern="q", group="g", **terms):
        body = {"pattern": pattern, "group": group, "retry_timeout": 600} | terms
        answer = self.post("take", body)
        assert answer.status == 200, answer.body
        return answer.body["jobs"]

    def settle(self, job, how, body=None, **query):
        return self.post(f"leases/{job['lease']}/{how}", body, **query).status

    def counts(self, pattern="q", group="g"):
        return self("GET", "group", pattern=pattern, group=group).body

    def probe(self, path, method="GET", **headers):
        self.connection.request(method, f"/{path}", headers=headers)
        response = self.connection.getresponse()
        return response.status, response.read()

    def close(self):
        self.connection.close()
