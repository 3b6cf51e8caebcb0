"""Load a PEFT adapter, such as a LoRA, together with its base model."""

from pathlib import Path
from typing import Any

from toxprune_surgery.modeling.loading import (
    load_config,
    load_model,
    load_tokenizer,
    wrap_transformers_errors,
)
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.errors import ToxPruneError

ADAPTER_CONFIG_NAME = "adapter_config.json"


def load_with_base_model(
    adapter: str | Path, load_options: LoadOptions, *, has_tokenizer: bool
) -> tuple[Any, Any]:
    """Return the base model with `adapter` applied, and the adapter's tokenizer or else the base model's."""
    from peft import PeftConfig

    with wrap_transformers_errors(f"read {ADAPTER_CONFIG_NAME} of {adapter}"):
        adapter_config = PeftConfig.from_pretrained(str(adapter))
    base_model, revision = adapter_config.base_model_name_or_path or "", adapter_config.revision
    try:
        config = load_config(base_model, load_options, revision=revision)
    except ToxPruneError as error:
        raise ToxPruneError(
            f"{adapter} is an adapter, and its base model {base_model!r} does not load. Set "
            f"base_model_name_or_path in {ADAPTER_CONFIG_NAME} to a directory or a Hub id. {error}"
        ) from None
    model = load_model(base_model, load_options, config=config, revision=revision)
    if has_tokenizer:
        tokenizer = load_tokenizer(adapter, load_options, config=config)
    else:
        tokenizer = load_tokenizer(base_model, load_options, revision=revision)
    with wrap_transformers_errors(f"load the adapter {adapter}"):
        # An adapter that was trained with added tokens stores the resized embeddings.
        if has_tokenizer and len(tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        # Not merged, because rounding to a 16-bit dtype would lose part of the update.
        model.load_adapter(str(adapter))
    return model, tokenizer
