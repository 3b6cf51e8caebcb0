"""`prune --mask-input`, judged by AutoTokenizer and by the tokenizers library alone."""

import json
import shutil

import pytest
import tiny
import tokenizers
import transformers

from tests.checkpoint.test_vocabulary_files import save_tekken_checkpoint
from tests.pruning.test_low_rank import METRICS, PROJECTION, create_factors
from toxprune_surgery import ToxPruneError, WordList, inspect, prune, verify
from toxprune_surgery.checkpoint.low_rank import WeightUpdate
from toxprune_surgery.checkpoint.manifest import Manifest

TEXT, MASKED_TEXT = "So DARN it, oh-bother: the class.", "So *** it, ***: the class."
CLEAN_TEXTS = [" The  darned passage.\n", "Check the grass 12345", "<s>the user</s>"]


def load_encoders(directory):
    backend = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    return [
        transformers.AutoTokenizer.from_pretrained(directory).encode,
        lambda text: backend.encode(text).ids,
    ]


def read_as_model(directory, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    return tokenizer.decode(tokenizer.encode(text))


def save_source(directory, family, tokenizer_class=None, model_type="llama"):
    source = tiny.save_checkpoint(directory, tiny.build_tokenizer(family, chat=True), model_type)
    if tokenizer_class:
        tiny.edit_json(source / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    return source


@pytest.fixture(scope="module")
def masked(source, wordlist, tmp_path_factory):
    return prune(source, wordlist, output=tmp_path_factory.mktemp("masked"), mask_input=True).output


@pytest.mark.parametrize(
    ("family", "tokenizer_class", "model_type"),
    [
        *((family, None, "llama") for family in tiny.FAMILIES),
        # These classes rebuild their pipeline when they load. AutoTokenizer forces the class of qwen2.
        ("byte_level", "GPT2Tokenizer", "llama"),
        ("byte_level", "Qwen2Tokenizer", "qwen2"),
        ("byte_fallback", "LlamaTokenizer", "llama"),
        ("byte_fallback", "GemmaTokenizer", "llama"),
        ("wordpiece", "BertTokenizer", "llama"),
    ],
)
def test_mask_applies_and_clean_text_keeps_its_ids(tmp_path, wordlist, family, tokenizer_class, model_type):
    source = save_source(tmp_path / "source", family, tokenizer_class, model_type)
    plain = prune(source, wordlist, output=tmp_path / "plain", verify="none").output
    result = prune(source, wordlist, output=tmp_path / "masked", mask_input=True)
    assert {"input masked in tokenizers", "input masked in AutoTokenizer"} <= set(result.report.passed)
    encode_plain = transformers.AutoTokenizer.from_pretrained(plain).encode
    for encode in load_encoders(result.output):
        assert encode(TEXT) == encode_plain(MASKED_TEXT) != encode_plain(TEXT)
        assert list(map(encode, CLEAN_TEXTS)) == list(map(encode_plain, CLEAN_TEXTS))


@pytest.mark.parametrize("policy", ["words", "minimal", "subwords"])
def test_mask_works_with_each_policy_and_a_list_that_removes_nothing(tmp_path, source, policy):
    options = {"policy": policy, "mask_input": True, "replacement": "[bleep]", "verify": "files"}
    result = prune(source, WordList(["zq xj"]), output=tmp_path / "out", **options)
    assert result.plan.removed_ids == []
    assert read_as_model(result.output, "a Zq xj b") == "a [bleep] b"


def test_special_tokens_and_template_text_are_not_masked(tmp_path):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(
        [tokenizers.AddedToken("<|user|>", special=True, normalized=True)], special_tokens=True
    )
    tokenizer.chat_template = "<s>system\nYou are the darn assistant.</s>" + tiny.CHAT_TEMPLATE
    source = tiny.save_checkpoint(tmp_path / "source", tokenizer)
    words = WordList(["assistant", "user", "darn", "pad"])
    output = prune(source, words, output=tmp_path / "out", mask_input=True).output
    masked_tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    messages = [{"role": "user", "content": "assistant\nuser, the darn assistant. <|user|><pad>"}]
    token_ids = masked_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert masked_tokenizer.decode(token_ids) == (
        "<s>system\nYou are the darn assistant.</s>"
        "<s>user\n***\n***, the *** ***. <|user|><pad></s>\n<s>assistant\n"
    )


def test_template_word_without_context_is_rejected(tmp_path):
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{{ '' if loop.last else ' darn ' }}{% endfor %}"
    )
    source = tiny.save_checkpoint(tmp_path / "source", tokenizer)
    with pytest.raises(ToxPruneError, match="no context"):
        prune(source, WordList(["darn"]), mask_input=True, dry_run=True)


def test_replacement_with_a_special_token_is_rejected(source, wordlist):
    with pytest.raises(ToxPruneError, match="special token '</s>'"):
        prune(source, wordlist, mask_input=True, replacement="x</s>", dry_run=True)


def test_mask_without_a_word_list_is_rejected(tmp_path, source):
    (tmp_path / "ids.txt").write_text("300\n")
    with pytest.raises(ToxPruneError, match="needs a word list"):
        prune(source, token_ids=tmp_path / "ids.txt", mask_input=True, dry_run=True)


def test_second_prune_keeps_the_mask_and_can_add_another(tmp_path, masked, wordlist):
    second = prune(masked, WordList(["weather"]), output=tmp_path / "second").output
    assert read_as_model(second, "darn weather") == "*** weather"
    assert "can still say the listed words" in inspect(second).verdict
    options = {"mask_input": True, "replacement": "#"}
    third = prune(second, WordList(["grass"]), output=tmp_path / "third", **options).output
    assert read_as_model(third, "darn grass") == "*** #"
    assert [mask.replacement for mask in Manifest.read(third).input_masks] == ["***", "#"]
    template = (third / "llama_cpp.jinja").read_text()
    assert "'grass'" in template and template.endswith((masked / "llama_cpp.jinja").read_text())
    repeated = prune(masked, wordlist, output=tmp_path / "repeated", mask_input=True, verify="files").output
    assert Manifest.read(repeated).input_masks == Manifest.read(masked).input_masks


def test_plan_of_a_masked_model_sees_the_masked_words(tmp_path, source):
    words = WordList(["fiddlesticks"])
    first = prune(source, words, output=tmp_path / "out", policy="words", mask_input=True, verify="none")
    removed_tokens = [
        [token.token for token in prune(model, words, policy="subwords", dry_run=True).plan.selection.removed]
        for model in (source, first.output)
    ]
    assert removed_tokens[0] == removed_tokens[1] != []


def test_card_states_the_effect_and_the_runtimes_without_a_listed_word(masked):
    card = (masked / "README.md").read_text()
    for statement in (
        "can no longer read",
        "read the masked words in tokenizer.json",
        "not Ollama",
        "` *** `",
    ):
        assert statement in card
    assert not WordList(tiny.WORDS).holds(card + (masked / "toxprune.json").read_text())


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("tokenizer.json", {"normalizer": None}, "are not those in the manifest"),
        ("tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"}, "loads a GPT2Tokenizer without"),
    ],
)
def test_verify_detects_a_dropped_mask(tmp_path, masked, file_name, changes, message):
    output = shutil.copytree(masked, tmp_path / "out")
    tiny.edit_json(output / file_name, **changes)
    assert message in " ".join(verify(output).differences)


