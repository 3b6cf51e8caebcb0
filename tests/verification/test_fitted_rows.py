"""Outputs of 0.2.0 may have fitted rows. Verification compares all other rows with the source."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from manifest_edits import update_hashes
from safetensors.torch import load_file, save_file

from toxprune_surgery import inspect, prune, verify
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME
from toxprune_surgery.verification.tokenizer_checks import SAMPLE_SENTENCE

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
FORMAT_2_MANIFEST = json.loads((Path(__file__).parents[1] / "checkpoint/manifest_format_2.json").read_text())


def convert_to_fitted_output(source, output, tensor_names, rows):
    """Overwrite `rows` (by source id) in `tensor_names`, and rewrite the manifest in format 2."""
    source_tokenizer, output_tokenizer = map(transformers.AutoTokenizer.from_pretrained, (source, output))
    for path in output.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name in tensors.keys() & tensor_names:
            for source_id, row in rows.items():
                token = source_tokenizer.convert_ids_to_tokens(source_id)
                tensors[name][output_tokenizer.convert_tokens_to_ids(token)] = row
        save_file(tensors, path, {"format": "pt"})
    update_hashes(output)
    current = json.loads((output / MANIFEST_NAME).read_text())
    manifest = {key: current[key] for key in FORMAT_2_MANIFEST} | {
        **{key: FORMAT_2_MANIFEST[key] for key in ("format", "version", "hardening")},
        "options": {key: current["options"][key] for key in FORMAT_2_MANIFEST["options"]},
        "fitted_ids": sorted(rows),
        "fitted_tensors": tensor_names,
    }
    (output / MANIFEST_NAME).write_text(json.dumps(manifest))


@pytest.mark.parametrize("keep_ids", [False, True])
@pytest.mark.parametrize(("tied", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_verify_exempts_only_fitted_rows(tmp_path, wordlist, keep_ids, tied, dtype):
    source = tiny.save_checkpoint(tmp_path / "source", tie_word_embeddings=tied, dtype=dtype)
    result = prune(source, wordlist, output=tmp_path / "out", keep_ids=keep_ids, verify="none")
    output, removed_ids = result.output, result.plan.removed_ids
    probe_ids = transformers.AutoTokenizer.from_pretrained(source).encode(SAMPLE_SENTENCE)[:3]
    # The first row, rows adjacent to removed rows, and tokens of the probe's input.
    fitted_ids = sorted({0, removed_ids[0] - 1, removed_ids[-1] + 1, *probe_ids} - set(removed_ids))
    rows = {token_id: torch.linspace(-1, token_id / 100, 16) for token_id in fitted_ids}
    convert_to_fitted_output(source, output, [EMBEDDING if tied else HEAD], rows)

    manifest = inspect(output).manifest
    assert (manifest.format, manifest.fitted_ids) == (2, fitted_ids)
    report = verify(output, source=source, level="full")
    assert (report.differences, report.level) == ([], "full")
    assert f"{len(fitted_ids)} fitted rows finite" in report.passed

    tiny.edit_json(output / MANIFEST_NAME, fitted_ids=fitted_ids[1:])
    differences = verify(output, source=source).differences
    assert "kept row" in differences[0] and "Kept tokens' logits differ." in differences


def test_verify_exempts_fitted_ids_only_in_listed_tensors(tmp_path, source, wordlist):
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    convert_to_fitted_output(source, output, [HEAD, EMBEDDING], {5: torch.zeros(16)})
    assert verify(output, source=source, level="files").ok
    tiny.edit_json(output / MANIFEST_NAME, fitted_tensors=[HEAD])
    (difference,) = verify(output, source=source, level="files").differences
    assert difference.startswith(EMBEDDING)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_verify_rejects_non_finite_fitted_row(tmp_path, wordlist, dtype, value):
    source = tiny.save_checkpoint(tmp_path / "source", dtype=dtype)
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    convert_to_fitted_output(source, output, [HEAD], {5: torch.tensor([1] * 15 + [value])})
    assert verify(output, level="files").differences == [
        f"{HEAD} has fitted rows that are not finite numbers."
    ]
