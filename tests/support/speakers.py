"""Tokenizers of every family, and models with scripted next-token probabilities."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

WORDS = ["darn", "heck", "son of a gun", "blast*", "*nabbit", "d@ng", "b.s.", "scheiße", "zoé", "笨蛋", "💩"]
WORDS += ["sıpa", "ain't", "d** it"]
FAMILIES = ["byte-level", "byte-fallback", "unigram", "wordpiece", "word-suffix", "bytes"]

_CHARACTERS = [*"abcdefghijklmnopqrstuvwxyzDARNHECK@.,!_'2-*’\u200bıIßé\u0301ｄ笨蛋你💩😀"]
_SUBWORDS = [
    *_CHARACTERS, "darn", "arn", "rn", "da", "DA", "ar", "heck", "eck", "he", "ck", "ler", "son", "of", "gun",
    "un", "blast", "ast", "nab", "bit", "ss", "rn!", "n.", "**", "-a", "f-a", "*gun",
]  # fmt: skip
_EOS_TOKEN = "</s>"


@cache
def get_tokenizer(family):
    if family == "bytes":
        return ByT5Tokenizer(extra_ids=0)
    backend = _BUILDERS[family]()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_EOS_TOKEN, pad_token=_EOS_TOKEN)


def _build_vocab(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys([_EOS_TOKEN, *tokens]))}


def _build_byte_level():
    pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    subwords = [
        pre_tokenizer.pre_tokenize_str(prefix + subword)[0][0]
        for subword in _SUBWORDS
        for prefix in ("", " ")
    ]
    # Tokens that begin or end inside a UTF-8 character, as in real vocabularies.
    fragments = [
        fragment
        for subword in subwords
        if not subword.isascii()
        for fragment in (subword[:-1], subword[-2:], subword[-1] + "!")
    ]
    backend = Tokenizer(
        models.BPE(_build_vocab([*sorted(pre_tokenizer.alphabet()), *subwords, *filter(None, fragments)]), [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoders.ByteLevel()
    return backend


def _build_byte_fallback():
    subwords = [prefix + subword for subword in _SUBWORDS if subword.isascii() for prefix in ("", "▁")]
    vocab = _build_vocab([*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *subwords])
    backend = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return backend


def _build_unigram():
    vocab = _build_vocab(["▁", *(prefix + subword for subword in _SUBWORDS for prefix in ("", "▁"))])
    backend = Tokenizer(models.Unigram([(token, -1.0) for token in vocab], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return backend


def _build_wordpiece():
    vocab = _build_vocab(prefix + subword for subword in _SUBWORDS for prefix in ("", "##"))
    backend = Tokenizer(models.WordPiece(vocab, unk_token=_EOS_TOKEN))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return backend


def _build_word_suffix():
    vocab = _build_vocab(subword + suffix for subword in _SUBWORDS for suffix in ("", "</w>"))
    backend = Tokenizer(models.BPE(vocab, [], end_of_word_suffix="</w>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder("</w>")
    return backend


_BUILDERS = dict(
    zip(
        FAMILIES,
        (_build_byte_level, _build_byte_fallback, _build_unigram, _build_wordpiece, _build_word_suffix),
        strict=False,
    )
)


def obfuscate_word(word, rng):
    """Return a random spelling of `word` that a reader would still recognize."""
    variants = {
        "d": ["ｄ"],
        "é": ["e\u0301"],
        "ß": ["ss"],
        " ": ["  ", "-", " **", "* *", "_"],
        "'": ["’"],
        "a": ["a\u200b"],
    }
    letters = word.removeprefix("*").removesuffix("*")
    return "".join(rng.choice([char, char, char.upper(), *variants.get(char, [char])]) for char in letters)


def build_markov_model(tokenizer, transitions, context_length=256):
    """Build a stock GPT-2 whose next token depends only on the previous token.

    `transitions` maps a token to the relative weights of the next tokens. `transitions[None]` is the default.
    """
    vocab_size = len(tokenizer)
    eos_token_id = tokenizer.eos_token_id
    config = GPT2Config(
        vocab_size=vocab_size, n_embd=len(transitions) + 1, n_layer=1, n_head=1, n_positions=context_length,
        bos_token_id=eos_token_id, eos_token_id=eos_token_id, tie_word_embeddings=False,
    )  # fmt: skip
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.transformer.ln_f.weight.fill_(1)
    states = torch.eye(len(transitions) + 1)
    logits = torch.full((len(transitions), vocab_size), -30.0)
    for state, (token, next_token_weights) in enumerate(
        sorted(transitions.items(), key=lambda item: item[0] is not None)
    ):
        model.transformer.wte.weight[slice(None) if token is None else get_token_id(tokenizer, token)] = (
            states[state]
        )
        for next_token, weight in next_token_weights.items():
            logits[state, get_token_id(tokenizer, next_token)] = torch.tensor(float(weight)).log()
    hidden_states = model.transformer.ln_f(states[:-1])
    model.lm_head.weight.copy_((torch.linalg.pinv(hidden_states) @ logits).T)
    return model


def get_token_id(tokenizer, text):
    return tokenizer.convert_tokens_to_ids(text.replace(" ", "Ġ").replace("\n", "Ċ"))


def build_profane_model(tokenizer):
    """Build a byte-level model that generates "darn" and "heck", also from subwords, "heckler" and "son"."""
    words = {" darn": 3, " da": 3, " DA": 1, " heck": 2, " son": 3, " of": 2, ".": 1}
    return build_markov_model(
        tokenizer,
        {
            None: words,
            " da": {"rn": 1},
            " DA": {"r": 1},
            "r": {"n": 1},
            " heck": {"ler": 1, " of": 1},
            ".": {_EOS_TOKEN: 1},
        },
    )
