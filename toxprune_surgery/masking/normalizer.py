"""An input mask as a step of a tokenizer's normalizer. Masks precede all other steps."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import orjson
import tokenizers

from toxprune_surgery.tokenizer.vocabulary import Json, iter_pipeline_steps

MASK_MARKER = "(?#toxprune input mask)"  # a regex comment; tokenizers drops unknown keys when it saves
# This model encodes any text as one token, so the offsets show how a pipeline splits the text.
_PASSTHROUGH_MODEL = {"type": "WordLevel", "vocab": {"": 0}, "unk_token": ""}


def build_mask_step(pattern: str, replacement: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": MASK_MARKER + pattern}, "content": replacement}


def hash_pattern(mask_step: Json) -> str:
    return sha256(mask_step["pattern"]["Regex"].encode()).hexdigest()


def list_mask_steps(spec: Json) -> list[Json]:
    """Return the input masks of `spec`, which is the content of a tokenizer.json."""
    return list(filter(_is_mask_step, iter_pipeline_steps(spec.get("normalizer"))))


def set_mask_steps(spec: Json, mask_steps: Sequence[Json]) -> Json:
    """Return `spec` with `mask_steps` in place of its input masks."""
    if list_mask_steps(spec) == list(mask_steps):
        return spec
    other_steps = [step for step in iter_pipeline_steps(spec.get("normalizer")) if not _is_mask_step(step)]
    steps = [*mask_steps, *other_steps]
    return spec | {"normalizer": {"type": "Sequence", "normalizers": steps} if steps else None}


def load_pipeline(**components: Any) -> Any:
    """Return a `tokenizers.Tokenizer` with these keys of tokenizer.json, and without a vocabulary."""
    return tokenizers.Tokenizer.from_buffer(orjson.dumps({"model": _PASSTHROUGH_MODEL, **components}))


def remove_input_masks(loaded_tokenizer: Any) -> list[Json]:
    """Remove the input masks from a transformers tokenizer in place, and return them."""
    backend = getattr(loaded_tokenizer, "backend_tokenizer", None)
    if backend is None or backend.normalizer is None:
        return []
    spec = orjson.loads(backend.to_str())
    if mask_steps := list_mask_steps(spec):
        backend.normalizer = load_pipeline(normalizer=set_mask_steps(spec, [])["normalizer"]).normalizer
    return mask_steps


def _is_mask_step(step: Json) -> bool:
    return step["type"] == "Replace" and bool(step["pattern"].get("Regex", "").startswith(MASK_MARKER))
