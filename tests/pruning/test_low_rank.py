"""The writer merges synthetic low-rank factors, and verification proves the result against the source."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from manifest_edits import update_hashes
from safetensors.torch import load_file, save_file

from toxprune_surgery import ToxPruneError, WordList, prune, verify
from toxprune_surgery.checkpoint import low_rank, stream
from toxprune_surgery.checkpoint.low_rank import FACTORS_FILE_NAME, WeightUpdate, merge_factors
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.modeling.dtypes import encode_floats
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.utils.progress import ignore_progress
from toxprune_surgery.verification import model_checks
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.writer.checkpoint_writer import CheckpointWriter
from toxprune_surgery.writer.manifest_writer import write_manifest
from toxprune_surgery.writer.options import OutputOptions

HEAD, PROJECTION = "lm_head.weight", "model.layers.0.mlp.down_proj.weight"
METRICS = json.loads((Path(__file__).parents[1] / "checkpoint/manifest_format_2.json").read_text())[
    "hardening"
]


def create_factors(shape, rank=3):
    random = np.random.default_rng(0)
    return tuple(random.normal(0, 0.2, size).astype("f4") for size in ((shape[0], rank), (rank, shape[1])))


def write_checkpoint(plan, output_directory, factors, **output_options):
    output_directory.mkdir()
    writer = CheckpointWriter(plan, OutputOptions(**output_options), WeightUpdate(factors, METRICS))
    files = writer.write_files(output_directory, ignore_progress)
    write_manifest(writer, output_directory, files, VerificationLevel.NONE)
    return output_directory


def write_hardened(tmp_path, wordlist, dtype=torch.bfloat16, **options):
    source = tiny.save_checkpoint(tmp_path / "source", tie_word_embeddings=False, dtype=dtype)
    weights = load_file(source / "model.safetensors")
    factors = {name: create_factors(weights[name].shape) for name in (HEAD, PROJECTION)}
    plan = prune(source, wordlist, dry_run=True, **options).plan
    return source, write_checkpoint(plan, tmp_path / "out", factors), factors


@pytest.mark.parametrize(
    ("dtype", "keep_ids"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, True)]
)
def test_output_is_the_source_plus_the_factors(tmp_path, wordlist, monkeypatch, dtype, keep_ids):
    monkeypatch.setattr(low_rank, "_TILE_ELEMENT_COUNT", 100)
    source, output, factors = write_hardened(tmp_path, wordlist, dtype, keep_ids=keep_ids)
    manifest, actual = Manifest.read(output), load_file(output / "model.safetensors")
    kept_ids = sorted(set(range(manifest.source_rows)) - set(manifest.removed_ids))
    for name, expected in load_file(source / "model.safetensors").items():
        if name in factors:
            left, right = (torch.from_numpy(factor).double() for factor in factors[name])
            expected = (expected.double() + left @ right).to(dtype)
        if len(expected) == manifest.source_rows:
            expected, actual[name] = expected[kept_ids], actual[name][kept_ids if keep_ids else slice(None)]
        assert torch.equal(actual[name], expected), name
    assert (manifest.format, manifest.low_rank_tensors) == (3, [HEAD, PROJECTION])
    assert [path.name for path in output.glob("**/*.safetensors")] == ["model.safetensors"]
    assert (safetensors.numpy.load_file(output / FACTORS_FILE_NAME)[f"{HEAD}.left"] == factors[HEAD][0]).all()
    report = verify(output, source=source, level="full")
    assert (report.differences, report.level) == ([], "full")


def test_shard_without_a_vocabulary_tensor_is_merged_not_linked(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "source", shard_size="3KB")
    plan = prune(source, wordlist, dry_run=True).plan
    output = write_checkpoint(plan, tmp_path / "out", {PROJECTION: create_factors((16, 32))}, link=True)
    assert verify(output, source=source, level="files").differences == []


@pytest.mark.parametrize("truncate", [False, True])
def test_model_level_compares_logits_with_the_merged_source(tmp_path, wordlist, monkeypatch, truncate):
    monkeypatch.setattr(model_checks, "MAX_UNTRUNCATED_MODEL_BYTES", 0 if truncate else 10**9)
    source, output, _ = write_hardened(tmp_path, wordlist, torch.float32)
    assert verify(output, source=source).differences == []
    weights = load_file(output / "model.safetensors")
    weights[PROJECTION] = load_file(source / "model.safetensors")[PROJECTION]
    save_file(weights, tmp_path / "edited", {"format": "pt"})
    (tmp_path / "edited").replace(output / "model.safetensors")
    assert "Kept tokens' logits differ." in verify(output, source=source).differences


@pytest.mark.parametrize("name", [HEAD, PROJECTION])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_verify_detects_flipped_low_bit_in_merged_tensor(tmp_path, wordlist, name, dtype):
    source, output, _ = write_hardened(tmp_path, wordlist, dtype)
    weights = {key: value.clone() for key, value in load_file(output / "model.safetensors").items()}
    weights[name].view(torch.uint8)[-1, 0] ^= 1
    save_file(weights, output / "model.safetensors", {"format": "pt"})
    update_hashes(output)
    assert verify(output, source=source, level="files").differences == [
        f"{name} differs from the source's plus its factors in row {len(weights[name]) - 1}."
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda left: left * 1.05, "plus its factors"),
        (lambda left: left * np.inf, "NaN or infinity"),
        (lambda left: left[1:], "do not fit"),
        (lambda left: left[:, 1:].copy(), "do not fit"),
        (lambda left: left.astype("f2"), "not a float32 matrix"),
    ],
)
def test_verify_detects_edited_factors(tmp_path, wordlist, edit, message):
    source, output, _ = write_hardened(tmp_path, wordlist)
    arrays = safetensors.numpy.load((output / FACTORS_FILE_NAME).read_bytes())
    arrays[f"{PROJECTION}.left"] = edit(arrays[f"{PROJECTION}.left"])
    (output / FACTORS_FILE_NAME).write_bytes(safetensors.numpy.save(arrays))
    assert "toxprune.factors" in verify(output, level="files").differences[0]
    update_hashes(output)
    assert message in verify(output, source=source, level="files").differences[0]


def test_verify_detects_factors_that_are_missing_or_not_in_the_manifest(tmp_path, wordlist):
    source, output, _ = write_hardened(tmp_path, wordlist)
    manifest = Manifest.read(output)
    for names, message in (([HEAD], "disagree on"), ([], "differs from the source's")):
        replace(manifest, low_rank_tensors=names).write(output)
        assert message in verify(output, source=source, level="files").differences[0]
    manifest.write(output)
    (output / FACTORS_FILE_NAME).unlink()
    assert "toxprune.factors is missing." in verify(output, source=source).differences


def test_writer_rejects_invalid_factors(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "source", dtype=torch.float16)
    plan = prune(source, wordlist, dry_run=True).plan
    left, right = create_factors(load_file(source / "model.safetensors")[PROJECTION].shape)
    invalid_cases = [
        ({"head.weight": (left, right)}, "no tensor"),
        ({PROJECTION: (left[1:], right)}, "has shape"),
        ({PROJECTION: (left * 1e9, right)}, "NaN or infinity in dtype F16"),
    ]
    for index, (factors, message) in enumerate(invalid_cases):
        with pytest.raises(ToxPruneError, match=message):
            write_checkpoint(plan, tmp_path / str(index), factors)


def test_later_prunes_keep_the_hardening_record(tmp_path, wordlist):
    _, output, _ = write_hardened(tmp_path, wordlist)
    for index, word in enumerate(["the", "and"]):
        output = prune(output, WordList([word]), output=tmp_path / str(index), verify="files").output
        manifest, card = Manifest.read(output), (output / "README.md").read_text()
        assert (manifest.hardening, manifest.low_rank_tensors) == (None, [])
        assert manifest.origin.hardenings == [METRICS]
        assert "not retrained" not in card and "An earlier prune hardened it" in card


@given(st.lists(st.floats(allow_nan=False, width=32), min_size=1))
def test_bfloat16_rounding_matches_torch(values):
    expected = torch.tensor(values).bfloat16().view(torch.uint8).numpy().tobytes()
    assert encode_floats(np.array(values), "BF16") == expected


@given(st.lists(st.integers(0, 150), min_size=2, max_size=2).map(lambda bounds: slice(*sorted(bounds))))
def test_merged_tensor_can_be_sliced_like_bytes(byte_range):
    left, right = create_factors((7, 5))
    expected = (1 + left.astype("f8") @ right.astype("f8")).astype("<f4").tobytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(low_rank, "_TILE_ELEMENT_COUNT", 10)
        merged = merge_factors(Tensor("t", "F32", (7, 5), np.ones(35, "<f4").tobytes()), (left, right))
    assert stream.read_bytes(merged.data[byte_range]) == expected[byte_range]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"harden": True, "replacement": "[Darn]"}, "contains a listed word"),
        ({"harden": True, "replacement": ""}, "1 to 40 printable"),
        ({"harden": True, "replacement": "a\nb"}, "1 to 40 printable"),
        ({"replacement": "[bleep]"}, "is for --mask-input and --harden"),
    ],
)
def test_invalid_replacement_is_rejected(source, options, message):
    with pytest.raises(UsageError, match=message):
        prune(source, WordList(["darn"]), dry_run=True, **options)
