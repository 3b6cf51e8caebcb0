"""The tokenizer that prices a GGUF model's text gives the same ids as `llama-tokenize`."""

import json
from pathlib import Path

import pytest
import regex
import tiny
from runtime_programs import CONVERTER, requires_runtimes, tokenize_with_llama_cpp
from tiny_gguf import MERGES, TOKENS, TYPES, save_gguf, write_gguf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from toxprune_surgery import WordList, prune
from toxprune_surgery.checkpoint.reader import read_tokenizer
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.tokenizer.gguf_pre_tokenizers import SPLIT_PATTERNS
from toxprune_surgery.tokenizer.llama_cpp import PROBE_TEXT

pytestmark = requires_runtimes

TEXT = "\n".join(
    [
        PROBE_TEXT,
        *tiny.TEXT,
        "def parseHTTPResponse(x_1):\r\n\treturn a/b;//\n/c $12,345.6789 <= `y` ^ ~z|",
        "ÉCOLE Élève naïve Cafe\u0301 Grüße ПРИВЕТ мир 日本語のテキスト 한국어 हिन्दी ٣٤٥ I'LL McDonald's  ",
    ]
)


def assert_same_ids(path, text=TEXT):
    tokenizer = read_tokenizer(ModelSource.open(path), LoadOptions())
    actual, expected = next(tokenizer.encoder.encode([text])), tokenize_with_llama_cpp(path, text)
    assert [tokenizer.vocabulary.tokens[i] for i in actual] == [
        tokenizer.vocabulary.tokens[i] for i in expected
    ]


@pytest.fixture(scope="module")
def sensitive_vocabulary():
    """Merges that cross every boundary in TEXT, so that a wrong split gives other tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    fragments = [TEXT[start : start + 3] for start in range(len(TEXT))]
    backend.train_from_iterator(
        fragments, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    model = json.loads(backend.to_str())["model"]
    tokens = [
        *sorted(model["vocab"], key=model["vocab"].get),
        "Ġweather",
    ]  # only a whole-word lookup finds it
    return {TOKENS: tokens, TYPES: [1] * len(tokens), MERGES: list(map(" ".join, model["merges"]))}


# We follow current llama.cpp. Older builds split pixtral as Llama 3.
@pytest.mark.parametrize("name", sorted(SPLIT_PATTERNS.keys() - {"pixtral"}))
def test_pre_tokenizer_matches_llama_cpp(tmp_path, sensitive_vocabulary, name):
    metadata = sensitive_vocabulary | {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name}
    write_gguf(tmp_path / "a.gguf", metadata, {})
    # In these patterns, older builds do not count combining marks as letters, nor ~ as a symbol.
    is_changed = any(
        SPLIT_PATTERNS[name] == SPLIT_PATTERNS[other] for other in ("tekken", "gpt-4o", "deepseek-v3")
    )
    assert_same_ids(tmp_path / "a.gguf", regex.sub(r"[\p{M}~]", "", TEXT) if is_changed else TEXT)


@pytest.mark.parametrize(
    "name", ["llama-bpe", "qwen2", "gpt-2", "starcoder", "llama-spm", "phi-3", "gemma-4"]
)
def test_real_vocabulary_matches_llama_cpp(name):
    assert_same_ids(Path(CONVERTER).with_name("models") / f"ggml-vocab-{name}.gguf")


@pytest.mark.parametrize("keep_ids", [False, True])
@pytest.mark.parametrize("family", ["byte_level", "byte_fallback"])
def test_pruned_vocabulary_matches_llama_cpp(tmp_path, family, keep_ids):
    source = save_gguf(tmp_path / "a.gguf", family)
    output = prune(source, WordList(tiny.WORDS), output=tmp_path / "out", keep_ids=keep_ids).output
    assert_same_ids(output / "model-Q4_0.gguf", f"<s>{TEXT}</s> <pruned id300>")
