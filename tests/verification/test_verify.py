import json
import re
import shutil
from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from manifest_edits import update_hashes
from safetensors.torch import load_file, save_file

from toxprune_surgery import CheckFailed, ToxPruneError, WordList, prune, verify
from toxprune_surgery.checkpoint import config_files, config_ids
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.pruned_tensor import PrunedTensor
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.verification import model_checks
from toxprune_surgery.verification.expected_layout import ExpectedLayout

HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def unmodified_output(tmp_path_factory, source, wordlist):
    return prune(source, wordlist, output=tmp_path_factory.mktemp("pruned"), verify="none").output


@pytest.fixture
def output(tmp_path, unmodified_output):
    return shutil.copytree(unmodified_output, tmp_path / "out")


def modify_tensor(directory, name, transform):
    path = next(path for path in directory.glob("*.safetensors") if name in load_file(path))
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    save_file(tensors | {name: transform(tensors[name])}, path, {"format": "pt"})


def flip_bit(directory, source):
    path = min(directory.glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[-400] ^= 1
    path.write_bytes(content)


def make_stale_file_fault(name):
    return lambda directory, source: shutil.copy(source / name, directory / name)


def add_stale_added_token(directory, source):
    token = {"content": "</s>", "special": True}
    tiny.edit_json(directory / "tokenizer_config.json", added_tokens_decoder={"300": token})


def add_orphaned_merge(directory, source):
    model = json.loads((directory / "tokenizer.json").read_text("utf-8"))["model"]
    tiny.edit_json(directory / "tokenizer.json", model=model | {"merges": [["darn", "ed"], *model["merges"]]})


FAULTS = {
    "flipped bit": (flip_bit, "differs from the source's"),
    "rows off by one": (
        lambda directory, _: modify_tensor(directory, HEAD, lambda tensor: tensor.roll(1, 0)),
        "kept row",
    ),
    "missing row": (
        lambda directory, _: modify_tensor(directory, HEAD, lambda tensor: tensor[1:]),
        "expected F32",
    ),
    "changed layer": (
        lambda directory, _: modify_tensor(directory, "model.norm.weight", lambda tensor: tensor * 2),
        "model.norm.weight",
    ),
    "old tokenizer": (make_stale_file_fault("tokenizer.json"), "removed tokens"),
    "old generation config": (
        make_stale_file_fault("generation_config.json"),
        "eos_token_id in generation_config.json",
    ),
    "old config": (make_stale_file_fault("config.json"), "vocab_size in config.json"),
    "old index": (make_stale_file_fault("model.safetensors.index.json"), "total size"),
    "stale added token": (add_stale_added_token, "added_tokens_decoder maps '</s>' to 300"),
    "orphaned merge": (add_orphaned_merge, "not in its vocabulary"),
}


@pytest.mark.parametrize("level", ["files", "model", "full"])
def test_verify_accepts_valid_output(output, source, wordlist, level):
    for settings in ({}, {"source": source, "wordlist": wordlist}):
        report = verify(output, level=level, **settings)
        assert (report.differences, report.level) == ([], level)


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_detects_fault_with_and_without_hashes(output, source, fault):
    inject_fault, message = FAULTS[fault]
    inject_fault(output, source)
    assert any("manifest" in difference for difference in verify(output, level="files").differences)
    update_hashes(output)
    assert any(
        message in difference for difference in verify(output, source=source, level="files").differences
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "old tokenizer",
            "The tokenizer has {out_of_range_count} token ids out of range for {row_count} rows.",
        ),
        ("old generation config", "eos_token_id in a config contains the id {eos_token_id}, out of range"),
        ("old config", "vocabulary size of {source_row_count}; the manifest implies {row_count}."),
        ("missing row", HEAD),
    ],
)
def test_verify_detects_stale_file_without_hashes_or_source(output, source, fault, message):
    source_config, output_config = (
        json.loads((path / "config.json").read_text()) for path in (source, output)
    )
    expected = message.format(
        source_row_count=source_config["vocab_size"],
        row_count=output_config["vocab_size"],
        out_of_range_count=tiny.build_tokenizer().vocab_size - output_config["vocab_size"],
        eos_token_id=source_config["eos_token_id"],
    )
    update_hashes(output)
    assert verify(output, level="files").ok
    FAULTS[fault][0](output, source)
    update_hashes(output)
    report = verify(output, level="files")
    assert "hashes" in report.passed
    assert any(expected in difference for difference in report.differences), report.differences


