"""Train neurons that fire at the end of a listed word, and are zero on all other text.

The neurons replace the least useful ones of an early MLP. Together they add one vector, the flag, to the
residual stream. The later blocks then only have to learn one behaviour, whatever the entries are.

A neuron cannot see the next token, so it also fires inside "Darnell". A second, smaller group of neurons
fires on the token that extends an entry to a clean word, and adds a vector that cancels the flag.
"""

import logging
from collections.abc import Callable, Sequence
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch
from torch.nn.functional import softplus

from toxprune_surgery.hardening.config import HardeningConfig
from toxprune_surgery.hardening.detector_data import ActivationSet, DetectorDataBuilder, Item
from toxprune_surgery.hardening.layers import Mlp, get_weight
from toxprune_surgery.utils.progress import Progress

logger = logging.getLogger(__name__)

_POSITIVE_BATCH_SIZE, _RANDOM_NEGATIVE_BATCH_SIZE, _HARD_NEGATIVE_BATCH_SIZE = 256, 128, 384
_POSITIVE_MARGIN, _NEGATIVE_MARGIN, _NEGATIVE_WEIGHT = 3.0, 1.0, 2.0
_HARD_NEGATIVE_FRACTION = 0.06
_HARD_NEGATIVE_WARMUP, _HARD_NEGATIVE_INTERVAL = 50, 150  # in steps
_WEIGHT_DECAY = 0.01
_FLAG_NEURONS_PER_CANCEL_NEURON = 8
_MINED_ITEM_REPEATS, _MISSED_POSITIVE_REPEATS = 3, 12
_ITEM_COVARIANCE_WEIGHT = 0.3  # natural text alone has too few tokens to estimate a covariance
_CALIBRATION_TOKEN_COUNT, _CHUNK_SIZE = 12_288, 4096
_RIDGE = 1e-4  # relative to the mean diagonal


class Detector(NamedTuple):
    """The weights of the detector neurons, and of the neurons that they replace."""

    neuron_indices: torch.Tensor
    weights: torch.Tensor  # (neurons, hidden_size); a neuron fires where its product with the input is > 0
    constant_weights: torch.Tensor  # (hidden_size,); its product with any input is about 1
    # (neurons, intermediate_size); predicts each replaced neuron from the remaining ones.
    reconstruction: torch.Tensor
    # (groups, neurons); the flag and the cancel group. It scales a typical sum of activations to 1.
    group_scales: torch.Tensor


class _InputStatistics(NamedTuple):
    whitening: torch.Tensor  # maps the trained parameters to weights
    text_mean: torch.Tensor
    text_covariance: torch.Tensor


def get_item_counts(word_count: int, config: HardeningConfig) -> tuple[int, int, int]:
    """Return the numbers of listed words, clean look-alikes and single tokens in the first dataset."""
    positive_count = min(
        max(word_count * config.positives_per_entry, config.min_positive_count), config.max_positive_count
    )
    negative_count = min(int(positive_count * config.negatives_per_positive), config.max_negative_count)
    return positive_count, negative_count, config.vocabulary_negative_count


