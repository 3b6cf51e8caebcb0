"""Load the tokenizers and configs with stock transformers, check them, and select the probe's input ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toxprune_surgery.checkpoint import tokenizer_files
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.privacy import sanitize_settings
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.masking.normalizer import remove_input_masks
from toxprune_surgery.modeling.loading import load_config, load_tokenizer
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.loaded_checks import compare_loaded_configs
from toxprune_surgery.verification.mask_checks import check_loaded_tokenizer
from toxprune_surgery.verification.report import VerificationReport
from toxprune_surgery.verification.tokenizer_checks import SAMPLE_SENTENCE, compare_loaded_tokenizers

_SAMPLED_TOKEN_COUNT = 6
_MAX_SENTENCE_TOKENS = 10


class SourceLoadError(Exception):
    """The source fails to load in transformers, so the model checks are skipped."""


def check_tokenizer_and_config(
    report: VerificationReport,
    output_directory: Path,
    source_directory: Path | None,
    manifest: Manifest,
    load_options: LoadOptions,
    mask_probes: Sequence[str],
) -> tuple[list[int], int]:
    """Record the checks, and return (probe input ids, sentence length).

    The ids start with a sample sentence. They are source ids, or output ids if there is no source.
    """

    def check_and_remove_masks(tokenizer: Any) -> None:
        if manifest.input_masks:
            differences = check_loaded_tokenizer(tokenizer, manifest, mask_probes)
            report.record_check("input masked in AutoTokenizer", differences)

    if source_directory is None:
        tokenizer = load_tokenizer(output_directory, load_options)
        check_and_remove_masks(tokenizer)
        sentence_ids = tokenizer.encode(SAMPLE_SENTENCE, add_special_tokens=False)[:_MAX_SENTENCE_TOKENS]
        return sentence_ids, len(sentence_ids)
    # Mistral's backend uses different token strings. The file checks compare tekken.json instead.
    try:
        overrides = _get_private_token_overrides(source_directory)
        source_tokenizer = load_tokenizer(source_directory, load_options, mistral_format=False, **overrides)
        source_config = load_config(source_directory, load_options)
    except ToxPruneError as error:
        raise SourceLoadError(str(error)) from error
    output_tokenizer = load_tokenizer(output_directory, load_options, mistral_format=False)
    output_config, layout = load_config(output_directory, load_options), ExpectedLayout(manifest)
    if manifest.input_masks:
        remove_input_masks(source_tokenizer)
    check_and_remove_masks(output_tokenizer)
    report.record_check(
        "tokenizes as the source does",
        list(compare_loaded_tokenizers(source_tokenizer, output_tokenizer, layout)),
    )
    report.differences += compare_loaded_configs(source_config, output_config, layout)
    return _select_probe_ids(source_tokenizer, layout)


def _select_probe_ids(source_tokenizer: Any, layout: ExpectedLayout) -> tuple[list[int], int]:
    # Sample evenly across the vocabulary, because a row's shift depends on its id.
    base_ids = range(min(layout.source_row_count, source_tokenizer.vocab_size))
    sampled_ids = [
        base_ids[(len(base_ids) - 1) * step // _SAMPLED_TOKEN_COUNT]
        for step in range(1, _SAMPLED_TOKEN_COUNT + 1)
    ]
    # An added token may require image or audio input, and a tied embedding contains the fitted rows.
    excluded_ids = {
        *source_tokenizer.all_special_ids,
        *source_tokenizer.added_tokens_decoder,
        *layout.removed_ids,
        *layout.fitted_ids,
    }
    encoded_ids = source_tokenizer.encode(SAMPLE_SENTENCE, add_special_tokens=False)
    sentence_ids = [token_id for token_id in encoded_ids if token_id not in excluded_ids]
    sentence_ids = sentence_ids[:_MAX_SENTENCE_TOKENS]
    sampled_ids = [token_id for token_id in sampled_ids if token_id not in excluded_ids]
    return sentence_ids + sampled_ids, len(sentence_ids)


def _get_private_token_overrides(source_directory: Path) -> dict[str, None]:
    """Return keyword arguments that unset private `*_token` settings in the source's tokenizer config.

    transformers treats settings such as `use_auth_token` as special tokens, and the output omits them.
    """
    settings = ModelSource.open(source_directory).read_json(tokenizer_files.TOKENIZER_CONFIG_NAME)
    return {key: None for key in settings.keys() - sanitize_settings(settings) if key.endswith("_token")}
