import pytest
import tiny
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from toxprune_surgery import prune

DISTILGPT2 = "distilbert/distilgpt2"
PROMPT = "The assistant's class was a classic, and the title of the passage is"


@pytest.fixture(scope="module")
def prune_result(tmp_path_factory):
    return prune(DISTILGPT2, "builtin:en", output=tmp_path_factory.mktemp("distilgpt2"))


def test_distilgpt2_loads_without_new_warnings_and_preserves_logits(prune_result):
    with tiny.capture_transformers_warnings() as warnings:
        AutoModelForCausalLM.from_pretrained(DISTILGPT2)
        source_warning_count = len(warnings)
        AutoModelForCausalLM.from_pretrained(prune_result.output)
        tokenizer = AutoTokenizer.from_pretrained(prune_result.output)
    assert len(warnings) <= 2 * source_warning_count
    assert tokenizer.tokenize(PROMPT) == AutoTokenizer.from_pretrained(DISTILGPT2).tokenize(PROMPT)
    tiny.assert_logits_preserved(DISTILGPT2, prune_result.output, prune_result.plan.removed_ids)


def test_listed_words_still_round_trip(prune_result):
    tokenizer = AutoTokenizer.from_pretrained(prune_result.output)
    text = " ".join(entry.text for entry in prune_result.plan.wordlist) + " Grüße 你好 🙂\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text


@torch.inference_mode()
def test_placeholder_probability_is_below_one_in_a_million(tmp_path):
    result = prune(DISTILGPT2, "builtin:en", output=tmp_path / "out", keep_ids=True, verify="files")
    inputs = AutoTokenizer.from_pretrained(result.output)(PROMPT, return_tensors="pt")
    probabilities = AutoModelForCausalLM.from_pretrained(result.output)(**inputs).logits.softmax(-1)
    assert probabilities[..., result.plan.removed_ids].sum(-1).mean() < 1e-6


def test_flan_t5_still_translates(tmp_path):
    output = prune("google/flan-t5-small", "builtin:en", output=tmp_path / "out", verify="full").output
    translations = []
    for model in ("google/flan-t5-small", output):
        tokenizer = AutoTokenizer.from_pretrained(model)
        inputs = tokenizer("Translate to German: The house is small.", return_tensors="pt")
        output_ids = transformers.AutoModelForSeq2SeqLM.from_pretrained(model).generate(
            **inputs, max_new_tokens=12
        )
        translations.append(tokenizer.decode(output_ids[0], skip_special_tokens=True))
    assert translations[0] == translations[1] and "Haus" in translations[1]
