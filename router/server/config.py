"""Everything about a server that is fixed at its start."""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from router.core.accounts import Accounts
from router.core.settings import MAX_GROUPS, Settings
from router.net.certificates import File
from router.net.tcp import Endpoint
from router.wire.limits import MAX_SECONDS, check_count, check_range


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Settings):
    """A server's settings, with times in seconds and sizes in bytes. It reads no environment.

    Attributes:
        slots: How many clients can be connected at once.
        queue_memory: The part of the region for plain and lossy backlogs; 0 turns queues off.
        store: A folder for the groups, a `postgresql://` URL, or `"temporary"`. By default it is a
            folder in the user's state directory that is named after the port, or on a random port
            a temporary store.
        store_size: The most that the groups' messages and dead letters may take.
        max_payload: The largest payload that a client may send.
        max_queued: How many direct messages may wait for one client; by default, all that fit.
        first_generation: By default the start time in nanoseconds, so that ids never repeat.
        groups: Groups that exist from the start, each as `"PATTERN=NAME"`.
        subscriber_window_size: The window of a subscriber that is in no group and asks for none.
        subscriber_retry_timeout: How long a message may stay unsettled before it is sent again:
            by default 30 minutes in a group, and else 10 seconds.
        max_subscriber_retries: How often it is sent again before it becomes a dead letter.
        token: The secret that clients and readers of the status page must give.
        accounts: A TOML file of accounts, which is read again when it changes.
        tls_cert, tls_key: PEM files, which turn TLS on for every port.
        tls_client_ca: A PEM file. Clients must then show a certificate that it has signed.
            All three are read again when they change.
        allow_anonymous: Allow listening beyond loopback without a token.
        admin: Where to serve the status page, as `"host:port"`; by default, nowhere.
        metric_groups: How many groups may have series of their own in the metrics.
        http: Where to serve the HTTP API; by default, nowhere.
        drain_timeout: How long a shutdown goes on delivering.
        once: Serve one connection to its end, then stop.
    """

    store: str | os.PathLike[str] | None = field(default=None, repr=False)  # may hold a password
    accounts: str | os.PathLike[str] | None = None
    tls_cert: str | os.PathLike[str] | None = None
    tls_key: str | os.PathLike[str] | None = None
    tls_client_ca: str | os.PathLike[str] | None = None
    allow_anonymous: bool = False
    admin: str | None = None
    metric_groups: int = 1_000
    http: str | None = None
    drain_timeout: float = 5.0
    once: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("drain_timeout", self.drain_timeout, 0, MAX_SECONDS, " s")
        check_count("metric_groups", self.metric_groups, 0, MAX_GROUPS)
        for address in (self.admin, self.http):
            if address is not None:
                Endpoint.parse(address)

    @property
    def http_memory(self) -> int:
        """The bytes for the bodies of all requests and answers."""
        return max(32 * 2**20, 2 * self.max_payload)


def load_accounts(token: str | None, path: File) -> Accounts:
    """Raises ValueError."""
    try:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        if not tables:  # as it is for a moment while it is being saved
            raise ValueError("it has no account")
        return Accounts.read(token, tables)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
