"""A tokenizer's files as plain data, and their pruned versions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count
from typing import Any

from toxprune_surgery.tokenizer import chat_template, llama_cpp
from toxprune_surgery.tokenizer.encoder import Encoder, Tokenization
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.merge_repair import MergeRepair
from toxprune_surgery.tokenizer.merges import MergeTable
from toxprune_surgery.tokenizer.vocabulary import Json, Vocabulary
from toxprune_surgery.utils.errors import ToxPruneError

# These tokenizer_config.json keys, and those that end in "_file", describe the source's files.
_SOURCE_PATH_KEYS = (
    "name_or_path",
    "is_local",
    "local_files_only",
    "vocab",
    "merges",
    "fast_tokenizer_files",
)


def format_placeholder_token(token_id: int) -> str:
    """Return the token string of a placeholder row.

    It contains a space, which every tokenizer family rewrites or splits on, so no text encodes to it.
    """
    return f"<pruned id{token_id}>"


@dataclass(frozen=True)
class Tokenizer:
    """A checkpoint's tokenizer files, with the structures derived from them built on first use."""

    spec: Json  # tokenizer.json
    config: Json  # tokenizer_config.json, merged with special_tokens_map.json
    templates: Sequence[str] = field(default=())  # chat templates
    # Whether transformers will load the output's tokenizer.json unchanged instead of rebuilding its pipeline.
    is_loaded_verbatim: bool = False

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.spec)

    @cached_property
    def merges(self) -> MergeTable:
        return MergeTable(self.vocabulary)

    @cached_property
    def has_whole_word_lookup(self) -> bool:
        """Whether a word that is in the vocabulary encodes to one token regardless of the merges."""
        return self.vocabulary.algorithm != "BPE" or (self.is_loaded_verbatim and self.encoder.splits_words)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.vocabulary, self.merges)

    @cached_property
    def template_words(self) -> list[Tokenization]:
        """The words in the rendered chat templates, and those that most system prompts add."""
        special_tokens = self.get_special_tokens()
        texts = {
            text
            for template in self.templates
            for text in chat_template.render_template(template, special_tokens)
        }
        if texts:
            texts.add(chat_template.SYSTEM_PROMPT_WORDS)
        return list(dict.fromkeys(chain.from_iterable(self.encoder.count_words(sorted(texts)))))

    @cached_property
    def probe_words(self) -> list[Tokenization]:
        """The words of the probe text that llama.cpp's converter uses to identify this tokenizer."""
        if not llama_cpp.is_probed(self.vocabulary):
            return []
        return list(next(self.encoder.count_words([llama_cpp.PROBE_TEXT])))

    def relies_on_merges(self, keep_ids: bool) -> bool:
        """Whether a runtime will encode every word through merges. llama.cpp does; `keep_ids` targets it."""
        return self.vocabulary.algorithm == "BPE" and (keep_ids or not self.has_whole_word_lookup)

    def repair_merges(self, removed_ids: Iterable[int], keep_ids: bool) -> MergeRepair:
        """Return the merges repaired for the removal of `removed_ids`. The result is cached."""
        tokens = self.vocabulary.tokens
        removed_tokens = frozenset(tokens[token_id] for token_id in removed_ids)
        cache_key = removed_tokens, self.relies_on_merges(keep_ids)
        if cache_key not in self._repair_cache:
            self._repair_cache[cache_key] = repair = MergeRepair(self.merges, removed_tokens)
            if self.relies_on_merges(keep_ids):
                fixed_words = [*self.template_words, *self.probe_words]
                repair.promote_tokens([[tokens[token_id] for token_id in word] for word in fixed_words])
        return self._repair_cache[cache_key]

    @cached_property
    def _repair_cache(self) -> dict[tuple[frozenset[str], bool], MergeRepair]:
        return {}

    def validate_ids(self) -> None:
        """Raise ToxPruneError if the tokenizers library would reject tokenizer.json or assign other ids."""
        vocabulary = self.vocabulary
        model_vocab = vocabulary.model["vocab"]
        if isinstance(model_vocab, dict):
            added_tokens = (vocabulary.tokens[token_id] for token_id in vocabulary.added_ids)
            expected_count = len(model_vocab) + sum(token not in model_vocab for token in added_tokens)
            if len(vocabulary.token_to_id) < expected_count:
                raise ToxPruneError(
                    "tokenizer.json gives an added token the id of another token. "
                    "Correct the ids in added_tokens."
                )
        self.encoder.validate_pipeline()

    def get_special_tokens(self) -> dict[str, Any]:
        """Return the config's special tokens by key (such as `eos_token`), as strings or lists of strings."""
        return {
            key: _extract_token_content(value)
            for key, value in self.config.items()
            if key.endswith(("_token", "_tokens"))
        }

    def build_pruned_spec(self, id_map: IdMap) -> Json:
        """Return the content of the output's tokenizer.json."""
        vocabulary = self.vocabulary
        placeholders = map(format_placeholder_token, id_map.removed_ids)
        if id_map.keep_ids and not vocabulary.token_to_id.keys().isdisjoint(placeholders):
            raise ToxPruneError(
                "A placeholder token from a previous prune collides with a new one. Prune the original model."
            )
        model = dict(vocabulary.model)
        if vocabulary.algorithm == "Unigram":
            model["vocab"] = _remap_scored_tokens(model["vocab"], id_map)
            if model.get("unk_id") is not None:
                model["unk_id"] = id_map.map_id(model["unk_id"])
        else:
            model["vocab"] = remap_tokens(model["vocab"], id_map)
        if vocabulary.algorithm == "BPE":
            model["merges"] = self.repair_merges(id_map.removed_ids, id_map.keep_ids).serialize_merges()
            if self.has_whole_word_lookup:
                model["ignore_merges"] = True
        added_tokens = {token["id"]: token for token in self.spec.get("added_tokens") or []}
        remapped = _remap_added_tokens(added_tokens, id_map)
        spec: Json = self.spec | {
            "model": model,
            "added_tokens": [token | {"id": output_id} for output_id, token in remapped.items()],
        }
        if padding := spec.get("padding"):
            spec["padding"] = padding | {"pad_id": id_map.map_id(padding["pad_id"])}
        if processor := spec.get("post_processor"):
            spec["post_processor"] = _remap_post_processor(processor, id_map)
        return spec

    def build_pruned_config(self, id_map: IdMap) -> Json:
        """Return the content of the output's tokenizer_config.json."""
        config = {
            key: value
            for key, value in self.config.items()
            if key not in _SOURCE_PATH_KEYS and not key.endswith("_file")
        }
        if decoder := config.get("added_tokens_decoder"):
            added_tokens = {int(source_id): token for source_id, token in decoder.items()}
            remapped = _remap_added_tokens(added_tokens, id_map)
            config["added_tokens_decoder"] = {str(output_id): token for output_id, token in remapped.items()}
        for key in ("vocab_size", "unk_id"):
            if type(config.get(key)) is int:
                config[key] = id_map.map_id(config[key])
        return config


