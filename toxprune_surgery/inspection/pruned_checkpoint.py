"""An output of `prune`, read without its weights."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, CorruptManifestError, Manifest
from toxprune_surgery.checkpoint.reader import read_tokenizer
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.vocabulary import Vocabulary
from toxprune_surgery.writer.summary import PruneSummary


@dataclass(frozen=True)
class NamedToken:
    """A token's id and its display text."""

    id: int  # in the source vocabulary
    token: str


class PrunedCheckpoint:
    """The manifest and the lazily loaded tokenizer of a pruned checkpoint."""

    def __init__(self, model_directory: str | Path, load_options: LoadOptions) -> None:
        self.path = Path(os.path.expanduser(model_directory))  # noqa: PTH111 (it never raises)
        self.manifest = Manifest.read(self.path)
        self._load_options = load_options
        try:
            summary = PruneSummary.from_manifest(self.manifest)
            self.verdict, self.summary_rows = summary.verdict, summary.to_rows()
        except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
            raise CorruptManifestError(
                f"{self.path / MANIFEST_NAME} is damaged ({error!r}). Restore it."
            ) from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(ModelSource.open(self.path), self._load_options)

    @cached_property
    def kept_tokens(self) -> dict[int, str]:
        """The tokens that were not removed, keyed by source token id."""
        tokens = self.tokenizer.vocabulary.tokens
        id_map = self.manifest.id_map
        id_pairs = (
            (source_id, id_map.map_id(source_id))
            for source_id in id_map.get_kept_ids(len(tokens) + len(id_map.removed_ids))
        )
        return {
            source_id: tokens[output_id]
            for source_id, output_id in id_pairs
            if output_id < len(tokens) and tokens[output_id]
        }

    def describe_kept_tokens(self, source_ids: Iterable[int]) -> list[NamedToken]:
        vocabulary, id_map = self.tokenizer.vocabulary, self.manifest.id_map
        return [
            NamedToken(source_id, get_token_text(vocabulary, id_map.map_id(source_id)))
            for source_id in sorted(source_ids)
        ]

    def is_pruned_from(self, source: Vocabulary) -> bool:
        removed_ids = self.manifest.id_map.removed_id_set
        expected_tokens = {
            source_id: token
            for source_id, token in enumerate(source.tokens)
            if token and source_id not in removed_ids
        }
        return expected_tokens == self.kept_tokens

    def has_same_source(self, other: PrunedCheckpoint) -> bool:
        """Whether each source id maps to the same token in both. A local source has no repo id to compare."""
        tokens, other_tokens = self.kept_tokens, other.kept_tokens
        is_same_size = self.manifest.source_rows == other.manifest.source_rows
        return is_same_size and all(
            tokens[source_id] == other_tokens[source_id] for source_id in tokens.keys() & other_tokens.keys()
        )


def get_token_text(vocabulary: Vocabulary, token_id: int) -> str:
    """Return the token's display text, or "" for a padding row beyond the tokenizer's vocabulary."""
    return vocabulary.format_token(token_id) if token_id < len(vocabulary) else ""
