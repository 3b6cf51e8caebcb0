"""Vocabulary tensor detection, for the layouts that the sweep cannot build with transformers."""

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from toxprune_surgery import ToxPruneError, prune
from toxprune_surgery.checkpoint.config_ids import ModelConfig
from toxprune_surgery.checkpoint.layout import find_vocabulary_axes

VOCAB_SIZE, HIDDEN_SIZE = len(tiny.build_tokenizer()), 16
EMBEDDING, LAYER = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj"


def find_axes(shapes, **settings):
    config = ModelConfig({"vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN_SIZE} | settings, {})
    return find_vocabulary_axes({EMBEDDING: (VOCAB_SIZE, HIDDEN_SIZE)} | shapes, config)


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("lm_head.bias", (VOCAB_SIZE,), 0),
        ("cls.predictions.bias", (VOCAB_SIZE,), 0),
        ("final_logits_bias", (1, VOCAB_SIZE), 1),
        ("cls.predictions.dense.weight", (HIDDEN_SIZE, VOCAB_SIZE), 1),
        ("language_model.model.embed_tokens.weight", (VOCAB_SIZE + 8, HIDDEN_SIZE), 0),
        ("model.embed_tokens_per_layer.weight", (VOCAB_SIZE, 4 * HIDDEN_SIZE), 0),
        ("model.layers.61.shared_head.head.weight", (VOCAB_SIZE, HIDDEN_SIZE), 0),
        ("model.layers.0.mlp.gate.tid2eid", (VOCAB_SIZE, 6), 0),
        ("model.wte.new_embedding", (128, HIDDEN_SIZE), None),
        ("lm_head.weight_scale", (VOCAB_SIZE, 1), 0),
        ("lm_head.weight_scale", (), None),
        ("model.layers.0.mlp.up_proj.weight", (VOCAB_SIZE, HIDDEN_SIZE), None),
        ("qformer.embeddings.word_embeddings.weight", (VOCAB_SIZE, HIDDEN_SIZE), None),
        ("vision_tower.patch_embed.proj.weight", (HIDDEN_SIZE, 3, 4, 4), None),
    ],
)
def test_token_axis_is_inferred_from_name_and_shape(name, shape, axis):
    assert find_axes({name: shape}).get(name) == axis


@pytest.mark.parametrize(
    ("shapes", "settings", "message"),
    [
        ({"d2t": (VOCAB_SIZE,)}, {}, "does not identify it"),
        ({"lm_heads.0.weight": (VOCAB_SIZE, HIDDEN_SIZE)}, {}, "does not identify it"),
        (
            {EMBEDDING: (VOCAB_SIZE + 8, HIDDEN_SIZE), "final.weight": (VOCAB_SIZE + 8, HIDDEN_SIZE)},
            {},
            "does not identify it",
        ),
        (
            {"vision.patch_embed.proj.weight": (VOCAB_SIZE, 48)},
            {"hidden_size": VOCAB_SIZE},
            "does not identify it",
        ),
        (
            {"wte.embedding": (VOCAB_SIZE - 8, HIDDEN_SIZE), "wte.new_embedding": (8, HIDDEN_SIZE)},
            {},
            "split over",
        ),
        ({"lm_head.weight": (VOCAB_SIZE - 1, HIDDEN_SIZE)}, {}, "one row for each"),
        (
            {EMBEDDING: (VOCAB_SIZE + -VOCAB_SIZE % 64, HIDDEN_SIZE)},
            {"auto_map": {"AutoModel": "own.Model"}},
            "one row for each",
        ),
        ({}, {"decoder_vocab_size": VOCAB_SIZE + 1}, "two vocabularies"),
        ({}, {"share_encoder_decoder_embeddings": False}, "two vocabularies"),
        (
            {},
            {"src_vocab_size": VOCAB_SIZE, "tgt_vocab_size": VOCAB_SIZE, "langs": ["en", "de"]},
            "two vocabularies",
        ),
    ],
)
def test_ambiguous_layout_is_rejected(shapes, settings, message):
    with pytest.raises(ToxPruneError, match=message):
        find_axes(shapes, **settings)


def test_embedding_is_found_if_context_length_equals_vocab_size():
    shapes = {
        "backbone.embeddings.weight": (VOCAB_SIZE, HIDDEN_SIZE),
        "backbone.position_embeddings.weight": (VOCAB_SIZE, HIDDEN_SIZE),
    }
    assert find_axes(shapes, max_position_embeddings=VOCAB_SIZE).keys() == {
        EMBEDDING,
        "backbone.embeddings.weight",
    }


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "bert"])
def test_hidden_size_equal_to_vocab_size_is_not_pruned(tmp_path, wordlist, model_type):
    vocab_size = VOCAB_SIZE + -VOCAB_SIZE % 8
    sizes = {
        "hidden_size": vocab_size,
        "intermediate_size": vocab_size,
        "max_position_embeddings": vocab_size,
    }
    source = tiny.save_checkpoint(tmp_path / "source", None, model_type, vocab_size=vocab_size, **sizes)
    result = prune(source, wordlist, output=tmp_path / "out", verify="none")
    tiny.assert_logits_preserved(source, result.output, result.plan.removed_ids)


