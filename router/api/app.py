"""The Flask app: who asks, what they sent, and how an answer or an error is written."""

import json
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

from flask import Flask, Response, request
from werkzeug.exceptions import HTTPException

from router.api import openapi
from router.api.call import ApiError, Call, Host, Line
from router.api.endpoints import BYTES, IN_PATH, OPERATIONS, Operation
from router.api.fields import Field, read_object, read_query
from router.core.accounts import Account
from router.wire.errors import BadValue, Refusal
from router.wire.headers import parse_header
from router.wire.names import hash_token
from router_admin.access import is_own_host

LINE = "router.line"  # in the WSGI environment: the request's connection

# Headers that change what a write means, so that it would be wrong to ignore them.
_CONDITIONS = {
    f"HTTP_{name.upper().replace('-', '_')}": name
    for name in ("If-Match", "If-None-Match", "If-Unmodified-Since", "Content-Range")
}


def create_app(host: Host, is_loopback: bool) -> Flask:
    app = Flask(__package__, static_folder=None)
    app.url_map.merge_slashes = False
    for operation in OPERATIONS:
        rule = operation.path.replace("{lease}", "<lease>").replace("{", "<path:").replace("}", ">")
        view = partial(_serve, host, is_loopback, operation)
        app.add_url_rule(rule, operation.handle.__name__, view, False, methods=[operation.method])
    document = openapi.document()
    app.add_url_rule("/v1/openapi.json", "openapi", lambda: _json(document, 200))
    probing = ["GET", "OPTIONS"]  # the second is HAProxy's habit
    app.add_url_rule("/healthz", "healthz", lambda: _text("ok", 200), methods=probing)
    app.add_url_rule("/readyz", "readyz", partial(_readyz, host), methods=probing)
    app.register_error_handler(ApiError, _error)
    app.register_error_handler(Refusal, lambda refusal: _error(ApiError.of(refusal)))
    for status, code in ((404, "not_found"), (405, "not_allowed")):
        app.register_error_handler(status, partial(_no_route, code))
    app.config["PROPAGATE_EXCEPTIONS"] = True  # to the server, whose log cannot block
    return app


def _readyz(host: Host) -> Response:
    if (driver := host.driver()) and not driver.broker.draining:
        return _text("ready", 200)
    return _text("draining" if driver else "standby", 503)


def _serve(host: Host, is_loopback: bool, operation: Operation, **in_path: str) -> Response:
    environ = request.environ
    line: Line = environ[LINE]
    token = _read_token(host, is_loopback, environ)
    token_hash = hash_token(token.encode("latin-1"))

    def authenticate() -> Account:
        if account := host.accounts.find(token_hash):
            return account
        why = "the token is wrong" if token else "give a token, as Authorization: Bearer TOKEN"
        raise ApiError("bad_token", why)

    account = authenticate()
    if (driver := host.driver()) is None:
        raise ApiError("standby", "this router stands by: ask the one that leads")
    _check_headers(operation, environ)
    given = _read_parameters(operation, environ, in_path)
    call = Call(driver, line, account, token_hash)
    check = partial(call.broker.access.check, call, operation.needs, given)
    try:
        if operation.needs != "take":  # which names its group in its body
            check()
        body = line.read_body(operation.limit or call.broker.settings.max_payload)
    except (ApiError, Refusal) as error:
        if operation.needs == "publish":
            call.note_refusal(error)
        raise
    if operation.body:
        given["body"] = body if operation.body is BYTES else _read_json(operation, body)
    elif body.strip() not in (b"", b"{}"):
        raise BadValue("this call takes no body: give its parameters in the query")
    call.account = authenticate()  # again, since accounts can change while a body arrives
    check()
    line.admit(call.account, token_hash)
    answer = operation.handle(call, **given)
    if operation.answer is BYTES:
        return Response(answer, content_type="application/octet-stream")
    return (
        _json(answer, operation.status) if operation.answer else Response(status=operation.status)
    )


def _read_token(host: Host, is_loopback: bool, environ: dict[str, Any]) -> str:
    """Without a token, nothing but these two checks keeps a web page from publishing."""
    if not host.accounts.need_token:
        if "HTTP_ORIGIN" in environ:
            raise ApiError("forbidden", "a request from a web page needs a server with a token")
        if not is_own_host(environ.get("HTTP_HOST", "localhost"), is_loopback):
            raise ApiError("forbidden", "that Host is foreign: use localhost, or set a token")
    scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
    return str(token.strip()) if scheme.lower() == "bearer" else ""


def _check_headers(operation: Operation, environ: dict[str, Any]) -> None:
    if environ.get("HTTP_CONTENT_ENCODING", "").lower() not in ("", "identity"):
        why = "a body is taken as it is, so send it with no Content-Encoding"
        raise ApiError("bad_encoding", why)
    if operation.method != "GET" and (conditions := environ.keys() & _CONDITIONS):
        raise BadValue(f"the header {_CONDITIONS[min(conditions)]} cannot be honoured")
    if operation.if_repeated and "HTTP_IDEMPOTENCY_KEY" in environ:
        raise BadValue(f"the header Idempotency-Key cannot be honoured: {operation.if_repeated}")


def _read_parameters(
    operation: Operation, environ: dict[str, Any], in_path: dict[str, str]
) -> dict[str, Any]:
    try:
        environ["PATH_INFO"].encode("latin-1").decode()
        pairs = parse_qsl(environ["QUERY_STRING"], True, errors="strict")
        key = environ.get("HTTP_IDEMPOTENCY_KEY", "").encode("latin-1").decode()
    except UnicodeError:
        raise BadValue("the path, the query or the key is not valid UTF-8") from None
    given = read_object(map(IN_PATH.__getitem__, in_path), in_path)
    given |= read_query(operation.query, pairs)
    if "header" in given:
        given["headers"] = dict(map(parse_header, given.pop("header")))
    if "HTTP_IDEMPOTENCY_KEY" in environ and operation.needs == "publish":
        given["idempotency_key"] = key
    return given


def _read_json(operation: Operation, body: bytes) -> Any:
    try:
        value = json.loads(body.strip() or b"{}")
    except (ValueError, RecursionError) as error:
        raise BadValue(f"the body is not JSON: {error}") from None
    if isinstance(operation.body, Field):
        return operation.body.read(value, is_text=False)
    return read_object(operation.body, value)


def _text(text: str, status: int) -> Response:
    return Response(text + "\n", status, mimetype="text/plain")


def _json(value: object, status: int) -> Response:
    return Response(json.dumps(value) + "\n", status, content_type="application/json")


def _error(error: ApiError) -> Response:
    response = _json(error.body, error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    if error.status == 415:
        response.headers["Accept-Encoding"] = "identity"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _no_route(code: str, error: HTTPException) -> Response:
    response = _error(ApiError(code, "no call has that method and path: see /v1/openapi.json"))
    response.headers.extend(each for each in error.get_headers() if each[0] == "Allow")
    return response
