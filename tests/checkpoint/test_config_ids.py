"""Token ids in configs are remapped, whether explicit or class defaults, and other values are unchanged."""

import copy
import json

import pytest
import tiny
import transformers

from toxprune_surgery import ToxPruneError, prune
from toxprune_surgery.checkpoint.config_ids import ModelConfig, iter_required_ids, remap_settings
from toxprune_surgery.checkpoint.transformers_metadata import load_transformers_metadata
from toxprune_surgery.tokenizer.id_map import IdMap

ID_MAP = IdMap((10, 20), source_row_count=100)


def remap_config(raw, id_map=ID_MAP):
    return ModelConfig(raw, load_transformers_metadata()["models"]).remap_ids(id_map)


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("pad_token_id", 0, 0),
        ("pad_token_id", -1, -1),
        ("bos_token_id", None, None),
        ("eos_token_id", [5, 15, 99], [5, 14, 97]),
        ("image_token_index", 100, 98),
        ("image_token_index", -200, -200),
        ("im_start_id", 50, 48),
        ("im_patch_token", 50, 48),
        ("player_token_id", 50, 48),
        ("mask_index", 50, 48),
        ("suppress_tokens", [-1, 10, 15], [-1, 14]),
        ("begin_suppress_tokens", [20, 21], [19]),
        ("bad_words_ids", [[10, 30], [15, 30]], [[14, 28]]),
        ("bad_words_ids", [[10]], None),
        ("force_words_ids", [[30], [[15], [5, 40]]], [[28], [[14], [5, 38]]]),
        ("sequence_bias", [[[30, 15], 50], [[20], -1.0], [[5], 10]], [[[28, 14], 50], [[5], 10]]),
        ("forced_decoder_ids", [[1, None], [30, 30]], [[1, None], [30, 28]]),
        ("lang_to_id", {"<|en|>": 90}, {"<|en|>": 88}),
        ("task_to_id", {"transcribe": 91}, {"transcribe": 89}),
        ("id_to_text", {"10": "darn", "30": "day"}, {"28": "day"}),
        ("vocabulary_map", {"darn": 10, "<image>": 30}, {"<image>": 28}),
        ("vocab_list", list(range(12)), [*range(10), 11]),
    ],
)
def test_token_id_is_remapped_in_every_config_type(key, old, new):
    assert remap_settings({key: old}, ID_MAP) == {key: new}
    assert remap_config({"vocab_size": 100, key: old}) == {"vocab_size": 98, key: new}
    assert remap_config({"text_config": {"vocab_size": 100, key: old}})["text_config"][key] == new


