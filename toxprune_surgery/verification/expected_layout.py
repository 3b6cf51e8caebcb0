"""Derive the expected position of every source token in an output from the manifest alone.

This duplicates the writer's `IdMap` and `RowMapping` on purpose, so that verification detects a bug in them.
"""

from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import groupby

from toxprune_surgery.checkpoint.manifest import Manifest


class ExpectedLayout:
    """The row counts and token ids that an output must have according to its manifest."""

    def __init__(self, manifest: Manifest) -> None:
        self.removed_ids = frozenset(manifest.removed_ids)
        self.fitted_ids = frozenset(manifest.fitted_ids)
        self.keep_ids = bool(manifest.options["keep_ids"])
        self.source_row_count = manifest.source_rows
        self._manifest = manifest

    @cached_property
    def _output_ids(self) -> list[int]:
        """The output id of each source id up to the last removed one: the count of rows kept before it."""
        output_ids, kept_count = [], 0
        for source_id in range(max(self.removed_ids, default=0) + 1):
            output_ids.append(kept_count)
            if self.keep_ids or source_id not in self.removed_ids:
                kept_count += 1
        return output_ids

    def get_output_id(self, source_id: int) -> int:
        """Return the output id of a kept `source_id`. A negative id is a sentinel and is unchanged."""
        if source_id < 0 or self.keep_ids:
            return source_id
        return (
            self._output_ids[source_id]
            if source_id < len(self._output_ids)
            else source_id - len(self.removed_ids)
        )

    @property
    def unpadded_row_count(self) -> int:
        """The output's row count before padding."""
        return self.get_output_id(self.source_row_count)

    @property
    def row_count(self) -> int:
        multiple: int = self._manifest.options["pad_to"]
        return (self.unpadded_row_count + multiple - 1) // multiple * multiple

    def get_output_length(self, source_length: int) -> int:
        """Return the output length of a token axis. Only an axis of the full vocabulary size is padded."""
        return self.row_count if source_length == self.source_row_count else self.get_output_id(source_length)

    @property
    def placeholder_ids(self) -> list[int]:
        return (
            sorted(self.removed_ids)
            if self.keep_ids
            else list(range(self.unpadded_row_count, self.row_count))
        )

    @property
    def placeholder_source_id(self) -> int | None:
        """The output id of the row that placeholder rows copy. A format 1 manifest does not record it."""
        return None if self._manifest.donor_id is None else self.get_output_id(self._manifest.donor_id)

    @property
    def suppressed_ids(self) -> frozenset[int]:
        """The output ids that `suppress_tokens` must contain."""
        return frozenset([*self.placeholder_ids, *map(self.get_output_id, self._manifest.suppressed_ids)])

    def iter_unchanged_ranges(
        self, source_length: int, changed_ids: Collection[int]
    ) -> Iterator[tuple[range, range]]:
        """Yield (source ids, output ids) for each contiguous range of rows that must be bit-identical."""
        for is_changed, group in groupby(
            range(source_length), self.removed_ids.union(changed_ids).__contains__
        ):
            if not is_changed:
                source_ids = list(group)
                yield (
                    range(source_ids[0], source_ids[-1] + 1),
                    range(self.get_output_id(source_ids[0]), self.get_output_id(source_ids[-1]) + 1),
                )
