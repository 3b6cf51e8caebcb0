"""Random checkpoints in the shape of real ones, with real tokenizers, for the benchmarks.

Llama's and Mistral's tokenizers come from their makers' packages, which `make build/tokenizers` fetches.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.convert_slow_tokenizer import TikTokenConverter

from toxprune_surgery.checkpoint.safetensors_format import compute_byte_size, encode_header

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "build" / "tokenizers"
# The pre-tokenizer's regex.
_LLAMA_4_SPLIT_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The number of special tokens, and the keyword arguments for TikTokenConverter.
_LLAMA_TOKENIZER_SETTINGS = {"llama3": (256, {}), "llama4": (2048, {"pattern": _LLAMA_4_SPLIT_PATTERN})}
TOKENIZERS = [*_LLAMA_TOKENIZER_SETTINGS, "mistral", "xlm-r"]


def save_tokenizer(name: str, directory: Path) -> int:
    """Save one of TOKENIZERS, and return its size."""
    directory.mkdir(parents=True, exist_ok=True)
    if name in _LLAMA_TOKENIZER_SETTINGS:
        special_token_count, settings = _LLAMA_TOKENIZER_SETTINGS[name]
        special_tokens = [
            "<|begin_of_text|>",
            "<|end_of_text|>",
            *(f"<|reserved_{index}|>" for index in range(special_token_count - 2)),
        ]
        ranks_path = _get_package_directory("llama_models") / name / "tokenizer.model"
        backend = TikTokenConverter(
            str(ranks_path), extra_special_tokens=special_tokens, **settings
        ).converted()
        tokenizer = transformers.TokenizersBackend(
            tokenizer_object=backend, bos_token=special_tokens[0], eos_token=special_tokens[1]
        )
    elif name == "mistral":
        shutil.copy(
            _get_package_directory("mistral_common") / "data" / "tokenizer.model.v1",
            directory / "tokenizer.model",
        )
        transformers.MistralConfig().save_pretrained(directory)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
        tokenizer = transformers.TokenizersBackend(
            tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map
        )
    tokenizer.save_pretrained(directory)
    return len(tokenizer)


def save_llama(
    directory: Path, tokenizer: str, *, hidden: int, layers: int, tied: bool, shard_bytes: int = 5 * 10**9
) -> Path:
    """Write a bfloat16 Llama without holding it in memory. Hidden 3072 and 28 layers is Llama 3.2 3B."""
    vocab_size = save_tokenizer(tokenizer, directory)
    saved_tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    head_count = max(hidden // 128, 1)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden,
        intermediate_size=hidden * 8 // 3,
        num_hidden_layers=layers,
        num_attention_heads=head_count,
        num_key_value_heads=head_count // 3 if head_count % 3 == 0 else head_count,
        tie_word_embeddings=tied,
        bos_token_id=saved_tokenizer.bos_token_id,
        eos_token_id=saved_tokenizer.eos_token_id,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(directory)
    with torch.device("meta"):
        shapes = {
            name: tuple(parameter.shape)
            for name, parameter in transformers.LlamaForCausalLM(config).named_parameters()
        }
    shards: list[list[str]] = [[]]
    for name, shape in shapes.items():
        if (
            shards[-1]
            and sum(compute_byte_size("BF16", shapes[other_name]) for other_name in shards[-1])
            + compute_byte_size("BF16", shape)
            > shard_bytes
        ):
            shards.append([])
        shards[-1].append(name)
    file_names = [
        f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)
    ]
    for file_name, names in zip(
        file_names if len(file_names) > 1 else ["model.safetensors"], shards, strict=True
    ):
        _write_random_weights(directory / file_name, {name: shapes[name] for name in names})
    if len(file_names) > 1:
        weight_map = {
            name: file_name for file_name, names in zip(file_names, shards, strict=True) for name in names
        }
        total_bytes = sum(compute_byte_size("BF16", shape) for shape in shapes.values())
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    return directory


def _write_random_weights(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    # A prime number of values, so that no two rows are equal.
    values = np.random.default_rng(0).normal(0, 0.02, 8_000_009).astype(np.float32)
    noise = memoryview((values.view(np.uint32) >> 16).astype(np.uint16).tobytes())
    with path.open("wb") as file:
        file.write(encode_header([(name, "BF16", shape) for name, shape in shapes.items()], {}))
        total_bytes = sum(compute_byte_size("BF16", shape) for shape in shapes.values())
        for offset in range(0, total_bytes, len(noise)):
            file.write(noise[: total_bytes - offset])


def _get_package_directory(name: str) -> Path:
    if not (PACKAGE_DIRECTORY / name).is_dir():
        raise SystemExit(f"{PACKAGE_DIRECTORY / name} is missing. Run `make build/tokenizers`.")
    return PACKAGE_DIRECTORY / name
