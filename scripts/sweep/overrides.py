"""Per-type config values and inputs that the general shrinking rules cannot infer."""

from collections.abc import Callable
from typing import Any

import torch

from scripts.sweep.vocabulary import FIRST_SPECIAL_ID, MARKER_IDS, ROW_COUNT

_MAMBA = {"mamba_n_heads": 4}
_LINEAR, _FULL = "linear_attention", "full_attention"
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [8, 4, 4]}}
_INDEXER = {
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}  # fmt: skip
_NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "split_ngram_parts": 2}
_AUDIO_CODEC = {"num_filters": 2, "depths": [1] * 7}
_HYBRID = {"layers_block_type": [_LINEAR, "hybrid"] * 2, "attention_hidden_size": 128}
_EMU3_TOKENS = ["<image>", "<|extra_200|>", "<|visual token 000000|>", "<|visual token 000001|>"]

# Constructor arguments that a model type requires for a usable default config.
CONFIG_INIT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "ovis2": {"vocab_size": 151936},
}

# Values that override a shrunk config or sub-config, by model type or class name.
CONFIG_OVERRIDES: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": ROW_COUNT - 8, "audio_token_offset": ROW_COUNT - 4},
    "apertus1p5_vision_tokenizer": {"codebook_size": 4},
    "wavtokenizer_encoder": {"codebook_size": 4},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": dict(zip(["<image>", "IMGIMGAZ"], MARKER_IDS[-2:], strict=True))},
    "cohere_compass_text": {"rope_parameters": {_FULL: _ROPE}},
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4},
    "dots3_note_text": {"per_layer_config": {layer_index: {"head_dim": 64} for layer_index in range(4)}},
    "emu3": {"vocabulary_map": dict(zip(_EMU3_TOKENS, MARKER_IDS[-4:], strict=True))},
    "falcon_h1": {"mamba_d_head": 32},
    "FunAsrNanoAdaptorConfig": {"intermediate_size": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": FIRST_SPECIAL_ID + 20},
    "glm4v_text": _MROPE,
    "glm_ocr_text": _MROPE,
    "glm5_next_text": {"index_topk": 32},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "granitemoehybrid": _MAMBA,
    "hunyuan_vl_text": _MROPE,
    "kolibri1_1": {"index_layers": [3], "kv_source_layers": [0, 1, 2, 3], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", _FULL, "conv", _FULL]},
    "mamba2": {"num_heads": 4},
    "mimi": {"upsample_groups": 64},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mobilebert": {"embedding_size": 32},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | _NGRAMS,
    "reformer": {"axial_pos_embds_dim": [32, 32], "hash_seed": 0},
    "ReformerModelWithLMHead": {"is_decoder": True},
    "roc_bert": {"pronunciation_vocab_size": 910, "shape_vocab_size": 920},
    "step3p5": {"sliding_window": 64},
    "vibevoice_acoustic_tokenizer": _AUDIO_CODEC,
    "vibevoice_acoustic_tokenizer_encoder": _AUDIO_CODEC,
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID | {"n_mamba_heads": 4, "hybrid_layer_ids": [1, 3]},
}


def _create_pixel_values(config: Any) -> torch.Tensor:
    return torch.randn(2, 3, config.vision_config.image_size, config.vision_config.image_size)


def _create_qformer_inputs(config: Any) -> dict[str, Any]:
    return {"qformer_input_ids": torch.tensor([[7, 400]] * 2)}


# The inputs that a model type requires in addition to input_ids of shape (2, 16).
EXTRA_INPUT_FACTORIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "blip": lambda config: {"pixel_values": _create_pixel_values(config)},
    "blip-2": lambda config: {"pixel_values": _create_pixel_values(config)},
    "idefics": lambda config: {
        "pixel_values": _create_pixel_values(config)[:, None],
        "image_attention_mask": torch.ones(2, 16, 1),
    },
    "instructblip": lambda config: (
        {"pixel_values": _create_pixel_values(config)} | _create_qformer_inputs(config)
    ),
    "instructblipvideo": lambda config: (
        {"pixel_values": _create_pixel_values(config)[:, None]} | _create_qformer_inputs(config)
    ),
    "kosmos-2": lambda config: {
        "image_embeds": torch.randn(2, 1, 64),
        "image_embeds_position_mask": torch.eye(2, 16),
    },
    "udop": lambda config: {"bbox": torch.zeros(2, 16, 4)},
    "voxtral_realtime": lambda config: {"input_features": torch.randn(2, 128, 16 * 8), "num_delay_tokens": 2},
}