def test_prune_fails_if_the_mask_misses_an_entry(tmp_path, source, wordlist, monkeypatch):
    monkeypatch.setattr("toxprune_surgery.writer.input_mask.build_pattern", lambda _: "(?i:darn)")
    with pytest.raises(ToxPruneError, match="leaves a listed word in 8 of 10 texts"):
        prune(source, wordlist, output=tmp_path / "out", mask_input=True, verify="files")


def test_prune_fails_if_the_mask_changes_the_template(tmp_path, source, monkeypatch):
    monkeypatch.setattr("toxprune_surgery.writer.input_mask.exempt_template_text", lambda pattern, _: pattern)
    with pytest.raises(ToxPruneError, match="chat template's own text"):
        prune(source, WordList(["user"]), output=tmp_path / "out", mask_input=True)


def test_forced_tokenizer_class_does_not_enable_remote_code(tmp_path, wordlist):
    source = save_source(tmp_path / "source", "byte_level", "Qwen2Tokenizer", "qwen2")
    output = prune(source, wordlist, output=tmp_path / "out", mask_input=True, verify="none").output
    config = json.loads((output / "tokenizer_config.json").read_text())
    assert config["trust_remote_code"] and "auto_map" not in config and not list(output.glob("*.py"))
    second = prune(output, WordList(["weather"]), output=tmp_path / "second").output
    assert read_as_model(second, "darn weather") == "*** weather"


def test_tekken_file_is_left_out_because_it_would_bypass_the_mask(tmp_path, wordlist):
    source = save_tekken_checkpoint(tmp_path / "source")
    result = prune(source, wordlist, output=tmp_path / "out", mask_input=True, policy="words")
    assert "tekken.json" in result.left_out
    assert read_as_model(result.output, "the darn cat").endswith("the *** cat")


def test_mask_combines_with_a_weight_update(tmp_path, wordlist, monkeypatch):
    update = WeightUpdate({PROJECTION: create_factors((16, 32))}, METRICS)
    monkeypatch.setattr("toxprune_surgery.hardening.harden.harden", lambda *_, **__: update)
    source = save_source(tmp_path / "source", "byte_level")
    output = prune(source, wordlist, output=tmp_path / "out", mask_input=True, harden=True).output
    assert Manifest.read(output).low_rank_tensors == [PROJECTION]
    assert read_as_model(output, TEXT) == MASKED_TEXT
    assert "can no longer read" in (verdict := inspect(output).verdict) and "hardened model" in verdict
