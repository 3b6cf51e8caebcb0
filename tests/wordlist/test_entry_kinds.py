"""Entries mean what the user wrote: punctuation, case, exceptions, spelling variants, markup and classes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toxprune_surgery import StreamFilter, ToxPruneError, WordList, load_wordlist
from toxprune_surgery.wordlist.character_class import parse_character_class
from toxprune_surgery.wordlist.digest import is_format_2_match
from toxprune_surgery.wordlist.markup import decode_escapes
from toxprune_surgery.wordlist.matcher import Entry

CASE_SENSITIVE = {"case_sensitive": True}


@pytest.mark.parametrize(
    ("entry", "options", "matching", "non_matching"),
    [
        ("—", {}, ["a—b", r"a\u2014b"], ["return -b", "a–b", "〰"]),
        ("-", {}, ["a-b"], ["a—b"]),
        ("，", {}, ["好，"], ["a, b"]),
        ("’", {}, ["it’s"], ["it's", "`x`"]),
        ("…", {}, ["so…"], ["so..."]),
        ("❤️", {}, ["❤", "i❤️u"], ["♥"]),
        ("Apple", CASE_SENSITIVE, ["Apple's", "Ａpple", "**A**pple"], ["apple", "APPLE"]),
        ("Red Bull*", CASE_SENSITIVE, ["Red-Bulls", "RedBullS"], ["Red bull", "Redbull"]),
        ("Apple", CASE_SENSITIVE | {"keep": ["apple", "apple pie"]}, ["Apple"], ["apple", "Apple pie"]),
        ("Red Bull", {}, ["RedBull", "@redbull"], ["red. Bull"]),
        ("Dr Pepper", {}, ["Dr. Pepper", "DrPepper"], ["Dr, Pepper"]),
        ("St. Louis", {}, ["St Louis"], []),
        ("McDonald's", {}, ["McDonalds"], ["McDonald"]),
        ("GPT-4", {}, ["GPT4", "GPT 4"], ["GPT-40"]),
        ("car pet", {}, ["car-pet"], ["carpet"]),
        ("car pe*", {}, ["car pets"], ["carpet"]),
        ("she'll", {}, ["she’ll"], ["shell"]),
        ("19-84", {}, ["19-84"], ["1984"]),
        ("heck", {}, ["**H**eck", "h*e*ck", "he~~ck~~", "**heck**", "a*heck", "heck*it", "是**heck**吗"], []),
        ("heck", {}, [], ["**C**heck", "C**heck**", "**Heck**ler", "Heck*ler*"]),
        ("heck", {}, [r"Hi,\nheck", r"\theck", r"h\u0065ck"], [r"\ncheck", r"\Nheck"]),
        ("oh heck", {}, [r"oh\nheck"], []),
        ("💩", {}, [json.dumps("💩")], [json.dumps("💪")]),
        ("سخيف", {}, ["سَخِيف", "سخـــيف"], ["سخيفة"]),
        ("שָׁלוֹם", {}, ["שלום"], []),
        ("*heck*", {"keep": "check"}, ["checks", "check heck"], ["Check!", "**C**heck"]),
        ("*heck*", {"keep": ["check*"]}, ["recheck"], ["checking"]),
        ("Amazon", {"keep": ["Amazon rainforest"]}, ["Amazon rain"], [r"\nAmazon\nrainforest"]),
        ("script:Han", {}, ["a中b", "𠀀", "々"], ["han", "script:Han", "ひらがな", "。"]),
        ("script:cyrillic", {"keep": ["да"]}, ["нет", "дар"], ["да!", "da"]),
        ("builtin:emoji", {}, ["😀", "❤", "🇩🇪", "1️⃣", "✅"], ["1 # *", "©™", "a ↔ b", "〰"]),
        (":emoji:", {"keep": ["✅"]}, ["😀"], ["emoji", "✅"]),
        ("U+4E00-U+9FFF", {}, ["一", "鿿"], ["ff", "㐀"]),
        ("U+202F", {}, ["1\u202f0"], ["1 0"]),
        ("傻-瓜", {}, ["傻-瓜", "傻瓜"], ["大"]),
    ],
)
def test_entry_matches_what_was_meant(entry, options, matching, non_matching):
    wordlist, texts = WordList([entry], **options), matching + non_matching
    stream_filter = StreamFilter([entry], **options)
    assert [text for text in texts if wordlist.holds(text)] == matching
    assert list(wordlist.match_batch(texts)) == list(range(len(matching)))
    assert [text for text in texts if "".join(stream_filter.filter(text)) != text] == matching


@pytest.mark.parametrize(
    ("entries", "text", "expected"),
    [
        (["heck"], "**H**eck. **C**heck the oven.", "**███**. **C**heck the oven."),
        (["heck"], "Hec**k**, ~~he~~ck, *h*ec**k**, h*e*ck", "**███**, ~~███~~, ***███***, ███"),
        (["heck"], r"*\u0043o*\u0068eck *\u0043o* heck", r"*\u0043o*\u0068eck *\u0043o* ███"),
        (["heck", "[*]"], "Hec**k** **H**eck", "███ ███"),
        (["d*rn", "oh heck"], "d*rn **d*rn** **oh** heck **oh** **heck**", "███ **███** **███** **███**"),
        (["blast*", "*nabbit"], "**blast**ed, *dag*nabbit", "**███**, *███*"),
        (["*nabbit"], r'{"note": "Hi,\ndagnabbit"}', r'{"note": "Hi,\n███"}'),
        (["script:Han", "builtin:emoji"], "Hi 你好 👨‍👩‍👧!", "Hi ███ ███!"),
    ],
)
def test_filter_masks_exactly_the_match(entries, text, expected):
    assert ["".join(StreamFilter(entries).filter(chunks)) for chunks in (text, [text])] == [expected] * 2


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["一-龥"], r"U\+4E00-U\+9FA5"),
        (["U+9FFF-U+4E00"], "ascending"),
        (["script:Chinese"], "script:Han"),
        (["script:Common"], "not a Unicode script"),
        (["script:Han}|."], "not a Unicode script"),
        (["darn * socks"], "either end"),
        ([r"\bdarn\b"], "regular expression"),
        ([], "no words"),
    ],
)
def test_filter_rejects_entries_that_cannot_mean_what_was_written(entries, message):
    with pytest.raises(ToxPruneError, match=message):
        StreamFilter(entries)


def test_load_wordlist_joins_classes_and_carries_exceptions():
    sources = ["script:Han", "builtin:emoji", WordList(["Amazon"], keep=["Amazon river"])]
    wordlist = load_wordlist(sources, case_sensitive=True, keep=["中国"])
    assert list(wordlist.match_batch(["中", "😀", "Amazon", "amazon", "Amazon river", "中国"])) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "prefix", "expected"),
    [
        ("script:Han", b"\xe5", True),
        ("script:Han", b"\xe4", False),  # also begins the Yijing hexagrams
        ("script:Han", b"\xe4\xb8", True),
        ("script:Han", b"\xb8", False),
        ("script:Cyrillic", b"\xd0", True),
        ("builtin:emoji", b"\xf0\x9f", False),
        ("builtin:emoji", b"\xf0\x9f\x98", True),
    ],
)
def test_character_class_recognises_exclusive_utf8_prefix(name, prefix, expected):
    assert parse_character_class(name).begins_only_members(prefix) is expected


@given(st.text(st.characters(categories=["L", "N", "So"]) | st.sampled_from("\n\r\t ")))
def test_decode_escapes_inverts_json_encoding(text):
    encoded = json.dumps(text)[1:-1]
    decoded = decode_escapes(encoded)
    assert decoded.text == text
    for offset in range(len(text) + 1):
        assert encoded[: decoded.to_source_offset(offset)] == json.dumps(text[:offset])[1:-1]


def test_digest_covers_case_and_spelling_but_not_exceptions():
    digest = WordList(["Apple", "—"]).compute_digest()
    assert WordList(["apple", "—"], keep=["apple pie"]).compute_digest() == digest
    assert not WordList(["Apple", "—"], case_sensitive=True).has_digest(digest)
    assert not WordList(["Apple", "-"]).has_digest(digest)


def test_format_2_match_excludes_later_rules():
    texts = ["Red-Bull", "RedBull"]
    assert [is_format_2_match(Entry.parse("red bull"), text) for text in texts] == [True, False]


@pytest.mark.parametrize(
    ("words", "released_digest"),
    [
        (
            ["darn", "Heck*", "son of a gun", "Red Bull"],
            "827b360917861fda73b3dc6d57e537f764f8d45b1e8ca21baae4393b7fc2e1bb",
        ),
        (["—", "-", "，", "…", "❤️", "ⓐ"], "bc2a27e35f147e946ec44c188dc8b0c548e4bb598f673a0d39d616f82f97399c"),
        (["سَخِيف", "سخـيف", "שָׁלוֹם", "ﹰx"], "fc5369dbb22500288264c07ddc690701e38a62f721550e432bc4192625e58cec"),
        (
            ["script:Han", ":emoji:", "U+4E00-U+9FFF"],
            "ec6439825fb04b64f4848027d58067dc2accfe68b9a89c756e6edc08ef56247d",
        ),
    ],
)
def test_has_digest_accepts_hash_from_version_0_2(words, released_digest):
    assert WordList(words).has_digest(released_digest)
    assert not WordList([*words, "drat"]).has_digest(released_digest)