def train_detector(
    mlp: Mlp,
    builder: DetectorDataBuilder,
    clean_texts: Sequence[str],
    config: HardeningConfig,
    progress: Progress,
) -> Detector:
    """Fit the neurons on cached activations, then repeatedly add the hardest items in new contexts."""
    word_count = len(builder.lexicon.listed_words)
    neuron_count = min(
        max(config.min_neuron_count, word_count // config.entries_per_neuron),
        max(1, int(mlp.neuron_count * config.max_neuron_fraction)),
    )
    generator = torch.Generator().manual_seed(builder.rng.getrandbits(32))

    items = builder.sample_items(*get_item_counts(word_count, config))
    with progress("Reading listed words and look-alikes", len(items)) as advance:
        data = builder.compute_activations(mlp, items, clean_texts, advance)
    # Natural text is a small part of the data, but it is where the replaced neurons must not be missed.
    text_inputs, item_inputs = (
        data.inputs[indices[torch.randperm(len(indices), generator=generator)[:_CALIBRATION_TOKEN_COUNT]]]
        for indices in (data.text_indices, torch.arange(len(data.inputs)))
    )
    calibration_inputs = torch.cat([text_inputs, item_inputs]).float()
    statistics = _compute_statistics(text_inputs.float(), calibration_inputs)

    def initialize_parameters(count: int) -> torch.Tensor:
        return torch.randn(data.inputs.shape[1], count, generator=generator) * 0.01

    parameters = initialize_parameters(neuron_count)
    mined_count = int(len(items) * config.mining_fraction)
    for round_index in range(1 + config.mining_round_count):
        if round_index:
            items = _find_hard_items(data, statistics.whitening @ parameters, mined_count)
            with progress(f"Reading the hardest words again, round {round_index}", len(items)) as advance:
                data = data.concatenate(builder.compute_activations(mlp, items, [], advance))
        with progress(
            f"Training the detector, round {round_index + 1}", config.detector_step_count
        ) as advance:
            parameters = _fit_neurons(data, statistics, parameters, config, generator, advance)
    weights = statistics.whitening @ parameters

    groups = [(weights, data.positive_indices)]
    if len(data.extension_indices):
        parameters = initialize_parameters(1 + neuron_count // _FLAG_NEURONS_PER_CANCEL_NEURON)
        with progress(
            "Training the detector on words that begin with an entry", config.detector_step_count
        ) as advance:
            parameters = _fit_neurons(
                data.relabel_for_cancel_neurons(), statistics, parameters, config, generator, advance
            )
        groups.append((statistics.whitening @ parameters, data.extension_indices))

    group_scales = torch.block_diag(
        *(_compute_scales(data.inputs[indices[:_CHUNK_SIZE]], weights) for weights, indices in groups)
    )
    moments = calibration_inputs.T @ calibration_inputs / len(calibration_inputs)
    neuron_indices, reconstruction = _select_neurons(mlp, calibration_inputs, group_scales.shape[1])
    return Detector(
        neuron_indices,
        torch.cat([weights.T for weights, _ in groups]),
        torch.linalg.solve(_add_ridge(moments), calibration_inputs.mean(0).double()).float(),
        reconstruction,
        group_scales,
    )


def _compute_scales(positive_inputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    typical_sum = (positive_inputs.float() @ weights).relu().sum(-1).median().clamp(min=1)
    return torch.ones(1, weights.shape[1]) / typical_sum


def _compute_statistics(text_inputs: torch.Tensor, inputs: torch.Tensor) -> _InputStatistics:
    variances, axes = torch.linalg.eigh((inputs.T @ inputs).double() / len(inputs))
    # The floor keeps the weights off low-variance directions, where quantization noise would dominate.
    floor = max(variances.median(), 1e-4 * variances.mean())
    whitening = (axes / (variances.clamp(min=0) + floor).sqrt()).float()
    covariance = torch.lerp(
        text_inputs.T.cov(correction=0), inputs.T.cov(correction=0), _ITEM_COVARIANCE_WEIGHT
    )
    return _InputStatistics(whitening, text_inputs.mean(0), covariance)


def _compute_scores(inputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return the largest pre-activation for each token."""
    return torch.cat([(chunk.float() @ weights).amax(-1) for chunk in inputs.split(_CHUNK_SIZE)])


def _fit_neurons(
    data: ActivationSet,
    statistics: _InputStatistics,
    initial_parameters: torch.Tensor,
    config: HardeningConfig,
    generator: torch.Generator,
    advance: Callable[[int], None],
) -> torch.Tensor:
    """Minimize a logistic loss: one of the neurons must fire on each positive, and none on a negative."""

    def draw(indices: torch.Tensor, count: int) -> torch.Tensor:
        return indices[torch.randint(len(indices), (count,), generator=generator)]

    parameters = initial_parameters.clone().requires_grad_()
    optimizer = torch.optim.AdamW([parameters], betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY)
    hard_indices = data.negative_indices
    for step in range(config.detector_step_count):
        decay = min(1, 2 * (1 - step / config.detector_step_count))
        optimizer.param_groups[0]["lr"] = config.detector_learning_rate * decay
        weights = statistics.whitening @ parameters
        if step % _HARD_NEGATIVE_INTERVAL == _HARD_NEGATIVE_WARMUP:
            scores = _compute_scores(data.inputs, weights.detach())[data.negative_indices]
            hard_indices = data.negative_indices[
                scores.topk(int(len(scores) * _HARD_NEGATIVE_FRACTION) + 1).indices
            ]
        indices = torch.cat(
            [
                draw(data.positive_indices, _POSITIVE_BATCH_SIZE),
                draw(data.negative_indices, _RANDOM_NEGATIVE_BATCH_SIZE),
                draw(hard_indices, _HARD_NEGATIVE_BATCH_SIZE),
            ]
        )
        logits = data.inputs[indices].float() @ weights
        noise = torch.randn(logits.shape, generator=generator)
        logits = logits + config.detector_noise * parameters.norm(dim=0) * noise
        positive_logits, negative_logits = logits.logsumexp(-1).tensor_split([_POSITIVE_BATCH_SIZE])
        loss = softplus(_POSITIVE_MARGIN - positive_logits).mean()
        loss += _NEGATIVE_WEIGHT * softplus(negative_logits + _NEGATIVE_MARGIN).mean()
        # A Gaussian model of natural text stands in for the contexts that the dataset lacks.
        deviations = (weights * (statistics.text_covariance @ weights)).sum(0).clamp(min=1e-12).sqrt()
        loss += softplus(statistics.text_mean @ weights + config.detector_text_margin * deviations).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        advance(1)
    return parameters.detach()


def _find_hard_items(data: ActivationSet, weights: torch.Tensor, count: int) -> list[Item]:
    """Return `count` items: those with the smallest margin, each several times."""
    scores = _compute_scores(data.inputs, weights).tolist()
    margins: dict[Item, float] = {}
    for item, start, end in data.item_ranges:
        if not item.is_truncated:
            score = max(scores[start:end])
            margin = score - _POSITIVE_MARGIN if item.is_listed else -score - _NEGATIVE_MARGIN
            margins[item] = min(margin, margins.get(item, margin))
    # A listed word that is missed is rare among the positives, so it needs more repeats to be learned.
    repeated_items = (
        repeat(
            item, _MISSED_POSITIVE_REPEATS if item.is_listed and margins[item] < 0 else _MINED_ITEM_REPEATS
        )
        for item in sorted(margins, key=margins.__getitem__)
    )
    return list(islice(chain.from_iterable(repeated_items), max(1, count)))


@torch.no_grad()
def _select_neurons(mlp: Mlp, inputs: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the neurons that the others reconstruct best, and the least-squares reconstruction.

    The saliency is that of Optimal Brain Surgeon: the squared output error after the reconstruction.
    """
    chunks = map(mlp.compute_activations, inputs.split(_CHUNK_SIZE))
    moments = sum((chunk.T @ chunk for chunk in chunks), torch.zeros(()))
    precision = torch.linalg.inv(_add_ridge(moments))
    saliency = get_weight(mlp.down).float().square().sum(0).to(precision) / precision.diagonal()
    indices = saliency.topk(count, largest=False).indices.sort().values
    reconstruction = -torch.linalg.solve(precision[indices][:, indices], precision[indices])
    return indices.cpu(), reconstruction.index_fill(1, indices, 0).to("cpu", torch.float32)


def _add_ridge(moments: torch.Tensor) -> torch.Tensor:
    regularized = moments.double()
    regularized.diagonal().add_(_RIDGE * regularized.diagonal().mean() + 1e-12)
    return regularized
