"""A task's arguments and its result as JSON, by its function's annotations."""

import inspect
import math
from collections.abc import Callable, Mapping, Set
from datetime import datetime
from functools import cached_property
from typing import Any, get_type_hints

import msgspec
from msgspec import UNSET, json, structs

_COLLECTIONS = list, tuple, set, frozenset


class Codec:
    """The annotations are read at its first use, since they may name what is defined later."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self._signature = name, function, inspect.signature(function)
        parameters = self._signature.parameters.values()
        for each in parameters:
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise TypeError(f"{name}: a task's arguments go by name, so it cannot take {each}")
        self._positional = [it.name for it in parameters if it.kind == it.POSITIONAL_OR_KEYWORD]
        self.required = [it.name for it in parameters if it.default is it.empty]

    def check(self) -> None:
        """Raises TypeError if an annotation cannot be used."""
        _ = self._arguments, self._result

    def pack(self, positional: tuple[Any, ...], named: Mapping[str, Any]) -> bytes:
        """Raises TypeError for a call that a worker could not make as it was meant."""
        arguments = dict(zip(self._positional, positional, strict=False), **named)
        decoder = self._arguments
        try:
            if len(arguments) != len(positional) + len(named):
                self._signature.bind(*positional, **named)
            arrived = decoder.decode(payload := _encode(arguments))
            for name, value in arguments.items():
                # Plain JSON may become whatever its annotation makes of it.
                if not (_survives(value, getattr(arrived, name)) or _is_json(value)):
                    raise TypeError(f"`{name}` would not arrive as it is; look at its annotation")
        except (TypeError, ValueError, msgspec.MsgspecError) as error:
            raise TypeError(f"cannot enqueue {self._name}: {error}") from None
        return payload

    def unpack(self, payload: bytes) -> dict[str, Any]:
        """Raises ValueError."""
        try:
            given = structs.asdict(self._arguments.decode(payload))
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise ValueError(f"the payload does not fit {self._name}: {error}") from None
        return {name: value for name, value in given.items() if value is not UNSET}

    def pack_result(self, value: object) -> bytes | None:
        return None if value is None else _encode(value)

    def unpack_result(self, packed: bytes | None) -> Any:
        try:
            return self._result.decode(packed or b"null")
        except msgspec.MsgspecError as error:
            raise TypeError(
                f"the result does not fit the annotation of {self._name}: {error}"
            ) from None

    @cached_property
    def _hints(self) -> dict[str, Any]:
        try:
            return get_type_hints(self._function, include_extras=True)
        except NameError as error:
            raise TypeError(
                f"{self._name}: an annotation is needed as it runs, but {error}"
            ) from None

    @cached_property
    def _arguments(self) -> json.Decoder[Any]:
        fields: list[Any] = [
            (name, self._hints.get(name, Any), *([] if name in self.required else [UNSET]))
            for name in self._signature.parameters
        ]
        struct = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        return self._decoder(struct)

    @cached_property
    def _result(self) -> json.Decoder[Any]:
        return self._decoder(self._hints.get("return", Any))

    def _decoder(self, type: Any) -> json.Decoder[Any]:
        try:
            return json.Decoder(type, dec_hook=_read_model)
        except TypeError as error:
            raise TypeError(
                f"{self._name} has an annotation that JSON cannot carry: {error}"
            ) from None


def _write_model(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(
            f"a {type(value).__name__} cannot be sent as JSON; send its id or its fields"
        )
    return value.model_dump(mode="json", by_alias=True, round_trip=True)


def _read_model(type: Any, value: Any) -> Any:
    if not hasattr(type, "model_validate_json"):
        raise TypeError(f"a {type.__name__} cannot be read from JSON")
    return type.model_validate_json(_encode(value))


def _survives(sent: Any, arrived: Any) -> bool:
    """A secret that has been masked does not, but a tuple that has become a list does."""
    if sent == arrived:
        return True
    if isinstance(sent, Mapping) and isinstance(arrived, Mapping):
        return sent.keys() == arrived.keys() and all(_survives(sent[k], arrived[k]) for k in sent)
    if isinstance(sent, _COLLECTIONS) and isinstance(arrived, _COLLECTIONS):
        if isinstance(arrived, Set):
            return set(sent) == arrived
        return len(sent) == len(arrived) and all(map(_survives, sent, arrived))
    if isinstance(sent, datetime) and isinstance(arrived, datetime):  # an hour may come twice
        return sent.timestamp() == arrived.timestamp()
    names = getattr(arrived, "__dict__", None) or getattr(arrived, "__slots__", ())
    is_alike = bool(names) and isinstance(sent, type(arrived))
    return is_alike and all(_survives(getattr(sent, it), getattr(arrived, it)) for it in names)


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in (str, int, bool, type(None))


_encode = json.Encoder(enc_hook=_write_model).encode
