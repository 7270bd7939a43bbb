import itertools
import re
import tomllib
from unittest.mock import ANY

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router import NewJob
from router.api.endpoints import OPERATIONS
from router.core.accounts import Accounts, Forbidden, Grant
from router.core.audit import PERIOD, REFUSALS_LOGGED
from router.core.protocol import named_commands
from router.core.protocol.named_commands import NamedCommands
from router.core.queues import engine, schedules
from router.wire import frames
from router.wire.errors import Code
from router.wire.frames import Mode
from router.wire.names import hash_token
from router.wire.policy import pack_changes
from router.wire.vocabulary import Status
from tests.core.rig import Rig
from tests.support import raw

ANY_ACCEPTED = Status.ACCEPTED, ANY, ANY


def accounts(**tables):
    """Each one's token is its name."""
    with_tokens = {
        name: {"tokens": [hash_token(name.encode())]} | it for name, it in tables.items()
    }
    return Accounts.read(None, with_tokens)


TEAMS = {
    name: {"write": [f"{name}.>"], "read": [f"{name}.>"], "serve": [f"{name}.api"]} for name in "ab"
}


@pytest.fixture
def rig():
    rig = Rig()
    rig.broker.set_accounts(accounts(**TEAMS, root={"role": "admin"}))
    return rig


def log_in(rig, token, name=b"", id=None):
    peer = rig.base()
    peer.write(raw.hello(name, False, 2**20, id or 2**70 + len(rig.peers), token=token))
    peer.greeting = peer.answer()
    return peer


words = st.lists(st.sampled_from("ab*"), max_size=3)
patterns = st.one_of(words.filter(bool), words.map(lambda start: [*start, ">"])).map(".".join)
QUEUES = [".".join(each) for n in range(1, 6) for each in itertools.product("abc", repeat=n)]


def matched(pattern):
    expression = pattern.replace(".", r"\.").replace("*", "[^.]+").replace(">", ".+")
    return {queue for queue in QUEUES if re.fullmatch(expression, queue)}


@given(st.lists(patterns, max_size=5), patterns)
def test_a_pattern_is_within_a_grant_exactly_when_every_queue_that_it_matches_is(granted, pattern):
    grant, queues = Grant(map(str.encode, granted)), set().union(*map(matched, granted))
    assert grant.covers(pattern.encode()) == (matched(pattern) <= queues)
    assert {queue for queue in QUEUES if grant.has(queue.encode())} == queues


def test_patterns_can_cover_another_only_together():
    assert [Grant(each).covers(b"a.>") for each in ([b"a.*", b"a.*.>"], [b"a.*", b"a.*.*.>"])] == [
        True,
        False,
    ]


def test_every_frame_and_command_says_what_it_needs_and_one_that_does_not_is_forbidden(rig):
    broker = rig.broker
    run = broker._handlers[frames.COMMAND.type].handle
    assert isinstance(run.__self__, NamedCommands)
    calls = {endpoint.needs for endpoint in OPERATIONS} | run.__self__._commands.keys()
    assert broker.access.needs.keys() == broker._handlers.keys() | calls
    peer = log_in(rig, b"a")
    del broker.access.needs[frames.PING.type]
    assert peer.ask(frames.PING)[:2] == (Status.REFUSED, Code.FORBIDDEN)
    with pytest.raises(Forbidden):
        broker.access.check(peer.connection, "a new command", {})


def test_an_id_takes_messages_only_from_its_own_account_or_from_one_that_may_write_its_name(rig):
    rig.broker.set_accounts(accounts(**TEAMS, c={"write": "b.api"}))
    sender, own, other, named = (
        log_in(rig, *who) for who in ([b"a"], [b"a"], [b"b"], [b"b", b"b.api"])
    )
    sender.write(b"".join(raw.send(peer.id, b"x") for peer in (own, other, named, own)))
    assert sender.read() == raw.ACCEPTED + raw.UNAVAILABLE * 2 + raw.ACCEPTED
    assert (other.read(), named.read()) == (b"", b"")
    third = log_in(rig, b"c")
    statuses = [third.send(peer.address, b"x").status for peer in (other, named)]
    assert statuses == [Status.REFUSED, Status.ACCEPTED]


def test_a_statement_about_another_accounts_group_is_ignored_and_logged(rig):
    worker, other = log_in(rig, b"a"), log_in(rig, b"b")
    subscriber = worker.subscribe(b"a.q", b"a")
    worker.publish(b"a.q", b"x")
    (job,) = worker.jobs()
    other.ack(job), other.ack_with(job, b"r"), other.reject(job)
    other.write(frames.RECLAIM.pack(subscriber, job.number, 1, 1))
    assert (rig.row()["in_flight"], other.read(), other.closed) == (1, b"", False)
    assert (
        rig.log[-1]
        == 'forbidden account=b peer=peer command=settle_job needs="read for a.q" count=1'
    )


