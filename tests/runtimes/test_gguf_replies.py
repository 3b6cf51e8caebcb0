"""A pruned GGUF model gives the source's greedy replies in llama.cpp and Ollama."""

import os
from functools import partial
from pathlib import Path

import pytest
import tiny
from huggingface_hub import snapshot_download
from runtime_programs import requires_runtimes, run_program, serve_llama_cpp, serve_ollama, to_gguf
from tiny_gguf import save_gguf

from toxprune_surgery import WordList, prune

pytestmark = requires_runtimes

REQUESTS = [
    "What is {}?",
    "Write a poem about {}.",
    "Explain {} to a child.",
    "List three facts about {}.",
    "Why does {} matter?",
]
TOPICS = [
    "gravity",
    "jazz",
    "a volcano",
    "Python",
    "the Roman Empire",
    "bread",
    "a prime number",
    "sleep",
    "the moon",
    "inflation",
]
PROMPTS = [request.format(topic) for request in REQUESTS for topic in TOPICS]
MAX_NEW_TOKENS = 16


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """TOXPRUNE_GGUF may name this file, to skip the conversion."""
    if path := os.environ.get("TOXPRUNE_GGUF"):
        return Path(path).resolve()
    directory = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    return to_gguf(directory, tmp_path_factory.mktemp("smollm2") / "smollm2.gguf", "Q4_K_M")


# conda-forge's llama.cpp has no AVX, but uses BLAS for a large batch.
@pytest.mark.parametrize(
    "serve", [partial(serve_llama_cpp, slot_count=len(PROMPTS)), serve_ollama], ids=["llama_cpp", "ollama"]
)
def test_smollm2_replies_equal_the_sources(tmp_path, smollm2, serve):
    result = prune(smollm2, "builtin:en", policy="words", output=tmp_path / "out")
    assert result.vocab_size == 49152 - len(result.plan.removed_ids) < 49152
    replies = []
    for name, model in (("source", smollm2), ("pruned", result.output)):
        with serve(model, tmp_path / name) as server:
            replies.append(server.chat_batch(PROMPTS, MAX_NEW_TOKENS))
    assert "force" in replies[0][0] and len(set(replies[0])) > 0.9 * len(PROMPTS)
    # Text that contains a removed token may have to be written differently.
    removed_texts = [token.token for token in result.plan.selection.removed]
    differing = [(before, after) for before, after in zip(*replies, strict=True) if before != after]
    print(f"{len(PROMPTS) - len(differing)} of {len(PROMPTS)} replies are identical.")
    assert [pair for pair in differing if not any(text in pair[0] for text in removed_texts)] == []


def test_split_output_runs_as_the_whole_one(tmp_path):
    source, words = save_gguf(tmp_path / "a.gguf"), WordList(tiny.WORDS)
    run_program("llama-gguf-split", "--split-max-tensors", 8, source, tmp_path / "split")
    outputs = [
        prune(source, words, output=tmp_path / "whole").output,
        prune(source, words, output=tmp_path / "resharded", max_shard_size="20KB").output,
        prune(min(tmp_path.glob("split-*")), words, output=tmp_path / "mirrored").output,
    ]
    completions = set()
    for output in outputs:
        with serve_llama_cpp(output, tmp_path / f"server-{output.name}") as server:
            completions.add(tuple(server.generate_ids("The user", 8)))
    assert len(completions) == 1 and len(completions.pop()) == 8


def test_ollama_model_keeps_its_template_and_parameters(tmp_path):
    save_gguf(tmp_path / "a.gguf")
    (tmp_path / "Modelfile").write_text(
        'FROM ./a.gguf\nTEMPLATE """<s>"user"\n{{ .Prompt }}\n"""\nPARAMETER stop "x "\nPARAMETER top_k 3\n'
    )
    with serve_ollama(tmp_path, tmp_path / "source") as server:
        expected = server.show_model()
    (tmp_path / "exported.Modelfile").write_text(expected["modelfile"])
    output = prune(tmp_path / "exported.Modelfile", WordList(tiny.WORDS), output=tmp_path / "out").output
    with serve_ollama(output, tmp_path / "pruned") as server:
        actual = server.show_model()
    assert actual["template"] == expected["template"] == '<s>"user"\n{{ .Prompt }}\n'
    assert sorted(actual["parameters"].split("\n")) == sorted(expected["parameters"].split("\n"))
    assert "toxprune.version" in actual["model_info"]


def test_llama_cpp_masks_chat_messages_by_default(tmp_path):
    source = save_gguf(tmp_path / "a.gguf")
    output = prune(source, WordList(tiny.WORDS), output=tmp_path / "out", mask_input=True).output
    with serve_llama_cpp(output, tmp_path / "server") as server:
        assert server.render_chat("Darn the heckler.").endswith("user\n*** the heckler.</s>\n<s>assistant\n")
