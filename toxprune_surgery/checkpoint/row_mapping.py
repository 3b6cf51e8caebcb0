"""Map the rows of a source vocabulary tensor to the rows of the output."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from toxprune_surgery.tokenizer.id_map import IdMap


class RowAction(Enum):
    """How an output row is produced."""

    KEEP = auto()  # copy the source row, bit for bit
    PLACEHOLDER = auto()  # the row has no token; copy the row of placeholder_source_id


@dataclass(frozen=True)
class RowMapping:
    """The content of every output row."""

    id_map: IdMap
    placeholder_source_id: int = 0  # the source id whose row the placeholder rows copy

    def iter_runs(self, row_count: int) -> Iterator[tuple[RowAction, range]]:
        """Yield the output rows in order, for a tensor that has `row_count` rows in the source.

        Each run is an action and the range of source rows that it copies.
        """
        source_id = min(self.placeholder_source_id, row_count - 1)
        placeholder_run = RowAction.PLACEHOLDER, range(source_id, source_id + 1)
        for kept_range in self.id_map.iter_kept_ranges(row_count):
            yield RowAction.KEEP, kept_range
            ends_at_removed_row = kept_range.stop < row_count
            if self.id_map.keep_ids and ends_at_removed_row:
                yield placeholder_run
        yield from [placeholder_run] * self.id_map.padding_row_count
