"""A plan's reported damage, compared with stock tokenizers on text that the plan has not seen."""

import inspect
import json
import unicodedata

import pytest
import tiny
import tokenizers
import wordfreq
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from toxprune_surgery import ToxPruneError, WordList, load_wordlist, plan, prune
from toxprune_surgery.planning.subword_selection import UncoveredReason
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.llama_cpp import PROBE_TEXT
from toxprune_surgery.tokenizer.retokenization import count_tokens_without
from toxprune_surgery.wordlist.frequencies import load_frequency_bands
from toxprune_surgery.wordlist.matcher import Entry

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
THAI = "ฉันชอบกินข้าวกับไข่ทุกเช้า แล้วเดินไปทำงานที่ร้านขายหนังสือใกล้บ้าน ตอนเย็นฝนตกหนักมาก เราจึงนั่งรถกลับด้วยกัน"


def build_pruned_tokenizer(prune_plan):
    tokenizer = prune_plan.checkpoint.tokenizer
    id_map = IdMap(
        tuple(prune_plan.removed_ids), len(tokenizer.vocabulary), prune_plan.selection_options.keep_ids
    )
    return tokenizers.Tokenizer.from_str(json.dumps(tokenizer.build_pruned_spec(id_map)))


def get_uncovered_primary_forms(prune_plan):
    return {item.entry for item in prune_plan.selection.survivors if item.usual}


@pytest.fixture(scope="module", params=[GPT2, SMOLLM2])
def prune_plan(request):
    return plan(request.param, "builtin:en")


def test_default_plan_preserves_common_words_and_compounds(prune_plan):
    original, pruned = (
        AutoTokenizer.from_pretrained(str(prune_plan.checkpoint.source)),
        build_pruned_tokenizer(prune_plan),
    )
    text = "Check the house, assistant: state-of-the-art.\nimport matplotlib\nfile.load(key) # go, no-good"
    assert pruned.encode(text).tokens == original.tokenize(text)


def test_damage_on_unseen_code_is_within_budget(prune_plan):
    import jinja2.compiler
    import jinja2.environment
    import jinja2.filters

    text = "".join(map(inspect.getsource, (jinja2.compiler, jinja2.environment, jinja2.filters)))
    original = tokenizers.Tokenizer.from_str(json.dumps(prune_plan.checkpoint.tokenizer.spec))
    assert len(build_pruned_tokenizer(prune_plan).encode(text)) <= 1.003 * len(original.encode(text))
    assert 0 < prune_plan.selection.damage <= 0.3 and prune_plan.to_json()["damage_languages"] == ["en"]


def test_minimal_removes_subwords_only_for_covered_primary_forms(prune_plan):
    uncovered = get_uncovered_primary_forms(prune_plan)
    encoder = prune_plan.checkpoint.tokenizer.encoder
    covered = [entry.text for entry in prune_plan.wordlist if entry.text not in uncovered]
    forms = [
        separator + form
        for word in covered
        for form in (word, word.title(), word.upper())
        for separator in " \n"
    ]
    forms += [form.capitalize() for form in covered]
    used_ids = {token_id for token_ids in encoder.encode(forms) for token_id in token_ids}
    assert {token.id for token in prune_plan.selection.removed if token.reason == "piece"} <= used_ids


def test_minimal_prioritizes_profanities_over_rare_entries():
    rare_words = WordList(word for word in wordfreq.top_n_list("en", 60_000)[30_000::30] if len(word) > 7)
    profanities = {entry.text for entry in load_wordlist("builtin:en")}
    common_profanities = {word for word in profanities if wordfreq.zipf_frequency(word, "en") > 2.5}
    baseline = get_uncovered_primary_forms(plan(GPT2, "builtin:en"))
    with_rare_words = get_uncovered_primary_forms(plan(GPT2, ["builtin:en", rare_words]))
    newly_uncovered = (with_rare_words - baseline) & common_profanities
    assert len(newly_uncovered) <= 0.1 * len(common_profanities)


def test_corpus_damage_includes_unreachable_tokens(tmp_path):
    (tmp_path / "clean.txt").write_text(text := "The ambassador may assist an associate.\n")
    options = {"policy": "words", "corpus": tmp_path / "clean.txt"}
    assert plan(GPT2, WordList(["ass"]), **options).selection.damage == 0
    prune_plan = plan(GPT2, WordList(["ass"]), keep_ids=True, **options)
    pruned = build_pruned_tokenizer(prune_plan)
    pruned.model.ignore_merges = False
    growth = len(pruned.encode(text)) / len(AutoTokenizer.from_pretrained(GPT2).encode(text)) - 1
    assert growth > 0.3 and prune_plan.selection.damage == pytest.approx(100 * growth)


