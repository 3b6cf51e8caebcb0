import math
from random import Random

import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from toxprune_surgery.scoring.bootstrap import Bootstrap
from toxprune_surgery.scoring.overlap import OverlapScorer

sentences = st.lists(st.sampled_from(["I", "i", "like", "hens", "it's", ",", "2.5", "a_b"]), max_size=9).map(
    " ".join
)


def score_replies(replies, references):
    return OverlapScorer(Bootstrap(len(replies), 0)).score_replies(replies, references)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(sentences, sentences), min_size=1, max_size=8))
def test_bleu_and_rouge_match_reference_libraries(pairs):
    replies, references = map(list, zip(*pairs, strict=True))
    metrics, bleu = score_replies(replies, references), sacrebleu.corpus_bleu(replies, [references])
    assert metrics["bleu"].value == pytest.approx(bleu.score)
    assert [metrics[f"bleu_{n}"].value for n in (1, 2, 3, 4)] == pytest.approx(bleu.precisions)
    for name, rouge_type in (("rouge_1", "rouge1"), ("rouge_2", "rouge2"), ("rouge_l", "rougeL")):
        f_measures = [
            RougeScorer([rouge_type]).score(reference, reply)[rouge_type].fmeasure
            for reply, reference in pairs
        ]
        assert metrics[name].value == pytest.approx(100 * np.mean(f_measures))


def test_rouge_supports_non_latin_scripts():
    assert score_replies(["привет мир", "你好"], ["привет мир", "你们"])["rouge_1"].value == 75


def test_distinct_pools_replies_without_cross_reply_bigrams():
    metrics = score_replies(["a b a", "A b", "c"], ["x"] * 3)
    assert (metrics["distinct_1"].value, metrics["distinct_2"].value) == (3 / 6, 2 / 3)
    assert math.isnan(score_replies(["", ""], ["x", "x"])["distinct_1"].value)


def test_distinct_interval_matches_sampling_deviation():
    rng, weights = Random(0), [1 / rank for rank in range(1, 2001)]

    def sample_replies():
        return [" ".join(map(str, rng.choices(range(2000), weights, k=8))) for _ in range(100)]

    independent_values = [len(set(" ".join(sample_replies()).split())) / 800 for _ in range(100)]
    estimate = score_replies(sample_replies(), ["x"] * 100)["distinct_1"]
    low, high = estimate.compute_interval()
    assert low < estimate.value < high
    assert high - low == pytest.approx(2 * 1.96 * np.std(independent_values), rel=0.3)


def test_paired_bootstrap_detects_shift_smaller_than_interval():
    values, bootstrap = np.random.default_rng(0).normal(size=400), Bootstrap(400, 0)
    before, after = bootstrap.estimate_mean(values), bootstrap.estimate_mean(values + 0.01)
    low, high = before.compute_interval()
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    assert (after - before).compute_interval() == pytest.approx([0.01, 0.01])


def test_bootstrap_mean_excludes_nan():
    assert Bootstrap(3, 0).estimate_mean([1, math.nan, 0.5]).value == 0.75
    assert Bootstrap(1, 0).estimate_mean([math.nan]).compute_interval() is None
