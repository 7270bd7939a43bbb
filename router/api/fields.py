"""The values in requests and answers. From one definition, msgspec checks and documents each."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from router.units import parse_duration
from router.wire.errors import BadValue

Schema = dict[str, Any]

_WORDS = {
    "string": "a string",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "an array",
    "object": "an object",
}


class Field(NamedTuple):
    name: str
    type: Any
    help: str = ""
    parse: Callable[[str], Any] | None = None  # for a text, such as `10min`, or each of several
    is_required: bool = False

    def schema(self) -> Schema:
        return msgspec.json.schema(self.type) | {"description": self.help or self.name}

    def read(self, value: Any, is_text: bool) -> Any:
        """Raises BadValue, or a parser's own ValueError."""
        if self.parse and isinstance(value, list):
            value = [self.parse(each) if isinstance(each, str) else each for each in value]
        elif self.parse and isinstance(value, str):
            value = self.parse(value)
            if not isinstance(value, float):  # which has yet to be checked against its range
                return value
        elif is_text and self.type is bool:
            value = value.lower()
        try:
            value = msgspec.convert([value], _box(self.type), strict=not is_text).value
        except msgspec.ValidationError:
            raise BadValue(
                f"{self.name} is {value!r:.60}; it must be {_what(self.schema())}"
            ) from None
        if isinstance(value, str):
            value.encode()  # which a lone surrogate cannot be
        return value


def read_object(fields: Iterable[Field], given: Any, what: str = "field") -> dict[str, Any]:
    """Only those that are given. Null is passed on, unless the field is required."""
    by_name = {field.name: field for field in fields}
    if not isinstance(given, dict):
        raise BadValue("a JSON object is needed")
    if unknown := given.keys() - by_name.keys():
        known = f"the {what}s are {', '.join(by_name)}" if by_name else "this call has none"
        raise BadValue(f"the {what} {min(unknown)!r:.60} is unknown; {known}")
    for field in by_name.values():
        if field.is_required and given.get(field.name) is None:
            raise BadValue(f"the {what} {field.name} is missing")
    try:
        return {
            name: None if value is None else by_name[name].read(value, what == "parameter")
            for name, value in given.items()
        }
    except ValueError as error:
        raise BadValue(str(error)) from None


def read_query(fields: Iterable[Field], pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, text in pairs:
        if name == "header":
            given.setdefault(name, []).append(text)
        elif name in given:
            raise BadValue(f"the parameter {name!r:.60} is given twice")
        else:
            given[name] = text
    return read_object(fields, given, "parameter")


def object_of(*fields: Field, nullable: bool = False) -> Schema:
    def schema(field: Field) -> Schema:
        is_nullable = nullable and not field.is_required
        return (field._replace(type=field.type | None) if is_nullable else field).schema()

    return {
        "type": "object",
        "properties": {each.name: schema(each) for each in fields},
        "required": [each.name for each in fields if each.is_required],
        "additionalProperties": False,
    }


def shaped(schema: Schema) -> Any:
    """A type that is only documented."""
    return Annotated[Any, Meta(extra_json_schema=schema)]


def count(low: int, high: int) -> Any:
    size = {"format": "int32" if high < 2**31 else "int64"}
    return Annotated[int, Meta(ge=low, le=high, extra_json_schema=size)]


def number(low: float | None = None, high: float | None = None) -> Any:
    return Annotated[float, Meta(ge=low, le=high, extra_json_schema={"format": "double"})]


def seconds(name: str, low: float, high: float, help: str) -> Field:
    """A time as people write it is taken too, but generated clients need one type."""
    return Field(name, number(low, high), help, read_seconds)


def read_seconds(text: str) -> float:
    with suppress(ValueError):  # programs write a number as 1e-05 too
        if math.isfinite(value := float(text)):
            return value
    return parse_duration(text)


@cache
def _box(type: Any) -> Any:
    """msgspec works out how to check a type only once, if it is a Struct's."""
    return msgspec.defstruct("Box", [("value", type)], array_like=True)


def _what(schema: Schema) -> str:
    if "anyOf" in schema:
        return ", or ".join(map(_what, schema["anyOf"]))
    words = "base64" if "contentEncoding" in schema else _WORDS[schema["type"]]
    if "maximum" in schema:
        return f"{words} from {schema['minimum']:,} to {schema['maximum']:,}"
    if items := schema.get("items") or schema.get("additionalProperties"):
        most = f" of up to {schema['maxItems']:,} values" if "maxItems" in schema else ""
        return f"{words}{most}, each {_what(items)}"
    return words
