"""Plans for punctuation, scripts, token ids, case-sensitive entries and exceptions."""

import json

import pytest
import regex
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from toxprune_surgery import ToxPruneError, WordList, inspect, plan, prune, verify
from toxprune_surgery.cli.app import app

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL_TEXT = [
    *tiny.TEXT,
    "我们今天去中国，你好 中国人 不是 一个 人。 文字 文学 文化 数字 故事",
    "ありがとう カタカナ 안녕하세요 привет мир 😀😀 😁 😂 — ䷀ ䷁",
]


def get_removed_tokens(prune_plan):
    return {token.token for token in prune_plan.selection.removed}


@pytest.fixture(scope="module", params=tiny.FAMILIES[:2])
def han_result(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("han")
    source = tiny.save_checkpoint(
        directory / "in", tiny.build_tokenizer(request.param, text=MULTILINGUAL_TEXT)
    )
    result = prune(source, "script:Han", output=directory / "out", verify="files")
    return result, *map(AutoTokenizer.from_pretrained, (source, result.output))


def test_script_leaves_no_token_with_a_member_and_reports_no_damage(han_result):
    result, source, pruned = han_result

    def find_han_tokens(tokenizer):
        return [
            text
            for token_id in range(len(tokenizer))
            if regex.search(r"\p{Han}", text := tokenizer.decode([token_id]))
        ]

    assert len(find_han_tokens(source)) > 10 and find_han_tokens(pruned) == []
    assert result.plan.selection.damage == 0 and result.plan.selection.broken == ("script:Han",)
    assert "script:Han" in (result.output / "README.md").read_text("utf-8")
    assert any("from the single bytes" in note for note in result.plan.notes)


@settings(max_examples=60)
@given(text=st.text("".join(sorted(set("".join(MULTILINGUAL_TEXT)))), max_size=12))
def test_script_prune_encodes_any_input_and_other_scripts_as_before(han_result, text):
    _, source, pruned = han_result
    assert pruned.decode(pruned.encode(text)) == source.decode(source.encode(text))
    other_text = regex.sub(r"\p{Han}", "", text)
    assert pruned.tokenize(other_text) == source.tokenize(other_text)


def test_script_prune_suppresses_the_lead_byte_of_common_members_only(han_result):
    result, _, pruned = han_result
    suppressed_ids = set(GenerationConfig.from_pretrained(result.output).suppress_tokens)
    for character in "一中文龍":
        assert not suppressed_ids.isdisjoint(pruned.encode(character))
    assert suppressed_ids.isdisjoint(pruned.encode("ありがとう，안녕 привет 😀 — ヲ"))


def test_script_ignores_match_limit_and_leaves_budget_to_words(tmp_path):
    assert len(plan(GPT2, WordList(["script:Latin"])).removed_ids) > 40_000
    (corpus := tmp_path / "clean.txt").write_text("The 中国 team won 中文 awards.\n" * 5, "utf-8")
    word_plan, combined_plan = (
        plan(SMOLLM2, WordList(["fiddlesticks", *classes]), corpus=corpus) for classes in ([], ["script:Han"])
    )
    assert word_plan.selection.has_removed_subwords and combined_plan.selection.damage == 0
    assert set(word_plan.removed_ids) < set(combined_plan.removed_ids)


def test_script_characters_without_byte_fallback_are_suppressed(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in", tiny.build_tokenizer("unigram"))
    selection = plan(source, WordList(["script:Latin"])).selection
    assert "q" in {token.token for token in selection.spared if token.suppressed}
    assert selection.spellable == ("script:Latin",)


def test_emoji_removes_exclusive_fragments_and_keeps_shared_ones():
    prune_plan = plan(GPT2, "builtin:emoji")
    token_bytes = prune_plan.checkpoint.tokenizer.vocabulary.token_bytes
    masked_bytes = {token_bytes[token_id] for token_id in prune_plan.masked_ids}
    assert {b"\xf0\x9f\x98", " 🙂".encode()} <= masked_bytes
    assert masked_bytes.isdisjoint([b"\xf0", b"\xe2", b"\xf0\x9f", "—".encode(), b"1", b"#"])


@pytest.mark.parametrize("entry", ["-", "U+002D", "=", "(", "[*]", ","])
def test_damage_counts_listed_punctuation(entry):
    prune_plan = plan(SMOLLM2, WordList([entry]))
    assert prune_plan.selection.damage > 0.3 and "exceeds --max-damage" in prune_plan.notes[0]


def test_em_dash_entry_keeps_hyphen_and_has_verified_damage(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in", AutoTokenizer.from_pretrained(GPT2))
    result = prune(source, WordList(["—"]), output=tmp_path / "out", verify="files")
    assert all("—" in token for token in get_removed_tokens(result.plan)) and not result.plan.selection.spared
    assert result.plan.selection.damage > 0.02 and "damage as stated" in result.report.passed


def test_summary_names_the_language_that_entries_imply(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in", tiny.build_tokenizer(text=MULTILINGUAL_TEXT))
    output = prune(source, WordList(["一", "不", "人"]), output=tmp_path / "out", verify="none").output
    assert "English, Chinese and source code" in inspect(output).facts["Clean text"]


def test_case_sensitive_entry_keeps_other_cases():
    prune_plan = plan(GPT2, WordList(["Apple", "Fiddlesticks"], case_sensitive=True))
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    assert {"Apple", " Apple"} <= get_removed_tokens(prune_plan)
    assert set(prune_plan.removed_ids).isdisjoint(tokenizer.encode(" apple\napple APPLE"))
    assert prune_plan.selection.broken == ("Apple", "Fiddlesticks")


def test_affected_words_omit_other_case_of_case_sensitive_entry():
    prune_plan = plan(GPT2, WordList(["Target"], case_sensitive=True), policy="words")
    (token_id,) = AutoTokenizer.from_pretrained(GPT2).encode(" Target")
    affected_words = prune_plan.find_affected_words()[token_id]
    assert "targeted" in affected_words and "target" not in affected_words


def test_kept_phrase_keeps_its_tokens_unsuppressed():
    prune_plan = plan(GPT2, WordList(["Amazon", "heck"]), keep=["Amazon rainforest"], policy="subwords")
    phrase_ids = AutoTokenizer.from_pretrained(GPT2).encode("Amazon rainforest, the Amazon rainforest")
    assert " heck" in get_removed_tokens(prune_plan) and set(phrase_ids).isdisjoint(prune_plan.masked_ids)
    assert "Amazon" in prune_plan.selection.spellable and "any context" in prune_plan.notes[0]


def test_token_ids_work_without_wordlist_in_prune_card_and_verify(source, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source)
    word_id, letter_id, other_id = tokenizer.convert_tokens_to_ids(["Ġweather", "q", "Ġgrass"])
    (ids_path := tmp_path / "ids.json").write_text(json.dumps([word_id, letter_id, tokenizer.eos_token_id]))
    output = tmp_path / "out"
    arguments = ["prune", source, "--token-ids", ids_path, "-o", output, "--verify", "files", "--json"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert [(token["id"], token["reason"]) for token in json.loads(result.stdout)["removed"]] == [
        (word_id, "id")
    ]
    pruned = AutoTokenizer.from_pretrained(output)
    assert pruned.convert_ids_to_tokens(GenerationConfig.from_pretrained(output).suppress_tokens) == ["q"]
    assert "token ids from a file" in (output / "README.md").read_text("utf-8")
    assert verify(output, source=source, token_ids=ids_path, level="files").ok
    ids_path.write_text(json.dumps([word_id, other_id]))
    (difference,) = verify(output, token_ids=ids_path, level="files").differences
    assert str(other_id) in difference


def test_token_ids_reject_unknown_id_and_hardening_without_wordlist(source, tmp_path):
    (ids_path := tmp_path / "ids.json").write_text("[300, 99999]")
    with pytest.raises(ToxPruneError, match=r"not among this tokenizer's .* 99999"):
        plan(source, token_ids=ids_path)
    with pytest.raises(ToxPruneError, match="needs a word list"):
        prune(source, token_ids=ids_path, harden=True, output=tmp_path / "out")