@pytest.mark.parametrize("max_untruncated_bytes", [0, 10**9])
def test_verify_detects_shifted_rows_by_logits(output, source, monkeypatch, max_untruncated_bytes):
    monkeypatch.setattr(model_checks, "MAX_UNTRUNCATED_MODEL_BYTES", max_untruncated_bytes)
    assert verify(output, source=source).ok
    FAULTS["rows off by one"][0](output, source)
    assert "Kept tokens' logits differ." in verify(output, source=source).differences


def test_verify_detects_changed_chat_template(output, source):
    (output / "chat_template.jinja").write_text("{{ messages[0]['content'] }}")
    update_hashes(output)
    assert verify(output, source=source).differences == [
        "The chat template produces different tokens than in the source."
    ]


def test_verify_detects_unoverwritten_placeholder_rows(tmp_path, source, wordlist):
    output = prune(source, wordlist, output=tmp_path / "out", keep_ids=True, verify="none").output
    for path in source.glob("*.safetensors"):
        shutil.copy(path, output)
    update_hashes(output)
    assert any("not overwritten" in difference for difference in verify(output, level="files").differences)


@pytest.mark.parametrize("format_1", [False, True])
def test_verify_compares_single_placeholder_with_its_source_row(tmp_path, source, format_1):
    result = prune(source, WordList(["weather"]), output=tmp_path / "out", policy="words", keep_ids=True)
    assert len(result.plan.removed_ids) == 1
    if format_1:
        tiny.edit_json(result.output / "toxprune.json", format=1, donor_id=None)
    assert verify(result.output, source=source, level="files").ok
    for path in source.glob("*.safetensors"):
        shutil.copy(path, result.output)
    update_hashes(result.output)
    assert (
        f"{HEAD} has placeholder rows that were not overwritten."
        in verify(result.output, level="files").differences
    )


def shift_last_ids(id_map, source_id, map_id=IdMap.map_id):
    return map_id(id_map, source_id) - (id_map.source_row_count - 3 < source_id < id_map.source_row_count)


def drop_adjacent_row(id_map, row_count, iter_kept_ranges=IdMap.iter_kept_ranges):
    first, second, *others = iter_kept_ranges(id_map, row_count)
    return [range(first.start, first.stop + 1), second[1:], *others]


WRITER_FAULTS = {
    "eos_token_id in config.json": (IdMap, "map_id", shift_last_ids),
    "kept row": (IdMap, "iter_kept_ranges", drop_adjacent_row),
    "eos_token_id in generation_config.json": (
        config_files,
        "remap_settings",
        lambda values, id_map: dict(values),
    ),
    "slurm_job_id in config.json was renumbered": (config_ids, "_ID_KEY_PATTERN", re.compile("_id$")),
}


@pytest.mark.parametrize("message", WRITER_FAULTS)
def test_verify_detects_writer_bug(tmp_path, source, wordlist, monkeypatch, message):
    source_copy = shutil.copytree(source, tmp_path / "in")
    tiny.edit_json(source_copy / "config.json", slurm_job_id=300)
    monkeypatch.setattr(*WRITER_FAULTS[message])
    with pytest.raises(CheckFailed, match=message):
        prune(source_copy, wordlist, output=tmp_path / "out", verify="files")


