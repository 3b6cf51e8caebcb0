from hypothesis import given
from hypothesis import strategies as st

from toxprune_surgery.utils.batching import batch_by_length


@given(
    items=st.lists(st.text("ab", max_size=12)),
    max_size=st.none() | st.integers(1, 5),
    max_tokens=st.none() | st.integers(1, 30),
)
def test_batch_by_length_sorts_stably_and_respects_limits(items, max_size, max_tokens):
    batches = list(batch_by_length(items, len, max_size=max_size, max_tokens=max_tokens))
    assert [item for batch in batches for item in batch] == sorted(items, key=lambda item: -len(item))
    for batch in batches:
        assert 1 <= len(batch) <= (max_size or len(items))
        assert max_tokens is None or len(batch) == 1 or len(batch) * len(batch[0]) <= max_tokens


def test_batch_by_length_fills_each_batch():
    items = ["a", "bb", "cccccccc", "dd", "e", "f", "g", "hhh"]
    batches = batch_by_length(items, len, max_size=3, max_tokens=6)
    assert list(batches) == [["cccccccc"], ["hhh", "bb"], ["dd", "a", "e"], ["f", "g"]]
