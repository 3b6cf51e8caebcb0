"""Rewrite the files that duplicate the vocabulary of tokenizer.json for other loaders.

llama.cpp and Ollama prefer a SentencePiece model and added_tokens.json, the slow tokenizers of transformers 4
read vocab.txt, vocab.json and merges.txt, and mistral-common reads tekken.json.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import orjson

from toxprune_surgery.checkpoint import sentencepiece_model
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.tokenizer.definition import format_placeholder_token, remap_tokens
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.vocabulary import Json, Vocabulary
from toxprune_surgery.utils.errors import ToxPruneError

ADDED_TOKENS_NAME = "added_tokens.json"
_VOCABULARY_FILE_PATTERN = re.compile(
    r"[^/]*(vocab|merges|tekken)[^/]*\.(json|txt)|[^/]*\.(model(\.v\w+)?|tiktoken|spm)"
)
_MERGES_HEADER = "#version: 0.2"


@dataclass(frozen=True)
class VocabularyChange:
    """The inputs that are needed to rewrite a vocabulary file."""

    vocabulary: Vocabulary  # of the source
    id_map: IdMap
    pruned_spec: Json
    promotions: dict[str, str]  # token -> the token that its merge now directly precedes


@dataclass(frozen=True)
class VocabularyFormat:
    """How to recognize, validate and rewrite one type of vocabulary file."""

    name_pattern: str  # a regex for the file name
    matches_vocabulary: Callable[[bytes, Vocabulary], bool]
    rewrite: Callable[[bytes, VocabularyChange], bytes]


def is_vocabulary_file(name: str) -> bool:
    return name == ADDED_TOKENS_NAME or _VOCABULARY_FILE_PATTERN.fullmatch(name) is not None


def list_vocabulary_files(source: ModelSource) -> list[str]:
    return sorted(filter(is_vocabulary_file, source.file_names))


def matches_vocabulary(name: str, content: bytes, vocabulary: Vocabulary) -> bool:
    """Return whether the file has a known format and the same token ids as `vocabulary`."""
    file_format = _find_format(name)
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return file_format is not None and file_format.matches_vocabulary(content, vocabulary)
    return False


def rewrite_vocabulary_files(source: ModelSource, change: VocabularyChange) -> dict[str, bytes]:
    """Return the rewritten files by name. A file that does not match the vocabulary is omitted."""
    files = {}
    for name in list_vocabulary_files(source):
        if (file_format := _find_format(name)) is None:
            continue
        content = source.fetch_file(name).read_bytes()
        if matches_vocabulary(name, content, change.vocabulary):
            files[name] = file_format.rewrite(content, change)
        elif file_format is _TEKKEN_FORMAT:
            raise ToxPruneError(
                f"{name} in {source} has other tokens than tokenizer.json, so it cannot be rewritten, and "
                "runtimes that use Mistral's tokenizer need it. Remove whichever of the two is out of date."
            )
    return files


def _find_format(name: str) -> VocabularyFormat | None:
    return next(
        (file_format for file_format in _FORMATS if re.fullmatch(file_format.name_pattern, name)), None
    )


def _is_matching_table(content: bytes, vocabulary: Vocabulary) -> bool:
    return bool(orjson.loads(content).items() <= vocabulary.token_to_id.items())


def _rewrite_table(content: bytes, change: VocabularyChange) -> bytes:
    table = orjson.loads(content)
    return orjson.dumps(table and remap_tokens(table, change.id_map))


def _decode_lines(content: bytes) -> list[str]:
    # Not str.splitlines, which also splits at characters that can be tokens.
    return content.decode().replace("\r\n", "\n").removesuffix("\n").split("\n")


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _is_matching_list(content: bytes, vocabulary: Vocabulary) -> bool:
    tokens = _decode_lines(content)
    # If a token is repeated, only its last line has an id.
    token_to_id = {token: token_id for token_id, token in enumerate(tokens)}
    return token_to_id.items() <= vocabulary.token_to_id.items()


def _rewrite_list(content: bytes, change: VocabularyChange) -> bytes:
    tokens, id_map = _decode_lines(content), change.id_map
    if id_map.keep_ids:
        return _encode_lines(
            [
                format_placeholder_token(source_id) if source_id in id_map.removed_id_set else token
                for source_id, token in enumerate(tokens)
            ]
        )
    return _encode_lines([tokens[source_id] for source_id in id_map.get_kept_ids(len(tokens))])


def _is_matching_merges(content: bytes, vocabulary: Vocabulary) -> bool:
    stored_entries = [line for line in _decode_lines(content) if line and not line.startswith("#version")]
    return stored_entries == _format_merges(vocabulary.spec)


def _format_merges(spec: Json) -> list[str]:
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]]


def _rewrite_merges(content: bytes, change: VocabularyChange) -> bytes:
    return _encode_lines([_MERGES_HEADER, *_format_merges(change.pruned_spec)])


def _get_tekken_tokens(tekken: Json) -> tuple[int, list[Json]]:
    """Return the first non-special id and the non-special tokens in use. The file may list more tokens."""
    first_id = tekken["config"]["default_num_special_tokens"]
    return first_id, tekken["vocab"][: tekken["config"]["default_vocab_size"] - first_id]


def _is_matching_tekken(content: bytes, vocabulary: Vocabulary) -> bool:
    first_id, tokens = _get_tekken_tokens(orjson.loads(content))
    stored_entries = [b64decode(token["token_bytes"]) for token in tokens]
    return stored_entries == vocabulary.token_bytes[first_id : first_id + len(tokens)]


def _rewrite_tekken(content: bytes, change: VocabularyChange) -> bytes:
    tekken = orjson.loads(content)
    first_id, tokens = _get_tekken_tokens(tekken)
    kept_tokens: list[Json] = []
    for source_id, token in enumerate(tokens, first_id):
        if source_id not in change.id_map.removed_id_set:
            kept_tokens.append(token | {"rank": len(kept_tokens)})
        elif change.id_map.keep_ids:
            text = format_placeholder_token(source_id)
            kept_tokens.append(token | {"token_bytes": b64encode(text.encode()).decode(), "token_str": text})
    sizes = {"num_vocab_tokens": len(kept_tokens), "default_vocab_size": first_id + len(kept_tokens)}
    return orjson.dumps(tekken | {"config": tekken["config"] | sizes, "vocab": kept_tokens})


def _rewrite_sentencepiece(content: bytes, change: VocabularyChange) -> bytes:
    return sentencepiece_model.prune_model(content, change.vocabulary, change.id_map, change.promotions)


_TEKKEN_FORMAT = VocabularyFormat(r".*tekken.*\.json", _is_matching_tekken, _rewrite_tekken)
_FORMATS = (
    _TEKKEN_FORMAT,
    VocabularyFormat(r".*\.json", _is_matching_table, _rewrite_table),
    VocabularyFormat(r".*merges.*\.txt", _is_matching_merges, _rewrite_merges),
    VocabularyFormat(r".*\.txt", _is_matching_list, _rewrite_list),
    VocabularyFormat(r".*\.model(\.v\w+)?", sentencepiece_model.matches_vocabulary, _rewrite_sentencepiece),
)
