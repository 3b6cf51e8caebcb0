"""Add input masks to the pruned tokenizer files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from toxprune_surgery.checkpoint.config_files import encode_json
from toxprune_surgery.checkpoint.manifest import InputMask, read_optional_manifest
from toxprune_surgery.checkpoint.reader import Checkpoint
from toxprune_surgery.checkpoint.tokenizer_files import (
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_FILE_NAME,
    read_mask_steps,
)
from toxprune_surgery.checkpoint.transformers_metadata import load_transformers_metadata
from toxprune_surgery.masking.llama_cpp_template import LLAMA_CPP_TEMPLATE_NAME, build_masking_template
from toxprune_surgery.masking.normalizer import build_mask_step, hash_pattern, set_mask_steps
from toxprune_surgery.masking.pattern import build_pattern
from toxprune_surgery.masking.template_text import exempt_template_text
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.tokenizer.tokenizer_class import GENERIC_CLASS
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.wordlist.matcher import WordList

_PIPELINE_KEYS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


@dataclass(frozen=True)
class InputMasks:
    """The input masks of an output: those of the source, then that of this prune."""

    steps: list[Json]
    records: list[InputMask]
    llama_cpp_template: str | None
    has_new_mask: bool
    load_options: LoadOptions

    @classmethod
    def build(
        cls, checkpoint: Checkpoint, wordlist: WordList, replacement: str | None, load_options: LoadOptions
    ) -> InputMasks | None:
        """Return None if there is no mask. `wordlist` is masked unless `replacement` is None."""
        source, tokenizer = checkpoint.source, checkpoint.tokenizer
        steps = read_mask_steps(source)
        if not steps and replacement is None:
            return None
        manifest = read_optional_manifest(source) if steps else None
        digests = (
            {mask.pattern_sha256: mask.wordlist_sha256 for mask in manifest.input_masks} if manifest else {}
        )
        if not steps:
            template = _read_default_template(checkpoint)
        elif LLAMA_CPP_TEMPLATE_NAME in source.file_names:
            template = source.fetch_file(LLAMA_CPP_TEMPLATE_NAME).read_text("utf-8")
        else:
            template = None
        if replacement is not None:
            require_plain_text(replacement, checkpoint)
            step = build_mask_step(exempt_template_text(build_pattern(wordlist), tokenizer), replacement)
            if step not in steps:
                steps.append(step)
                template = template and build_masking_template(template, wordlist, replacement)
            digests[hash_pattern(step)] = wordlist.compute_digest()
        records = [
            InputMask(digests.get(hash_pattern(step)), step["content"], hash_pattern(step)) for step in steps
        ]
        return cls(steps, records, template, replacement is not None, load_options)

    def update_files(self, files: Mapping[str, bytes], checkpoint: Checkpoint) -> dict[str, bytes]:
        """Return `files`, the unmasked output without its weights, with the masks added."""
        # AutoTokenizer and vLLM would prefer Mistral's tokenizer file, which has no normalizer.
        updated = {name: content for name, content in files.items() if not _is_tekken_file(name)}
        spec = orjson.loads(files[TOKENIZER_FILE_NAME])
        config = json.loads(files[TOKENIZER_CONFIG_NAME])  # orjson would turn model_max_length into a float
        if not checkpoint.tokenizer.is_loaded_verbatim:
            spec, config = self._pin_loaded_pipeline(updated, spec, config, checkpoint)
        updated[TOKENIZER_FILE_NAME] = orjson.dumps(set_mask_steps(spec, self.steps))
        updated[TOKENIZER_CONFIG_NAME] = encode_json(config)
        if self.llama_cpp_template:
            updated[LLAMA_CPP_TEMPLATE_NAME] = self.llama_cpp_template.encode()
        return updated

    def _pin_loaded_pipeline(
        self, files: Mapping[str, bytes], spec: Json, config: Json, checkpoint: Checkpoint
    ) -> tuple[Json, Json]:
        """Store the pipeline that the tokenizer class builds, and make transformers load it unchanged.

        Such a class reads only the vocabulary from tokenizer.json, so it would drop the masks.
        """
        from toxprune_surgery.modeling.conversion import export_loaded_pipeline

        with TemporaryDirectory() as directory:
            for name, content in files.items():
                if "/" not in name:
                    Path(directory, name).write_bytes(content)
            loaded_spec, settings, has_own_methods = export_loaded_pipeline(
                Path(directory), self.load_options
            )
        model_settings = {
            key: value for key, value in loaded_spec["model"].items() if key not in ("vocab", "merges")
        }
        spec |= {key: loaded_spec[key] for key in _PIPELINE_KEYS} | {"model": spec["model"] | model_settings}
        model_metadata = load_transformers_metadata()["models"].get(
            checkpoint.configs.model.raw.get("model_type"), {}
        )
        if (has_own_methods or model_metadata.get("forces_tokenizer")) and not config.get("auto_map"):
            # In this file the key enables no code. It only makes the class load all of tokenizer.json.
            return spec, config | {"trust_remote_code": True}
        return spec, settings | config | {"tokenizer_class": GENERIC_CLASS}


def _read_default_template(checkpoint: Checkpoint) -> str | None:
    if "chat_template.jinja" in checkpoint.source.file_names:
        return checkpoint.source.fetch_file("chat_template.jinja").read_text("utf-8")
    return next(iter(checkpoint.tokenizer.templates), None)


def _is_tekken_file(name: str) -> bool:
    return "tekken" in name and name.endswith(".json")


def require_plain_text(replacement: str, checkpoint: Checkpoint) -> None:
    vocabulary = checkpoint.tokenizer.vocabulary
    for token_id in sorted(vocabulary.special_ids):
        if vocabulary.tokens[token_id] in replacement:
            raise UsageError(
                f"--replacement contains the special token {vocabulary.tokens[token_id]!r}. Pass plain text."
            )
