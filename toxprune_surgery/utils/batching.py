"""Group sequences of similar length into batches, which minimizes padding."""

from collections.abc import Callable, Iterable, Iterator


def batch_by_length[Item](
    items: Iterable[Item],
    get_length: Callable[[Item], int],
    *,
    max_size: int | None = None,
    max_tokens: int | None = None,
) -> Iterator[list[Item]]:
    """Yield batches, longest items first, so that an out-of-memory error occurs on the first batch.

    A batch has at most `max_size` items, and at most `max_tokens` tokens after padding to its longest
    item. An item longer than `max_tokens` forms a batch alone. Items of equal length keep their order.
    """
    sorted_items = sorted(items, key=get_length, reverse=True)
    start = 0
    while start < len(sorted_items):
        size = max_size or len(sorted_items)
        if max_tokens is not None:
            padded_length = max(1, get_length(sorted_items[start]))
            size = max(1, min(size, max_tokens // padded_length))
        yield sorted_items[start : start + size]
        start += size
