"""The mask's regex, run by the tokenizers library, agrees with the matcher."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, normalizers

from toxprune_surgery import ToxPruneError, WordList, load_wordlist
from toxprune_surgery.masking import pattern
from toxprune_surgery.masking.pattern import build_pattern

MARK = "█"
WORDLISTS = {
    "words": WordList(["darn", "darn it", "ass", "oh bother", "heck*", "*stick", "*zz*", "d-day", "o'clock"]),
    "unicode": WordList(["café", "straße", "блин", "笨蛋", "바보", "sıkı", "fiddle", "a.b(c)", "—", "c++"]),
    "cased": WordList(["Apple", "US", "Café", "Straße", "Red Bull", "Heck*"], case_sensitive=True),
    "kept": WordList(
        ["darn", "heck*", "*ass*", "darn it", "Han"],
        keep=["darn good", "heckle", "class*", "*grass", "oh darn"],
    ),
    "classes": WordList(["script:Han", "builtin:emoji", "darn"], keep=["你好"]),
}
EXTRA_FRAGMENTS = [
    *" \n\t-_.,!'’*~1aésß中文😀\u00a0\u200b\u00ad\u2014\u2013",
    *[
        "  ",
        "**",
        "\\n",
        "le",
        "cl",
        "it",
        "good",
        "oh",
        "ＤＡＲＮ",
        "𝐝𝐚𝐫𝐧",
        "ﬁddle",
        "cafe\u0301",
        "STRASSE",
    ],
    *["d", "arn", "RedBull", "ohbother", "dday", "oclock"],
]


@cache
def build_mask(wordlist, replacement=MARK):
    return normalizers.Replace(Regex(build_pattern(wordlist)), replacement).normalize_str


def generate_texts(wordlist):
    words = [entry.surface_form for entry in (*wordlist.text_entries, *wordlist.exceptions)]
    cased_words = [case(word) for word in words for case in (str, str.lower, str.upper, str.title)]
    parts = [part for word in words for part in word.split()]
    fragments = st.sampled_from(cased_words + parts) | st.sampled_from(EXTRA_FRAGMENTS) | st.just(" ")
    return st.lists(fragments, max_size=7).map("".join)


@pytest.mark.parametrize("name", WORDLISTS)
@given(data=st.data())
@settings(max_examples=100)
def test_mask_changes_a_text_exactly_if_the_matcher_finds_an_entry(name, data):
    wordlist = WORDLISTS[name]
    text = data.draw(generate_texts(wordlist))
    masked = build_mask(wordlist)(text)
    assert (masked != text) == wordlist.holds(text)
    # Masking can cut an exception, a word or a pair of emphasis marks, and so create another match.
    matched_entries = {match.entry for match in wordlist.find_matches(text)}
    if not (wordlist.exceptions or {"*", "~"} & set(text)):
        assert not matched_entries & {match.entry for match in wordlist.find_matches(masked)}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("words", "Darn, DARN it! darned", "█, █! darned"),
        ("words", "the class, cl\u00adass and ass_1", "the class, cl\u00adass and █_1"),
        ("words", "Hecklers' fiddlestick, puzzles", "█' █, █"),
        ("words", "**oh** *bother*, d**a**rn, **cl**ass", "**█*, █, **cl**ass"),
        ("words", '{"a": "x\\ndarn"}', '{"a": "x\\n█"}'),
        ("unicode", "x笨蛋x БЛИН, STRASSE a-b — c++", "x█x █, █ a-b █ █"),
        ("cased", "Apple apple US us RED BULL Red-Bull", "█ apple █ us RED BULL █"),
        ("kept", "darn good, darn bad, heckle, hecklers", "darn good, █ bad, heckle, █"),
        ("kept", "classes, seagrass, passes, oh darn it", "classes, seagrass, █, oh █"),
        ("kept", "\u200bclass, p\u200bclass", "\u200bclass, █"),
        ("classes", "a中文b 你好 👍🏽!", "a█b 你好 █!"),
    ],
)
def test_mask_replaces_exactly_the_matched_words(name, text, expected):
    assert build_mask(WORDLISTS[name])(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"d-a-r-n", D.A.R.N. d_a_r_n', '"█", █. █'),
        ("da/rn, D/ARN, gra/ss", "█, █, █"),
        ("g-r-a-s-s, d-a-r-n-e-d", "█, █"),
        ("re-sign, re.sign, re_sign, r-e-s-i-g-n", "re-sign, re.sign, re_sign, █"),
        ("s-d-a-r-n, d-a-r-n-s, usr/da/rn, da/rn/lib", None),
        ("a/ss, has/sle, h-e-c-k", None),
        ("A-p-p-l-e, a-p-p-l-e", "█, a-p-p-l-e"),
    ],
)
def test_mask_replaces_a_word_that_is_spelled_out_or_split_by_a_slash(text, expected):
    entries = WordList(["darn", "darned", "grass", "resign", "ass", "*assl*", "heck"])
    wordlist = WordList([*entries, *WordList(["Apple"], case_sensitive=True)], keep=["heck"])
    assert build_mask(wordlist)(text) == (expected or text)


def test_mask_replaces_every_builtin_entry_whole():
    wordlist = load_wordlist("builtin:en")
    forms = [case(entry.surface_form) for entry in wordlist for case in (str.lower, str.title, str.upper)]
    assert build_mask(wordlist)(". ".join(forms)) == ". ".join([MARK] * len(forms))


@given(st.lists(st.text("ab \\^$.|?+()[]{}-&#<>", min_size=1, max_size=6), min_size=1, max_size=3))
@settings(max_examples=30)
def test_regex_syntax_in_an_entry_is_literal_text(words):
    wordlist = WordList([f"x{word}y" for word in words])
    mask = build_mask(wordlist, "$0\\1")
    assert [mask(entry.text) for entry in wordlist] == ["$0\\1"] * len(wordlist)
    assert mask("xcy x y1") == "xcy x y1"


def test_wildcard_in_a_very_long_word_masks_a_bounded_span():
    masked = build_mask(WORDLISTS["words"])("a" * 100_000 + "zz" + "a" * 100_000)
    assert masked == "a" * 100_000 + MARK + "a" * (100_000 - 64)


def test_list_over_the_size_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(pattern, "MAX_CHARACTERS", 7)
    with pytest.raises(ToxPruneError, match="up to 7 characters"):
        build_pattern(WordList(["darn", "heck"]))


@pytest.mark.parametrize(
    ("name", "text", "is_match", "is_masked"),
    [
        ("words", "d\\u0061rn", True, False),
        ("kept", "darn go\u200bod", False, True),
        ("words", "ass\u0308", True, False),
    ],
)
def test_documented_differences_from_the_matcher(name, text, is_match, is_masked):
    assert (WORDLISTS[name].holds(text), build_mask(WORDLISTS[name])(text) != text) == (is_match, is_masked)
