"""Reject an id mapping that the source's format, tokenizer or configs do not support."""

from toxprune_surgery.checkpoint.config_ids import iter_required_ids
from toxprune_surgery.planning.plan import Plan
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.utils.errors import ToxPruneError, UsageError


def validate_id_map(plan: Plan, id_map: IdMap) -> None:
    """Raise if the tokenizer or the configs rule out `id_map`. This fetches no weights."""
    checkpoint, row_count = plan.checkpoint, id_map.source_row_count
    if checkpoint.source.gguf_names and id_map.pad_to_multiple_of > 1:
        raise UsageError("A GGUF file has exactly one row per token, so --pad-to cannot apply. Drop it.")
    if not plan.selection_options.keep_ids and (
        reason := checkpoint.configs.model.find_fixed_ids_reason(id_map)
    ):
        raise ToxPruneError(
            f"This model {reason}, so renumbering its tokens would break it. Drop --move-ids."
        )
    if out_of_range_ids := checkpoint.tokenizer.vocabulary.find_ids_without_rows(row_count):
        raise ToxPruneError(
            f"The tokenizer has {len(out_of_range_ids):,} regular token ids out of range for "
            f"{row_count:,} rows, so it is not this model's. Put the matching tokenizer in the model "
            "directory."
        )
    must_suppress = id_map.placeholder_ids or plan.selection.suppressed_ids
    if must_suppress and not checkpoint.configs.model.supports_suppress_tokens:
        raise ToxPruneError(
            "This model does not support suppress_tokens, so it cannot block placeholder or protected "
            "tokens. Drop --keep-ids and --pad-to, and --keep any listed word that its chat template "
            "needs."
        )
    ids_without_rows = range(row_count, len(checkpoint.tokenizer.vocabulary))
    for key, token_id in iter_required_ids(checkpoint.configs.items()):
        if id_map.padding_row_count and token_id in ids_without_rows:
            raise ToxPruneError(
                f"{key} ({token_id}) is out of range for {row_count:,} rows, so it would refer to a "
                "padding row. Drop --pad-to."
            )