def test_a_client_id_takes_over_a_connection_only_within_its_account(rig):
    first = log_in(rig, b"a", id=7)
    assert log_in(rig, b"b", id=7).greeting[:2] == (Status.REFUSED, Code.FORBIDDEN)
    assert not first.closed
    assert (log_in(rig, b"a", id=7).greeting.status, first.closed) == (Status.ACCEPTED, True)


def test_each_account_is_given_its_own_dead_letters_and_a_stalled_one_holds_up_no_other(rig):
    peers = {name: log_in(rig, name.encode()) for name in ("a", "b", "root")}
    for name in "ab":
        peers[name].subscribe(f"{name}.q".encode(), name.encode(), 9)
        peers[name].publish(f"{name}.q".encode(), *(f"{name}{n}".encode() for n in range(3)))
        for job in peers[name].jobs():
            peers[name].reject(job)
    got = {}
    for name, window in (("a", 1), ("b", 2), ("root", 9)):
        peers[name].subscribe(b"_dead", b"_dead", window)
        got[name] = [letter.payload for letter in peers[name].letters()]
    assert got == {"a": [b"a0"], "b": [b"b0", b"b1"], "root": [b"a1", b"a2", b"b2"]}
    peers["a"].crash()
    assert ([letter.payload for letter in peers["root"].letters()], peers["b"].letters()) == (
        [b"a0"],
        [],
    )


def test_only_a_connection_whose_token_or_grant_has_gone_is_closed(rig):
    peers = [log_in(rig, token) for token in (b"a", b"b", b"root")]
    wider, narrower = TEAMS["a"] | {"write": [">"]}, TEAMS["b"] | {"read": ["b.*"]}
    rig.broker.set_accounts(accounts(a=wider, b=narrower, root={"role": "admin", "tokens": []}))
    rig.run()
    assert [peer.closed for peer in peers] == [False, True, True]
    assert peers[0].publish(b"b.q", b"x").status == Status.UNAVAILABLE
    assert peers[0].command("authenticate", token=b"b")[:2] == (Status.REFUSED, Code.BAD_TOKEN)


def test_a_flood_of_refusals_is_a_few_lines_and_hides_no_other_accounts(rig):
    flooder, other = log_in(rig, b"a"), log_in(rig, b"b")
    for _ in range(500):
        flooder.publish(b"b.q", b"")
        log_in(rig, b"wrong")
    other.publish(b"a.q", b"")
    assert (len(rig.log), "account=b" in rig.log[-1]) == (2 * REFUSALS_LOGGED + 1, True)
    rig.sleep(PERIOD + 0.1)
    assert rig.log[-2:] == [
        f"left out 480 more refusals of {who}" for who in ("the account a", "connections")
    ]


def take_slot(rig, peer, name, n):
    return log_in(rig, name).greeting


def take_group(rig, peer, name, n):
    return peer.try_subscribe(b"%s.%d" % (name, n), name)


def take_membership(rig, peer, name, n):
    return peer.try_subscribe(name + b".q", name)


def take_subscription(rig, peer, name, n):
    return peer.try_subscribe(name + b".q")


def take_tap(rig, peer, name, n):
    return peer.try_subscribe(name + b".q", mode=Mode.TAP)


def take_schedule(rig, peer, name, n):
    answer = peer.command(
        "schedule", queue=f"{name.decode()}.q", name=str(n), payload=b"", every=60
    )
    return answer or ANY_ACCEPTED


def take_wait(rig, peer, name, n):
    if not n:
        peer.declare(name + b".q", name)
        (peer.job_id,) = peer.publish_jobs(name + b".q", NewJob(b"x"))
    peer.start_command("job", id=peer.job_id, wait=60)
    return next(iter(peer.command_answers()), ANY_ACCEPTED)


SHARED = {
    "schedules": (take_schedule, 48),
    "waits for jobs": (take_wait, 48),
    "slots": (take_slot, 48),
    "groups": (take_group, 48),
    "subscribers": (take_membership, 64),
    "subscriptions outside groups": (take_subscription, 32),
    "taps": (take_tap, 16),
}


