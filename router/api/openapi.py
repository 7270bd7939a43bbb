"""The OpenAPI document, made from the table of endpoints."""

import inspect
import re
from collections import defaultdict
from importlib.metadata import version
from typing import Any

from router.api import publishing, requests, shapes
from router.api.call import STATUSES
from router.api.endpoints import BYTES, ENDPOINTS, IN_PATH, Endpoint
from router.api.fields import TEXT, Field, Kind

_IDEMPOTENCY_KEY = Field("Idempotency-Key", TEXT, "Another way to give the key.")
_ONLY_FROM: dict[int, object] = {422: publishing.publish_batch, 424: requests.request}


def document() -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = defaultdict(dict)
    for endpoint in ENDPOINTS:
        paths[endpoint.path][endpoint.method.lower()] = _operation(endpoint)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Slot Router", "version": version("slot-router")},
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {"Error": shapes.ERROR.schema},
        },
    }


def _operation(endpoint: Endpoint) -> dict[str, Any]:
    summary, _, description = (inspect.getdoc(endpoint.handle) or "").partition("\n\n")
    places = [(IN_PATH[name], "path") for name in re.findall("{(.*?)}", endpoint.path)]
    places += [(field, "query") for field in endpoint.query]
    places += [(_IDEMPOTENCY_KEY, "header")] * (endpoint.handle is publishing.publish)
    answer = {"description": "It was done."} | (
        _content(endpoint.answer) if endpoint.answer else {}
    )
    error = _content(TEXT._replace(schema={"$ref": "#/components/schemas/Error"}))
    errors = {
        str(status): {
            "description": ", ".join(c for c in STATUSES if STATUSES[c] == status),
            **error,
        }
        for status in sorted(set(STATUSES.values()))
        if _ONLY_FROM.get(status, endpoint.handle) is endpoint.handle
    }
    return {
        "operationId": endpoint.handle.__name__,
        "summary": summary,
        "description": description,
        "parameters": [
            {
                "name": name,
                "in": place,
                "description": help,
                "required": is_required,
                "schema": kind.schema,
            }
            for (name, kind, help, is_required), place in places
        ],
        **({"requestBody": _content(endpoint.body)} if endpoint.body else {}),
        "responses": {str(endpoint.status): answer, **errors},
    }


def _content(kind: Kind) -> dict[str, Any]:
    type = "application/octet-stream" if kind is BYTES else "application/json"
    return {"content": {type: {"schema": kind.schema}}}
