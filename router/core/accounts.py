"""Who has which token, and what each account may do."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

from router.core.queues.routes import PatternIndex
from router.wire.errors import BadValue, Code, Refusal
from router.wire.names import check_pattern, check_token, hash_token

GRANTS = "write", "read", "groups", "serve"
ROLES = "monitor", "admin"
KNOWN_GROUPS = 1_024  # for which an account remembers the answer

_NAME = re.compile(r"\w[\w.-]{0,63}")
_HASH = re.compile("sha256:[0-9a-f]{64}")
_ANY_WORD = b" "  # which no grant can name, so that only a wildcard matches it


class Forbidden(Refusal):
    def __init__(self, account: "Account", needed: str) -> None:
        super().__init__(Code.FORBIDDEN, f"the account {account.name} lacks {needed}")
        self.needed = needed


class Grant:
    """Some patterns, taken together."""

    def __init__(self, patterns: Iterable[bytes]) -> None:
        self.patterns, self._index = set(patterns), PatternIndex[bytes]()
        for pattern in self.patterns:
            self._index.add(pattern, pattern)
        self._most_words = max((each.count(b".") + 1 for each in self.patterns), default=0)
        self._match = lru_cache(64)(self._index.match)

    def has(self, name: bytes) -> bool:
        return bool(self._match(name))

    def covers(self, pattern: bytes) -> bool:
        """Whether it has every queue that `pattern` matches.

        It is enough to try a word that it does not name for each `*`, and for a final `>` each
        number of such words, up to one more than its longest pattern has.
        """
        words = [_ANY_WORD if word == b"*" else word for word in pattern.split(b".")]
        if words[-1] != b">":
            return self.has(b".".join(words))
        counts = range(1, max(1, self._most_words - len(words) + 2) + 1)
        return all(self.has(b".".join(words[:-1] + [_ANY_WORD] * count)) for count in counts)


class Account:
    def __init__(self, name: str, role: str | None = None, **patterns: Iterable[bytes]) -> None:
        self.name, self.is_admin, self.is_monitor = name, role == "admin", role in ROLES
        everything = dict.fromkeys(GRANTS, (b">",) * self.is_admin)
        given = everything | {"groups": [name.encode()]} | patterns
        self._grants = [Grant((everything if self.is_admin else given)[each]) for each in GRANTS]
        self.write, self.read, self.groups, self.serve = self._grants
        self._known: dict[tuple[bytes, bytes], bool] = {}

    def may_write(self, queue: bytes) -> bool:
        return self.write.has(queue)

    def may_use(self, pattern: bytes, group: bytes) -> bool:
        """With no `group` it is a plain subscription, whose dead letters are only an admin's."""
        if (answer := self._known.get((pattern, group))) is None:
            if len(self._known) >= KNOWN_GROUPS:
                self._known.clear()
            is_granted = bool(group) and self.groups.has(group) and self.read.covers(pattern)
            answer = self._known[pattern, group] = self.is_admin or is_granted
        return answer

    def includes(self, other: "Account") -> bool:
        """Whether it may do all that `other` may."""
        pairs = zip(self._grants, other._grants, strict=True)
        has_role = self.is_admin >= other.is_admin and self.is_monitor >= other.is_monitor
        return has_role and all(ours.covers(each) for ours, its in pairs for each in its.patterns)


NOBODY = Account("", groups=())  # a connection that has yet to give its token
ANYONE = Account("", "admin")  # on a server that asks for no token


class Accounts(NamedTuple):
    by_hash: dict[str, Account]
    need_token: bool

    @classmethod
    def read(cls, token: str | None, tables: Mapping[str, Any] | None = None) -> Self:
        """`tables` are those of the accounts file. Raises ValueError, which quotes no token."""
        by_hash = {hash_token(check_token(token)): Account("(token)", "admin")} if token else {}
        for name, table in (tables or {}).items():
            try:
                hashes, account = _read_account(name, table)
                for each in hashes:
                    if by_hash.setdefault(each, account) is not account:
                        raise BadValue(f"it shares a token with {by_hash[each].name}")
            except BadValue as error:
                raise ValueError(f"the account {name!r:.70}: {error}") from None
        return cls(by_hash, bool(token) or tables is not None)

    def find(self, token_hash: str) -> Account | None:
        return self.by_hash.get(token_hash) if self.need_token else ANYONE

    def still_allow(self, account: Account, token_hash: str) -> Account | None:
        """The account as it is now, unless that token or one of its grants has gone."""
        new = self.find(token_hash)
        return new if new and new.name == account.name and new.includes(account) else None


def _read_account(name: str, table: Any) -> tuple[list[str], Account]:
    if not isinstance(table, dict):
        raise BadValue("it is not a table; begin each account with a line such as [shop]")
    if not _NAME.fullmatch(name) or name.startswith("_") or ".." in f"{name}.":
        raise BadValue("a name is up to 64 letters, digits, dashes and dots")
    values = {key.lower(): value for key, value in table.items()}
    if len(values) < len(table):
        raise BadValue("it has the same key twice")
    if unknown := values.keys() - {"tokens", "role", *GRANTS}:
        keys = ", ".join(("tokens", "role", *GRANTS))
        raise BadValue(f"the key {min(unknown)!r:.40} is unknown; the keys are {keys}")
    role = values.pop("role", None)
    if role is not None and (role := str(role).strip().lower()) not in ROLES:
        raise BadValue(f"its role must be {' or '.join(ROLES)}")
    lists = {key: _read_texts(key, value) for key, value in values.items()}
    if "tokens" not in lists:
        raise BadValue("it has no tokens; `routerctl new-token` makes one")
    hashes = [each.lower() for each in lists.pop("tokens")]
    if not all(map(_HASH.fullmatch, hashes)):
        raise BadValue(
            "a token is not a hash: give sha256: and 64 digits, from routerctl new-token"
        )
    if hash_token(b"") in hashes:
        raise BadValue("a token is the hash of nothing, which would let anyone in")
    patterns = {key: list(map(check_pattern, texts)) for key, texts in lists.items()}
    return hashes, Account(name, role, **patterns)


def _read_texts(key: str, value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list) and all(isinstance(each, str) for each in texts)):
        raise BadValue(f"{key} must be a list of strings")
    return [each.strip() for each in texts]
