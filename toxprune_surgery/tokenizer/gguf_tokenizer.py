"""Build a `Tokenizer` from a GGUF file's metadata, so that text is tokenized as llama.cpp does it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import count
from typing import Any

from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.encoder import Tokenization
from toxprune_surgery.tokenizer.gguf_pre_tokenizers import SPLIT_PATTERNS, WHOLE_WORD_LOOKUP_NAMES
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError

KEY_PREFIX = "tokenizer.ggml."
TOKENS_KEY, TYPES_KEY, SCORES_KEY, MERGES_KEY, SUPPRESS_KEY = (
    KEY_PREFIX + name for name in ("tokens", "token_type", "scores", "merges", "suppress_tokens")
)
EMBEDDED_TOKENIZER_KEY = "tokenizer.huggingface.json"
CHAT_TEMPLATE_KEY = "tokenizer.chat_template"
_SPECIAL_TOKEN_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_DEFAULT_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_UNSUPPORTED_HINT = "Prune the transformers checkpoint with --keep-ids, and convert the output."


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# llama.cpp finds these tokens in the raw text, before it pre-tokenizes.
_ADDED_TYPES = frozenset((TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))


@dataclass(frozen=True)
class GgufTokenizer(Tokenizer):
    """The tokenizer of a GGUF file. Its pre-tokenizer's name fixes `ignore_merges`, whatever the ids."""

    @cached_property
    def probe_words(self) -> list[Tokenization]:
        return []  # the file is already converted

    def relies_on_merges(self, keep_ids: bool) -> bool:
        return not self.has_whole_word_lookup


def is_merged_by_score(metadata: Mapping[str, Any]) -> bool:
    """Whether the tokenizer is SentencePiece's. Ollama's Gemma 4 files name that model, but use merges."""
    return metadata.get(f"{KEY_PREFIX}model") == "llama" and not (
        metadata.get(f"{KEY_PREFIX}pre") == "gemma4" and MERGES_KEY in metadata
    )


def build_gguf_tokenizer(metadata: Mapping[str, Any]) -> GgufTokenizer:
    model_name, pre_name = metadata.get(f"{KEY_PREFIX}model"), metadata.get(f"{KEY_PREFIX}pre") or "default"
    if model_name not in ("gpt2", "llama", "gemma4"):
        raise ToxPruneError(
            f"The GGUF file's tokenizer model is {model_name!r:.80}, and only gpt2, llama and gemma4 are "
            f"supported. {_UNSUPPORTED_HINT}"
        )
    if model_name == "gpt2" and pre_name not in SPLIT_PATTERNS:
        raise ToxPruneError(
            f"The GGUF file's pre-tokenizer {pre_name!r:.80} is not supported, so the damage cannot be "
            f"computed. {_UNSUPPORTED_HINT}"
        )
    tokens, vocab = _index_tokens(metadata[TOKENS_KEY])
    types = metadata.get(TYPES_KEY) or [TokenType.NORMAL] * len(tokens)
    scores = metadata.get(SCORES_KEY) or [0.0] * len(tokens)
    if min(len(types), len(scores)) < len(tokens):
        raise ValueError(f"{TYPES_KEY} or {SCORES_KEY} is shorter than {TOKENS_KEY}")
    is_sentencepiece = is_merged_by_score(metadata)
    has_whole_word_lookup = model_name == "gpt2" and pre_name in WHOLE_WORD_LOOKUP_NAMES
    special_tokens = _get_special_tokens(metadata, tokens, is_sentencepiece)
    adds_bos = metadata.get(f"{KEY_PREFIX}add_bos_token", is_sentencepiece or has_whole_word_lookup)
    spec: Json = {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": tokens[token_id], "special": token_type != TokenType.USER_DEFINED}
            | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            for token_id, token_type in enumerate(types[: len(tokens)])
            if token_type in _ADDED_TYPES
        ],
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": _derive_merges(vocab, scores, types) if is_sentencepiece else metadata[MERGES_KEY],
            "byte_fallback": model_name != "gpt2",
            "ignore_merges": has_whole_word_lookup,
        },
    }
    if model_name == "gpt2":
        splits = list(map(_build_split, SPLIT_PATTERNS[pre_name]))
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]}
        spec["decoder"] = _BYTE_LEVEL
    else:
        adds_space = is_sentencepiece and metadata.get(f"{KEY_PREFIX}add_space_prefix", True)
        spec |= _build_metaspace_pipeline(adds_space)
        spec["pre_tokenizer"] = None if is_sentencepiece else _build_split(r"\n+")
    if (adds_bos or model_name == "gemma4") and (bos_token := special_tokens.get("bos_token")):
        spec["post_processor"] = _build_bos_processor(bos_token, vocab[bos_token])
    templates = list(get_chat_templates(metadata).values())
    return GgufTokenizer(spec, special_tokens, templates, has_whole_word_lookup)


def get_chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the default template and the named ones, by key."""
    return {
        key: value
        for key, value in metadata.items()
        if key.startswith(CHAT_TEMPLATE_KEY) and isinstance(value, str)
    }


def _index_tokens(stored_tokens: list[str]) -> tuple[list[str], dict[str, int]]:
    """Return the tokens, with a unique name for each empty one as in llama.cpp, and the id of each."""
    empty_names = map("[EMPTY_{}]".format, count())
    tokens = [token or next(empty_names) for token in stored_tokens]
    vocab = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(vocab) < len(tokens):
        duplicate_id = vocab[Counter(tokens).most_common(1)[0][0]]
        raise ValueError(f"token {duplicate_id} is a duplicate, which llama.cpp rejects")
    return tokens, vocab


def _get_special_tokens(metadata: Mapping[str, Any], tokens: list[str], is_sentencepiece: bool) -> Json:
    default_ids = _SENTENCEPIECE_DEFAULT_IDS if is_sentencepiece else {}
    token_ids = {
        name: metadata.get(f"{KEY_PREFIX}{role}_token_id", default_ids.get(name, -1))
        for name, role in _SPECIAL_TOKEN_KEYS.items()
    }
    return {name: tokens[token_id] for name, token_id in token_ids.items() if 0 <= token_id < len(tokens)}


def _derive_merges(vocab: dict[str, int], scores: Sequence[float], types: Sequence[int]) -> list[list[str]]:
    """Return every split of every token, highest score first, which is how SentencePiece merges."""
    merged_tokens = [token for token, token_id in vocab.items() if types[token_id] not in _ADDED_TYPES]
    merged_tokens.sort(key=lambda token: -scores[vocab[token]])
    return [
        [left, right]
        for token in merged_tokens
        # The longest left part comes first, because llama.cpp merges the leftmost of equal pairs.
        for offset in range(len(token) - 1, 0, -1)
        if (right := token[offset:]) in vocab and (left := token[:offset]) in vocab
    ]


def _build_split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _build_metaspace_pipeline(adds_space: bool) -> Json:
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _build_bos_processor(token: str, token_id: int) -> Json:
    single = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }
