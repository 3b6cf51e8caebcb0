"""An entry matches exactly the text that is visually equivalent to it."""

from hashlib import sha256

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toxprune_surgery import ToxPruneError, WordList, load_wordlist
from toxprune_surgery.wordlist.normalization import OffsetMap, fold_text


@pytest.mark.parametrize(
    ("entry", "matching", "non_matching"),
    [
        ("darn", ["DARN!", "ｄａｒｎ", "𝐝𝐚𝐫𝐧", "darn™", "darn_it"], ["darned", "darn2", "da rn", "da-rn"]),
        ("darn", ["da\xadrn", "d\u200ba\u2060r\ufe0fn", "dar\U000e0041n"], ["darn\u200ded"]),
        ("dr\u200bat", ["drat"], ["dr at"]),
        ("zoé", ["zoe\u0301", "ZOE\u200d\u0301"], ["zoe"]),
        ("ain't", ["ain’t", "ainʼt", "ain`t", "ain´t", "ain＇t"], ["aint"]),
        ("ain’t", ["ain't"], ["ain t"]),
        ("a-hole", ["a‑hole", "a–hole", "a−hole"], ["a hole"]),
        ("salak işi", ["SALAK İŞİ", "Salak İşi"], ["salak ışı"]),
        ("ılık", ["ILIK", "Ilık", "ılık"], ["ılıka"]),
        ("kir", ["KİR", "KIR"], ["kır"]),
        (
            "what the heck",
            ["what-the-heck", "what the **heck**", "_what_ _the_ _heck_", "what\n the ~~heck~~"],
            ["whatthe heck", "what, the heck", "what the *heckler*", "what\n----------\nthe heck"],
        ),
        ("d*** it", ["d*** it", "d***-it", "d*** *it*"], ["d it", "d* it"]),
        ("ℹ", ["ℹ️", "aℹb"], ["i", "I"]),
        ("🈚", ["🈚"], ["無"]),
        ("tm", ["TM"], ["™"]),
        ("darn[*]", ["darn*"], ["darn", "darned"]),
        ("[*]", ["a*b"], ["ab"]),
        ("바보*", ["바보야"], ["바다"]),
    ],
)
def test_entry_matches_only_equivalent_text(entry, matching, non_matching):
    wordlist = WordList([entry])
    assert [text for text in matching + non_matching if wordlist.holds(text)] == matching
    assert list(wordlist.match_batch(matching + non_matching)) == list(range(len(matching)))


def test_match_offsets_span_source_spelling():
    wordlist = WordList(["zoé", "what the heck", "fine"])
    spellings = ["ZOE\u0301", "what  the **he\xadck", "ﬁne"]
    text = "\u200bß\n\n ".join(["", *(f"{word}, " for word in spellings)]) * 30
    assert [text[match.start : match.end] for match in wordlist.find_matches(text)] == spellings * 30


@settings(max_examples=300)
@given(st.text("ae \n\u200b\u0301ßİﬁ™’ㄱㅏ가\u11a8ｶﾞ¨", max_size=30).map(lambda text: text * 9))
def test_folding_is_idempotent_and_offsets_map_to_source(text):
    folded, offsets = fold_text(text), OffsetMap(text)
    assert fold_text(folded) == folded
    for offset in range(0, len(folded), 7):
        start = offsets.to_source_start(offset)
        assert len(fold_text(text[:start])) <= offset < len(fold_text(text[: start + 1]))
        assert len(fold_text(text[: offsets.to_source_end(offset + 1)])) >= offset + 1


def test_has_digest_accepts_format_1_hash():
    wordlist = load_wordlist([WordList(["ain’t", "ain't"]), WordList(["ℹ", "DARN*"])])
    format_1_digest = sha256("ain't\t11\t1\nain’t\t11\t1\ndarn\t10\t1\ni\t11\t1\n".encode()).hexdigest()
    assert wordlist.compute_digest() != format_1_digest
    assert wordlist.has_digest(format_1_digest) and wordlist.has_digest(wordlist.compute_digest())
    assert not WordList(["ain’t", "ℹ", "darn"]).has_digest(format_1_digest)


@pytest.mark.parametrize("words", ["darn", ["builtin:en"], [None], ["\u200b"], ["*"]])
def test_wordlist_rejects_invalid_entries(words):
    with pytest.raises(ToxPruneError):
        WordList(words)
