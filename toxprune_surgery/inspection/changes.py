"""Compare two pruned checkpoints, for `inspect --against`.

In the JSON keys, `here` is the inspected checkpoint and `there` is the `--against` checkpoint.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.inspection.pruned_checkpoint import NamedToken, PrunedCheckpoint


@dataclass(frozen=True)
class SettingDifference:
    """A manifest value that differs between the two checkpoints."""

    name: str  # a key of the manifest, such as "options.policy"
    here: Any
    there: Any


@dataclass(frozen=True)
class TokenChanges:
    """The tokens that are removed, or fitted by hardening, in only one of the checkpoints."""

    removed_only_here: list[NamedToken]
    removed_only_there: list[NamedToken]
    fitted_only_here: list[NamedToken]
    fitted_only_there: list[NamedToken]


@dataclass(frozen=True)
class CheckpointDiff:
    """The settings, files and tokens that differ between the two checkpoints."""

    folder: str  # the `--against` directory
    settings: list[SettingDifference]
    files: list[str]  # files whose manifest hashes differ, or that only one checkpoint has
    tokens: TokenChanges | None  # None if the sources have different vocabularies


def compare_checkpoints(checkpoint: PrunedCheckpoint, other: PrunedCheckpoint) -> CheckpointDiff:
    current_settings, other_settings = _get_settings(checkpoint.manifest), _get_settings(other.manifest)
    settings = [
        SettingDifference(name, current_settings.get(name), other_settings.get(name))
        for name in current_settings | other_settings
    ]
    files = {name for name, _ in _get_file_hashes(checkpoint.manifest) ^ _get_file_hashes(other.manifest)}
    return CheckpointDiff(
        str(other.path),
        [setting for setting in settings if setting.here != setting.there],
        sorted(files),
        _compare_tokens(checkpoint, other) if checkpoint.has_same_source(other) else None,
    )


def _compare_tokens(checkpoint: PrunedCheckpoint, other: PrunedCheckpoint) -> TokenChanges:
    """A token removed from one checkpoint is decoded with the other's tokenizer, so no source is needed."""
    removed_ids, other_removed_ids = set(checkpoint.manifest.removed_ids), set(other.manifest.removed_ids)
    fitted_ids, other_fitted_ids = set(checkpoint.manifest.fitted_ids), set(other.manifest.fitted_ids)
    return TokenChanges(
        removed_only_here=other.describe_kept_tokens(removed_ids - other_removed_ids),
        removed_only_there=checkpoint.describe_kept_tokens(other_removed_ids - removed_ids),
        fitted_only_here=checkpoint.describe_kept_tokens(fitted_ids - other_fitted_ids),
        fitted_only_there=other.describe_kept_tokens(other_fitted_ids - fitted_ids),
    )


def _get_file_hashes(manifest: Manifest) -> set[tuple[str, str]]:
    return {(name, str(record.blake3)) for name, record in manifest.files.items()}


def _get_settings(manifest: Manifest) -> dict[str, Any]:
    content = {key: value for key, value in asdict(manifest).items() if key not in ("files", "donor_id")}
    return dict(_flatten_settings(content))


def _flatten_settings(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) pairs. A list of ids is replaced by its length."""
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, len(value) if isinstance(value, list) else value
