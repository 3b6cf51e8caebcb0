"""`verify` finds faults in a GGUF output even if the manifest has the faulty file's hash."""

import json
import shutil

import pytest
import tiny
from blake3 import blake3
from tiny_gguf import EOS, MERGES, SUPPRESS, TYPES, read_model, save_gguf, write_gguf

from toxprune_surgery import CheckFailed, WordList, prune, verify
from toxprune_surgery.checkpoint.gguf import header


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("source") / "a.gguf", metadata={SUPPRESS: [5]})


@pytest.fixture(scope="module")
def pruned(source):
    return prune(source, WordList(tiny.WORDS), output=source.parent / "out").output


def rewrite_output(pruned, directory, edit):
    """Copy `pruned`, apply `edit(metadata, tensors)`, and record the new hash, as a faulty writer would."""
    path = shutil.copytree(pruned, directory) / "model-Q4_0.gguf"
    metadata, tensors = read_model(path)
    edit(metadata, tensors)
    write_gguf(path, metadata, tensors, metadata.pop("general.architecture"))
    manifest = json.loads((directory / "toxprune.json").read_text())
    manifest["files"][path.name] |= {
        "size": path.stat().st_size,
        "blake3": blake3(path.read_bytes()).hexdigest(),
    }
    (directory / "toxprune.json").write_text(json.dumps(manifest))
    return directory


def flip_bit(tensors, name):
    tensors[name][0][-1, -1] ^= 1


# message -> (whether the check needs the source, the edit)
FAULTS = {
    "tokens that are not in its vocabulary": (False, lambda metadata, _: metadata[MERGES].append("Ġd arn")),
    "eos_token_id is 9999": (False, lambda metadata, _: metadata.update({EOS: 9999})),
    "eos_token_id is 11": (False, lambda metadata, _: metadata.update({EOS: 11})),
    "eos_token_id is None": (False, lambda metadata, _: metadata.pop(EOS)),
    "toxprune.wordlist_sha256 is None": (False, lambda metadata, _: metadata.pop("toxprune.wordlist_sha256")),
    "suppress_tokens is not the source's": (
        True,
        lambda metadata, _: metadata.update({SUPPRESS: metadata[SUPPRESS][1:] or None}),
    ),
    "lacks 1 of the source's merges": (True, lambda metadata, _: metadata[MERGES].pop(0)),
    "token_type is": (True, lambda metadata, _: metadata[TYPES].reverse()),
    "llama.vocab_size is 5": (True, lambda metadata, _: metadata.update({"llama.vocab_size": 5})),
    "chat_template is only in the source": (
        True,
        lambda metadata, _: metadata.pop("tokenizer.chat_template"),
    ),
    "output.weight differs": (True, lambda _, tensors: flip_bit(tensors, "output.weight")),
    "blk.1.ffn_up.weight differs": (True, lambda _, tensors: flip_bit(tensors, "blk.1.ffn_up.weight")),
}


@pytest.mark.parametrize("message", FAULTS)
def test_verify_detects_fault(tmp_path, source, pruned, message):
    needs_source, edit = FAULTS[message]
    output = rewrite_output(pruned, tmp_path / "out", edit)
    assert message in "\n".join(verify(output, source=source if needs_source else None).differences)


def test_verify_accepts_output_rewritten_by_the_gguf_package(tmp_path, source, pruned):
    output = rewrite_output(pruned, tmp_path / "out", lambda metadata, tensors: None)
    assert verify(output, source=source).differences == []
    assert tiny.read_directory(output)["model-Q4_0.gguf"] == (pruned / "model-Q4_0.gguf").read_bytes()


def test_verify_detects_fault_common_to_reader_and_writer(tmp_path, source, monkeypatch):
    monkeypatch.setattr(header, "_STRUCT_CODES", header._STRUCT_CODES.replace("f", "i"))
    with pytest.raises(CheckFailed, match="Two readers disagree"):
        prune(source, WordList(tiny.WORDS), output=tmp_path / "out")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda directory: (directory / "model-Q4_0.gguf").unlink(), "model-Q4_0.gguf is missing"),
        (lambda directory: (directory / "model-Q4_0.gguf").write_bytes(b"GGUF"), "truncated"),
        (lambda directory: (directory / "old.gguf").touch(), "old.gguf is not in the manifest"),
    ],
)
def test_verify_reports_changed_directory(tmp_path, pruned, edit, message):
    edit(shutil.copytree(pruned, tmp_path / "out"))
    assert message in "\n".join(verify(tmp_path / "out").differences)