def test_minimal_preserves_letters_and_length_of_unsampled_script(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in", tiny.build_tokenizer(text=[THAI, *THAI, *tiny.TEXT] * 2))
    prune_plan = plan(source, WordList(["ขยะ", "งอก", "darn"]), max_damage=100)
    assert not [
        removed_token
        for removed_token in prune_plan.selection.removed
        if sum(unicodedata.category(character) == "Lo" for character in removed_token.token) == 1
    ]
    prune_plan = plan(source, WordList(["ขยะ", "งอก", "darn"]))
    assert len(build_pruned_tokenizer(prune_plan).encode(THAI)) == len(
        AutoTokenizer.from_pretrained(source).encode(THAI)
    )


def test_uncovered_entries_report_reason_and_form_in_frequency_order():
    wordlist = WordList(["blimey", "darn", "oh bother", "tosser", Entry.parse("fiddlesticks", 0), "heck"])
    selection = plan(GPT2, wordlist, max_damage=0).selection
    uncovered = {item.entry: item for item in selection.survivors}
    assert uncovered["oh bother"].reason == UncoveredReason.PHRASE
    assert uncovered["fiddlesticks"].reason == UncoveredReason.ZERO_WEIGHT
    assert uncovered["tosser"].usual and uncovered["tosser"].tokens == (" toss", "er")
    assert not uncovered["darn"].usual and "darn" not in selection.broken
    assert selection.spellable.index("tosser") < selection.spellable.index("fiddlesticks")

    selection = plan(GPT2, WordList(["bug", "ass"]), policy="words").selection
    assert selection.broken == ("ass",) and selection.spellable_in_capitals == ("bug",)
    assert [(item.written, item.reason) for item in selection.survivors] == [("BUG", UncoveredReason.POLICY)]


def test_minimal_removes_no_subwords_for_uncoverable_entry():
    # " z" and "x" are letters, so only the non-primary forms of this entry have a removable subword.
    selection = plan(GPT2, WordList([Entry.parse("zx", 1000)]), max_damage=5).selection
    assert not selection.has_removed_subwords
    assert [(item.usual, item.reason) for item in selection.survivors] == [(True, UncoveredReason.PROTECTED)]


def test_second_prune_subtracts_previous_damage_from_budget(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in", AutoTokenizer.from_pretrained(GPT2))
    first_result = prune(source, "builtin:en", output=tmp_path / "out", verify="none")
    first_damage = first_result.plan.selection.damage
    with pytest.raises(ToxPruneError, match="would remove nothing"):
        prune(first_result.output, "builtin:en", output=tmp_path / "again")
    other_wordlist = WordList(["fiddlesticks", "balderdash", "heck"])
    second_plan = plan(first_result.output, other_wordlist)
    assert second_plan.selection.earlier.damage == pytest.approx(first_damage, abs=1e-4)
    assert second_plan.selection.has_removed_subwords
    assert (
        first_damage - 1e-4 <= second_plan.selection.damage <= 0.3 and "pruned before" in second_plan.notes[0]
    )
    assert not plan(
        first_result.output, other_wordlist, max_damage=first_damage / 2
    ).selection.has_removed_subwords


def test_llama_cpp_probe_is_protected_and_listed_probe_word_gets_note():
    original = AutoTokenizer.from_pretrained(GPT2)
    wordlist = WordList([Entry.parse(word, 1000) for word in ("emojis", "concatenated", "darn")])
    for policy in ("minimal", "subwords"):
        prune_plan = plan(GPT2, wordlist, policy=policy, keep_ids=True, max_damage=50)
        assert (
            build_pruned_tokenizer(prune_plan).encode(PROBE_TEXT).ids == original.encode(PROBE_TEXT)
            and not prune_plan.notes
        )
    (note,) = plan(GPT2, WordList(["tea"]), keep_ids=True).notes
    assert "llama.cpp" in note and "' tea'" in note


def test_protected_token_gets_note_and_its_entry_is_uncovered():
    prune_plan = plan(SMOLLM2, WordList(["ass"]), policy="words")
    assert prune_plan.selection.spellable == ("ass",) and "can still generate 'ass'" in prune_plan.notes[0]


@settings(max_examples=60)
@given(st.sampled_from(tiny.FAMILIES), st.data())
def test_count_tokens_without_matches_tokenizers_library(family, data):
    tokenizer = Tokenizer(json.loads(tiny.build_tokenizer(family).backend_tokenizer.to_str()), {})
    vocabulary = tokenizer.vocabulary
    text = data.draw(st.sampled_from(sorted({word.strip(".,?") for word in " ".join(tiny.TEXT).split()})))
    (word,) = tokenizer.encoder.encode([text])
    removed_ids = {
        token_id for token_id in word if not vocabulary.is_base_token(token_id) and data.draw(st.booleans())
    }
    spec = tokenizer.build_pruned_spec(IdMap(tuple(sorted(removed_ids)), len(vocabulary), keep_ids=True))
    encoding = tokenizers.Tokenizer.from_str(json.dumps(spec)).encode(text, add_special_tokens=False)
    assert count_tokens_without(tokenizer, tuple(word), removed_ids) == len(encoding)


@pytest.mark.parametrize(("language", "list_name"), [("en", "small"), ("en", "best"), ("ko", "best")])
def test_frequency_bands_match_wordfreq(language, list_name):
    bands = load_frequency_bands(language, list_name)
    frequencies = {word: frequency for frequency, words in bands for word in words}
    assert frequencies == wordfreq.get_frequency_dict(language, list_name)
