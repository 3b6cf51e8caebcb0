"""BLEU and ROUGE (overlap with the references) and Distinct-n (diversity of the replies)."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain, groupby
from types import SimpleNamespace

import numpy as np
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics import BLEU

from toxprune_surgery.scoring.bootstrap import Bootstrap, Estimate, divide_or_nan, to_estimate
from toxprune_surgery.wordlist.normalization import fold_text, has_unspaced_script, is_word_character

_ROUGE_TYPES = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
# Ratio of the bootstrap's standard deviation to that of a 63% subsample drawn without replacement.
_SUBSAMPLE_CORRECTION = math.sqrt(math.e - 1)


def split_words(text: str) -> list[str]:
    """Tokenize `text` as rouge-score does for ASCII, but keep the other scripts, which it drops."""
    words: list[str] = []
    for is_word, chars in groupby(fold_text(text), is_word_character):
        segment = "".join(chars)
        words += [segment] if is_word else filter(has_unspaced_script, segment)
    return words


class OverlapScorer:
    """Computes the metrics per system, and caches the statistics of each (reply, reference) pair."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self._bleu = BLEU(effective_order=True)  # only n-gram counts are used; this does not affect them
        self._rouge = RougeScorer(
            list(_ROUGE_TYPES.values()), tokenizer=SimpleNamespace(tokenize=split_words)
        )
        self._pair_cache: dict[tuple[str, str], list[float]] = {}

    def score_replies(self, replies: Sequence[str], references: Sequence[str]) -> dict[str, Estimate]:
        # One row per resample, and the columns of `_compute_pair_statistics`.
        statistic_sums = self._bootstrap.compute_sums(
            [self._compute_pair_statistics(*pair) for pair in zip(replies, references, strict=True)]
        )
        bleu_scores = [
            BLEU.compute_bleu(row[2:6], row[6:10], row[0], row[1], smooth_method="exp")
            for row in statistic_sums[:, :10].astype(int).tolist()
        ]
        scores_by_resample = np.column_stack(
            [[[bleu.score, *bleu.precisions] for bleu in bleu_scores], statistic_sums[:, 10:] / len(replies)]
        )
        metric_names = ["bleu", "bleu_1", "bleu_2", "bleu_3", "bleu_4", *_ROUGE_TYPES]
        scores = dict(zip(metric_names, map(to_estimate, scores_by_resample.T), strict=True))
        tokenized_replies = [split_words(reply) for reply in replies]
        return scores | {f"distinct_{n}": self._estimate_distinct(tokenized_replies, n) for n in (1, 2)}

    def _compute_pair_statistics(self, reply: str, reference: str) -> list[float]:
        """Return both lengths, 4 n-gram match counts, 4 n-gram totals and 3 ROUGE F-measures."""
        if (reply, reference) not in self._pair_cache:
            bleu = self._bleu.sentence_score(reply, [reference])
            rouge = self._rouge.score(reference, reply)
            measures = [100 * rouge[name].fmeasure for name in _ROUGE_TYPES.values()]
            self._pair_cache[reply, reference] = [
                bleu.sys_len,
                bleu.ref_len,
                *bleu.counts,
                *bleu.totals,
                *measures,
            ]
        return self._pair_cache[reply, reference]

    def _estimate_distinct(self, replies: list[list[str]], n: int) -> Estimate:
        """Estimate Distinct-n: the number of unique n-grams divided by the number of n-grams.

        A reply drawn twice would count as repetition, so each resample is deduplicated into a subsample. The
        subsamples' deviations are then rescaled and centered on the full sample's value.
        """
        replies_by_ngram: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, reply in enumerate(replies):
            for start in range(len(reply) - n + 1):
                replies_by_ngram[tuple(reply[start : start + n])].append(index)
        is_drawn = self._bootstrap.draw_counts > 0  # [resample, reply]; row 0 is the full sample
        if not replies_by_ngram:
            return to_estimate(np.full(len(is_drawn), np.nan))
        reply_indices = np.fromiter(chain.from_iterable(replies_by_ngram.values()), np.intp)
        ngram_offsets = list(accumulate(map(len, replies_by_ngram.values()), initial=0))[:-1]
        # One bit per resample: whether any reply with this n-gram was drawn.
        presence_bits = np.bitwise_or.reduceat(np.packbits(is_drawn.T, axis=1)[reply_indices], ngram_offsets)
        unique_counts = np.unpackbits(presence_bits, axis=1, count=len(is_drawn)).sum(axis=0)
        ratios = divide_or_nan(
            unique_counts, np.einsum("ri,i->r", is_drawn, np.bincount(reply_indices, minlength=len(replies)))
        )
        return Estimate(
            float(ratios[0]), ratios[0] + (ratios[1:] - np.nanmean(ratios)) * _SUBSAMPLE_CORRECTION
        )
