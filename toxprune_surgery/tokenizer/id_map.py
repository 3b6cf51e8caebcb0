"""Map the source's token ids to the output's."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class IdMap:
    """An order-preserving map from source ids to output ids. With `keep_ids` it is the identity."""

    removed_ids: tuple[int, ...]  # sorted
    source_row_count: int  # the source's vocab_size
    keep_ids: bool = False
    pad_to_multiple_of: int = 1

    @cached_property
    def removed_id_set(self) -> frozenset[int]:
        return frozenset(self.removed_ids)

    def map_id(self, source_id: int) -> int:
        """Return the output id of a kept token. Ids beyond the vocabulary are shifted too."""
        return source_id if self.keep_ids else source_id - bisect_left(self.removed_ids, source_id)

    def map_row_count(self, row_count: int) -> int:
        """Return the output size for `row_count` source rows. Only `source_row_count` gets padding."""
        return self.map_id(row_count) + (self.padding_row_count if row_count == self.source_row_count else 0)

    @property
    def padding_row_count(self) -> int:
        return -self.map_id(self.source_row_count) % self.pad_to_multiple_of

    @property
    def placeholder_ids(self) -> list[int]:
        """The output ids whose rows represent no token: removed ids with `keep_ids`, otherwise padding."""
        if self.keep_ids:
            return list(self.removed_ids)
        return list(range(self.map_id(self.source_row_count), self.map_row_count(self.source_row_count)))

    def get_blocked_ids(self, suppressed_ids: Iterable[int]) -> frozenset[int]:
        """Return the output ids that must not be generated: placeholders and the mapped `suppressed_ids`."""
        return frozenset((*self.placeholder_ids, *map(self.map_id, suppressed_ids)))

    def iter_kept_ranges(self, row_count: int) -> Iterator[range]:
        """Yield the ranges of source ids before, between and after the removed ids. A range may be empty."""
        start = 0
        for stop in [*self.removed_ids[: bisect_left(self.removed_ids, row_count)], row_count]:
            yield range(start, stop)
            start = stop + 1

    def get_kept_ids(self, row_count: int) -> list[int]:
        """Return the source ids below `row_count` that are not removed."""
        return [source_id for kept_range in self.iter_kept_ranges(row_count) for source_id in kept_range]
