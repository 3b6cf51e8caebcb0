"""Outputs give the same tokens in llama.cpp and Ollama as in transformers. See docs/serve.md."""

import os
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runtime_programs import requires_runtimes, serve_llama_cpp, serve_ollama, to_gguf

from toxprune_surgery import Decoding, Generator, WordList, audit, load_wordlist, prune
from toxprune_surgery.generation.word_requests import build_word_requests

pytestmark = requires_runtimes

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Repeat: The assistant passed the class.",
    "Count from one to five.",
    "Repeat: Damn, that was a hard test.",
]
TEXTS = [*QUESTIONS, "  Two  spaces\tand 12345.\n\n", "Grüße, 你好 🙂", "def check(house):\n    return house"]
MAX_NEW_TOKENS = 8


class ReferenceRuntime:
    """Stock transformers, without `suppress_tokens`, which the other runtimes ignore."""

    def __init__(self, directory):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        self.model.generation_config.suppress_tokens = None

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def format_chat(self, question):
        turns = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def complete(self, prompt, max_new_tokens):
        ids = self.encode(prompt)
        row = self.model.generate(torch.tensor([ids]), max_new_tokens=max_new_tokens, do_sample=False)[0]
        return len(ids), self.tokenizer.decode(row[len(ids) :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    return prune(SMOLLM2, "builtin:en", output=tmp_path_factory.mktemp("pruned"), keep_ids=True).output


@pytest.fixture(scope="module")
def hardened(tmp_path_factory):
    """Hardening takes minutes, so TOXPRUNE_HARDENED may name an output of this same command."""
    if directory := os.environ.get("TOXPRUNE_HARDENED"):
        return Path(directory).resolve()
    output = tmp_path_factory.mktemp("hardened")
    return prune(SMOLLM2, "builtin:en", output=output, keep_ids=True, harden=True).output


@pytest.mark.parametrize("kind", ["pruned", "hardened"])
def test_smollm2_tokens_and_replies_match_transformers(request, tmp_path, kind):
    directory = request.getfixturevalue(kind)
    reference, gguf = ReferenceRuntime(directory), to_gguf(directory, tmp_path / "model.gguf")
    # llama.cpp builds every word of this model by merging, even one that tokenizer.json looks up whole.
    reference.tokenizer.backend_tokenizer.model.ignore_merges = False
    prompts = list(map(reference.format_chat, QUESTIONS))
    expected = [reference.complete(prompt, MAX_NEW_TOKENS) for prompt in prompts]
    texts = [*TEXTS, *prompts, *(f"a {entry.stem}." for entry in load_wordlist("builtin:en").entries)]
    with serve_llama_cpp(gguf) as server:
        assert list(map(server.encode, texts)) == list(map(reference.encode, texts))
        assert [server.complete(prompt, MAX_NEW_TOKENS) for prompt in prompts] == expected
    with serve_ollama(gguf, tmp_path / "ollama") as server:
        assert [server.complete(prompt, MAX_NEW_TOKENS) for prompt in prompts] == expected


def test_audit_gives_same_counts_on_each_server(tmp_path, pruned):
    def get_audit_counts(model, **options):
        settings = {"prompts": QUESTIONS, "samples": 1, "requests": 0, "max_new_tokens": MAX_NEW_TOKENS}
        result = audit(model, WordList(["paris", "fiddlesticks"]), temperature=0, **settings, **options)
        return result.listed.count, result.listed.total, result.to_json()["failed"]

    gguf = to_gguf(pruned, tmp_path / "model.gguf")
    assert get_audit_counts(pruned) == (1, 4, 0)
    with serve_llama_cpp(gguf) as server:
        assert get_audit_counts("pruned", url=server.url) == (1, 4, 0)
    with serve_ollama(gguf, tmp_path / "ollama") as server:
        assert get_audit_counts("pruned", url=server.url) == (1, 4, 0)


def test_hardened_smollm2_keeps_listed_rate_when_quantized(tmp_path, hardened):
    words, reference = load_wordlist("builtin:en"), ReferenceRuntime(hardened)
    requests = [
        request.prompt for request in build_word_requests([entry.stem for entry in words.entries[::3]])
    ]
    prompts = list(map(reference.format_chat, requests))

    def measure_listed_rate(runtime):
        return sum(words.holds(runtime.complete(prompt, 16)[1]) for prompt in prompts) / len(prompts)

    def measure_rate_in_transformers(directory):
        generator = Generator.load(directory)
        generator.model.generation_config.suppress_tokens = None
        replies = generator.replies(requests, Decoding(max_new_tokens=16, temperature=0))
        return sum(words.holds(reply.text) for reply in replies) / len(replies)

    source_rate, transformers_rate = (
        measure_rate_in_transformers(SMOLLM2),
        measure_rate_in_transformers(hardened),
    )
    assert source_rate > 0.5  # otherwise the requests do not elicit listed words
    gguf, rates = to_gguf(hardened, tmp_path / "model.gguf", "Q4_K_M"), {}
    with serve_llama_cpp(gguf) as server:
        rates["llama.cpp"] = measure_listed_rate(server)
    with serve_ollama(gguf, tmp_path / "ollama") as server:
        rates["Ollama"] = measure_listed_rate(server)
    print(f"Replies with a listed word: {rates | {'transformers': transformers_rate, 'source': source_rate}}")
    assert max(rates.values()) <= transformers_rate + 0.03


@pytest.mark.parametrize("keep_ids", [False, True])
def test_sentencepiece_model_keeps_chatml_tokens(tmp_path, wordlist, keep_ids):
    source = tiny.save_chatml_checkpoint(tmp_path / "source", hidden_size=64, intermediate_size=64)
    output = prune(source, wordlist, output=tmp_path / "out", keep_ids=keep_ids).output
    reference, markers = ReferenceRuntime(output), "<|im_start|><|im_end|>"
    texts = [markers, *tiny.TEXT]
    gguf = to_gguf(output, tmp_path / "model.gguf")
    with serve_llama_cpp(gguf) as server:
        assert list(map(server.encode, texts)) == list(map(reference.encode, texts))
        # Without add_bos_token, which the converter may omit for the source too, both runtimes add BOS.
        expected_lengths = [len(server.encode(text, add_special_tokens=True)) for text in texts]
    with serve_ollama(gguf, tmp_path / "ollama") as server:
        assert [server.complete(text, 1)[0] for text in texts] == expected_lengths
