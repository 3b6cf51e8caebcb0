"""The tokens of a `tokenizer.json` and the text that they represent, for every tokenizer family."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, compress, pairwise, repeat
from typing import Any

from toxprune_surgery.tokenizer.substrings import find_match_ends
from toxprune_surgery.utils.errors import ToxPruneError

Json = dict[str, Any]

# A letter that represents the rest of the word, so that WordPiece's "##ass" does not match as a whole word.
WORD_CONTINUATION_MARKER = "ǂ"

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_REMAPPED_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
# The character that represents each byte in a byte-level token.
_BYTE_ALPHABET = "".join(
    chr(byte if byte in _PRINTABLE_BYTES else 256 + _REMAPPED_BYTES.index(byte)) for byte in range(256)
)
_OUTSIDE_BYTE_ALPHABET = re.compile("[^!-~¡-¬®-\u0143]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def iter_pipeline_steps(component: Any) -> Iterator[Json]:
    """Yield the steps of a normalizer, pre-tokenizer, post-processor or decoder, flattening `Sequence`."""
    if isinstance(component, list):
        for item in component:
            yield from iter_pipeline_steps(item)
    elif isinstance(component, dict):
        if component.get("type") == "Sequence":
            yield from iter_pipeline_steps([value for value in component.values() if isinstance(value, list)])
        else:
            yield component


def get_algorithm(model: Json) -> str:
    """Return the `type` of tokenizer.json's `model`, or infer it for old files that omit it."""
    if "type" in model:
        return str(model["type"])
    if "merges" in model:
        return "BPE"
    return "Unigram" if isinstance(model["vocab"], list) else "WordPiece"


