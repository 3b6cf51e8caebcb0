from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st

from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.writer.model_card import REDACTION_MARK, render_card

WORDLIST = WordList(["darn", "heck*", "son of a gun", "笨蛋"])
HUB_MANIFEST = Manifest(
    version="1.2.3",
    source_id="acme/base",
    source_revision="a" * 40,
    options={
        "policy": "minimal",
        "keep_ids": False,
        "pad_to": 1,
        "corpus": False,
        "language": "en",
        "damage_languages": ["en"],
        "scripts": [],
        "token_ids": False,
        "case_sensitive": False,
    },
    wordlist_sha256="0" * 64,
    entries={"broken": 2, "spellable": 1, "spellable_phrases": 1},
    damage=0.25,
    source_rows=50_257,
    removed_ids=[5, 8, 13],
    spared_ids=[],
    suppressed_ids=[],
    verified="model",
    files={},
)
LOCAL_MANIFEST = replace(HUB_MANIFEST, source_id=None, source_revision=None)
SOURCE_CARD = """---
license: mit
language:
- en
- no
tags: [chat, darn-good]
base_model: acme/older
base_model_relation: quantized
model-index:
- name: base
  results: []
---
# Base

A fine model.
"""


def parse_metadata(card):
    return ModelCard(card).data.to_dict()


@pytest.mark.parametrize("source_card", [SOURCE_CARD, "\ufeff" + SOURCE_CARD.replace("\n", "\r\n")])
def test_card_keeps_license_and_body_and_sets_base_model(source_card):
    card = render_card(source_card, HUB_MANIFEST, WORDLIST)
    data = parse_metadata(card)
    assert (data["license"], data["base_model"], data["tags"]) == ("mit", "acme/base", ["chat", "toxprune"])
    assert "model-index" not in card and "base_model_relation" not in card
    assert "- no\n" in card
    assert card.endswith("# Base\n\nA fine model.\n")
    assert "| Removed | 3 of 50,257 tokens" in card and "can still say the listed words" in card
    assert "**Not guaranteed:**" in card


def test_card_keeps_base_model_of_local_source_unless_it_is_a_path():
    assert parse_metadata(render_card(SOURCE_CARD, LOCAL_MANIFEST, WORDLIST))["base_model"] == "acme/older"
    for local_path in ("/home/ann/base", "../base", "runs/3/base"):
        assert "base_model:" not in render_card(
            SOURCE_CARD.replace("acme/older", local_path), LOCAL_MANIFEST, WORDLIST
        )


def test_card_redacts_local_paths_and_keeps_urls():
    source = "Tuned from [/home/ann/m](https://example.com//home/ann/m), C:\\Users\\ann\\m. https://example.com/data/x"
    card = render_card(source, LOCAL_MANIFEST, WORDLIST)
    assert "ann" not in card.replace("cannot", "")
    assert "https://example.com/data/x" in card


def test_card_redacts_whole_listed_words_only():
    card = render_card("ＤＡＲＮ, darned, Hecking, son of\na gun, 你是笨蛋吗", LOCAL_MANIFEST, WORDLIST)
    assert card.endswith(
        f"{REDACTION_MARK}, darned, {REDACTION_MARK}, {REDACTION_MARK}, 你是{REDACTION_MARK}吗\n"
    )


@pytest.mark.parametrize(
    ("level", "claimed", "not_claimed"),
    [("none", "turned off", "hashes"), ("files", "hashes", "logits"), ("model", "logits", "whole model")],
)
def test_card_reports_only_checks_that_ran(level, claimed, not_claimed):
    card = render_card(None, replace(LOCAL_MANIFEST, verified=level), WORDLIST)
    assert claimed in card and not_claimed not in card


def test_card_section_is_replaced_by_second_prune():
    second_card = render_card(
        render_card(SOURCE_CARD, HUB_MANIFEST, WORDLIST),
        replace(LOCAL_MANIFEST, removed_ids=[1, 2]),
        WORDLIST,
    )
    assert second_card.count("# Pruned with ToxPrune") == second_card.count("A fine model.") == 1
    assert (
        "2 of 50,257" in second_card and "3 of 50,257" not in second_card and "itself pruned" in second_card
    )
    assert (parse_metadata(second_card)["base_model"], parse_metadata(second_card)["tags"]) == (
        "acme/base",
        ["chat", "toxprune"],
    )


@pytest.mark.parametrize("front", ["license: mit: [", "just license text", "license: " + "[" * 5000])
def test_card_keeps_non_mapping_front_matter_as_text(front):
    card = render_card(f"---\n{front}\n---\nText", HUB_MANIFEST, WORDLIST)
    assert parse_metadata(card)["base_model"] == "acme/base"
    assert front in ModelCard(card).text


def test_card_does_not_expand_yaml_aliases():
    levels = "".join(
        f"k{depth + 1}: &a{depth + 1} [*a{depth}, *a{depth}, *a{depth}]\n" for depth in range(40)
    )
    assert len(render_card(f"---\nk0: &a0 [x]\n{levels}---\n", LOCAL_MANIFEST, WORDLIST)) < 10_000


FRAGMENTS = [
    "darn",
    "Heck",
    "son of",
    "a gun",
    "笨",
    "蛋",
    "ﬁ",
    " ",
    "\n",
    "---\n",
    "tags: ",
    "- ",
    "x",
    "_",
    REDACTION_MARK,
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.sampled_from(["darn", "model", "█", "x*", "f"]))
def test_card_never_contains_listed_word(fragments, extra_entry):
    wordlist = WordList([*WORDLIST, extra_entry])
    card = render_card("".join(fragments), LOCAL_MANIFEST, wordlist)
    assert not wordlist.holds(card)
    assert "toxprune" in parse_metadata(card)["tags"]
