"""Read the configs, tokenizer and shards of a checkpoint. torch is imported only where a format needs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from toxprune_surgery.checkpoint import tokenizer_files
from toxprune_surgery.checkpoint.config_files import (
    CheckpointConfigs,
    read_auxiliary_configs,
    read_model_config,
)
from toxprune_surgery.checkpoint.config_ids import ModelConfig
from toxprune_surgery.checkpoint.gguf.configs import read_gguf_configs
from toxprune_surgery.checkpoint.gguf.parts import read_gguf_shards
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.safetensors_format import Shard, Tensor, read_shard
from toxprune_surgery.checkpoint.transformers_metadata import load_transformers_metadata
from toxprune_surgery.checkpoint.vocabulary_files import list_vocabulary_files
from toxprune_surgery.checkpoint.weights import read_weights
from toxprune_surgery.masking.normalizer import set_mask_steps
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.gguf_tokenizer import build_gguf_tokenizer
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.tokenizer_class import resolve_tokenizer_class
from toxprune_surgery.utils.errors import ToxPruneError


@dataclass(frozen=True)
class Checkpoint:
    """The files, configs and tokenizer of a model, without its weights."""

    source: ModelSource
    configs: CheckpointConfigs
    tokenizer: Tokenizer

    @property
    def auto_maps(self) -> list[object]:
        configs = (self.configs.model.raw, self.tokenizer.config, *self.configs.auxiliary.values())
        return [config["auto_map"] for config in configs if config.get("auto_map")]


def read_checkpoint(source: ModelSource, load_options: LoadOptions) -> Checkpoint:
    return Checkpoint(source, read_configs(source, load_options), read_tokenizer(source, load_options))


def read_shards(source: ModelSource) -> list[Shard]:
    return read_gguf_shards(source) if source.gguf_names else read_weights(source, _read_shard)


def read_configs(
    source: ModelSource, load_options: LoadOptions, *, allow_unknown_type: bool = False
) -> CheckpointConfigs:
    """With `allow_unknown_type`, a model type that only untrusted remote code defines has no defaults."""
    if source.gguf_names:
        with _wrap_structure_errors(f"The metadata of {source}"):
            return read_gguf_configs(source.read_gguf_part(source.gguf_names[0]))
    raw_config = read_model_config(source)
    metadata_by_model_type = load_transformers_metadata()["models"]
    model_type = str(raw_config.get("model_type"))
    has_remote_code = bool(raw_config.get("auto_map"))
    if has_remote_code and not load_options.trust_remote_code:
        if model_type not in metadata_by_model_type and not allow_unknown_type:
            raise ToxPruneError(
                f"{source} defines its model type ({model_type}) in remote code, which may contain token "
                "ids. Pass --trust-remote-code if you trust that code."
            )
    elif has_remote_code or model_type not in metadata_by_model_type:
        from toxprune_surgery.checkpoint.transformers_introspection import collect_model_metadata
        from toxprune_surgery.modeling.loading import load_config

        _fetch_remote_code(source)
        config = load_config(source.directory, load_options)
        metadata_by_model_type = metadata_by_model_type | collect_model_metadata(config.__class__, model_type)
    with _wrap_structure_errors(f"A config of {source}"):
        configs = CheckpointConfigs(
            ModelConfig(raw_config, metadata_by_model_type),
            read_auxiliary_configs(source),
            load_transformers_metadata()["generation_keys"],
        )
        # A dry run, so that a malformed setting fails here and not while the output is being written.
        configs.build_pruned_configs(IdMap((0,), configs.model.vocab_size, keep_ids=True), [])
        return configs


def read_tokenizer(source: ModelSource, load_options: LoadOptions) -> Tokenizer:
    """Input masks are left out, because planning must see how the listed words themselves are encoded."""
    with _wrap_structure_errors(f"The tokenizer of {source}"):
        if source.gguf_names:
            gguf_tokenizer = build_gguf_tokenizer(source.read_gguf_part(source.gguf_names[0]).metadata)
            gguf_tokenizer.validate_ids()
            return gguf_tokenizer
        config = tokenizer_files.read_tokenizer_config(source)
        templates = tokenizer_files.read_chat_templates(config, source)
        if tokenizer_files.TOKENIZER_FILE_NAME in source.file_names:
            spec = tokenizer_files.merge_added_tokens(
                source.read_json(tokenizer_files.TOKENIZER_FILE_NAME), config, source
            )
        else:
            # Download the vocabulary files, which transformers reads from source.directory.
            if not [source.fetch_file(name) for name in list_vocabulary_files(source)]:
                raise ToxPruneError(
                    f"{source} has no tokenizer files. Save its tokenizer in the same directory."
                )
            from toxprune_surgery.modeling.conversion import export_tokenizer

            _fetch_remote_code(source)
            spec, settings = export_tokenizer(source.directory, load_options)
            config = settings | config | {"tokenizer_class": settings["tokenizer_class"]}
            templates = templates or tokenizer_files.read_chat_templates(config, source)
        spec = set_mask_steps(spec, [])
        config, is_loaded_verbatim = resolve_tokenizer_class(
            spec, config, read_model_config(source), source.repo, load_transformers_metadata()
        )
        tokenizer = Tokenizer(spec, config, templates, is_loaded_verbatim)
        tokenizer.validate_ids()
        return tokenizer


def _read_shard(path: Path) -> Shard:
    if path.suffix != ".bin":
        return read_shard(path)
    from toxprune_surgery.modeling.conversion import read_pickled_tensors

    return Shard(path.name, [Tensor(*fields) for fields in read_pickled_tensors(path)], {}, None)


def _fetch_remote_code(source: ModelSource) -> None:
    for name in source.file_names:
        if name.endswith(".py") and "/" not in name:
            source.fetch_file(name)


@contextmanager
def _wrap_structure_errors(subject: str) -> Iterator[None]:
    """Convert the errors that valid JSON with an unexpected structure causes into a `ToxPruneError`."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise ToxPruneError(f"{subject} is malformed ({error!r}). Download it again.") from error
