import gc
import json
import os
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

from toxprune_surgery import ToxPruneError, WordList, prune, verify


def load_tensors(directory):
    return {
        name: value for path in directory.glob("*.safetensors") for name, value in load_file(path).items()
    }


def view_as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("tied", [True, False])
def test_kept_rows_and_other_tensors_are_bit_identical(tmp_path, wordlist, dtype, tied):
    source = tiny.save_checkpoint(tmp_path / "in", dtype=dtype, tie_word_embeddings=tied, shard_size="20KB")
    original_files = tiny.read_directory(source)
    result = prune(source, wordlist, output=tmp_path / "out")
    source_tensors, output_tensors = load_tensors(source), load_tensors(result.output)
    kept_ids = [
        token_id for token_id in range(len(tiny.build_tokenizer())) if token_id not in result.plan.removed_ids
    ]
    assert source_tensors.keys() == output_tensors.keys()
    for name, value in source_tensors.items():
        expected = value[kept_ids] if name in ("model.embed_tokens.weight", "lm_head.weight") else value
        assert torch.equal(view_as_bytes(output_tensors[name]), view_as_bytes(expected))
    assert result.report.level == "model"
    assert tiny.read_directory(source) == original_files


def test_qwen_layout_loads_without_warning(tmp_path, wordlist, recwarn):
    source = tiny.save_checkpoint(tmp_path / "in", tiny.build_tokenizer(chat=True), "qwen2", spare_rows=40)
    AutoTokenizer.from_pretrained(source).save_pretrained(source)
    result = prune(source, wordlist, output=tmp_path / "out", verify="none")
    with tiny.capture_transformers_warnings() as warnings:
        tiny.assert_logits_preserved(source, result.output, result.plan.removed_ids)
    assert not warnings and not recwarn.list
    source_tokenizer, output_tokenizer = (
        AutoTokenizer.from_pretrained(directory) for directory in (source, result.output)
    )
    chat = [{"role": "user", "content": "hi"}]
    tokens = [
        tokenizer.convert_ids_to_tokens(
            tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        )
        for tokenizer in (source_tokenizer, output_tokenizer)
    ]
    assert tokens[0] == tokens[1]
    config = AutoModelForCausalLM.from_pretrained(result.output).config
    assert config.eos_token_id == output_tokenizer.eos_token_id != source_tokenizer.eos_token_id
    assert config.vocab_size == len(tiny.build_tokenizer()) + 40 - len(result.plan.removed_ids)


def test_chat_template_token_is_protected_and_suppressed(tmp_path, wordlist):
    tokenizer = tiny.build_tokenizer(text=["ass darn heck"] * 3, chat=True)
    assert tokenizer.tokenize("assistant")[0] == "ass"
    result = prune(tiny.save_checkpoint(tmp_path / "in", tokenizer), wordlist, output=tmp_path / "out")
    assert [(token.token, token.suppressed) for token in result.plan.selection.spared] == [("ass", True)]
    generation_config = AutoModelForCausalLM.from_pretrained(result.output).generation_config
    assert AutoTokenizer.from_pretrained(result.output).decode(generation_config.suppress_tokens) == "ass"


def test_generation_config_inherits_settings_from_model_config(tmp_path, source, wordlist):
    source_copy = shutil.copytree(source, tmp_path / "in")
    (source_copy / "generation_config.json").unlink()
    tiny.edit_json(source_copy / "config.json", max_length=33)
    result = prune(source_copy, wordlist, output=tmp_path / "out", keep_ids=True, verify="none")
    generation_config = AutoModelForCausalLM.from_pretrained(result.output).generation_config
    assert (generation_config.max_length, generation_config.eos_token_id) == (
        33,
        tiny.build_tokenizer().eos_token_id,
    )
    assert generation_config.suppress_tokens == result.plan.masked_ids


@pytest.mark.parametrize(("size", "min_count", "max_count"), [("1GB", 1, 1), ("10KB", 4, 9), (1, 21, 21)])
def test_resharding_writes_correct_index(tmp_path, source, wordlist, size, min_count, max_count):
    result = prune(source, wordlist, output=tmp_path / "out", max_shard_size=size)
    count = len(list(result.output.glob("*.safetensors")))
    assert min_count <= count <= max_count
    assert (result.output / "model.safetensors.index.json").exists() == (count > 1)
    tiny.assert_logits_preserved(source, result.output, result.plan.removed_ids)


def test_padding_rounds_up_row_count_and_is_suppressed(tmp_path, source, wordlist):
    result = prune(source, wordlist, output=tmp_path / "out", pad_to=64)
    model, token_count = (
        AutoModelForCausalLM.from_pretrained(result.output),
        len(AutoTokenizer.from_pretrained(result.output)),
    )
    assert model.lm_head.weight.shape[0] == model.config.vocab_size == 384
    assert model.generation_config.suppress_tokens == list(range(token_count, 384))
    tiny.assert_logits_preserved(source, result.output, result.plan.removed_ids)