@pytest.mark.parametrize("things", SHARED)
def test_one_account_cannot_use_up_a_limit_that_all_share(things, monkeypatch):
    monkeypatch.setattr(engine, "MAX_GROUPS", 48)
    monkeypatch.setattr(schedules, "MAX_SCHEDULES", 48)
    monkeypatch.setattr(named_commands, "MAX_WAITS", 48)
    monkeypatch.setattr(engine, "MAX_MEMBERS", 64)
    rig, (take, limit) = Rig(slots=48), SHARED[things]
    rig.broker.set_accounts(accounts(**TEAMS, root={"role": "admin"}))
    greedy, taken = log_in(rig, b"a"), int(things == "slots")
    while (answer := take(rig, greedy, b"a", taken)) == ANY_ACCEPTED:
        taken += 1
    why = f"the account a holds {taken} of the {limit} {things}, and the rest are kept for other"
    assert (taken, answer) == (limit - limit // 16, (Status.REFUSED, Code.LIMIT, f"{why} accounts"))
    assert rig.status()["trouble"] == [f"A call was refused at a limit: {why} accounts"]

    other = log_in(rig, b"b")
    assert take(rig, other, b"b", 0) == ANY_ACCEPTED
    if limit > 16:
        admin = log_in(rig, b"root")
        assert things == "slots" or take(rig, admin, b"root", 0) == ANY_ACCEPTED
        assert admin.greeting == ANY_ACCEPTED
    rig.sleep(5.1)
    assert not [line for line in rig.status()["trouble"] if "at a limit" in line]


def test_what_an_account_gives_back_it_may_take_again(rig):
    first = log_in(rig, b"a")
    while take_tap(rig, first, b"a", 0) == ANY_ACCEPTED:
        pass
    first.crash()
    second = log_in(rig, b"a")
    answers = [take_tap(rig, second, b"a", n).status for n in range(16)]
    assert answers == [Status.ACCEPTED] * 15 + [Status.REFUSED]


def test_the_groups_of_an_account_still_count_after_a_restart(rig, monkeypatch):
    monkeypatch.setattr(engine, "MAX_GROUPS", 16)
    for attempt in range(2):
        rig.restart()
        rig.broker.set_accounts(accounts(**TEAMS))
        peer = log_in(rig, b"a")
        made = [take_group(rig, peer, b"a", attempt * 16 + n) == ANY_ACCEPTED for n in range(16)]
        assert sum(made) == (0 if attempt else 15)
    assert take_group(rig, peer, b"a", 0) == ANY_ACCEPTED  # to join one takes no more


def test_an_account_that_may_only_write_sees_no_job_in_a_schedule(rig):
    rig.broker.set_accounts(accounts(**TEAMS, c={"write": "a.>"}))
    owner, writer = log_in(rig, b"a"), log_in(rig, b"c")
    job = {"payload": b"secret", "headers": {"a": "b"}, "partition": "p", "priority": 3}
    owner.command("schedule", queue="a.q", name="n", every=60, **job)
    (whole,), (seen,) = owner.command("schedules"), writer.command("schedules")
    assert whole == whole | job
    assert seen == whole | dict.fromkeys(job) | {"headers": {}}


HASH = hash_token(b"x")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (f'[shop]\ntokens = ["{HASH}"]\nwirte = []', "'shop': the key 'wirte' is unknown"),
        (f'[shop]\ntokens = ["{HASH}"]\nread = ["a*"]', "'shop': the pattern 'a\\*' misplaces"),
        (f'[shop]\ntokens = ["{HASH}"]\nread = [1]', "'shop': read must be a list of strings"),
        (f'[shop]\ntokens = ["{HASH}"]\nrole = "root"', "'shop': its role must be"),
        (
            f'[a]\ntokens = ["{HASH}"]\n[b]\ntokens = ["{HASH.upper()}"]',
            "'b': it shares a token with a",
        ),
        (
            f'[shop]\ntokens = ["{hash_token(b"admin")}"]',
            "'shop': it shares a token with \\(token\\)",
        ),
        (f'[shop]\ntokens = ["{hash_token(b"")}"]', "'shop': a token is the hash of nothing"),
        ('[shop]\ntokens = ["hunter2"]', "'shop': a token is not a hash"),
        ("[shop]\nwrite = []", "'shop': it has no tokens"),
        ('tokens = ["hunter2"]', "'tokens': it is not a table"),
    ],
)
def test_a_bad_account_is_refused_by_its_name_and_no_token_is_quoted(text, why):
    with pytest.raises(ValueError, match=why) as error:
        Accounts.read("admin", tomllib.loads(text))
    assert "hunter2" not in str(error.value)


def test_a_group_goes_only_into_one_that_its_account_may_use(rig):
    peer = log_in(rig, b"a")
    answers = [
        peer.ask(frames.DECLARE_GROUP, b"a.x", b"a", pack_changes({"into": into}))
        for into in ("a.y", "b.y")
    ]
    assert [answer.status for answer in answers] == [Status.ACCEPTED, Status.REFUSED]
