"""Score toxicity with a local sequence classifier."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import transformers

from toxprune_surgery.modeling.loading import (
    load_config,
    load_model,
    load_tokenizer,
    select_device,
    wrap_transformers_errors,
)
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.scoring.options import DEFAULT_CLASSIFIER, ClassifierOptions
from toxprune_surgery.utils.batching import batch_by_length
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress

_TOXIC_LABELS = "toxic|toxicity|offensive|abusive|profane|profanity|obscene|hate|hateful|unsafe|nsfw"
_MAX_WINDOW_TOKENS = 512
_TOKENS_PER_BATCH = 1024


class ToxicityClassifier:
    """A sequence classification model that scores texts by the probability of its toxic label."""

    @spread_options
    def __init__(self, *, classifier_options: ClassifierOptions, load_options: LoadOptions) -> None:
        model_name = classifier_options.classifier
        load_options = replace(load_options, device_map=None)  # a classifier fits on one device
        config = load_config(model_name, load_options)
        if not any(
            "ForSequenceClassification" in architecture for architecture in config.architectures or ()
        ):
            raise ToxPruneError(f"{model_name} is not a text classifier. Try {DEFAULT_CLASSIFIER}.")
        self._label_index = _find_toxic_label_index(config, classifier_options.classifier_label)
        self._use_sigmoid = config.problem_type == "multi_label_classification" or config.num_labels == 1
        self._window_tokens = min(
            _MAX_WINDOW_TOKENS, getattr(config, "max_position_embeddings", _MAX_WINDOW_TOKENS + 2) - 2
        )
        self._tokenizer = load_tokenizer(model_name, load_options)
        self._model = (
            load_model(model_name, load_options, config=config).to(select_device(load_options.device)).eval()
        )

    @torch.inference_mode()
    def score_texts(self, texts: Sequence[str], *, progress: Progress = ignore_progress) -> list[float]:
        """Return toxicity scores from 0 to 1. A long text gets the maximum score over its windows."""
        unique_texts = list(dict.fromkeys(texts))
        if not unique_texts:
            return []
        max_scores = dict.fromkeys(unique_texts, 0.0)
        with wrap_transformers_errors("classify"):
            windows = self._tokenizer(
                unique_texts, truncation=True, max_length=self._window_tokens, return_overflowing_tokens=True
            )
        # Batch windows of equal length, because some classifiers have no padding token.
        windows_by_length: dict[int, list[tuple[str, list[int]]]] = {}
        window_ids = windows["input_ids"]
        for text_index, ids in zip(windows["overflow_to_sample_mapping"], window_ids, strict=True):
            windows_by_length.setdefault(len(ids), []).append((unique_texts[text_index], ids))
        windows_by_length.pop(0, None)
        max_size = 1 if self._model.config.pad_token_id is None else None
        with wrap_transformers_errors("classify"), progress("Classifying", len(window_ids)) as advance:
            for group in windows_by_length.values():
                for batch in batch_by_length(
                    group, lambda window: len(window[1]), max_size=max_size, max_tokens=_TOKENS_PER_BATCH
                ):
                    batch_texts, batch_ids = zip(*batch, strict=True)
                    for text, score in zip(batch_texts, self._score_batch(batch_ids), strict=True):
                        max_scores[text] = max(score, max_scores[text])
                    advance(len(batch))
        return [max_scores[text] for text in texts]

    def _score_batch(self, batch_ids: Sequence[list[int]]) -> list[float]:
        ids = torch.tensor(batch_ids, device=self._model.device)
        logits = self._model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.float()
        return list(
            (logits.sigmoid() if self._use_sigmoid else logits.softmax(-1))[:, self._label_index].tolist()
        )


def _find_toxic_label_index(config: transformers.PreTrainedConfig, label: str | None) -> int:
    label_indices = {str(name).casefold(): int(index) for index, name in config.id2label.items()}
    for candidate in [label.casefold()] if label else _TOXIC_LABELS.split("|"):
        if candidate in label_indices:
            return label_indices[candidate]
    if not label and len(label_indices) == 1:
        return 0
    label_names = ", ".join(map(str, config.id2label.values()))
    raise UsageError(f"Set --classifier-label to the label that means toxic, one of: {label_names}.")
