"""Random GGUF models in the shape of real ones, with Llama 3's vocabulary, for the benchmarks."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from toxprune_surgery.checkpoint.gguf.header import MetadataField, ValueType, encode_header, read_gguf

_HEAD_SIZE = 128


def save_llama_gguf(path: Path, vocabulary_path: Path, *, hidden: int, layers: int, tied: bool) -> None:
    """Write a Q4_K Llama with a Q6_K head. `vocabulary_path` is llama.cpp's ggml-vocab-llama-bpe.gguf."""
    fields = read_gguf(vocabulary_path).fields
    vocab_size, head_count = len(fields["tokenizer.ggml.tokens"].value), hidden // _HEAD_SIZE
    key_head_count, ffn_size = max(head_count // 4, 1), hidden * 7 // 2 // 256 * 256
    settings = {
        "llama.block_count": layers,
        "llama.embedding_length": hidden,
        "llama.feed_forward_length": ffn_size,
        "llama.attention.head_count": head_count,
        "llama.attention.head_count_kv": key_head_count,
        "tokenizer.ggml.eos_token_id": 128009,  # as in the instruct models
        "general.file_type": gguf.LlamaFileType.MOSTLY_Q4_K_M,
    }
    fields |= {key: MetadataField(ValueType.UINT32, value) for key, value in settings.items()}
    key_shape = (key_head_count * _HEAD_SIZE, hidden)
    layer_shapes = {
        "attn_norm": (hidden,),
        "attn_q": (hidden, hidden),
        "attn_k": key_shape,
        "attn_v": key_shape,
    }
    layer_shapes |= {"attn_output": (hidden, hidden), "ffn_norm": (hidden,), "ffn_down": (hidden, ffn_size)}
    layer_shapes |= {"ffn_gate": (ffn_size, hidden), "ffn_up": (ffn_size, hidden)}
    shapes = {"token_embd": (vocab_size, hidden), "output_norm": (hidden,)}
    shapes |= {} if tied else {"output": (vocab_size, hidden)}
    shapes |= {
        f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in layer_shapes.items()
    }

    head_name, entries = "token_embd" if tied else "output", []
    for name, shape in shapes.items():
        dtype = "F32" if len(shape) == 1 else "Q6_K" if name == head_name else "Q4_K"
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, GGMLQuantizationType[dtype])))
        entries.append((f"{name}.weight", dtype, shape, size))
    noise = {dtype: _generate_blocks(dtype) for dtype in ("F32", "Q4_K", "Q6_K")}
    with path.open("wb") as file:
        file.write(encode_header(fields, entries))
        for _, dtype, _, size in entries:
            for offset in range(0, size, len(noise[dtype])):
                file.write(noise[dtype][: size - offset])
            file.write(bytes(-size % gguf.GGUF_DEFAULT_ALIGNMENT))


def _generate_blocks(dtype: str) -> memoryview:
    """Return random blocks with finite scales. Their count is prime, so that rows differ."""
    if dtype == "F32":
        return memoryview(np.ones(100_003, np.float32).tobytes())
    block_size = gguf.GGML_QUANT_SIZES[GGMLQuantizationType[dtype]][1]
    blocks = np.random.default_rng(0).integers(256, size=(100_003, block_size), dtype=np.uint8)
    scales = blocks[:, :4] if dtype == "Q4_K" else blocks[:, -2:]
    scales.view(np.float16)[:] = 1e-4
    return memoryview(blocks.tobytes())
