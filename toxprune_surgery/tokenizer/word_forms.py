"""Tokenize the forms of a word: its case variants, after a space and at the start of a line."""

from collections.abc import Iterator, Sequence
from itertools import filterfalse, islice

from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.encoder import Tokenization

SEPARATORS = " \n"


def get_case_variants(word: str) -> list[str]:
    return list(dict.fromkeys((word.lower(), word.capitalize(), word)))


def tokenize_variants(tokenizer: Tokenizer, variant_groups: list[list[str]]) -> Iterator[list[Tokenization]]:
    """Yield the distinct, non-empty tokenizations of each group, without whitespace tokens."""
    texts = [
        separator + variant for variants in variant_groups for variant in variants for separator in SEPARATORS
    ]
    tokenizations = tokenize_texts(tokenizer, texts)
    for variants in variant_groups:
        yield list(filter(None, dict.fromkeys(islice(tokenizations, len(SEPARATORS) * len(variants)))))


def tokenize_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[Tokenization]:
    """Yield the tokenization of each text, without whitespace tokens."""
    is_whitespace = tokenizer.vocabulary.whitespace_ids.__contains__
    return (tuple(filterfalse(is_whitespace, token_ids)) for token_ids in tokenizer.encoder.encode(texts))
