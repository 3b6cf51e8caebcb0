import pytest

from toxprune_surgery.utils.text import format_truncated_list


@pytest.mark.parametrize(
    ("item_count", "expected"),
    [(0, ""), (2, "'a', 'a'"), (3, "'a', 'a' and 1 more"), (1002, "'a', 'a' and 1,000 more")],
)
def test_truncated_list_counts_items_past_limit(item_count, expected):
    assert format_truncated_list(["a"] * item_count, 2) == expected


def test_truncated_list_applies_formatter():
    assert format_truncated_list(["a", "b"], formatter=str) == "a, b"
