"""The address of one connection."""

import re
import struct
from typing import NamedTuple, Self

MAX_SLOT = 2**32 - 1
MAX_GENERATION = 2**64 - 1
ID_TEXT = re.compile(r"([0-9]+):([0-9]+)")

_PACKED = struct.Struct(">IQ")


class RouterId(NamedTuple):
    """A slot and its generation, written `SLOT:GENERATION`.

    The generation rises with each connection to the slot, so an old id never reaches a new holder.
    """

    slot: int
    generation: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the form that `str()` gives."""
        match = ID_TEXT.fullmatch(text.strip())
        if not match or int(match[1]) > MAX_SLOT or int(match[2]) > MAX_GENERATION:
            raise ValueError(f"{text!r} is not an id: SLOT:GENERATION, of at most 32 and 64 bits")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Read the twelve bytes of the wire form."""
        return cls(*_PACKED.unpack(packed))

    def pack(self) -> bytes:
        """Give the twelve bytes of the wire form."""
        return _PACKED.pack(*self)

    def __str__(self) -> str:
        return f"{self.slot}:{self.generation}"
