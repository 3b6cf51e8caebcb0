"""Read the damage and options of a previous prune from the source's manifest."""

import logging
from dataclasses import dataclass

from toxprune_surgery.checkpoint.manifest import read_optional_manifest
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.planning.options import Policy, SelectionOptions
from toxprune_surgery.wordlist.matcher import WordList

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreviousPrune:
    """The prune that produced the source checkpoint. The field names are JSON keys."""

    damage: float  # in percent, cumulative over all previous prunes
    removed: int  # the number of tokens that the last prune removed
    took_these_pieces: bool  # whether it ran `minimal` on the same word list, with at least the same budget


def read_previous_prune(
    source: ModelSource, wordlist: WordList, selection_options: SelectionOptions
) -> PreviousPrune | None:
    """Return None if `source` has no manifest."""
    if (manifest := read_optional_manifest(source)) is None:
        return None
    previous_options = manifest.options
    if selection_options.token_ids is not None and manifest.removed_ids and not previous_options["keep_ids"]:
        _log.warning(
            "An earlier prune moved this model's token ids, and --token-ids is read with the moved ids. "
            "If the file has the original model's ids, prune the original model instead."
        )
    has_removed_same_subwords = (
        manifest.wordlist_sha256 == wordlist.compute_digest()
        and (previous_options["policy"], previous_options["fraction"]) == (Policy.MINIMAL, 1)
        and previous_options["max_damage"] >= selection_options.max_damage
    )
    return PreviousPrune(manifest.damage, len(manifest.removed_ids), has_removed_same_subwords)
