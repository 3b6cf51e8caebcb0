"""Build, save and run tiny random models, using only transformers."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from scripts.sweep.configs import ModelSize, build_tiny_config
from scripts.sweep.overrides import EXTRA_INPUT_FACTORIES
from scripts.sweep.vocabulary import ROW_COUNT, build_tokenizer

_MAPPINGS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
)
_MAX_PARAMETERS = 60_000_000


def get_classes_by_type() -> dict[str, list[str]]:
    types = sorted({name for mapping in _MAPPINGS for name in mapping})
    return {name: sorted({mapping[name] for mapping in _MAPPINGS if name in mapping}) for name in types}


def save_tiny_model(
    model_directory: Path, model_type: str, class_name: str, size: ModelSize, *, low_pad_id: bool
) -> None:
    config = build_tiny_config(model_type, class_name, size, low_pad_id=low_pad_id)
    model_class = getattr(transformers, class_name)
    # Like AutoModel, pass a text-only class the text sub-config of a multimodal config.
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    with torch.device("meta"):
        if (parameter_count := model_class(config).num_parameters()) > _MAX_PARAMETERS:
            raise MemoryError(f"{parameter_count:,} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    # Biases and lookup tables are initialized to zero, which would hide a misplaced row.
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor += torch.randn_like(tensor) * (0.01 if tensor.ndim == 1 and "bias" not in name else 0.05)
        elif ROW_COUNT in tensor.shape:
            tensor.random_(2)
    model.save_pretrained(model_directory)
    build_tokenizer().save_pretrained(model_directory)


def load_model(model_directory: Path, class_name: str) -> tuple[Any, dict[str, Any]]:
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    return model_class.from_pretrained(model_directory, output_loading_info=True)


@torch.inference_mode()
def compute_logits(model: Any, input_ids: torch.Tensor) -> torch.Tensor:
    torch.manual_seed(0)
    parameters = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {"input_ids": input_ids, "use_cache": False}
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = input_ids
    if create_inputs := EXTRA_INPUT_FACTORIES.get(model.config.model_type):
        inputs |= create_inputs(model.config)
    elif "decoder_input_ids" in parameters and model.main_input_name != "input_ids":
        encoder_outputs = transformers.modeling_outputs.BaseModelOutput(torch.randn(len(input_ids), 5, 64))
        encoder_outputs.attention_mask = None
        inputs["encoder_outputs"] = encoder_outputs
        del inputs["input_ids"]
    return model(**inputs).logits
