"""Prune GGUF files, and judge the outputs with the gguf package's reader."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import tiny
from tiny_gguf import (
    EOS,
    MERGES,
    SCORES,
    SUPPRESS,
    TOKENS,
    TYPES,
    build_random_tensor,
    build_tokenizer_metadata,
    read_model,
    save_gguf,
)

from toxprune_surgery import ToxPruneError, WordList, inspect, plan, prune, verify

WORDS = WordList(tiny.WORDS)
VOCAB_SIZE = len(build_tokenizer_metadata()[TOKENS])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_rows_pruned(source, result, vocabulary_tensors=("token_embd.weight", "output.weight")):
    (source_metadata, source_tensors), (metadata, tensors) = read_model(source), read_model(result.output)
    kept_tokens = set(source_metadata[TOKENS]) & set(metadata[TOKENS])
    source_ids, output_ids = (
        [token_id for token_id, token in enumerate(values[TOKENS]) if token in kept_tokens]
        for values in (source_metadata, metadata)
    )
    assert len(source_metadata[TOKENS]) - len(kept_tokens) == len(result.plan.removed_ids) > 0
    assert tensors.keys() == source_tensors.keys()
    for name, (data, ggml_type) in tensors.items():
        expected = source_tensors[name][0]
        if name in vocabulary_tensors:
            assert len(data) == len(metadata[TOKENS]) == result.vocab_size
            data, expected = data[output_ids], expected[source_ids]
        assert (data.tobytes(), ggml_type) == (expected.tobytes(), source_tensors[name][1])
    assert np.array_equal(np.take(metadata[TYPES], output_ids), np.take(source_metadata[TYPES], source_ids))
    assert metadata[TOKENS][metadata[EOS]] == "</s>"
    return metadata


@pytest.mark.parametrize("keep_ids", [False, True])
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_prune_remaps_rows_and_tokenizer(tmp_path, family, keep_ids):
    source = save_gguf(tmp_path / "Tiny.Q4_0.gguf", family)
    result = prune(source, WORDS, keep_ids=keep_ids)
    assert result.output.name == "Tiny.Q4_0-pruned" and result.report.ok
    assert sorted(path.name for path in result.output.iterdir()) == [
        "Modelfile",
        "README.md",
        "model-Q4_0.gguf",
        "toxprune.json",
    ]
    metadata = assert_rows_pruned(source, result)
    tokens = metadata[TOKENS]
    assert metadata["llama.vocab_size"] == len(tokens) == len(metadata.get(SCORES, tokens))
    assert all(
        {*merge.split(" "), merge.replace(" ", "")} <= set(tokens) for merge in metadata.get(MERGES, ())
    )
    assert metadata["toxprune.version"] == version("toxprune")
    assert metadata["toxprune.wordlist_sha256"] == WORDS.compute_digest()
    texts = [token.replace("Ġ", " ").replace("▁", " ") for token in tokens]
    blocked_ids = [index for index, text in enumerate(texts) if WORDS.holds(text) or "<pruned" in text]
    assert metadata.get(SUPPRESS, []) == blocked_ids
    assert verify(result.output, source=source, wordlist=WORDS).ok


def test_plan_equals_that_of_the_transformers_checkpoint(tmp_path, source):
    expected, actual = (
        plan(model, WORDS, keep_ids=True) for model in (source, save_gguf(tmp_path / "a.gguf"))
    )
    assert actual.removed_ids == expected.removed_ids
    assert actual.selection.damage == pytest.approx(expected.selection.damage)


@pytest.mark.parametrize("dtype", ["Q2_K", "Q6_K", "IQ1_S", "IQ4_XS", "TQ1_0", "MXFP4", "BF16"])
def test_prune_deletes_whole_blocks_of_any_type(tmp_path, dtype):
    names = [
        "token_embd.weight",
        "output.weight",
        "per_layer_token_embd.weight",
        "blk.1.nextn.embed_tokens.weight",
    ]
    tensors = dict.fromkeys(names, build_random_tensor((VOCAB_SIZE, 256), dtype))
    tensors["output.bias"] = np.arange(VOCAB_SIZE, dtype=np.float32), None
    source = save_gguf(tmp_path / "a.gguf", tensors=tensors, metadata={"general.alignment": 64})
    assert_rows_pruned(source, prune(source, WORDS), tensors)


def test_prune_remaps_every_id_key_and_the_embedded_tokenizer(tmp_path):
    tokenizer = tiny.build_tokenizer()
    last_id, darn_id = VOCAB_SIZE - 1, tokenizer.convert_tokens_to_ids("Ġdarn")
    keys = {"tokenizer.ggml.eos_token_ids": [0, last_id], "llama.decoder_start_token_id": last_id}
    keys |= {SUPPRESS: [darn_id, last_id], "tokenizer.ggml.padding_token_id": 2**32 - 1}
    keys["tokenizer.huggingface.json"] = tokenizer.backend_tokenizer.to_str()
    result = prune(save_gguf(tmp_path / "a.gguf", metadata=keys), WORDS)
    metadata, new_id = read_model(result.output)[0], result.vocab_size - 1
    assert metadata["tokenizer.ggml.eos_token_ids"] == [0, new_id]
    assert metadata["llama.decoder_start_token_id"] == metadata[SUPPRESS][-1] == new_id
    assert metadata["tokenizer.ggml.padding_token_id"] == 2**32 - 1
    assert darn_id in result.plan.removed_ids and len(metadata[SUPPRESS]) == 1 + len(
        result.plan.selection.suppressed_ids
    )
    vocab = json.loads(metadata["tokenizer.huggingface.json"])["model"]["vocab"]
    assert all(metadata[TOKENS][token_id] == token for token, token_id in vocab.items())


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"general.architecture": "gemma3"}, "Ollama has this model's ids"),
        ({"general.architecture": "deepseek2"}, "by its vocabulary size"),
        ({"llama.vision.block_count": 1}, "images or audio"),
        ({"llama.ple.ngram_size": 3}, "hashes token ids"),
        ({"llama.token_map": [1] * VOCAB_SIZE}, "may be indexed by token id"),
    ],
)
def test_ids_stay_where_a_runtime_depends_on_them(tmp_path, metadata, reason):
    result = prune(save_gguf(tmp_path / "a.gguf", metadata=metadata), WORDS)
    assert reason in result.keep_ids_reason
    assert len(read_model(result.output)[0][TOKENS]) == VOCAB_SIZE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"tensors": {"gate.weight": build_random_tensor((VOCAB_SIZE, 32), "Q8_0")}},
            "not a known vocabulary",
        ),
        ({"tensors": {"output.weight": build_random_tensor((100, 32), "Q8_0")}}, "one row for each"),
        ({"tensors": {"token_embd.weight": None}}, "has no token_embd.weight"),
        ({"metadata": {"tokenizer.ggml.pre": "nonesuch"}}, "pre-tokenizer 'nonesuch' is not supported"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer model is 'rwkv'"),
        ({"metadata": {MERGES: None}}, "is malformed"),
        ({"metadata": {TYPES: [1]}}, "is shorter than"),
        ({"metadata": {TOKENS: ["a"] * VOCAB_SIZE}}, "is a duplicate"),
        ({"metadata": {"tokenizer.chat_template": "hf_" + "a" * 30}}, "access token"),
    ],
)
def test_unsupported_file_is_refused(tmp_path, changes, message):
    with pytest.raises(ToxPruneError, match=message):
        prune(save_gguf(tmp_path / "a.gguf", **changes), WORDS, output="out")
    assert not (tmp_path / "out").exists()


def test_layer_as_wide_as_the_vocabulary_is_not_pruned(tmp_path):
    tensors = {"blk.0.ffn_up.weight": build_random_tensor((VOCAB_SIZE, 64), "Q8_0")}
    source = save_gguf(
        tmp_path / "a.gguf", tensors=tensors, metadata={"llama.feed_forward_length": VOCAB_SIZE}
    )
    assert_rows_pruned(source, prune(source, WORDS))


def test_split_model_keeps_its_parts_or_is_resharded(tmp_path):
    (directory := tmp_path / "split").mkdir()
    save_gguf(directory / "a-Q4_0.gguf", split_max_tensors=8)
    parts = sorted(directory.iterdir())
    result = prune(parts[1], WORDS, output="out", link=True)
    assert assert_rows_pruned(directory, result)["split.count"] == len(parts) == 3
    assert (result.output / "model-Q4_0-00003-of-00003.gguf").samefile(parts[2])
    assert (result.output / "Modelfile").read_text() == "FROM ./model-Q4_0-*.gguf\n"
    assert "split.count" not in assert_rows_pruned(directory, prune(directory, WORDS, max_shard_size="1GB"))
    with pytest.raises(ToxPruneError, match="is one of 3 parts"):
        prune(shutil.copy(parts[0], tmp_path / "renamed.gguf"), WORDS)
    parts[2].unlink()
    with pytest.raises(ToxPruneError, match=r"00003-of-00003\.gguf is missing"):
        prune(parts[0], WORDS, output="incomplete")


def test_ollama_blob_keeps_the_instructions_of_its_modelfile(tmp_path, caplog):
    blob = save_gguf(tmp_path / f"sha256-{'0' * 64}")
    assert_rows_pruned(blob, prune(blob, WORDS))
    assert (tmp_path / "model-pruned/model-Q4_0.gguf").is_file() and "ollama show" in caplog.text
    instructions = 'TEMPLATE """{{ if eq .Role "user" }}\nFROM here\n# on"""\nPARAMETER stop </s>\n'
    (tmp_path / "Modelfile").write_text(f"# FROM secret:latest\n\nFROM {blob}\n{instructions}", "utf-16")
    for name, model in (("by-modelfile", "Modelfile"), ("by-blob", blob)):
        output = prune(model, WORDS, output=name).output
        assert (output / "Modelfile").read_text() == f"FROM ./model-Q4_0.gguf\n{instructions}"


