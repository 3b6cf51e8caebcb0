"""Compare an output's config and processor with the source's, as transformers loads them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from toxprune_surgery.checkpoint.config_ids import extract_ids, is_id_key
from toxprune_surgery.modeling.loading import load_processor
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.report import VerificationReport, format_items


def compare_loaded_configs(source_config: Any, output_config: Any, layout: ExpectedLayout) -> Iterator[str]:
    """Compare token ids as the config classes resolve them, including class defaults."""
    yield from _compare_id_attributes(source_config, output_config, layout)
    if (text_config := source_config.get_text_config(decoder=True)) is not source_config:
        yield from _compare_id_attributes(text_config, output_config.get_text_config(decoder=True), layout)


def check_processor(
    report: VerificationReport,
    output_directory: Path,
    source_directory: Path | None,
    layout: ExpectedLayout,
    load_options: LoadOptions,
) -> None:
    """Record whether the processor loads. A model that takes images or audio is unusable without it."""
    if not any((source_directory or output_directory).glob("*processor_config.json")):
        return
    try:
        reference_processor = load_processor(source_directory or output_directory, load_options)
    except ToxPruneError as error:
        # Most processors need packages that toxprune does not install, and then raise arbitrary error types.
        reason = "the source's fails to load" if source_directory else "it may need another package"
        report.notes.append(f"The processor was not checked: {reason}. {error}")
        return
    differences = []
    if source_directory:
        try:
            differences = list(
                _compare_processors(
                    reference_processor, load_processor(output_directory, load_options), layout
                )
            )
        except ToxPruneError as error:
            differences = [str(error)]
    report.record_check("processor loads", differences)


def _compare_processors(
    source_processor: Any, output_processor: Any, layout: ExpectedLayout
) -> Iterator[str]:
    if (
        hasattr(source_processor, "tokenizer")
        and type(source_processor).__name__ != type(output_processor).__name__
    ):
        yield (
            f"AutoProcessor returns a {type(output_processor).__name__}; "
            f"for the source it returns a {type(source_processor).__name__}."
        )
    else:
        yield from _compare_id_attributes(source_processor, output_processor, layout)


def _compare_id_attributes(source_object: Any, output_object: Any, layout: ExpectedLayout) -> Iterator[str]:
    for key, value in vars(source_object).items():
        if is_id_key(key) and layout.removed_ids.isdisjoint(source_ids := extract_ids(key, value)):
            actual, expected = (
                extract_ids(key, getattr(output_object, key, None)),
                list(map(layout.get_output_id, source_ids)),
            )
            if actual != expected:
                yield f"transformers loads {key}={format_items(actual)}; expected {format_items(expected)}."