def remap_tokens(vocab: dict[str, int], id_map: IdMap) -> dict[str, int]:
    """Apply `id_map` to a token-to-id mapping. With `keep_ids`, removed tokens become placeholders."""
    removed_ids = id_map.removed_id_set
    if id_map.keep_ids:
        return {
            format_placeholder_token(source_id) if source_id in removed_ids else token: source_id
            for token, source_id in vocab.items()
        }
    output_ids = dict(zip(id_map.get_kept_ids(max(vocab.values()) + 1), count()))
    return {token: output_ids[source_id] for token, source_id in vocab.items() if source_id in output_ids}


def _remap_scored_tokens(scored_tokens: list[Any], id_map: IdMap) -> list[Any]:
    """Apply `id_map` to a Unigram vocabulary: a list of [token, score] pairs, indexed by id."""
    remapped = list(scored_tokens)
    for source_id in reversed(id_map.removed_ids):
        if source_id >= len(scored_tokens):
            continue
        if id_map.keep_ids:
            remapped[source_id] = [format_placeholder_token(source_id), scored_tokens[source_id][1]]
        else:
            del remapped[source_id]
    return remapped


def _remap_added_tokens(added_tokens: dict[int, Json], id_map: IdMap) -> dict[int, Json]:
    remapped = {}
    for source_id, token in added_tokens.items():
        if source_id not in id_map.removed_id_set:
            remapped[id_map.map_id(source_id)] = token
        elif id_map.keep_ids:
            remapped[source_id] = token | {"content": format_placeholder_token(source_id)}
    return remapped


def _remap_post_processor(step: Json, id_map: IdMap) -> Json:
    step = dict(step)
    if "processors" in step:
        step["processors"] = [_remap_post_processor(child, id_map) for child in step["processors"]]
    for role in {"cls", "sep"} & set(step):
        step[role] = [step[role][0], id_map.map_id(step[role][1])]
    if "special_tokens" in step:
        step["special_tokens"] = {
            name: token | {"ids": list(map(id_map.map_id, token["ids"]))}
            for name, token in step["special_tokens"].items()
        }
    return step


def _extract_token_content(value: Any) -> Any:
    """Replace each serialized AddedToken in `value` with its string."""
    if isinstance(value, dict):
        return value["content"] if "content" in value else _extract_token_content(list(value.values()))
    return list(map(_extract_token_content, value)) if isinstance(value, list) else value
