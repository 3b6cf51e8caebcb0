"""Tiny GGUF models, written and read with the gguf package."""

import json

import gguf
import numpy as np
import tiny
from gguf import GGMLQuantizationType, GGUFValueType

HIDDEN_SIZE, HEAD_COUNT, KEY_HEAD_COUNT, LAYER_COUNT = 64, 4, 2, 2
TOKENS, TYPES, SCORES, MERGES, SUPPRESS, EOS = (
    f"tokenizer.ggml.{name}"
    for name in ("tokens", "token_type", "scores", "merges", "suppress_tokens", "eos_token_id")
)


def build_tokenizer_metadata(family="byte_level"):
    """Return the keys that llama.cpp's converter writes. `family` is byte_level or byte_fallback."""
    tokenizer = tiny.build_tokenizer(family)
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    types = [
        3 if token in tiny.SPECIAL_TOKENS.values() else 6 if token[:3] == "<0x" else 1 for token in tokens
    ]
    metadata = {TOKENS: tokens, TYPES: types, "tokenizer.chat_template": tiny.CHAT_TEMPLATE}
    metadata |= {"tokenizer.ggml.bos_token_id": tokenizer.bos_token_id, EOS: tokenizer.eos_token_id}
    if family == "byte_fallback":
        return metadata | {"tokenizer.ggml.model": "llama", SCORES: [-float(i) for i in range(len(tokens))]}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return metadata | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        MERGES: list(map(" ".join, merges)),
    }


def build_random_tensor(shape, dtype):
    """Return (bytes, type) for a type that the gguf package may be unable to encode."""
    ggml_type = GGMLQuantizationType[dtype]
    byte_shape = gguf.quant_shape_to_byte_shape(shape, ggml_type)
    return np.random.default_rng(0).integers(256, size=byte_shape, dtype=np.uint8), ggml_type


def save_gguf(path, family="byte_level", *, dtype="Q4_0", metadata=None, tensors=None, **writer_options):
    """Save a Llama that llama.cpp runs. `metadata` and `tensors` add or replace entries; None removes one."""
    values = build_tokenizer_metadata(family) | (metadata or {})
    vocab_size, architecture = len(values[TOKENS]), values.pop("general.architecture", "llama")
    settings = {
        "vocab_size": vocab_size,
        "context_length": 512,
        "embedding_length": HIDDEN_SIZE,
        "feed_forward_length": 2 * HIDDEN_SIZE,
        "block_count": LAYER_COUNT,
        "attention.head_count": HEAD_COUNT,
        "attention.head_count_kv": KEY_HEAD_COUNT,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": HIDDEN_SIZE // HEAD_COUNT,
    }
    defaults = {f"{architecture}.{key}": value for key, value in settings.items()}
    defaults |= {"general.name": "Tiny", "general.file_type": 2}
    weights = _build_weights(vocab_size, GGMLQuantizationType[dtype]) | (tensors or {})
    write_gguf(path, defaults | values, weights, architecture, **writer_options)
    return path


def _build_weights(vocab_size, ggml_type):
    key_size, width = HIDDEN_SIZE // HEAD_COUNT * KEY_HEAD_COUNT, HIDDEN_SIZE
    shapes = {"token_embd": (vocab_size, width), "output": (vocab_size, width), "output_norm": (width,)}
    layer_shapes = {"attn_norm": (width,), "ffn_norm": (width,), "ffn_down": (width, 2 * width)}
    layer_shapes |= {"attn_q": (width, width), "attn_k": (key_size, width), "attn_v": (key_size, width)}
    layer_shapes |= {
        "attn_output": (width, width),
        "ffn_gate": (2 * width, width),
        "ffn_up": (2 * width, width),
    }
    for layer in range(LAYER_COUNT):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    rng, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        tensor_type = ggml_type if len(shape) == 2 else GGMLQuantizationType.F32
        weights[f"{name}.weight"] = gguf.quantize(values, tensor_type), tensor_type
    return weights


def write_gguf(path, metadata, tensors, architecture="llama", **writer_options):
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_model(path):
    """Return the metadata, and each tensor as (array, type), of a GGUF file or of a directory's parts."""
    metadata, tensors = {}, {}
    for part in sorted(path.glob("*.gguf"), reverse=True) if path.is_dir() else [path]:
        reader = gguf.GGUFReader(part)
        metadata |= {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
        tensors |= {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    return metadata, tensors
