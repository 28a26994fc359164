import pytest
from hypothesis import given
from hypothesis import strategies as st

from memfit.utils.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("6GiB", 6 * 2**30),
        ("6gib", 6 * 2**30),
        ("6G", 6 * 2**30),
        ("6GB", 6 * 10**9),
        (" 1.5 mb ", 1_500_000),
        (".5k", 512),
        ("2048B", 2048),
        ("1TiB", 2**40),
        ("6 bananas", None),
        ("6", None),
        ("-1GB", None),
        ("1,5GB", None),
        ("", None),
    ],
)
def test_sizes(text, expected):
    assert parse_bytes(text) == expected


@given(st.integers(0, 2**48))
def test_formatted_sizes_read_back(count):
    assert parse_bytes(format_bytes(count)) == pytest.approx(count, rel=0.05)


@given(st.text())
def test_any_text_is_a_size_or_none(text):
    size = parse_bytes(text)
    assert size is None or size >= 0
