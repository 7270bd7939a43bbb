"""The values in requests and answers. Each definition both checks a request and documents it."""

import base64
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from router.units import parse_duration
from router.wire.errors import BadValue
from router.wire.limits import MAX_TEXT, check_count, check_range

Schema = dict[str, Any]

DOUBLE: Schema = {"type": "number", "format": "double"}


class Kind(NamedTuple):
    schema: Schema
    read: Callable[[str, Any], Any]  # is given the field's name, and its value as JSON has it
    from_text: Callable[[str], Any] = str  # for a query

    def or_null(self) -> "Kind":
        def read(name: str, value: Any) -> Any:
            return None if value is None else self.read(name, value)

        if "anyOf" in (schema := self.schema):
            return Kind({"anyOf": [*schema["anyOf"], {"type": "null"}]}, read)
        return Kind(schema | {"type": [schema["type"], "null"]}, read)


class Field(NamedTuple):
    name: str
    kind: Kind
    help: str
    is_required: bool = False

    @property
    def is_repeated(self) -> bool:
        return bool(self.kind.schema.get("type") == "array")


def read_object(fields: Iterable[Field], given: Any, what: str = "field") -> dict[str, Any]:
    """Only those that are given."""
    by_name = {field.name: field for field in fields}
    if not isinstance(given, dict):
        raise BadValue("a JSON object is needed")
    if unknown := given.keys() - by_name.keys():
        known = f"the {what}s are {', '.join(by_name)}" if by_name else "this call has none"
        raise BadValue(f"the {what} {min(unknown)!r:.60} is unknown; {known}")
    if missing := [
        name for name, field in by_name.items() if field.is_required and name not in given
    ]:
        raise BadValue(f"the {what} {missing[0]} is missing")
    try:
        return {name: by_name[name].kind.read(name, value) for name, value in given.items()}
    except (TypeError, ValueError) as error:
        raise BadValue(str(error)) from None


def read_query(fields: Iterable[Field], pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    by_name, given = {field.name: field for field in fields}, dict[str, Any]()
    for name, text in pairs:
        field = by_name.get(name)
        if field and field.is_repeated:
            given.setdefault(name, []).append(text)
        elif name in given:
            raise BadValue(f"the parameter {name!r:.60} is given twice")
        else:
            given[name] = field.kind.from_text(text) if field else text
    return read_object(by_name.values(), given, "parameter")


def object_of(fields: Iterable[Field]) -> Kind:
    fields = tuple(fields)
    schema = {
        "type": "object",
        "properties": {each.name: each.kind.schema | {"description": each.help} for each in fields},
        "required": [each.name for each in fields if each.is_required],
        "additionalProperties": False,
    }
    return Kind(schema, lambda _, value: read_object(fields, value))


def with_defaults(fields: Iterable[Field]) -> Kind:
    """An object in which null is the same as leaving a field out."""
    kind = object_of(it if it.is_required else it._replace(kind=it.kind.or_null()) for it in fields)

    def read(name: str, value: Any) -> dict[str, Any]:
        return {key: each for key, each in kind.read(name, value).items() if each is not None}

    return kind._replace(read=read)


def list_of(kind: Kind, most: int) -> Kind:
    def read(name: str, values: Any) -> list[Any]:
        check_count(f"the length of {name}", len(_typed(name, values, list, "an array")), 0, most)
        return [kind.read(name, value) for value in values]

    return Kind({"type": "array", "items": kind.schema, "maxItems": most}, read)


def count(low: int, high: int) -> Kind:
    def read(name: str, value: Any) -> Any:
        check_count(name, value, low, high)
        return value

    size = "int32" if high < 2**31 else "int64"
    return Kind(
        {"type": "integer", "format": size, "minimum": low, "maximum": high}, read, _as_json
    )


def seconds(low: float, high: float) -> Kind:
    """A number. A time as people write it is taken too, but generated clients need one type."""

    def read(name: str, value: Any) -> float:
        value = parse_duration(value) if isinstance(value, str) else value
        check_range(name, value, low, high, " s")
        return float(value)

    return Kind(DOUBLE | {"minimum": low, "maximum": high}, read, _as_number)


def name(check: Callable[[str], Any]) -> Kind:
    schema = {"type": "string", "minLength": 1, "maxLength": MAX_TEXT}
    return Kind(schema, lambda name, value: check(_text(name, value)))


def _typed(name: str, value: Any, type: type, what: str) -> Any:
    if not isinstance(value, type):
        raise BadValue(f"{name} must be {what}")
    return value


def _text(name: str, value: Any) -> str:
    _typed(name, value, str, "a string").encode()  # which a lone surrogate cannot be
    return str(value)


def _as_json(text: str) -> Any:
    try:
        return json.loads(text[:30].lower())
    except ValueError:
        return text


def _as_number(text: str) -> float | str:
    """Programs write a number as 1e-05 too."""
    try:
        return float(text)
    except ValueError:
        return text


def _read_headers(name: str, value: Any) -> Mapping[str, str]:
    pairs = _typed(name, value, dict, "an object").items()
    return {_text(name, key): _text("a header's value", text) for key, text in pairs}


def _read_flag(name: str, value: Any) -> bool:
    return bool(_typed(name, bool(value) if value in (0, 1) else value, bool, "true or false"))


TEXT = Kind({"type": "string"}, _text)
FLAG = Kind({"type": "boolean"}, _read_flag, _as_json)
HEADERS = Kind({"type": "object", "additionalProperties": {"type": "string"}}, _read_headers)
BASE64 = Kind(
    {"type": "string", "contentEncoding": "base64"},
    lambda name, value: base64.b64decode(_text(name, value), validate=True),
)
NUMBER = Kind(DOUBLE, seconds(-math.inf, math.inf).read)
TOTAL = count(0, 2**63 - 1)
