"""Check that an output differs from its source only by the redactions that its manifest declares."""

from collections.abc import Iterator

from toxprune_surgery.checkpoint.auxiliary_files import read_code_files
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.privacy import sanitize_settings
from toxprune_surgery.checkpoint.reader import Checkpoint
from toxprune_surgery.checkpoint.redactions import format_redacted_key
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.tokenizer_files import TOKENIZER_CONFIG_NAME
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.verification.format_2_redaction import sanitize_format_2_settings

# The vocabulary checks cover the first, and input masking may change the second.
_SEPARATELY_CHECKED_KEYS = ("added_tokens_decoder", "tokenizer_class")


def apply_redactions(settings: Json, file_name: str, manifest: Manifest) -> Json:
    """Return the source's `settings` without the values that are both private and declared as redacted."""
    if manifest.format <= 2:
        return sanitize_format_2_settings(settings)
    return sanitize_settings(
        settings, lambda key: format_redacted_key(file_name, key) in manifest.redacted_keys
    )


def compare_copied_files(source: Checkpoint, output: ModelSource, manifest: Manifest) -> Iterator[str]:
    """Compare the model's code and the tokenizer's settings. Formats 1 and 2 edited both without a record."""
    if manifest.format <= 2:
        return
    for name, content in read_code_files(source).items():
        if name not in output.file_names or output.fetch_file(name).read_bytes() != content:
            yield f"{name} is not a copy of the source's."
    output_config = output.read_json(TOKENIZER_CONFIG_NAME)
    pruned_config = source.tokenizer.build_pruned_config(manifest.id_map)
    for key, expected in apply_redactions(pruned_config, TOKENIZER_CONFIG_NAME, manifest).items():
        if key not in _SEPARATELY_CHECKED_KEYS and repr(actual := output_config.get(key)) != repr(expected):
            yield f"{key} in {TOKENIZER_CONFIG_NAME} is {actual!r:.80}; expected {expected!r:.80}."
