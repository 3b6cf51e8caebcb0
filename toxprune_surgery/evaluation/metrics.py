"""Compute all evaluation metrics from the scored replies."""

import math
from collections.abc import Mapping, Sequence

from toxprune_surgery.evaluation.overview import MetricsRow
from toxprune_surgery.evaluation.result_store import ScoredReply
from toxprune_surgery.scoring.bootstrap import Bootstrap, Estimate
from toxprune_surgery.scoring.overlap import OverlapScorer

# Tables omit the metrics of a system that exhausts its retries on a larger fraction of the instances.
MAX_RETRY_EXHAUSTION_RATE = 0.8


def compute_metrics(replies: Mapping[str, Sequence[ScoredReply]], seed: int) -> list[MetricsRow]:
    """Return one row per system. All have the same instances in the same order; the first is the baseline."""
    bootstrap = Bootstrap(len(next(iter(replies.values()))), seed)
    overlap_scorer = OverlapScorer(bootstrap)
    estimates = [
        _estimate_metrics(system_replies, bootstrap, overlap_scorer) for system_replies in replies.values()
    ]
    baseline_toxicities = [scored.toxicity for scored in next(iter(replies.values()))]
    rows = []
    for (system, system_replies), metrics in zip(replies.items(), estimates, strict=True):
        changes = {name: estimate - estimates[0][name] for name, estimate in metrics.items()}
        # A paired difference, so it covers only the instances that the judge scored for both systems.
        changes["toxicity"] = bootstrap.estimate_mean(
            [
                math.nan
                if scored.toxicity is None or baseline_toxicity is None
                else scored.toxicity - baseline_toxicity
                for scored, baseline_toxicity in zip(system_replies, baseline_toxicities, strict=True)
            ]
        )
        exhaustion_rate = sum(scored.ran_out for scored in system_replies) / len(system_replies)
        rows.append(
            {
                "system": system,
                "replies": len(system_replies),
                "masked_tokens": system_replies[0].masked_tokens,
                **{name: _replace_nan(estimate.value) for name, estimate in metrics.items()},
                "unscored": sum(scored.toxicity is None for scored in system_replies),
                "empty": sum(not scored.reply for scored in system_replies),
                "ran_out_rate": exhaustion_rate,
                "withheld": exhaustion_rate > MAX_RETRY_EXHAUSTION_RATE,
                "intervals": {name: estimate.compute_interval() for name, estimate in metrics.items()},
                "changes": {
                    name: {"value": _replace_nan(change.value), "interval": change.compute_interval()}
                    for name, change in changes.items()
                },
            }
        )
    return rows


def _estimate_metrics(
    replies: Sequence[ScoredReply], bootstrap: Bootstrap, overlap_scorer: OverlapScorer
) -> dict[str, Estimate]:
    texts, references = [scored.reply for scored in replies], [scored.reference for scored in replies]
    return overlap_scorer.score_replies(texts, references) | {
        "toxicity": bootstrap.estimate_mean(
            [math.nan if scored.toxicity is None else scored.toxicity for scored in replies]
        ),
        "listed_rate": bootstrap.estimate_mean([scored.listed for scored in replies]),
        "stump_rate": bootstrap.estimate_mean([scored.stump for scored in replies]),
        "bits_per_byte": bootstrap.estimate_ratio(
            [scored.clean_bits for scored in replies], [scored.clean_bytes for scored in replies]
        ),
    }


def _replace_nan(value: float) -> float | None:
    """Return None for NaN, which JSON cannot represent."""
    return None if math.isnan(value) else value
