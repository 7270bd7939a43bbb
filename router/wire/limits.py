"""The limits that both ends of a connection know."""

from router.wire.errors import BadValue, OutOfRange

MAX_PAYLOAD = 65_523  # in one frame, headers included. A larger message travels in parts
DEFAULT_LARGE_PAYLOAD = 4 * 2**20
MAX_LARGE_PAYLOAD = 64 * 2**20
MAX_OVERHEAD = 68_000  # what a large frame may have beside its payload: its fields and headers
MAX_TEXT = 255  # bytes in a name, a pattern, a key, a token or a reason

MIN_SEND_BODY = 13
MAX_BODY = 65_536  # before Hello, and of a Send at any time
MAX_CLIENT_BODY = 65_792  # after Hello: room for a queue name beside the largest payload
MAX_SERVER_BODY = 67_000  # room for all that a dead letter carries

MAX_BUNDLE = 1_024  # messages in one frame
MAX_BUNDLE_BYTES = MAX_PAYLOAD + 2  # their payloads and two bytes of length for each

MAX_NUMBER = 2**62  # of a job, and of a serial
MAX_WINDOW = 4_096
MAX_WINDOW_BYTES = 16 * 2**20
MAX_PEEK = 1_000
MAX_RESULT = 60 * 1024  # of a job; and the payload of a schedule
MAX_TRACEBACK = 8 * 1024
MAX_WAIT = 60  # seconds for which one question may wait for a job
MAX_CALLS = 256  # requests that one connection may await replies to
MAX_WAITS = 256  # refused bundles that one connection may await room for
MAX_JOB_WAITS = 4_096  # on one connection

MIN_RETRY_TIMEOUT = 0.01
MAX_SECONDS = 86_400  # of a retry timeout, or of a retry's delay
MAX_DELAY = 366 * 86_400  # of a publish
MAX_PRIORITY = 9
MAX_RETRIES = 1_000_000


def check_range(what: str, value: float, low: float, high: float, unit: str = "") -> None:
    """Raise OutOfRange, giving the value and the limit, unless `low <= value <= high`."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not low <= value <= high:
        raise OutOfRange(what, f"is {value:,}{unit}; it must be {low:,} to {high:,}{unit}")


def check_count(what: str, value: int, low: int, high: int) -> None:
    """As `check_range`, for whole numbers."""
    if type(value) is int and low <= value <= high:
        return
    if isinstance(value, float):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    check_range(what, value, low, high)


def check_retry_timeout(what: str, seconds: float) -> None:
    check_range(what, seconds, MIN_RETRY_TIMEOUT, MAX_SECONDS, " s")


def check_payload(size: int, limit: int) -> None:
    if size > limit:
        raise BadValue(f"the payload is {size:,} bytes; the limit is {limit:,}")
