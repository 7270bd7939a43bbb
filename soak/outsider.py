"""The simulation's accounts, and a client of another team that tries what it may not."""

from router.core.accounts import Accounts
from router.wire.names import hash_token
from soak.actors import Client


def accounts(spare_token):
    """The spare token changes at each reload, which must disturb nobody."""
    tokens = [hash_token(token.encode()) for token in ("team", spare_token)]
    team = {"tokens": tokens} | dict.fromkeys(("write", "read", "groups", "serve"), ">")
    other = {"tokens": [hash_token(b"other")], "write": "own.>", "read": "own.>"}
    return Accounts.read("operator", {"team": team, "other": other})


class Outsider(Client):
    def __init__(self, world):
        super().__init__(world, "", False, token="other")

    def trespass(self, _):
        def procedure():
            assert (yield from attempt()) is False, "an account did what it may not"

        id = self.world.rng.choice(self.world.model.known_ids or ["0" * 32])
        attempt = self.world.rng.choice(
            (
                lambda: self.calls.publish("a.x", b"none", timeout=1),
                lambda: self.calls.send("ann", b"none", timeout=1),
                lambda: self.calls.cancel(id),
                lambda: self.calls.unschedule("s.s", "it"),
                lambda: self.calls.purge(">", "all"),
                lambda: self.calls.declare_group("own.q", "other", into=">"),
            )
        )
        if len(self.procedures) < 3:
            self.perform(procedure())
