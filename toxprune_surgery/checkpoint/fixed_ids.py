"""Detect when code that a prune cannot rewrite depends on the model's token ids, which requires keep_ids."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress

from toxprune_surgery.checkpoint.auxiliary_files import read_remote_code
from toxprune_surgery.checkpoint.config_ids import extract_ids, is_ambiguous_id_key
from toxprune_surgery.checkpoint.gguf.configs import GgufConfigs
from toxprune_surgery.checkpoint.reader import Checkpoint
from toxprune_surgery.tokenizer.id_map import IdMap

# Text models whose ids are hard-coded in a runtime, by model type or class name. Multimodal models need no
# entry, because `_is_multimodal` covers them.
_RUNTIME_HARDCODED_ID_REASONS = {
    r"gpt_oss": "vLLM, SGLang and Ollama have this model's ids built in",
    r"hunyuan(_v1_\w+)?": "llama.cpp and vLLM have this model's ids built in",
    r"LLaDAMoEModel(LM)?": "llama.cpp has this model's mask id built in",
    r"DeciLMForCausalLM": "llama.cpp identifies this model's tokenizer by its size",
    r"Qwen2ForProcessRewardModel": "vLLM has this model's step id built in",
    r"(inkling|muse_)\w*|whisper": "servers have this model's special ids built in",
}
_CODE_LLAMA_VOCAB_SIZE = 32016  # llama.cpp detects Code Llama by this size, and then assumes four ids
_MULTIMODAL_KEY_PATTERN = re.compile(r"(vision|visual|audio|speech|img)_.*")


def find_keep_ids_reason(checkpoint: Checkpoint, id_map: IdMap) -> str | None:
    """Return a clause that describes what remapping with `id_map` would break, or None."""
    if reason := checkpoint.configs.model.find_fixed_ids_reason(id_map):
        return f"this model {reason}"
    if isinstance(checkpoint.configs, GgufConfigs):
        return next(checkpoint.configs.iter_keep_ids_reasons(), None)
    return next(_iter_external_reasons(checkpoint, id_map), None)


def _iter_external_reasons(checkpoint: Checkpoint, id_map: IdMap) -> Iterator[str]:
    def is_changed(source_id: int) -> bool:
        return source_id in id_map.removed_id_set or id_map.map_id(source_id) != source_id

    model_config, vocabulary = checkpoint.configs.model, checkpoint.tokenizer.vocabulary
    names = [model_config.raw.get("model_type"), *(model_config.raw.get("architectures") or ())]
    for pattern, reason in _RUNTIME_HARDCODED_ID_REASONS.items():
        if any(re.fullmatch(pattern, str(name)) for name in names):
            yield reason
    if model_config.raw.get("model_type") == "llama" and model_config.vocab_size == _CODE_LLAMA_VOCAB_SIZE:
        yield "llama.cpp has Code Llama's ids built in"
    for source_id in filter(is_changed, model_config.hardcoded_ids):
        yield f"transformers has the id {source_id} written into this model's code"

    rowless_ids = (
        source_id for _, source_id in checkpoint.configs.list_token_ids() if source_id >= len(vocabulary)
    )
    moved_special_ids = {
        source_id
        for source_id in (*vocabulary.added_ids, *rowless_ids)
        if is_changed(source_id) and source_id not in id_map.removed_id_set
    }
    if not moved_special_ids:
        return
    for name, code in read_remote_code(checkpoint).items():
        if hardcoded_ids := moved_special_ids & _find_integer_literals(code):
            yield f"{name} has the special id {min(hardcoded_ids)} written into it"
    if "--" in repr(checkpoint.auto_maps):
        yield "the model's code is in another repo, and may have its special ids written into it"
    for key, value in checkpoint.configs.items():
        if is_ambiguous_id_key(key) and not moved_special_ids.isdisjoint(extract_ids(key, value)):
            yield f"the setting {key} may or may not be a token id"
    # keep_ids requires suppress_tokens, and this rule is only a precaution.
    if _is_multimodal(checkpoint) and model_config.supports_suppress_tokens:
        yield "this model takes images or audio, and servers often have such a model's special ids built in"


def _is_multimodal(checkpoint: Checkpoint) -> bool:
    has_processor = any(name.endswith("processor_config.json") for name in checkpoint.configs.auxiliary)
    settings = (item for section in checkpoint.configs.model.sections for item in section.values.items())
    return has_processor or any(value and _MULTIMODAL_KEY_PATTERN.fullmatch(key) for key, value in settings)


def _find_integer_literals(code: str) -> set[int]:
    with suppress(SyntaxError, ValueError, RecursionError):
        constants = (node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant))
        return {value for value in constants if isinstance(value, int)}
    return set()