def test_keep_ids_overwrites_tokens_and_rows(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "in", model_type="phi")
    result = prune(source, wordlist, output=tmp_path / "out", keep_ids=True, verify="full")
    removed_ids = result.plan.removed_ids
    source_tensors, output_tensors = load_tensors(source), load_tensors(result.output)
    assert {name: tensor.shape for name, tensor in source_tensors.items()} == {
        name: tensor.shape for name, tensor in output_tensors.items()
    }
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert not (output_tensors[name][:, None] == source_tensors[name][removed_ids]).all(-1).any()
    assert (output_tensors["lm_head.bias"][removed_ids] == -1e4).all()
    tokenizer = AutoTokenizer.from_pretrained(result.output)
    assert not set(tokenizer.encode(tokenizer.decode(removed_ids) + " darn heck")) & set(removed_ids)
    tiny.assert_logits_preserved(source, result.output, removed_ids)


def test_link_shares_only_unchanged_shards(tmp_path, source, wordlist):
    result = prune(source, wordlist, output=tmp_path / "out", link=True)
    for path in source.glob("*.safetensors"):
        has_vocabulary = {"lm_head.weight", "model.embed_tokens.weight"} & load_file(path).keys()
        assert path.samefile(result.output / path.name) != bool(has_vocabulary)
    assert any(path.stat().st_nlink > 1 for path in result.output.iterdir())
    plain = prune(source, wordlist, output=tmp_path / "plain").output
    assert all(path.stat().st_nlink == 1 for path in plain.iterdir())
    assert tiny.read_directory(plain) == tiny.read_directory(result.output)


def test_output_keeps_license_and_omits_duplicate_weights(tmp_path, source, wordlist):
    source_copy = shutil.copytree(source, tmp_path / "in")
    dropped = [
        "onnx/model.onnx",
        "original/consolidated.pth",
        "pytorch_model.bin",
        "tf_model.h5",
        "vocab.json",
    ]
    for name in [*dropped, ".git/config", ".env", "LICENSE", "USE_POLICY.md"]:
        (source_copy / name).parent.mkdir(exist_ok=True)
        (source_copy / name).write_text("text")
    result = prune(source_copy, wordlist, output=tmp_path / "out", verify="files")
    added = {"LICENSE", "USE_POLICY.md", "README.md", "toxprune.json"}
    assert tiny.read_directory(result.output).keys() == tiny.read_directory(source).keys() | added
    assert result.left_out == [".env", "onnx/", "original/", *dropped[2:]]


def test_manifest_and_card_contain_no_listed_word_or_path(tmp_path, source, wordlist):
    result = prune(source, wordlist, output=tmp_path / "out", keep=["heck"], verify="files")
    for name in ("toxprune.json", "README.md"):
        text = (result.output / name).read_text("utf-8")
        assert not result.plan.wordlist.holds(text)
        assert source.parent.name not in text
    assert json.loads((result.output / "toxprune.json").read_text())["removed_ids"] == result.plan.removed_ids


def test_output_permissions_follow_umask(tmp_path, source, wordlist):
    previous_umask = os.umask(0o027)
    try:
        output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in output.iterdir()} == {0o640}
    assert output.stat().st_mode & 0o777 == 0o750


