"""Warnings about a plan. They may quote listed words, so they must not appear on a public page."""

from collections.abc import Iterator

from toxprune_surgery.planning.costs import CostModel
from toxprune_surgery.planning.listed_tokens import ListedTokens
from toxprune_surgery.planning.options import SelectionOptions
from toxprune_surgery.planning.protection import ProtectionReason
from toxprune_surgery.planning.selection import Selection
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.utils.text import format_truncated_list


def generate_plan_notes(
    selection: Selection,
    listed: ListedTokens,
    tokenizer: Tokenizer,
    cost_model: CostModel,
    selection_options: SelectionOptions,
) -> Iterator[str]:
    """Yield each warning that applies to `selection`."""
    removed_ids = {token.id for token in selection.removed}
    keep_ids, max_damage = selection_options.keep_ids, selection_options.max_damage
    if previous_prune := selection.earlier:
        yield (
            f"The source was pruned before, which made clean text {previous_prune.damage:.2f}% longer. That "
            "counts towards --max-damage and is included in the reported damage. To exclude it, prune the "
            "original model."
        )
    if selection.damage > max_damage and not previous_prune and not selection.has_removed_subwords:
        yield (
            f"Removing the listed tokens makes clean text {selection.damage:.2f}% longer, which exceeds "
            f"--max-damage {max_damage:g}. Check the list for punctuation, and for entries that are also "
            "part of clean words."
        )
    if suppressed := [_format_token(tokenizer, token.id) for token in selection.spared if token.suppressed]:
        yield (
            f"The model can still generate {format_truncated_list(suppressed, formatter=str)}, which must "
            "stay in the vocabulary. transformers blocks that through suppress_tokens, and so do llama.cpp "
            "from b10182 and Ollama from 0.32.6 in a pruned GGUF; vLLM and SGLang do not."
        )
    if kept := [token.token for token in selection.spared if token.reason == ProtectionReason.KEEP_OPTION]:
        yield (
            f"--keep needs {format_truncated_list(kept)}, and a token that stays can be generated in any "
            "context. Only --harden and the guard can limit it to the exception."
        )
    if not listed.script_ids.isdisjoint(removed_ids):
        yield (
            "Input in a listed script, or with listed emoji, takes more tokens, and the model reads it less "
            "well. The reported damage excludes such text."
        )
    if listed.script_ids:
        yield (
            "The model can still write a listed script from the single bytes that stay, in a runtime that "
            "ignores suppress_tokens, and emoji in any runtime. Use --harden or the guard against that."
        )
    if keep_ids and (words := _find_retokenized_probe_words(tokenizer, removed_ids)):
        yield (
            "llama.cpp's converter identifies a tokenizer by a probe text that contains "
            f"{format_truncated_list(words)}, so it will reject this output. Prune a GGUF of the source "
            "instead."
        )
    unsampled = [
        token.token
        for token in selection.removed
        if token.id not in listed.script_ids and not cost_model.is_script_sampled(token.id)
    ]
    if unsampled and selection_options.corpus is None:
        yield (
            f"No built-in reference text uses the script of {format_truncated_list(unsampled)}, so the "
            "reported damage excludes that script. Pass --corpus with text in that script to measure it."
        )


def _format_token(tokenizer: Tokenizer, token_id: int) -> str:
    vocabulary = tokenizer.vocabulary
    if vocabulary.has_partial_character(token_id):
        return repr(vocabulary.token_bytes[token_id])
    return repr(vocabulary.format_token(token_id))


def _find_retokenized_probe_words(tokenizer: Tokenizer, removed_ids: set[int]) -> list[str]:
    """Return the text of each probe word that transformers tokenizes differently without `removed_ids`."""
    vocabulary, retokenized_words = tokenizer.vocabulary, []
    for word in tokenizer.probe_words:
        tokens = [vocabulary.tokens[token_id] for token_id in word]
        if not removed_ids.isdisjoint(word) or (
            tokenizer.relies_on_merges(keep_ids=False)
            and any(
                vocabulary.token_to_id[intermediate_token] in removed_ids
                for token in tokens
                for intermediate_token in tokenizer.merges.find_intermediate_tokens(token)
            )
            and tokenizer.repair_merges(removed_ids, keep_ids=False).retokenize_word(tokens) != tokens
        ):
            retokenized_words.append(vocabulary.decode_tokens(word))
    return retokenized_words