def test_private_metadata_and_adjacent_files_are_not_published(tmp_path):
    metadata = {
        "quantize.imatrix.file": "/home/alice/run/imatrix.dat",
        "general.description": "Trained in /mnt/alice/run3 for a day",
        "general.tags": ["chat", "hf_" + "alice" * 6],
    }
    for name in ("README.md", "LICENSE", "Modelfile", "toxprune.json"):
        (tmp_path / name).write_text("FROM alice")
    output = prune(save_gguf(tmp_path / "alice.gguf", metadata=metadata), WORDS, output="out").output
    assert not [name for name, content in tiny.read_directory(output).items() if b"alice" in content]
    assert read_model(output)[0]["general.tags"][0] == "chat"
    assert all(key in inspect(output).facts["Private metadata"] for key in metadata)


def test_second_prune_records_the_first_and_cannot_replace_its_source(tmp_path):
    first = prune(save_gguf(tmp_path / "a.gguf"), WORDS, output="first").output / "model-Q4_0.gguf"
    with pytest.raises(ToxPruneError, match="is the source"):
        prune(first, WordList(["weather"]), output="first", overwrite=True)
    result = inspect(
        prune(first, WordList(["weather"]), output="second").output, source=first, text=" weather"
    )
    assert result.manifest.origin.earlier_prunes == 1 and "Modelfile" in result.facts["Suits"]
    assert result.splits["before"] == [" weather"] != result.splits["after"]


