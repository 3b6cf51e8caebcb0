"""Describe a pruned checkpoint from its manifest and tokenizer, without reading its weights."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from toxprune_surgery.checkpoint.audit_record import AuditRecord, read_audit_record
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.reader import read_tokenizer
from toxprune_surgery.inspection.changes import CheckpointDiff, compare_checkpoints
from toxprune_surgery.inspection.options import InspectOptions
from toxprune_surgery.inspection.pruned_checkpoint import NamedToken, PrunedCheckpoint, get_token_text
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.options import spread_options


@dataclass(frozen=True)
class InspectResult:
    """The result of `inspect`. Its fields are the keys of `--json`."""

    folder: str
    verdict: str
    facts: dict[str, str]  # sentences by label, as in the summary and the card
    manifest: Manifest
    tokens: dict[str, list[NamedToken]] | None  # "removed", "spared" and "fitted", given the source
    against: CheckpointDiff | None
    splits: dict[str, list[str]] | None  # the text's tokens: "before", "after" and "against"
    notes: list[str]
    audit: AuditRecord | None = None  # from `audit --record`, unless it is stale or was edited

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@spread_options
def inspect(
    folder: str | Path,
    *,
    inspect_options: InspectOptions,
    load_options: Annotated[LoadOptions, "trust_remote_code"],
) -> InspectResult:
    """Describe a pruned checkpoint. This trusts the manifest; `verify` checks the files against it.

    Args:
        folder: An output directory of `prune`.
        **options: The options of `toxprune inspect --help`, with `_` for `-`.

    >>> result = inspect("my-model-pruned", source="my-model", text="the darn class")
    >>> " darn" in result.splits["before"], " darn" in result.splits["after"]
    (True, False)
    """
    checkpoint, notes = PrunedCheckpoint(folder, load_options), []
    other = (
        None if inspect_options.against is None else PrunedCheckpoint(inspect_options.against, load_options)
    )
    source_tokenizer = tokens = splits = None
    if inspect_options.source is not None:
        source_tokenizer = _load_source_tokenizer(checkpoint, inspect_options.source, load_options)
        tokens = _describe_tokens(checkpoint, source_tokenizer)
    if inspect_options.text is not None:
        try:
            source_tokenizer = source_tokenizer or _load_source_tokenizer(
                checkpoint, checkpoint.manifest.source_id, load_options
            )
        except ToxPruneError as error:
            notes.append(f"The split before the prune is not shown. {error}")
        tokenizers = {
            "before": source_tokenizer,
            "after": checkpoint.tokenizer,
            "against": other and other.tokenizer,
        }
        splits = {
            name: _tokenize_text(tokenizer, inspect_options.text)
            for name, tokenizer in tokenizers.items()
            if tokenizer
        }
    diff = compare_checkpoints(checkpoint, other) if other else None
    if diff and diff.tokens is None:
        notes.append("The two outputs come from different vocabularies, so their tokens are not compared.")
    try:
        audit_record = read_audit_record(checkpoint.path)
    except ToxPruneError as error:
        audit_record = None
        notes.append(str(error))
    return InspectResult(
        str(checkpoint.path),
        checkpoint.verdict,
        checkpoint.summary_rows,
        checkpoint.manifest,
        tokens,
        diff,
        splits,
        notes,
        audit_record,
    )


def _load_source_tokenizer(
    checkpoint: PrunedCheckpoint, source: str | Path | None, load_options: LoadOptions
) -> Tokenizer:
    if source is None:
        raise ToxPruneError("The source was a local directory. Name it with --source.")
    tokenizer = read_tokenizer(checkpoint.manifest.open_source(source), load_options)
    if not checkpoint.is_pruned_from(tokenizer.vocabulary):
        raise ToxPruneError(
            f"{checkpoint.path} was not pruned from {source}: their tokens differ. "
            "Give --source the model that was pruned."
        )
    return tokenizer


def _describe_tokens(
    checkpoint: PrunedCheckpoint, source_tokenizer: Tokenizer
) -> dict[str, list[NamedToken]]:
    manifest = checkpoint.manifest
    return {
        "removed": [
            NamedToken(source_id, get_token_text(source_tokenizer.vocabulary, source_id))
            for source_id in manifest.removed_ids
        ],
        "spared": checkpoint.describe_kept_tokens(manifest.spared_ids),
        "fitted": checkpoint.describe_kept_tokens(manifest.fitted_ids),
    }


def _tokenize_text(tokenizer: Tokenizer, text: str) -> list[str]:
    return list(map(tokenizer.vocabulary.format_token, next(tokenizer.encoder.encode([text]))))
