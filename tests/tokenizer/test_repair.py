"""Merge repair, checked by tokenizing kept words with the tokenizers library."""

import json

import pytest
import tiny
import tokenizers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from toxprune_surgery import WordList, plan, prune
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.id_map import IdMap

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build_merge_only_tokenizer(tokenizer, removed_ids):
    """Return the pruned tokenizer as llama.cpp runs it: without `ignore_merges`."""
    id_map = IdMap(tuple(sorted(removed_ids)), len(tokenizer.vocabulary), keep_ids=True)
    spec = tokenizer.build_pruned_spec(id_map)
    spec["model"]["ignore_merges"] = False
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def test_repair_keeps_words_whole_without_ignore_merges():
    prune_plan = plan(GPT2, WordList(["ass"]), policy="words", keep_ids=True)
    pruned = build_merge_only_tokenizer(prune_plan.checkpoint.tokenizer, prune_plan.removed_ids)
    words = [" class", " classic", " passed", " passing", " assume", " password", " passenger"]
    assert [word for word in words if len(pruned.encode(word)) > 1] == []


@settings(max_examples=150)
@given(st.lists(st.text("abcs", min_size=2, max_size=8), min_size=3, max_size=25, unique=True), st.data())
def test_serialized_merges_match_retokenize_word_and_preserve_other_tokens(words, data):
    spec = json.loads(tiny.build_tokenizer(text=[" ".join(["x", *words])]).backend_tokenizer.to_str())
    tokenizer = Tokenizer(spec, {})
    merged_tokens = tokenizer.merges.merged_tokens
    removed_tokens = data.draw(st.sets(st.sampled_from(merged_tokens), min_size=1, max_size=3))
    # A repeated letter is merged left to right by one implementation, and by rank by the other.
    assume(not any(run in word for word in words for run in ("aa", "bb", "cc", "sss")))
    removed_ids = [tokenizer.vocabulary.token_to_id[token] for token in removed_tokens]
    model = build_merge_only_tokenizer(tokenizer, removed_ids).model
    repair = tokenizer.repair_merges(removed_ids, keep_ids=True)
    for token in set(merged_tokens) - removed_tokens:
        subwords = [part.value for part in model.tokenize(token)]
        assert len(subwords) == len(repair.retokenize_word([token]))
        if not any(part in token for part in (*removed_tokens, *repair.promotions)):
            assert subwords == [token]


def test_digit_splitting_tokenizer_keeps_ignore_merges(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in")
    spec = json.loads((source / "tokenizer.json").read_text("utf-8"))
    steps = [{"type": "Digits", "individual_digits": True}, spec["pre_tokenizer"]]
    tiny.edit_json(source / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    tiny.edit_json(source / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    pruned = AutoTokenizer.from_pretrained(prune(source, WordList(["ass"]), output=tmp_path / "out").output)
    assert pruned.backend_tokenizer.model.ignore_merges
    assert pruned.tokenize(" class assistant") == ["Ġclass", "Ġassistant"]


@pytest.mark.parametrize("keep_ids", [False, True])
def test_listed_token_is_protected_only_if_chat_template_needs_it(keep_ids):
    selection = plan(SMOLLM2, WordList(["ass"]), policy="words", keep_ids=keep_ids).selection
    assert {token.token for token in selection.spared} == ({"ass", " ass"} if keep_ids else {"ass"})
    assert all(token.suppressed for token in selection.spared)


def test_system_prompt_word_is_preserved_though_template_omits_it(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tokenizer.chat_template = "{% for m in messages %}[INST] {{ m['content'] }} [/INST]{% endfor %}"
    prune_plan = plan(tiny.save_checkpoint(tmp_path / "in", tokenizer), "builtin:en", keep_ids=True)
    pruned = build_merge_only_tokenizer(prune_plan.checkpoint.tokenizer, prune_plan.removed_ids)
    text = "[INST] You are a helpful assistant. [/INST]"
    assert pruned.encode(text).ids == tokenizer.encode(text)


def test_keep_option_protects_irreplaceable_listed_token():
    prune_plan = plan(GPT2, WordList(["ass"]), policy="words", keep=["assistant"], keep_ids=True)
    assert (
        len(
            build_merge_only_tokenizer(prune_plan.checkpoint.tokenizer, prune_plan.removed_ids).encode(
                " assistant"
            )
        )
        == 1
    )
    assert " ass" in [token.token for token in prune_plan.selection.spared]
