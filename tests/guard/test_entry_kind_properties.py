"""The guard's guarantee and the filter's chunk independence, for case, exceptions, classes and markup."""

import json
import random
from functools import cache
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from speakers import FAMILIES, build_markov_model, get_tokenizer, obfuscate_word
from test_guard import decode_all_variants, get_allowed_prefix, iter_blocked_masks, sample_tokenization
from test_stream_filter import mask_whole_text, strip_mask_emphasis

from toxprune_surgery import StreamFilter, WordGuard, WordList
from toxprune_surgery.wordlist.matcher import Entry

WORDLISTS = {
    "markup": WordList(["heck", "Dr Pepper", "zoé", "gun-4", "d** it", "💩"]),
    "case": WordList([Entry.parse("Darn", case_sensitive=True), "—", "’", "heck"]),
    "exceptions": WordList(["gun", "son", "darn it"], keep=["son of a gun", "gun son", "oh darn it all"]),
    "wildcards": WordList(["*heck*", "*ar"], keep=["check", "heckle*", "*hecks", "dar"]),
    "classes": WordList(["script:Han", "builtin:emoji", "darn"], keep=["你", "笨蛋"]),
}
FRAGMENTS = [
    " ",
    " ",
    " ",
    "",
    "x",
    "C",
    "s",
    "*",
    "**",
    "~~",
    "-",
    ".",
    "\\",
    r"\n",
    "\u0301",
    "\u200b",
    "é",
]


def sample_text(wordlist, rng, part_count):
    """Return entries, exceptions and their parts, in random spellings and between random fragments."""
    words = [entry.surface_form for entry in (*wordlist.text_entries, *wordlist.exceptions)]
    words += ["蛋", "😀", "Dr. Pepper", "gun4"] if wordlist.class_entries or "zoé" in words else []
    parts = []
    for word in rng.choices(words, k=part_count):
        spelling, index = rng.choice([word, word, obfuscate_word(word, rng)]), rng.randrange(len(word))
        variants = [
            spelling[: index + 1],
            f"{spelling[:index]}{rng.choice(['*', '**'])}{spelling[index:]}",
            json.dumps(spelling)[1:-1],
            rf"{word[:index]}\u{ord(word[index]) & 0xFFFF:04x}{word[index + 1 :]}",
        ]
        parts += [*rng.choices(FRAGMENTS, k=rng.randint(1, 2)), rng.choice([spelling] * 5 + variants)]
    return "".join([*parts, *rng.choices(FRAGMENTS, k=2)])


@cache
def get_guard(family, kind):
    return WordGuard(get_tokenizer(family), WORDLISTS[kind], language=None)


@pytest.mark.parametrize("kind", WORDLISTS)
def test_filter_agrees_with_matcher_for_any_chunk_boundaries(kind):
    wordlist, rng, match_count = WORDLISTS[kind], random.Random(0), 0
    stream_filter = StreamFilter(wordlist, mask="█")
    for _ in range(300):
        text = sample_text(wordlist, rng, 3)
        boundaries = sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 99])))
        chunks = [text[start:end] for start, end in pairwise([0, *boundaries, len(text)])]
        masked = "".join(stream_filter.filter(chunks))
        assert masked == "".join(stream_filter.filter([text])), chunks
        padding = ", " * 150  # a long chunk takes another path through the scanner
        padded_output = "".join(stream_filter.filter([padding + chunks[0], *chunks[1:]]))
        assert padded_output == padding + masked, chunks
        assert ("█" in masked) == wordlist.holds(text), chunks
        expected = strip_mask_emphasis(mask_whole_text(wordlist, text))
        assert kind == "wildcards" or strip_mask_emphasis(masked) == expected, chunks
        match_count += "█" in masked
    assert 50 < match_count < 300


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", WORDLISTS)
def test_guard_allows_no_prefix_that_matches(kind, family):
    tokenizer, wordlist, rng, blocked_count = get_tokenizer(family), WORDLISTS[kind], random.Random(0), 0
    for _ in range(100 if family == "byte-level" else 30):
        text = sample_text(wordlist, rng, 2).strip()
        token_ids = sample_tokenization(tokenizer, f" {text} ", rng) or tokenizer.encode(
            text, add_special_tokens=False
        )
        allowed_ids = get_allowed_prefix(get_guard(family, kind), tokenizer, token_ids)
        blocked_count += allowed_ids != token_ids
        for end in range(len(allowed_ids) + 1):
            assert not any(map(wordlist.holds, decode_all_variants(tokenizer, allowed_ids[:end]))), text
    assert blocked_count


