"""What people type: addresses, sizes, times and names."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.core.queues.routes import PatternIndex
from router.net.tcp import Endpoint
from router.units import parse_duration, parse_size
from router.wire.bundles import ranges
from router.wire.ids import RouterId
from router.wire.names import check_name, check_pattern, check_queue, check_token


def test_addresses():
    for text in ("9003", ":9003", 9003, " 127.0.0.1:9003\n", "TCP://127.0.0.1:9003/"):
        assert Endpoint.parse(text) == ("127.0.0.1", 9003)
    assert Endpoint.parse("tcp://host:9003") == ("host", 9003)
    assert str(Endpoint.parse("[::1]:9003")) == "[::1]:9003"
    for text in ("", "host", "host:", ":65536", "::1:9003", "http://host:80", "a..b:1"):
        with pytest.raises(ValueError, match="is not an address"):
            Endpoint.parse(text)


def test_sizes_and_times():
    assert {parse_size(text) for text in ("64m", "64MiB", " 64 mib ", "65536K", "67108864")} == {
        2**26
    }
    assert (parse_size("64MB"), parse_size("1.5k")) == (64_000_000, 1_536)
    assert [parse_duration(text) for text in ("10", "500ms", ".5 S", "2min")] == [10, 0.5, 0.5, 120]
    for parse in (parse_size, parse_duration):
        for text in ("", "-1", "nan", "1,5", "5 parsecs"):
            with pytest.raises(ValueError, match="such as"):
                parse(text)


@pytest.mark.parametrize("check", [check_name, check_queue, check_pattern, check_token])
def test_a_text_may_have_255_bytes(check):
    assert len(check("é" * 127 + "x")) == 255
    with pytest.raises(ValueError, match="256 bytes"):
        check("é" * 128)


@given(st.integers(0, 2**32 - 1), st.integers(0, 2**64 - 1))
def test_an_id_survives_both_its_forms(slot, generation):
    id = RouterId(slot, generation)
    assert RouterId.parse(str(id)) == RouterId.unpack(id.pack()) == id


@given(st.lists(st.integers(0, 30)))
def test_ranges_cover_their_numbers_and_never_touch(numbers):
    found = list(ranges(numbers))
    assert [n for first, count in found for n in range(first, first + count)] == sorted(
        set(numbers)
    )
    assert not {first + count for first, count in found} & set(numbers)


@given(
    st.lists(st.from_regex(r"([ab*]\.){0,4}[ab*>]", fullmatch=True), max_size=30),
    st.from_regex(r"([ab]\.){0,4}[ab]", fullmatch=True),
    st.randoms(),
)
def test_the_index_matches_as_a_regular_expression_would(patterns, queue, rng):
    def check():
        wanted = [n for n, pattern in held.items() if re.fullmatch(pattern.translate(table), queue)]
        assert sorted(index.match(queue.encode())) == wanted
        assert count_nodes(index.root) <= 2 * len(held) + 1

    def count_nodes(node):
        return 1 + sum(map(count_nodes, node.children.values()))

    index, held = PatternIndex(), {}
    table = str.maketrans({".": r"\.", "*": "[ab]", ">": ".+"})
    for n, pattern in enumerate(patterns):
        held[n] = pattern
        index.add(pattern.encode(), n)
        check()
    for n in rng.sample(list(held), len(held)):
        index.remove(held.pop(n).encode(), n)
        check()
