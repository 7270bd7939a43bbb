"""A message's headers. They travel in front of its payload, so a bundle need not know of them.

Such a message is a u16 size, that many bytes of headers, and the payload. Each header is its name
and then its value, and each of those is a u16 size and that many bytes of UTF-8.
"""

from collections.abc import Mapping

from router.wire.errors import BadValue, Malformed

MAX_HEADERS = 8_192  # bytes in all names and values


def pack_headers(headers: Mapping[str, str]) -> bytes:
    """What goes in front of the payload."""
    if not isinstance(headers, Mapping):
        raise TypeError(f"the headers must be a dict, not {type(headers).__name__}")
    texts = [_encode(text) for header in headers.items() for text in header]
    _check(texts)
    packed = b"".join(len(text).to_bytes(2) + text for text in texts)
    return len(packed).to_bytes(2) + packed


def split_headers(message: memoryview) -> tuple[memoryview, memoryview]:
    """A message's packed headers, without their size, and its payload."""
    end = 2 + int.from_bytes(message[:2])
    if end > len(message):
        raise Malformed("a message is too short for its headers")
    return message[2:end], message[end:]


def unpack_message(message: memoryview, has_headers: bool) -> tuple[bytes, bytes]:
    """As `split_headers`, with copies, for a message that may have none."""
    if not has_headers:
        return b"", bytes(message)
    headers, payload = split_headers(message)
    return bytes(headers), bytes(payload)


def read_headers(packed: bytes) -> dict[str, str]:
    """Read what `split_headers` gave. Raises BadValue if it breaks a rule."""
    texts, at = [], 0
    while at < len(packed):
        start, at = at + 2, at + 2 + int.from_bytes(packed[at : at + 2])
        texts.append(packed[start:at])
    if at > len(packed) or len(texts) % 2:
        raise Malformed("a message's headers do not add up to their size")
    _check(texts)
    try:
        return {texts[i].decode(): texts[i + 1].decode() for i in range(0, len(texts), 2)}
    except UnicodeError:
        raise BadValue("a header is not valid UTF-8") from None


def _encode(text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"a header's name and value must each be a str, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeError:
        raise BadValue("a header is not valid UTF-8") from None


def _check(texts: list[bytes]) -> None:
    if not all(texts[::2]):
        raise BadValue("a header's name is empty")
    if (size := sum(map(len, texts))) > MAX_HEADERS:
        raise BadValue(f"the headers are {size:,} bytes; the limit is {MAX_HEADERS:,}")


def parse_header(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise BadValue("write a header as NAME=VALUE")
    return name.strip(), value