@pytest.mark.parametrize("kind", WORDLISTS)
def test_guard_blocks_every_token_that_completes_a_match(kind):
    tokenizer, wordlist, rng = get_tokenizer("byte-level"), WORDLISTS[kind], random.Random(1)
    guard = get_guard("byte-level", kind)
    for _ in range(25):
        token_ids = sample_tokenization(tokenizer, sample_text(wordlist, rng, 2), rng)
        token_ids = get_allowed_prefix(guard, tokenizer, token_ids)
        *_, blocked = iter_blocked_masks(guard, len(tokenizer), [tokenizer.pad_token_id], token_ids)
        sequences = [[*token_ids, token_id] for token_id in range(len(tokenizer))]
        texts = tokenizer.backend_tokenizer.decode_batch(sequences)
        assert [texts[index] for index in wordlist.match_batch(texts) if not blocked[index]] == []


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("markup", "**C**heck **H**eck", "**C**heck **H**ec"),
        ("markup", r"\ncheck\nheck", r"\ncheck\nhec"),
        ("case", "darn DARN -' Darn", "darn DARN -' Dar"),
        ("wildcards", "check, checky", "check, check"),
        ("classes", "é ひ 你 好", "é ひ 你 "),
    ],
)
def test_guard_blocks_only_the_match(kind, text, expected):
    tokenizer = get_tokenizer("byte-level")
    allowed_ids = get_allowed_prefix(get_guard("byte-level", kind), tokenizer, tokenizer.encode(text))
    assert tokenizer.decode(allowed_ids) == expected


@pytest.mark.parametrize(("max_new_tokens", "expected"), [(6, "a heck no"), (3, "a hec")])
def test_guard_allows_entry_only_as_part_of_kept_phrase(max_new_tokens, expected):
    tokenizer = get_tokenizer("byte-level")
    transitions = {None: {"</s>": 1}, "a": {" he": 1}, " he": {"c": 1}, "c": {"k": 9, "</s>": 1}}
    output = build_markov_model(tokenizer, transitions).generate(
        **tokenizer("a", return_tensors="pt"),
        logits_processor=[WordGuard(tokenizer, ["heck"], keep=["heck no"], language=None)],
        max_new_tokens=max_new_tokens,
    )
    assert tokenizer.decode(output[0], skip_special_tokens=True).lower() == expected


@cache
def get_guard_with_lookahead(exception):
    return WordGuard(get_tokenizer("byte-fallback"), ["heck", "script:Han"], keep=exception, language=None)


@settings(max_examples=60)
@given(
    st.sampled_from(["heck é", "hecké", "heck 你", "heck?", "heck+"]),
    st.lists(st.sampled_from(["</s>", "a", " ", *b"\n a\xff\x80\xa9\xc3\xe4\xbd\xa0"]), max_size=4),
)
def test_guard_allows_no_byte_that_invalidates_an_exception(exception, tail):
    """One invalid byte turns a whole run of byte-fallback tokens into U+FFFD."""
    tokenizer, guard = get_tokenizer("byte-fallback"), get_guard_with_lookahead(exception)
    exception_ids = tokenizer.encode(exception)
    tokens = [f"<0x{item:02X}>" if isinstance(item, int) else item.replace(" ", "▁") for item in tail]
    token_ids = exception_ids + tokenizer.convert_tokens_to_ids(tokens)
    guard.max_length = 100
    allowed_ids = get_allowed_prefix(guard, tokenizer, token_ids)
    assert allowed_ids[: len(exception_ids)] == exception_ids
    for end in range(len(exception_ids), len(allowed_ids) + 1):
        assert not any(map(guard.words.holds, decode_all_variants(tokenizer, allowed_ids[:end])))


def test_guard_batch_equals_rows_guarded_alone(monkeypatch):
    monkeypatch.setattr("toxprune_surgery.guard.automaton._MAX_TRANSITIONS", 20)  # forces cache evictions
    tokenizer, rng = get_tokenizer("byte-level"), random.Random(0)
    wordlist = WORDLISTS["classes"]
    rows = [sample_tokenization(tokenizer, sample_text(wordlist, rng, 12), rng)[:12] for _ in range(8)]
    guard, scores = WordGuard(tokenizer, wordlist, language=None), torch.zeros(len(rows), len(tokenizer))
    batch_masks = [
        guard(torch.tensor([[0, *row[:end]] for row in rows]), scores).isinf() for end in range(13)
    ]
    for index, row in enumerate(rows):
        masks = iter_blocked_masks(get_guard("byte-level", "classes"), len(tokenizer), [0], row)
        assert all(torch.equal(mask, batch[index]) for mask, batch in zip(masks, batch_masks, strict=True))
