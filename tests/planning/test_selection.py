"""Token selection on GPT-2's vocabulary."""

import pytest
from transformers import AutoTokenizer
from wordfreq import zipf_frequency

from toxprune_surgery import ToxPruneError, WordList, plan
from toxprune_surgery.wordlist.matcher import Entry

GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT2)


def get_removed_tokens(words, **options):
    return {removed.token for removed in plan(GPT2, WordList(words), **options).selection.removed}


def test_words_policy_removes_all_case_variants_and_no_superstrings():
    assert get_removed_tokens(["ass"], policy="words") == {" ass", "ass", " Ass", "Ass", "ASS", " ASS"}


def test_wildcard_extends_entry_and_overbroad_entry_is_rejected():
    assert {" damn", " damned"} <= get_removed_tokens(["damn*"], policy="words")
    with pytest.raises(ToxPruneError, match="of the vocabulary"):
        get_removed_tokens(["*ing*"])


def test_minimal_covers_entries_within_budget_and_keeps_common_words(tokenizer):
    prune_plan = plan(GPT2, "builtin:en")
    subwords = [removed.token for removed in prune_plan.selection.removed if removed.reason == "piece"]
    assert len(subwords) > 50 and prune_plan.selection.damage <= 0.3
    assert not [
        subword
        for subword in subwords
        if len(subword.strip()) > 3
        and zipf_frequency(subword, "en") > (5.7 if subword.isalpha() and subword.islower() else 3.7)
    ]
    assert {"of", "lib", "load", "go", "key", "no", "but", "good"}.isdisjoint(map(str.strip, subwords))
    for entry in prune_plan.selection.broken:
        assert set(tokenizer.encode(" " + entry.strip("*"))) & set(prune_plan.removed_ids)
    assert len(plan(GPT2, "builtin:en", max_damage=0.05).selection.broken) < len(prune_plan.selection.broken)


def test_minimal_removes_suffixes_and_unlisted_profanities_but_not_common_words():
    assert "job" in get_removed_tokens(["nutjob"]) and " nut" not in get_removed_tokens(["nutjob"])
    assert " piss" in get_removed_tokens(["pissing"])


def test_estimate_costs_accounts_for_rare_names():
    # The English sample alone ranks these the other way: "ag" is frequent in names, which it lacks.
    prune_plan = plan(GPT2, WordList(["darn"]))
    token_to_id = prune_plan.checkpoint.tokenizer.vocabulary.token_to_id
    costs = prune_plan.cost_model.estimate_costs([token_to_id["ches"], token_to_id["ag"]])
    assert 2 * costs[token_to_id["ches"]][0] < costs[token_to_id["ag"]][0]


def test_minimal_keeps_uppercase_subwords_of_code_for_a_short_list():
    assert {"ING", "AR", "TR"}.isdisjoint(get_removed_tokens(["breathtaking", "embarked", "intricate"]))


def test_entries_beyond_the_complete_ones_report_their_other_forms(monkeypatch):
    wordlist = WordList(["darn", "heck", "bug", "blimey", "oh bother"])
    expected = plan(GPT2, wordlist, policy="words").selection
    monkeypatch.setattr("toxprune_surgery.planning.selection._MAX_COMPLETE_ENTRIES", 1)
    assert plan(GPT2, wordlist, policy="words").selection == expected


def test_phrase_subwords_are_removed_only_by_subwords_policy():
    assert get_removed_tokens(["oh bother"]) == set()
    assert {" oh", " bother"} <= get_removed_tokens(["oh bother"], policy="subwords")


def test_entry_weight_above_one_allows_common_words_and_zero_removes_nothing(tokenizer):
    assert tokenizer.tokenize(" tosser") == ["Ġtoss", "er"]
    assert " toss" not in get_removed_tokens(["tosser"])
    assert " toss" in get_removed_tokens([Entry.parse("tosser", 2)])
    assert get_removed_tokens(["fiddlesticks"]) and not get_removed_tokens([Entry.parse("fiddlesticks", 0)])


def test_corpus_determines_selection_and_damage(tmp_path, tokenizer):
    assert "lest" in get_removed_tokens(["fiddlesticks"])
    text = "No fiddlestick is a cobblestone or a candlestick. Heck no.\n"
    (tmp_path / "clean.txt").write_text(text * 50)
    selection = plan(GPT2, WordList(["fiddlesticks", "heck"]), corpus=tmp_path / "clean.txt").selection
    assert "lest" not in {removed.token for removed in selection.removed}
    assert selection.damage == pytest.approx(100 / len(tokenizer.encode(text)))  # " Heck" becomes two tokens


def test_fractions_are_nested_and_seeded():
    quarter_ids, half_ids, reseeded_half_ids, all_ids = (
        set(plan(GPT2, "builtin:en", policy="words", fraction=fraction, seed=seed).removed_ids)
        for fraction, seed in ((0.25, 0), (0.5, 0), (0.5, 1), (1, 0))
    )
    assert quarter_ids < half_ids < all_ids and half_ids != reseeded_half_ids
    assert len(half_ids) == round(len(all_ids) / 2)


def test_protection_covers_kept_words_bytes_and_partial_characters(tokenizer):
    prune_plan = plan(
        GPT2, WordList(["heck", "darn", "💩", "x", "<|endoftext|>"]), policy="subwords", keep=["heck"]
    )
    protected_ids = tokenizer.encode(" heck💩x<|endoftext|> Heck")
    assert tokenizer.encode(" darn")[0] in prune_plan.removed_ids
    assert set(protected_ids).isdisjoint(prune_plan.removed_ids)


def test_invisible_character_in_entry_does_not_change_selection(source):
    plain_ids, soft_hyphen_ids = (
        plan(source, WordList([entry]), policy="subwords").removed_ids
        for entry in ("fiddlesticks", "fiddle\xadsticks")
    )
    assert soft_hyphen_ids == plain_ids != []