def build_random_tensor(dtype, *shape):
    return torch.randint(0, 100, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def build_gptq_tensors(module, out_features):
    return {
        f"{module}.qweight": build_random_tensor(torch.int32, HIDDEN_SIZE // 8, out_features),
        f"{module}.qzeros": build_random_tensor(torch.int32, 1, out_features // 8),
        f"{module}.scales": build_random_tensor(torch.float16, 1, out_features),
        f"{module}.g_idx": build_random_tensor(torch.int32, HIDDEN_SIZE),
    }


def build_awq_tensors(module, out_features):
    return {
        f"{module}.qweight": build_random_tensor(torch.int32, HIDDEN_SIZE, out_features // 8),
        f"{module}.qzeros": build_random_tensor(torch.int32, 1, out_features // 8),
        f"{module}.scales": build_random_tensor(torch.float16, 1, out_features),
    }


def build_bitsandbytes_tensors(module, out_features):
    return {
        f"{module}.weight": build_random_tensor(torch.uint8, out_features * HIDDEN_SIZE // 2, 1),
        f"{module}.weight.absmax": build_random_tensor(torch.float32, out_features * HIDDEN_SIZE // 64),
        f"{module}.weight.quant_map": build_random_tensor(torch.float32, 16),
    }


def build_fp8_tensors(module, out_features):
    return {
        f"{module}.weight": build_random_tensor(torch.float8_e4m3fn, out_features, HIDDEN_SIZE),
        f"{module}.weight_scale_inv": build_random_tensor(torch.float32, -(-out_features // 128), 1),
    }


def build_mlx_tensors(module, out_features):
    return {
        f"{module}.weight": build_random_tensor(torch.uint32, out_features, HIDDEN_SIZE // 8),
        f"{module}.scales": build_random_tensor(torch.float16, out_features, 2),
        f"{module}.biases": build_random_tensor(torch.float16, out_features, 2),
    }


def save_modified_checkpoint(directory, dropped_prefixes, added_tensors):
    """Save a tiny Llama with some tensors replaced, and return its tensors."""
    path = tiny.save_checkpoint(directory) / "model.safetensors"
    tensors = {
        name: tensor.clone()
        for name, tensor in load_file(path).items()
        if not name.startswith(dropped_prefixes)
    } | added_tensors
    save_file(tensors, path, {"format": "pt"})
    return tensors


def assert_rows_pruned(result, source_tensors, vocabulary_tensors):
    output_tensors = load_file(result.output / "model.safetensors")
    kept_ids = [token_id for token_id in range(VOCAB_SIZE) if token_id not in result.plan.removed_ids]
    assert output_tensors.keys() == source_tensors.keys()
    for name, tensor in source_tensors.items():
        raw = tensor.view(torch.uint8)
        assert output_tensors[name].dtype == tensor.dtype
        assert torch.equal(
            output_tensors[name].view(torch.uint8), raw[kept_ids] if name in vocabulary_tensors else raw
        )


@pytest.mark.parametrize(
    "build_tensors", [build_gptq_tensors, build_awq_tensors, build_bitsandbytes_tensors, build_fp8_tensors]
)
def test_quantized_layers_are_copied_unchanged(tmp_path, wordlist, build_tensors):
    # out_features equals the vocabulary size, so the shape alone would match.
    source_tensors = save_modified_checkpoint(tmp_path / "source", LAYER, build_tensors(LAYER, VOCAB_SIZE))
    result = prune(tmp_path / "source", wordlist, output=tmp_path / "out", verify="files")
    assert_rows_pruned(result, source_tensors, {EMBEDDING, "lm_head.weight"})


def test_unloadable_quantized_model_is_verified_at_file_level(tmp_path, wordlist):
    save_modified_checkpoint(tmp_path / "source", LAYER, build_gptq_tensors(LAYER, 32))
    tiny.edit_json(tmp_path / "source/config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    report = prune(tmp_path / "source", wordlist, output=tmp_path / "out").report
    assert report.ok and report.level == "files"
    assert any("the source fails to load" in note for note in report.notes)


@pytest.mark.parametrize("head", ["lm_head", "transformer.output_layer"])
@pytest.mark.parametrize(
    "build_tensors", [build_gptq_tensors, build_awq_tensors, build_bitsandbytes_tensors, build_fp8_tensors]
)
def test_packed_head_is_rejected(tmp_path, wordlist, build_tensors, head):
    save_modified_checkpoint(tmp_path / "source", "lm_head", build_tensors(head, VOCAB_SIZE))
    with pytest.raises(ToxPruneError, match="quantize afterwards"):
        prune(tmp_path / "source", wordlist, output=tmp_path / "out", verify="none")
    assert not (tmp_path / "out").exists()


def test_mlx_tensors_packed_within_rows_are_pruned(tmp_path, wordlist):
    packed = build_mlx_tensors("model.embed_tokens", VOCAB_SIZE) | build_mlx_tensors("lm_head", VOCAB_SIZE)
    source_tensors = save_modified_checkpoint(tmp_path / "source", ("lm_head", "model.embed_tokens"), packed)
    assert_rows_pruned(
        prune(tmp_path / "source", wordlist, output=tmp_path / "out", verify="files"), source_tensors, packed
    )


def test_multi_token_prediction_tensors_are_pruned(tmp_path, wordlist):
    names = ["model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight"]
    source_tensors = save_modified_checkpoint(
        tmp_path / "source",
        (),
        {name: build_random_tensor(torch.float32, VOCAB_SIZE, HIDDEN_SIZE) for name in names},
    )
    result = prune(tmp_path / "source", wordlist, output=tmp_path / "out")
    assert_rows_pruned(result, source_tensors, {EMBEDDING, "lm_head.weight", *names})
