"""Finding the patterns that match a queue's name."""

from typing import Generic, NamedTuple, TypeVar

from router.core.trim import trim

T = TypeVar("T")


class _Shape(NamedTuple):
    """A pattern without its words: `a.*.b.>` and `x.*.y.>` have the same shape."""

    length: int  # in words
    open_ended: bool
    literals: tuple[int, ...]  # the positions that are not wildcards


class PatternIndex(Generic[T]):
    """A dictionary per shape, keyed by the literal words.

    A look-up costs one probe for each shape in use, however many patterns share it. Nothing is
    kept per queue name, so names are free.
    """

    def __init__(self) -> None:
        self.shapes: dict[_Shape, dict[bytes, dict[T, None]]] = {}

    def add(self, pattern: bytes, item: T) -> None:
        shape, key = _split(pattern)
        self.shapes.setdefault(shape, {}).setdefault(key, {})[item] = None

    def remove(self, pattern: bytes, item: T) -> None:
        shape, key = _split(pattern)
        by_key = self.shapes[shape]
        del by_key[key][item]
        trim(by_key[key])
        if not by_key[key]:
            del by_key[key]
            trim(by_key)
        if not by_key:
            del self.shapes[shape]

    def match(self, queue: bytes) -> list[T]:
        words = queue.split(b".")
        found: list[T] = []
        for (length, open_ended, literals), by_key in self.shapes.items():
            if length == len(words) or (open_ended and length < len(words)):
                found += by_key.get(b".".join([words[i] for i in literals]), ())
        return found


def _split(pattern: bytes) -> tuple[_Shape, bytes]:
    words = pattern.split(b".")
    literals = tuple(i for i, word in enumerate(words) if word not in (b"*", b">"))
    return _Shape(len(words), words[-1] == b">", literals), b".".join([words[i] for i in literals])