@pytest.mark.parametrize(
    "settings",
    [
        {"hybrid_layer_ids": [15, 30], "insert_layer_id": 30, "layer_ids": [30]},
        {"slurm_job_id": 48, "gpu_ids": [0, 70], "run_id": 30, "class_to_id": {"cat": 30}},
        {"alignment_heads": [[30, 15]], "max_initial_timestamp_index": 50},
        {"hidden_size": 100, "max_position_embeddings": 100, "type_vocab_size": 100},
        {"label2id": {"token_id": 30}, "num_experts_per_token": 30},
        {"t2u_pad_token_id": 30, "codebook_pad_token_id": 30},
        {"audio_config": {"vocab_size": 50, "pad_token_id": 30}},
        {"qformer_config": {"vocab_size": 100, "pad_token_id": 30}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_non_token_integers_are_unchanged(settings):
    assert remap_config({"vocab_size": 100} | settings) == {"vocab_size": 98} | settings


def test_required_ids_exclude_banned_ids():
    settings = {"force_words_ids": [[7]], "forced_decoder_ids": [[1, 8]], "bad_words_ids": [[9]]}
    assert [token_id for _, token_id in iter_required_ids(iter(settings.items()))] == [7, 8]


def test_vocab_offset_follows_the_text_vocabulary():
    raw = {"text_config": {"vocab_size": 100}, "vision_config": {"vocab_size": 8, "vocab_offset": 92}}
    assert remap_config(raw)["vision_config"] == {"vocab_size": 8, "vocab_offset": 90}


@pytest.mark.parametrize("model_type", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_speech_component_keeps_codec_ids_and_remaps_text_ids(model_type):
    raw = transformers.CONFIG_MAPPING[model_type]().to_dict()
    raw["thinker_config"]["text_config"]["vocab_size"] = 152064
    before, after = raw["talker_config"], remap_config(raw, IdMap((10, 20), 152064))["talker_config"]
    moved = {key for key in before if before[key] != after[key]}
    assert moved == {key for key, value in before.items() if type(value) is int and value > 150_000}
    assert after["vision_start_token_id"] == before["vision_start_token_id"] - 2


def test_phi3_default_ids_are_written_explicitly(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "source", model_type="phi3", vocab_size=32064)
    (source / "generation_config.json").unlink()
    raw = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(drop_id_settings(raw)))
    result = prune(source, wordlist, output=tmp_path / "out")
    config, removed_count = (
        transformers.AutoConfig.from_pretrained(result.output),
        len(result.plan.removed_ids),
    )
    assert (config.vocab_size, config.pad_token_id, config.eos_token_id) == (
        32064 - removed_count, 32000 - removed_count, 32000 - removed_count,
    )  # fmt: skip
    tiny.assert_logits_preserved(source, result.output, result.plan.removed_ids)


def drop_id_settings(settings):
    return {
        key: drop_id_settings(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not str(key).endswith(("_token_id", "_token_index", "suppress_tokens", "vocab_size"))
    }


@pytest.mark.parametrize("model_type", ["gpt2", "whisper", "gemma3", "gemma3n", "qwen2_5_vl", "glmasr"])
def test_default_ids_are_remapped_like_explicit_ids(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    config_without_ids = drop_id_settings(config_class().to_dict())
    explicit_config = config_class.from_dict(copy.deepcopy(config_without_ids))
    id_map = IdMap((300, 301), explicit_config.get_text_config(decoder=True).vocab_size)
    from_defaults, from_explicit = (
        config_class.from_dict(remap_config(raw, id_map))
        for raw in (config_without_ids, explicit_config.to_dict())
    )
    assert from_defaults.to_dict() == from_explicit.to_dict()
    assert from_defaults.get_text_config(decoder=True).vocab_size == id_map.source_row_count - 2


def test_generation_settings_reference_the_same_tokens(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "source")
    source_tokenizer = tiny.build_tokenizer()
    darn_id, first_id, second_id = (
        source_tokenizer.convert_tokens_to_ids("Ġdarn"),
        len(source_tokenizer) - 6,
        len(source_tokenizer) - 5,
    )
    settings = {"bad_words_ids": [[darn_id], [first_id, second_id]], "sequence_bias": [[[second_id], 99.0]]}
    tiny.edit_json(source / "generation_config.json", **settings)
    output = prune(source, wordlist, output=tmp_path / "out", policy="words").output
    output_tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    model = transformers.AutoModelForCausalLM.from_pretrained(output)
    (banned_ids,) = model.generation_config.bad_words_ids
    assert output_tokenizer.convert_ids_to_tokens(banned_ids) == source_tokenizer.convert_ids_to_tokens(
        [first_id, second_id]
    )
    output_ids = model.generate(**output_tokenizer("The", return_tensors="pt"), max_new_tokens=1)
    assert output_tokenizer.decode(output_ids[0, -1]) == source_tokenizer.decode(second_id)


@pytest.mark.parametrize(
    ("raw", "expected_reason"),
    [
        ({"model_type": "roberta", "pad_token_id": 1}, None),
        ({"model_type": "roberta", "pad_token_id": 15}, "pad id"),
        ({"model_type": "xglm", "pad_token_id": 15}, "pad id"),
        ({"model_type": "bert", "pad_token_id": 15}, None),
        ({"model_type": "blt"}, "hashes"),
        ({"model_type": "canine"}, "hashes"),
        ({"model_type": "llama", "ngram_vocab_size_ratio": 78}, "hashes"),
    ],
)
def test_fixed_ids_reason_is_found_for_models_that_compute_with_ids(raw, expected_reason):
    actual_reason = ModelConfig(
        raw | {"vocab_size": 100}, load_transformers_metadata()["models"]
    ).find_fixed_ids_reason(ID_MAP)
    assert expected_reason in actual_reason if expected_reason else actual_reason is None


def test_padding_is_rejected_if_tokens_follow_the_last_row(tmp_path, wordlist):
    last_id = len(tiny.build_tokenizer()) - 1
    source = tiny.save_checkpoint(
        tmp_path / "source", spare_rows=-1, image_token_id=last_id, eos_token_id=None
    )
    with pytest.raises(ToxPruneError, match="Drop --pad-to"):
        prune(source, wordlist, output=tmp_path / "out", pad_to=64, verify="none")
