"""The OpenAPI document, made from the table of endpoints."""

import inspect
import re
from collections import defaultdict
from importlib.metadata import version
from typing import Any

from router.api import publishing, requests, shapes
from router.api.call import STATUSES
from router.api.endpoints import BYTES, IN_PATH, OPERATIONS, Operation
from router.api.fields import Field, Schema, object_of

_IDEMPOTENCY_KEY = Field("Idempotency-Key", str, "Another way to give the key.")
_ONLY_FROM: dict[int, object] = {422: publishing.publish_batch, 424: requests.request}


def document() -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = defaultdict(dict)
    for operation in OPERATIONS:
        paths[operation.path][operation.method.lower()] = _describe(operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Slot Router", "version": version("slot-router")},
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {"Error": shapes.ERROR},
        },
    }


def _describe(operation: Operation) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(operation.handle) or "").partition("\n\n")
    places = [(IN_PATH[name], "path") for name in re.findall("{(.*?)}", operation.path)]
    places += [(field, "query") for field in operation.query]
    places += [(_IDEMPOTENCY_KEY, "header")] * (operation.handle is publishing.publish)
    answer = {"description": "It was done.", **_content(operation.answer)}
    error = _content({"$ref": "#/components/schemas/Error"})
    errors = {
        str(status): {
            "description": ", ".join(c for c in STATUSES if STATUSES[c] == status),
            **error,
        }
        for status in sorted(set(STATUSES.values()))
        if _ONLY_FROM.get(status, operation.handle) is operation.handle
    }
    return {
        "operationId": operation.handle.__name__,
        "summary": summary,
        "description": description,
        "parameters": [_parameter(field, place) for field, place in places],
        **({"requestBody": _content(_body(operation.body))} if operation.body else {}),
        "responses": {str(operation.status): answer, **errors},
    }


def _parameter(field: Field, place: str) -> dict[str, Any]:
    """If it takes text as well as a number, then in a query it is text."""
    schema = {"type": "string"} if "anyOf" in field.schema() else field.schema()
    facts = {"name": field.name, "in": place, "description": field.help}
    return facts | {"required": field.is_required, "schema": schema}


def _body(body: Any) -> Schema:
    if isinstance(body, Field):
        return body.schema()
    return BYTES if body is BYTES else object_of(*body, nullable=True)


def _content(schema: Schema | None) -> dict[str, Any]:
    type = "application/octet-stream" if schema is BYTES else "application/json"
    return {"content": {type: {"schema": schema}}} if schema else {}