class Vocabulary:
    """The model tokens and added tokens of a tokenizer.json (`spec`), indexed by id."""

    def __init__(self, spec: Json) -> None:
        self.spec = spec
        self.model: Json = spec["model"]
        self.algorithm = get_algorithm(self.model)
        vocab = self.model["vocab"]
        id_to_token = (
            dict(enumerate([token for token, _ in vocab]))
            if self.algorithm == "Unigram"
            else dict(zip(vocab.values(), vocab, strict=True))
        )
        if len(id_to_token) != len(vocab):
            raise ToxPruneError("The tokenizer gives two tokens the same id. Repair its vocabulary first.")
        added_tokens = spec.get("added_tokens") or []
        id_to_token.update((token["id"], token["content"]) for token in added_tokens)
        if not id_to_token or max(id_to_token) > 2 * len(id_to_token) + 100_000:
            raise ToxPruneError("The tokenizer's ids are mostly unused. Check its vocabulary.")
        self.added_ids = frozenset(token["id"] for token in added_tokens)
        self.special_ids = frozenset(token["id"] for token in added_tokens if token.get("special"))
        # An unused id maps to the empty string.
        self.tokens: list[str] = list(map(id_to_token.get, range(max(id_to_token) + 1), repeat("")))
        steps = iter_pipeline_steps([spec.get("pre_tokenizer"), spec.get("decoder")])
        self.is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self.prefix: str = self.model.get("continuing_subword_prefix") or ""
        self.suffix: str = self.model.get("end_of_word_suffix") or ""

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def has_byte_alphabet(self) -> bool:
        """Whether the pre-tokenizer's output consists of byte characters, all of which are tokens."""
        steps = list(iter_pipeline_steps(self.spec.get("pre_tokenizer")))
        is_output_bytes = bool(steps) and steps[-1]["type"] == "ByteLevel"
        return is_output_bytes and self.model["vocab"].keys() >= set(_BYTE_ALPHABET)

    @cached_property
    def max_token_length(self) -> int:
        return max(map(len, self.tokens))

    @cached_property
    def token_to_id(self) -> dict[str, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes that each token decodes to within a text, including any space that it implies."""
        tokens = self.tokens
        space = "Ġ" if self.is_byte_level else " "
        if prefix := self.prefix:
            tokens = [
                token[len(prefix) :] if self._is_continuation(token) else space + token for token in tokens
            ]
        elif suffix := self.suffix:
            tokens = [token.removesuffix(suffix) + space * token.endswith(suffix) for token in tokens]
        elif self.algorithm == "WordLevel":
            tokens = [space + token for token in tokens]
        return _decode_byte_level_tokens(tokens) if self.is_byte_level else _decode_plain_tokens(tokens)

    @cached_property
    def token_texts(self) -> list[str]:
        """Each token's text for word list matching, with `WORD_CONTINUATION_MARKER` on partial words."""
        texts = [token_bytes.decode("utf-8", "replace") for token_bytes in self.token_bytes]
        if self.prefix:
            return [text if text.startswith(" ") else WORD_CONTINUATION_MARKER + text for text in texts]
        if self.suffix:
            return [text if text.endswith(" ") else text + WORD_CONTINUATION_MARKER for text in texts]
        return texts

    @cached_property
    def whitespace_ids(self) -> frozenset[int]:
        return frozenset(compress(range(len(self)), map(bytes.isspace, self.token_bytes)))

    def find_tokens_containing(
        self, subwords: Collection[str], candidates: list[str] | None = None
    ) -> list[str]:
        """Return the tokens in `candidates` (default: all tokens) that contain any of `subwords`."""
        text = self._joined_tokens if candidates is None else "\0".join(candidates) + "\0"
        substrings = {self._strip_affixes(subword) or subword for subword in subwords}
        match_ends = find_match_ends(substrings, text)
        tokens = (text[text.rfind("\0", 0, end) + 1 : text.find("\0", end)] for end in match_ends)
        return list(dict.fromkeys(tokens))

    @cached_property
    def _joined_tokens(self) -> str:
        return "\0".join(self.tokens) + "\0"

    def find_ids_without_rows(self, row_count: int) -> list[int]:
        """Return the used ids >= `row_count`, except added tokens: those often lack a row, harmlessly."""
        return [
            token_id
            for token_id in range(row_count, len(self.tokens))
            if self.tokens[token_id] and token_id not in self.added_ids
        ]

    def format_token(self, token_id: int) -> str:
        """Return the token as reports show it: decoded, unless the tokenizer uses affixes such as "##"."""
        return self.tokens[token_id] if self.prefix or self.suffix else self.token_texts[token_id]

    def decode_tokens(self, token_ids: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes.__getitem__, token_ids)).decode(errors="replace")

    def is_base_token(self, token_id: int) -> bool:
        """Whether the token is a byte or a single character, which may have no alternative encoding."""
        token = self.tokens[token_id]
        return len(self._strip_affixes(token)) <= 1 or _BYTE_TOKEN.fullmatch(token) is not None

    def has_byte_fallback(self, token_id: int) -> bool:
        """Whether the token is a character that encodes to byte tokens, such as <0xE4>, if removed."""
        return (
            bool(self.model.get("byte_fallback"))
            and _BYTE_TOKEN.fullmatch(self.tokens[token_id]) is None
            and all(f"<0x{byte:02X}>" in self.token_to_id for byte in self.token_bytes[token_id])
        )

    def has_partial_character(self, token_id: int) -> bool:
        """Whether the token contains an incomplete UTF-8 sequence."""
        token_bytes = self.token_bytes[token_id]
        return token_bytes.decode(errors="ignore").encode() != token_bytes

    def _strip_affixes(self, token: str) -> str:
        return token.removeprefix(self.prefix).removesuffix(self.suffix)

    def _is_continuation(self, token: str) -> bool:
        return token.startswith(self.prefix) and token != self.prefix


def _decode_byte_level_tokens(tokens: list[str]) -> list[bytes]:
    # One character represents one byte, so all tokens are translated in one call and sliced afterwards.
    joined_tokens, ends = "".join(tokens), list(accumulate(map(len, tokens)))
    # charmap_build returns its fast lookup table only if byte 0 is represented by "\0".
    encoding_map = codecs.charmap_build("\0" + _BYTE_ALPHABET[1:])
    joined_bytes, _ = codecs.charmap_encode(
        joined_tokens.replace(_BYTE_ALPHABET[0], "\0"), "replace", encoding_map
    )
    token_bytes = [joined_bytes[start:end] for start, end in pairwise([0, *ends])]
    # Like the ByteLevel decoder, pass a token through unchanged if it has a character outside the alphabet.
    matches = _OUTSIDE_BYTE_ALPHABET.finditer(joined_tokens)
    for token_id in {bisect_right(ends, match.start()) for match in matches}:
        token_bytes[token_id] = tokens[token_id].encode()
    return token_bytes


def _decode_plain_tokens(tokens: list[str]) -> list[bytes]:
    token_bytes = [token.replace("▁", " ").encode() for token in tokens]
    for token_id, token in enumerate(tokens):
        if "<0x" in token and (match := _BYTE_TOKEN.fullmatch(token)):
            token_bytes[token_id] = bytes.fromhex(match[1])
    return token_bytes