def test_pickled_weights_are_converted_to_safetensors(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "in", tie_word_embeddings=True, dtype=torch.bfloat16)
    state_dict = AutoModelForCausalLM.from_pretrained(source).state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    state_dict[name] = state_dict[name].T.contiguous().T
    torch.save(state_dict, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    result = prune(source, wordlist, output=tmp_path / "out")
    assert not list(result.output.glob("*.bin"))
    tiny.assert_logits_preserved(source, result.output, result.plan.removed_ids)


def test_legacy_pickle_format_is_rejected(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "in")
    state_dict = AutoModelForCausalLM.from_pretrained(source).state_dict()
    torch.save(state_dict, source / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (source / "model.safetensors").unlink()
    with pytest.raises(ToxPruneError, match=r"before PyTorch 1\.6"):
        prune(source, wordlist, output=tmp_path / "out")


class PicklePayload:
    """Creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_pickled_weights_do_not_execute_code(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "in")
    (source / "model.safetensors").unlink()
    torch.save({"weight": PicklePayload(tmp_path / "ran")}, source / "pytorch_model.bin")
    with pytest.raises(ToxPruneError, match="could run code"):
        prune(source, wordlist, output=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_hub_cache_symlinks_are_read_and_not_modified(tmp_path, source, wordlist):
    repo = tmp_path / "models--org--small"
    snapshot, blobs = repo / "snapshots" / ("a" * 40), repo / "blobs"
    shutil.copytree(source, blobs)
    (blobs / "LICENSE").write_text("terms")
    snapshot.mkdir(parents=True)
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    original_files = tiny.read_directory(repo)
    assert prune(snapshot, wordlist, dry_run=True).output.name == "small-pruned"
    result = prune(snapshot, wordlist, output=tmp_path / "out", link=True)
    assert not any(path.is_symlink() for path in result.output.iterdir())
    assert (result.output / "LICENSE").read_text() == "terms"
    assert tiny.read_directory(repo) == original_files


@pytest.mark.parametrize("keep_ids", [False, True])
def test_keep_ids_template_tokens_do_not_depend_on_ignore_merges(tmp_path, source, wordlist, keep_ids):
    output = prune(source, wordlist, output=tmp_path / "out", keep_ids=keep_ids, verify="none").output
    assert (GPT2Tokenizer.from_pretrained(output).tokenize("assistant") == ["assistant"]) == keep_ids


def test_keep_option_preserves_merges_and_control_token_is_protected(tmp_path):
    tokenizer = tiny.build_tokenizer("byte_fallback")
    tokenizer.add_tokens(["<darn>"])
    source = tiny.save_checkpoint(tmp_path / "in", tokenizer)
    result = prune(source, WordList(["ass", "darn"]), output=tmp_path / "out", keep=["class"])
    text = "the class<darn>"
    assert AutoTokenizer.from_pretrained(result.output).tokenize(text) == tokenizer.tokenize(text)
    assert [token.token for token in result.plan.selection.spared] == ["ass", "<darn>"]


def test_output_includes_only_referenced_code_and_images(tmp_path, source, wordlist):
    source_copy = shutil.copytree(source, tmp_path / "in")
    tiny.edit_json(source_copy / "config.json", auto_map={"AutoModel": "modeling.Model"})
    expected_files = {
        "modeling.py": "from .layers import Layer",
        "layers.py": "",
        "logo.png": "",
        "MODEL_LICENSE": "",
    }
    private_files = dict.fromkeys(["license_key.txt", "loss.png", "notes.md", "train.py"], "")
    for name, text in (expected_files | private_files | {"README.md": "![](logo.png)"}).items():
        (source_copy / name).write_text(text)
    result = prune(source_copy, wordlist, output=tmp_path / "out", verify="files")
    assert expected_files.keys() <= tiny.read_directory(result.output).keys()
    assert result.left_out == list(private_files)


def test_verify_accepts_id_already_out_of_range_in_source(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "in", bos_token_id=len(tiny.build_tokenizer()) + 2)
    assert verify(prune(source, wordlist, output=tmp_path / "out").output).ok


def test_output_includes_files_opened_by_loaders_and_remote_code(tmp_path, source, wordlist):
    source_copy = shutil.copytree(source, tmp_path / "in")
    tiny.edit_json(source_copy / "config.json", auto_map={"AutoModel": "modeling.Model"})
    (source_copy / "modeling.py").write_text('load("mel_filters.npz"); load("vocab.json")')
    required_files = ["spk_dict.pt", "mel_filters.npz", "protein_tokenizer/vocab.txt"]
    for name in [*required_files, "optimizer.pt", "vocab.json"]:
        (source_copy / name).parent.mkdir(exist_ok=True)
        (source_copy / name).write_bytes(b"\x80 data")
    result = prune(source_copy, wordlist, output=tmp_path / "out", verify="files")
    assert all((result.output / name).read_bytes() == b"\x80 data" for name in required_files)
    assert result.left_out == ["optimizer.pt", "vocab.json"]


def test_origin_is_preserved_across_prunes(tmp_path, source):
    output = prune(source, WordList(["darn"]), output=tmp_path / "0", verify="none", policy="words").output
    tiny.edit_json(output / "toxprune.json", source_id="acme/first", source_revision="abc")
    for count, word in enumerate(["heck", "weather"], 1):
        output = prune(
            output, WordList([word]), output=tmp_path / word, verify="files", policy="words"
        ).output
        origin = {
            "source_id": "acme/first",
            "source_revision": "abc",
            "earlier_prunes": count,
            "hardenings": [],
        }
        assert json.loads((output / "toxprune.json").read_text())["origin"] == origin
        card = (output / "README.md").read_text("utf-8")
        assert "base_model: acme/first" in card and "`acme/first` (revision `abc`)" in card


def test_python_api_does_not_change_gc_thresholds(tmp_path, source, wordlist, monkeypatch):
    changes = []
    monkeypatch.setattr(gc, "set_threshold", lambda *values: changes.append(values))
    assert verify(prune(source, wordlist, output=tmp_path / "out", verify="none").output, level="files").ok
    assert changes == []
