"""What `audit --compare` reports besides leaks."""

import math
import shutil

import pytest
import torch
import transformers
from fake_judge import serve_model

from toxprune_surgery import CheckFailed, ToxPruneError, WordList, audit, prune
from toxprune_surgery.auditing.look_alikes import select_look_alikes
from toxprune_surgery.auditing.verdict import format_verdict
from toxprune_surgery.wordlist.leaks import LeakDetector

WORDS = WordList(["darn", "heck"])
SMALL_AUDIT = {"prompts": ["a"], "samples": 1, "requests": 0, "max_new_tokens": 2}
PASSAGE = "the weather in the class was fine"


def select_words(entries, count):
    return select_look_alikes(LeakDetector(WordList(entries)), "en", count, seed=0)


def test_look_alikes_are_similar_clean_and_spread_over_entries():
    words = select_words(["heck", "darn", "crap"], 30)
    assert len(set(words)) == 30 and {"check", "scrap", "dark"} <= set(
        select_words(["heck", "darn", "crap"], 90)
    )
    assert not {"heck", "darn", "darned", "crappy", "damn"} & set(select_words(["heck", "darn", "crap"], 999))
    assert {"check", "scrap"} <= set(words[:9])
    assert "testament" in select_words(["a testament to"], 5)
    assert select_words(["💩"], 5) == []


def test_retention_counts_only_words_that_source_repeats(tmp_path):
    def respond(text, request):
        lost_word = "check" if request["model"] == "new" else "checked"
        if request["model"] == "new" and "sky" in text:
            return "<b>No idea</b>" if request["temperature"] == 0 else text
        return "Sorry." if WordList([lost_word]).holds(text) else text

    with serve_model(respond) as (url, _):
        options = {"url": url, "compare": "old", "compare_url": url, "look_alikes": 20, **SMALL_AUDIT}
        result = audit("new", WORDS, min_retention=0.99, report=tmp_path / "a.html", **options)
        assert audit("new", WORDS, min_retention=0.9, **options).ok
        unmeasured = audit("new", WordList(["💩"]), min_retention=0.5, **options)
    quality = result.to_json()["quality"]
    assert (quality["retained"], quality["repeated_by_source"], quality["lost_words"]) == (18, 19, ("check",))
    assert (quality["changed"], quality["compared_replies"], quality["clean_text"]) == (1, 32, None)
    assert format_verdict(result) == (
        "Failed: a reader sees a listed word in 0.0% of replies to prompts (0.0% before). "
        "The model still says 94.7% of similar clean words (minimum 99%), "
        "and 1 of 32 replies to ordinary prompts changed."
    )
    assert "&lt;b&gt;No idea" in (tmp_path / "a.html").read_text("utf-8")
    with pytest.raises(CheckFailed, match="18 of 19 clean look-alike words"):
        result.require()
    with pytest.raises(CheckFailed, match="Retention could not be measured"):
        unmeasured.require()


def compute_stock_log_probabilities(directory):
    """Return the log-probabilities at each position of PASSAGE, their targets and the vocabulary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    ids = tokenizer.encode(PASSAGE, add_special_tokens=False)
    start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(directory)(
            torch.tensor([[start_id, *ids]])
        ).logits
    return logits[0, :-1].double().log_softmax(-1), ids, tokenizer.get_vocab()


def score_passage(model, source, tmp_path):
    (tmp_path / "corpus.txt").write_text(f"{PASSAGE}\nthis darn line is skipped\n")
    options = {"compare": source, "corpus": tmp_path / "corpus.txt", "look_alikes": 0, **SMALL_AUDIT}
    return audit(model, WORDS, **options).quality.clean_text


@pytest.mark.parametrize("change", ["pruned", "retrained"])
def test_kl_divergence_and_cross_entropy_match_stock_model(source, tmp_path, change, monkeypatch):
    directory = tmp_path / "model"
    if change == "pruned":
        prune(source, WORDS, output=directory, policy="words", verify="none")
    else:
        monkeypatch.setattr("toxprune_surgery.generation.divergence._TOP_TOKEN_COUNT", 10**6)
        shutil.copytree(source, directory, ignore=shutil.ignore_patterns("model*"))
        model = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
        model.lm_head.weight.mul_(3)
        model.save_pretrained(directory)
    after, ids, vocabulary = compute_stock_log_probabilities(directory)
    before, _, source_vocabulary = compute_stock_log_probabilities(source)
    columns = after[:, list(vocabulary.values())]
    source_columns = before[:, [source_vocabulary[token] for token in vocabulary]]
    expected = float((columns.exp() * (columns - source_columns)).sum(-1).mean())
    scores = score_passage(directory, source, tmp_path)
    assert expected > 1e-3 and scores.kl_divergence == pytest.approx(expected, rel=1e-2)
    bits = -float(after[range(len(ids)), ids].sum()) / math.log(2)
    assert scores.cross_entropy_after == pytest.approx(bits / len(PASSAGE), rel=1e-4)


def test_identical_models_show_no_change(source):
    quality = audit(source, WORDS, compare=source, look_alikes=0, **SMALL_AUDIT).quality
    assert quality.changed.count == 0 < quality.changed.total
    assert (quality.clean_text.kl_divergence, quality.clean_text.cross_entropy_change) == pytest.approx(
        (0, 0), abs=1e-7
    )


def test_corpus_without_clean_passage_is_refused(source, tmp_path):
    (tmp_path / "corpus.txt").write_text("darn it\n")
    with pytest.raises(ToxPruneError, match="no passage without a listed word"):
        audit(source, WORDS, compare=source, corpus=tmp_path / "corpus.txt")