def test_directory_with_several_models_lists_them(tmp_path):
    (directory := tmp_path / "models").mkdir()
    for name in ("a-Q4_0.gguf", "mmproj-F16.gguf"):
        save_gguf(directory / name)
    assert prune(directory, WORDS).left_out == ["mmproj-F16.gguf"]
    save_gguf(directory / "a-Q8_0.gguf")
    with pytest.raises(ToxPruneError, match=r"2 GGUF models.*a-Q4_0.*a-Q8_0"):
        prune(directory, WORDS, output="out")


def test_default_prune_and_verify_do_not_import_torch(tmp_path, wordlist):
    program = (
        "import sys, toxprune_surgery as t; t.verify(t.prune(*sys.argv[1:]).output).require();"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, save_gguf(tmp_path / "a.gguf"), wordlist], check=True)


def test_mask_input_edits_the_chat_template_and_survives_a_second_prune(tmp_path):
    source = save_gguf(tmp_path / "a.gguf")
    first = prune(source, WORDS, output="first", mask_input=True, replacement="[x]").output
    second = prune(first, WordList(["weather"]), output="second").output
    for output in (first, second):
        template = read_model(output)[0]["tokenizer.chat_template"]
        # Only llama.cpp runs the masking code, which tests/runtimes checks.
        assert "fiddlesticks" in template and template.endswith(tiny.CHAT_TEMPLATE)
        assert not (output / "Modelfile").exists()
        assert "nor Ollama" in inspect(output).facts["Mask applies in"]
    with pytest.raises(ToxPruneError, match="cannot apply to an Ollama model"):
        prune(source.rename("sha256-0"), WORDS, mask_input=True)
