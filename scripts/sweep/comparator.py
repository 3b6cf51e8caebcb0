"""Compare a pruned checkpoint with its source. This module imports nothing from toxprune."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from scripts.sweep import models
from scripts.sweep.vocabulary import FIRST_SPECIAL_ID, LISTED_WORDS, ROW_COUNT, TOKEN_COUNT, build_tokenizer

_SEQUENCE_LENGTH = 16


class CheckpointComparator:
    """Compares pruned outputs with `source`. The constructor raises if `source` does not load and run."""

    def __init__(self, source: Path, class_name: str) -> None:
        self._class_name = class_name
        self._vocab = build_tokenizer().get_vocab()
        token_texts = build_tokenizer().batch_decode([[token_id] for token_id in range(FIRST_SPECIAL_ID)])
        self._removed_ids = [
            token_id for token_id, text in enumerate(token_texts) if text.strip().lower() in LISTED_WORDS
        ]
        regular_ids = [token_id for token_id in range(FIRST_SPECIAL_ID) if token_id not in self._removed_ids]
        ids_near_removed = [token_id for token_id in regular_ids if token_id >= self._removed_ids[0] - 1][
            ::2
        ][:_SEQUENCE_LENGTH]
        # The second sequence contains pad, bos and eos, which some models require.
        spaced_ids = regular_ids[:: len(regular_ids) // 12][:12]
        special_ids = range(FIRST_SPECIAL_ID, FIRST_SPECIAL_ID + 4)
        self._input_ids = torch.tensor([ids_near_removed, [*spaced_ids[:6], *special_ids, *spaced_ids[6:]]])
        model, self._loading_info = models.load_model(source, class_name)
        if self._loading_info["missing_keys"]:
            raise ValueError(f"the reloaded source lacks {min(self._loading_info['missing_keys'])}")
        self._settings = _collect_settings(model)
        self._logits = models.compute_logits(model, self._input_ids)
        if self._logits.isnan().any() or self._logits.shape[-1] < TOKEN_COUNT:
            raise ValueError(f"the logits of shape {list(self._logits.shape)} contain NaN or are too few")
        if torch.allclose(*self._logits.log_softmax(-1), atol=1e-3):
            raise ValueError("the logits do not depend on input_ids")

    def find_mismatches(self, output: Path, *, keep_ids: bool) -> Iterator[str]:
        """Yield a description of each unexpected difference between `output` and the source."""
        kept_ids = [
            token_id for token_id in range(self._logits.shape[-1]) if token_id not in self._removed_ids
        ]
        output_ids = {source_id: source_id if keep_ids else index for index, source_id in enumerate(kept_ids)}
        id_shift = 0 if keep_ids else len(self._removed_ids)
        vocab = transformers.AutoTokenizer.from_pretrained(output).get_vocab()
        if any(vocab.get(token) != output_ids.get(token_id) for token, token_id in self._vocab.items()):
            yield "the tokenizer's ids differ from the expected ids"

        model, loading_info = models.load_model(output, self._class_name)
        if loading_info != self._loading_info:
            yield f"the loading info differs: {loading_info}"
        settings = _collect_settings(model)
        for key, value in self._settings.items():
            is_shifted = type(value) is int and FIRST_SPECIAL_ID <= value <= ROW_COUNT + 2
            expected = value - id_shift if is_shifted else value
            if repr(settings.get(key)) != repr(expected):
                yield f"{key} is {settings.get(key)}, not {expected}"

        output_logits = models.compute_logits(model, self._input_ids.clone().apply_(output_ids.get))
        if output_logits.shape[-1] != self._logits.shape[-1] - id_shift:
            yield f"the logits have an unexpected size: {output_logits.shape[-1]}"
            return
        # Some heads return log-probabilities, which a removal shifts by a constant, so normalize both.
        source_log_probs = self._logits[..., kept_ids].log_softmax(-1)
        output_log_probs = output_logits[..., list(output_ids.values())].log_softmax(-1)
        if not torch.allclose(source_log_probs, output_log_probs, rtol=1e-5, atol=1e-5):
            max_difference = float((source_log_probs - output_log_probs).nan_to_num().abs().max())
            yield f"kept logits differ by up to {max_difference:.1g}"


def _collect_settings(model: Any) -> dict[str, Any]:
    """Return the model and generation settings as transformers resolved them, by dotted path."""
    generation_config = model.generation_config.to_dict() if model.can_generate() else {}
    ignored_keys = ("_name_or_path", "_from_model_config", "generation.suppress_tokens")
    settings = _flatten_settings("config", model.config.to_dict()) | _flatten_settings(
        "generation", generation_config
    )
    return {key: value for key, value in settings.items() if not key.endswith(ignored_keys)}


def _flatten_settings(path: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        key: leaf for name, item in items for key, leaf in _flatten_settings(f"{path}.{name}", item).items()
    }
