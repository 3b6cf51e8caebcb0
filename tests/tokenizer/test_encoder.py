"""Encoder against the tokenizers library."""

import json

import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.vocabulary import Vocabulary

MERGES = [("▁", "a"), ("▁a", "b"), ("▁", "▁"), ("\n", "\n"), (">", "▁"), (">▁", "<"), ("b", "\n")]


def build_gemma_style_tokenizers():
    """This pipeline replaces spaces before splitting on them, and so never splits."""
    tokens = [*"▁ab\n<>", *map("".join, MERGES)]
    backend = tokenizers.Tokenizer(
        models.BPE({token: token_id for token_id, token in enumerate(tokens)}, MERGES)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return backend, Tokenizer(json.loads(backend.to_str()), {}, is_loaded_verbatim=True)


def test_count_words_splits_on_spaces_without_whole_word_lookup():
    backend, tokenizer = build_gemma_style_tokenizers()
    (counts,) = tokenizer.encoder.count_words([" ab a ab"])
    assert counts == {(backend.token_to_id("▁ab"),): 2, (backend.token_to_id("▁a"),): 1}
    assert not tokenizer.has_whole_word_lookup


@given(st.lists(st.text("ab \n<>", max_size=8), max_size=3))
def test_encode_matches_tokenizers_library(texts):
    backend, tokenizer = build_gemma_style_tokenizers()
    assert list(tokenizer.encoder.encode(texts)) == [backend.encode(text).ids for text in texts]


@st.composite
def generate_byte_level_backends(draw):
    """The merges are in any order, and may repeat or produce one token in several ways."""
    tokens, merges = [*"abĠ"], []
    for _ in range(draw(st.integers(0, 12))):
        merges.append(tuple(draw(st.sampled_from(tokens)) for _ in range(2)))
        tokens.append("".join(merges[-1]))
    tokens = dict.fromkeys([*tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        models.BPE(vocab, draw(st.permutations(merges)), ignore_merges=draw(st.booleans()))
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=draw(st.booleans()))
    backend.normalizer = normalizers.Lowercase()
    backend.add_tokens([AddedToken("<s>", lstrip=True), AddedToken("Bab", single_word=True), "Éa"])
    return backend


@given(
    generate_byte_level_backends(),
    st.lists(
        st.lists(st.sampled_from([*"aab \0é", "<s>", "ab" * 300]), max_size=12).map("".join), max_size=3
    ),
)
def test_encode_matches_tokenizers_library_for_byte_level_bpe(backend, texts):
    encoder = Tokenizer(json.loads(backend.to_str()), {}).encoder
    encodings = backend.encode_batch(texts)
    assert list(encoder.encode(texts)) == [encoding.ids for encoding in encodings]
    word_counts = [counts.total() for counts in encoder.count_words(texts)]
    assert word_counts == [len(set(encoding.word_ids)) for encoding in encodings]


def test_token_bytes_match_byte_level_decoder():
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), "Ã©", "ĀĠa", "a b", "\0Ġ", "中"]
    model = {"vocab": {token: token_id for token_id, token in enumerate(tokens)}, "merges": []}
    vocabulary = Vocabulary({"model": model, "decoder": {"type": "ByteLevel"}})
    assert vocabulary.token_texts == [decoders.ByteLevel().decode([token]) for token in tokens]
    assert len(set(vocabulary.token_bytes)) == len(tokens)