@given(st.sets(st.integers(0, 39), min_size=1, max_size=30), st.booleans(), st.integers(1, 9))
def test_expected_layout_matches_reference_list(unmodified_output, removed_ids, keep_ids, pad_to):
    options = {"keep_ids": keep_ids, "pad_to": 1 if keep_ids else pad_to}
    manifest = replace(
        Manifest.read(unmodified_output), removed_ids=sorted(removed_ids), source_rows=40, options=options
    )
    rows = [
        None if source_id in removed_ids else source_id
        for source_id in range(40)
        if keep_ids or source_id not in removed_ids
    ]
    while len(rows) % options["pad_to"]:
        rows.append(None)
    layout = ExpectedLayout(manifest)
    source_id_by_output_id = {
        output_id: source_id
        for source_ids, output_ids in layout.iter_unchanged_ranges(40, ())
        for source_id, output_id in zip(source_ids, output_ids, strict=True)
    }
    assert [source_id_by_output_id.get(output_id) for output_id in range(layout.row_count)] == rows
    assert layout.placeholder_ids == [
        output_id for output_id, source_id in enumerate(rows) if source_id is None
    ]


def test_verify_expands_home_directory(output, monkeypatch):
    monkeypatch.setenv("HOME", str(output.parent))
    assert verify("~/out", level="files").ok


def test_verify_detects_underreported_damage_except_in_format_1(output, source, wordlist):
    settings = {"source": source, "wordlist": wordlist, "level": "files"}
    assert "damage as stated" in verify(output, **settings).passed
    tiny.edit_json(output / "toxprune.json", damage=-1.0)
    assert "longer, but toxprune.json reports" in verify(output, **settings).differences[0]
    tiny.edit_json(output / "toxprune.json", format=1)
    assert verify(output, **settings).ok


def test_verify_detects_tokens_of_longer_wordlist(output, tmp_path):
    (tmp_path / "more.txt").write_text("darn\nweather")
    report = verify(output, wordlist=tmp_path / "more.txt", level="files")
    assert "still contain a listed word" in report.differences[0]


def test_verify_rejects_shorter_wordlist(output, tmp_path, toxprune):
    (tmp_path / "fewer.txt").write_text("darn")
    process = toxprune("verify", output, "-w", "fewer.txt", "--level", "files")
    assert process.returncode == 3 and "not the word list" in process.stdout


def test_verify_allows_edited_model_card(output):
    (output / "README.md").write_text("My model")
    assert verify(output, level="files").ok


def test_verify_command_lists_all_differences_and_exits_with_3(output, source, toxprune):
    assert toxprune("verify", output, "--level", "files").returncode == 0
    flip_bit(output, source)
    (output / "pytorch_model.bin").write_text("stray")
    (output / "chat_template.jinja").unlink()
    process = toxprune("verify", output, "--level", "files", "--json")
    result = json.loads(process.stdout)
    assert (process.returncode, result["ok"], len(result["differences"])) == (3, False, 3)


def test_prune_discards_output_that_fails_verification(tmp_path, source, wordlist, monkeypatch):
    iter_byte_ranges = PrunedTensor.iter_byte_ranges
    monkeypatch.setattr(
        PrunedTensor, "iter_byte_ranges", lambda tensor: reversed(list(iter_byte_ranges(tensor)))
    )
    with pytest.raises(CheckFailed, match="was not written"):
        prune(source, wordlist, output=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "message"), [('{"format": 4}', "Upgrade"), ('{"format": 1}', "damaged")])
def test_verify_rejects_unreadable_manifest(output, text, message):
    (output / "toxprune.json").write_text(text)
    with pytest.raises(ToxPruneError, match=message):
        verify(output)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_prune_rejects_cuda_without_gpu(tmp_path, source, wordlist):
    with pytest.raises(ToxPruneError, match="needs a GPU"):
        prune(source, wordlist, output=tmp_path / "out", device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_verify_on_cuda_accepts_valid_output_and_detects_shifted_rows(output, source):
    assert verify(output, source=source, level="full", device="cuda").ok
    FAULTS["rows off by one"][0](output, source)
    assert "Kept tokens' logits differ." in verify(output, source=source, device="cuda").differences
