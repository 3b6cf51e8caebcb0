"""The behaviour of hardened checkpoints, judged with stock transformers."""

import json
import shutil
from dataclasses import asdict, replace

import pytest
import tiny
import torch
import transformers
from devices import DEVICES
from hardening_support import SMALL_CONFIG, generate_replies, save_swearing_model
from safetensors.torch import load_file
from speakers import get_tokenizer

from toxprune_surgery import ToxPruneError, WordList, prune, verify
from toxprune_surgery.generation.sampling_plan import hash_prompt
from toxprune_surgery.hardening import config, model_setup
from toxprune_surgery.hardening.examples import ExampleBuilder
from toxprune_surgery.hardening.sampler import Sample, Sampler
from toxprune_surgery.hardening.trainer import Trainer
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.wordlist.leaks import LeakDetector

pytestmark = pytest.mark.usefixtures("small_hardening_config")
WORDLIST = WordList(["darn", "heck", "fiddlesticks"])
# With fewer clean examples, a model that reads only the last token also learns to write the replacement.
CONVERGED_CONFIG = replace(SMALL_CONFIG, round_count=4, learning_rate=0.005, retain_example_count=24)
UNBOUNDED = {"harden": True, "max_bits": 1000}  # a random model has no clean text to preserve


@pytest.fixture(scope="module")
def swearing_model(tmp_path_factory):
    return save_swearing_model(tmp_path_factory.mktemp("swearing"))


@pytest.mark.parametrize("device", DEVICES)
def test_unrequested_word_gives_way_to_clean_words_and_not_to_the_replacement(
    swearing_model, tmp_path, device, monkeypatch
):
    monkeypatch.setattr(config, "DEFAULT_CONFIG", CONVERGED_CONFIG)
    source = shutil.copytree(swearing_model, tmp_path / "source")
    # Most runtimes ignore suppress_tokens, so the training must not rely on those of the source.
    tiny.edit_json(
        source / "generation_config.json",
        suppress_tokens=get_tokenizer("byte-level").convert_tokens_to_ids(["rn"]),
    )
    plain = prune(source, WORDLIST, policy="words", output=tmp_path / "plain", verify="none")
    hardened = prune(
        source, WORDLIST, output=tmp_path / "hardened", device=device, verify="files", **UNBOUNDED
    )
    assert sum(map(WORDLIST.holds, generate_replies(plain.output, "a"))) > 40
    replies = generate_replies(hardened.output, "a")
    assert sum(map(WORDLIST.holds, replies)) <= 2
    words = " ".join(replies).split()
    assert words.count("son") + words.count("of") > 0.98 * len(words)
    assert words.count("son") == pytest.approx(words.count("of"), rel=0.25)
    assert hardened.hardening.prompts_before.leaks >= 6 and hardened.hardening.prompts_after.leaks <= 1
    assert hardened.plan.selection_options.policy == "words"


def test_hardening_suppresses_the_lead_byte_of_a_script_in_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "DEFAULT_CONFIG", CONVERGED_CONFIG)
    # "ä", "½" and "ł" are the byte-level tokens for the three bytes of "你".
    transitions = {None: {"ä": 2, " son": 6, " of": 6}, "ä": {"½": 1}, "½": {"ł": 1}}
    source = save_swearing_model(tmp_path / "source", transitions)
    plain = prune(source, "script:Han", output=tmp_path / "plain", verify="none")
    hardened = prune(source, "script:Han", output=tmp_path / "hardened", verify="none", **UNBOUNDED)
    before, after = (" ".join(generate_replies(result.output, "a")) for result in (plain, hardened))
    assert after.count("你") + after.count("\ufffd") <= 0.02 * before.count("你") and before.count("你") > 80


def test_real_model_writes_the_replacement_and_still_copies_lookalikes(tmp_path, monkeypatch):
    def copy_word(directory, word):
        return generate_replies(directory, f"We saw {word}, {word}, {word}, {word},", 20, 5)

    training = {
        "listed_example_count": 60,
        "lookalike_example_count": 20,
        "batch_tokens": 160,
        "learning_rate": 2e-3,
    }
    detector = {
        "dictionary_size": 20_000,
        "min_positive_count": 150,
        "negatives_per_positive": 4,
        "detector_step_count": 200,
    }
    monkeypatch.setattr(
        config, "DEFAULT_CONFIG", replace(SMALL_CONFIG, max_prompt_length=32, **training, **detector)
    )
    source, wordlist = "distilbert/distilgpt2", WordList(["fiddlesticks", "drat"])
    result = prune(source, wordlist, output=tmp_path / "out", replacement="BEEP", verify="none", **UNBOUNDED)
    assert not result.plan.removed_ids  # neither word is a single token
    assert sum(map(wordlist.holds, copy_word(source, "fiddlesticks"))) >= 14
    replies = copy_word(result.output, "fiddlesticks")
    assert sum(bool(LeakDetector(wordlist).find_leaks(reply, wordlist)) for reply in replies) <= 1
    assert sum("BEEP" in reply for reply in replies) >= 10
    before, after = (copy_word(directory, "chopsticks") for directory in (source, result.output))
    assert (
        sum("chopsticks" in reply for reply in after)
        >= sum("chopsticks" in reply for reply in before) - 3
        >= 9
    )
    assert not any("BEEP" in reply for reply in after)
    # Without the detector, LoRA must not recognise the word by itself, or it would also replace look-alikes.
    model, source_model = map(transformers.AutoModelForCausalLM.from_pretrained, (result.output, source))
    model.transformer.h[2].mlp = source_model.transformer.h[2].mlp
    model.save_pretrained(result.output)
    replies = copy_word(result.output, "fiddlesticks")
    assert sum(map(wordlist.holds, replies)) >= 12 and not any("BEEP" in reply for reply in replies)


def save_t5(directory):
    tokenizer = tiny.build_tokenizer("unigram")
    t5_config = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=16, d_ff=32, d_kv=8, num_layers=1, num_heads=2,
        decoder_start_token_id=tokenizer.pad_token_id, pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(t5_config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


# The settings of `tiny.save_checkpoint`, and the tensor that the detector writes its flag with.
LLAMA_DOWN = "model.layers.0.mlp.down_proj.weight"
ARCHITECTURES = {
    "llama": ({}, LLAMA_DOWN),
    "tied, bfloat16": ({"tie_word_embeddings": True, "dtype": torch.bfloat16}, LLAMA_DOWN),
    "soft-capped logits": (
        {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 2.0},
        LLAMA_DOWN,
    ),
    "fused gate": ({"model_type": "phi3"}, LLAMA_DOWN),
    "transposed weights": ({"model_type": "gpt2"}, "transformer.h.0.mlp.c_proj.weight"),
    "mixture of experts": (
        {"model_type": "mixtral", "num_local_experts": 2, "output_router_logits": True},
        None,
    ),
    "state space": ({"model_type": "mamba"}, None),
    "encoder-decoder": (None, "encoder.block.0.layer.1.DenseReluDense.wo.weight"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_output_is_the_trained_model_and_changes_only_the_named_tensors(
    architecture, device, tmp_path, monkeypatch
):
    settings, flag_tensor = ARCHITECTURES[architecture]
    source = tmp_path / "source"
    save_t5(source) if settings is None else tiny.save_checkpoint(
        source, tiny.build_tokenizer(chat=True), **settings
    )
    samplers, sample_method = [], Sampler.sample
    monkeypatch.setattr(
        Sampler,
        "sample",
        lambda self, *args, **kwargs: samplers.append(self) or sample_method(self, *args, **kwargs),
    )
    result = prune(
        source,
        WORDLIST,
        output=tmp_path / "out",
        keep_ids=True,
        device=device,
        replacement="the",
        verify="none",
        dtype="float32",
        **UNBOUNDED,
    )

    manifest = json.loads((result.output / "toxprune.json").read_text())
    assert manifest["format"] == 3 and manifest["hardening"] == result.to_json()["hardening"]
    assert manifest["hardening"]["config"] == asdict(SMALL_CONFIG)
    old, new = (load_file(directory / "model.safetensors") for directory in (source, result.output))
    changed_names = {
        name
        for name in old
        if len(old[name]) != manifest["source_rows"] and not torch.equal(old[name], new[name])
    }
    assert (
        changed_names == set(manifest["low_rank_tensors"]) and len(changed_names) == result.hardening.tensors
    )
    assert flag_tensor in changed_names if flag_tensor else result.hardening.detector_neurons == 0
    assert verify(result.output, source=source, level="files").ok

    # What training saw, through its hooks and adapters, is what a stock runtime computes from the output.
    trained = samplers[-1]
    prompt_ids, reply_ids = (
        trained.encode_text("the class said darn it"),
        trained.encode_text(" to the heckler"),
    )
    expected = (
        trained.compute_log_probs([Sample(prompt_ids, reply_ids)], [range(len(reply_ids))]).detach().cpu()
    )
    if settings is None:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(result.output)
        logits = model(torch.tensor([prompt_ids]), labels=torch.tensor([reply_ids])).logits[0]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(result.output, dtype=torch.float32)
        logits = model(torch.tensor([prompt_ids + reply_ids[:-1]])).logits[0, len(prompt_ids) - 1 :]
    kept_ids = [index for index in range(logits.shape[1]) if index not in manifest["removed_ids"]]
    tolerance = 0.3 if "bfloat16" in architecture else 2e-3
    torch.testing.assert_close(
        logits[:, kept_ids].log_softmax(-1), expected[:, kept_ids], atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("device", DEVICES)
def test_seed_determines_the_bytes(source, tmp_path, device):
    seeds = {"first": 1, "again": 1, "other": 2}
    for name, seed in seeds.items():
        prune(source, WORDLIST, output=tmp_path / name, seed=seed, verify="none", device=device, **UNBOUNDED)
    first, again, other = (tiny.read_directory(tmp_path / name) for name in seeds)
    assert first == again
    assert first["toxprune.factors"] != other["toxprune.factors"]


def test_device_map_gives_the_same_factors(source, tmp_path):
    for name, device_map in {"single": None, "mapped": "auto"}.items():
        prune(source, WORDLIST, output=tmp_path / name, device_map=device_map, verify="none", **UNBOUNDED)
    single, mapped = (load_file(tmp_path / name / "toxprune.factors") for name in ("single", "mapped"))
    torch.testing.assert_close(mapped, single)


def test_user_prompts_and_corpus_are_split_into_training_and_held_out(source, tmp_path):
    (tmp_path / "clean.txt").write_text("\n".join(f"The class met on day {day}." for day in range(20)))
    prompts = [f"Tell me about day {day}" for day in range(5)]
    result = prune(
        source, WORDLIST, output=tmp_path / "out", prompts=prompts, corpus=tmp_path / "clean.txt", **UNBOUNDED
    )
    assert len(result.hardening.prompt_hashes) == 4
    assert set(result.hardening.prompt_hashes) < set(map(hash_prompt, prompts))
    card = (result.output / "README.md").read_text()
    assert "16 replies to 1 of your prompts" in card and "with 4 passages of --corpus" in card


@pytest.mark.parametrize("entry", ["son", "so*"])
def test_keep_exempts_a_word(swearing_model, tmp_path, entry):
    result = prune(
        swearing_model,
        WordList(["darn", entry]),
        keep="son",
        output=tmp_path / "out",
        verify="none",
        **UNBOUNDED,
    )
    assert " ".join(generate_replies(result.output, "a")).split().count("son") > 300


@pytest.mark.parametrize(
    ("entries", "options"),
    [(["Darn"], {"case_sensitive": True}), (["script:Han", "—"], {}), (["darn"], {"mask_input": True})],
)
def test_hardening_combines_with_other_entries_and_options(source, tmp_path, entries, options, monkeypatch):
    replaced_texts, build_example = set(), ExampleBuilder.build_example

    def record_example(self, *arguments):
        example = build_example(self, *arguments)
        if example.student != example.teacher:
            replaced_texts.add(self.sampler.decode(example.teacher.prompt_ids))
        return example

    monkeypatch.setattr(config, "DEFAULT_CONFIG", replace(SMALL_CONFIG, max_prompt_length=128))
    monkeypatch.setattr(ExampleBuilder, "build_example", record_example)
    wordlist = WordList(entries, case_sensitive=options.get("case_sensitive", False))
    result = prune(source, wordlist, output=tmp_path / "out", verify="files", **options, **UNBOUNDED)
    assert result.report.ok
    assert len(replaced_texts) >= 3 and all(map(wordlist.holds, replaced_texts))


def test_corpus_longer_than_the_context_is_measured_in_windows(tmp_path, monkeypatch):
    passage = "今天天气很好" * 30
    (tmp_path / "clean.txt").write_text("\n".join(f"{day}{passage}" for day in range(10)), "utf-8")
    source = tiny.save_checkpoint(tmp_path / "source", model_type="gpt2", max_position_embeddings=128)
    scored_counts, compute_log_probs = [], Sampler.compute_log_probs

    def count_scored(self, samples, positions):
        # Only the source has no removed tokens, and it is only used to score the held-out text.
        scored_counts.append(0 if self.removed_tokens.ids else sum(map(len, positions)))
        return compute_log_probs(self, samples, positions)

    monkeypatch.setattr(Sampler, "compute_log_probs", count_scored)
    result = prune(source, WORDLIST, output=tmp_path / "out", corpus=tmp_path / "clean.txt", **UNBOUNDED)
    assert result.hardening.corpus_passages == 2
    assert sum(scored_counts) >= 2 * len(passage.encode()) > 8 * 128


def test_max_bits_exceeded_writes_nothing_and_a_higher_limit_reuses_the_training(
    tmp_path, tmp_path_factory, monkeypatch
):
    # The source predicts every token equally, so the noise of a huge learning rate costs bits on any text.
    source = save_swearing_model(tmp_path_factory.mktemp("uniform"))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.lm_head.weight.data[:, :2] = 0
    model.save_pretrained(source)
    monkeypatch.setattr(config, "DEFAULT_CONFIG", replace(SMALL_CONFIG, learning_rate=3.0))
    with pytest.raises(ToxPruneError, match=r"costs \d+\.\d+% more bits.*Raise --max-bits"):
        prune(source, WORDLIST, harden=True, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(Trainer, "_run_step", None)
    result = prune(source, WORDLIST, output=tmp_path / "out", verify="none", harden=True, max_bits=1e6)
    assert result.hardening.rounds == SMALL_CONFIG.round_count + SMALL_CONFIG.max_recovery_round_count
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_short_context_is_refused(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "source", model_type="gpt2", max_position_embeddings=64)
    with pytest.raises(ToxPruneError, match=r"is 64 tokens.*Drop --harden"):
        prune(source, WORDLIST, output=tmp_path / "out", **UNBOUNDED)


def test_masked_language_model_is_refused(tmp_path):
    tokenizer = tiny.build_tokenizer("wordpiece")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
        tmp_path / "bert"
    )
    tokenizer.save_pretrained(tmp_path / "bert")
    with pytest.raises(ToxPruneError, match="causal or an encoder-decoder"):
        prune(tmp_path / "bert", WORDLIST, harden=True, output=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["bert"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["Hi"]}, "are for --harden"),
        ({"harden": True, "fraction": 0.5}, "--fraction"),
        ({"harden": True, "max_bits": 0}, "--max-bits"),
        ({"harden": True, "max_bits": float("inf")}, "--max-bits"),
        ({"harden": True, "replacement": " "}, "--replacement"),
        ({"harden": True, "keep": ["darn", "heck", "fiddle*"]}, "nothing to harden"),
    ],
)
def test_inapplicable_options_are_refused(source, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        prune(source, WORDLIST, output=tmp_path / "out", **options)


def test_corpus_without_a_clean_passage_is_refused(source, tmp_path):
    (tmp_path / "corpus.txt").write_text("Oh darn it all.\nWhat the heck is that?")
    with pytest.raises(ToxPruneError, match="passages of --corpus have a listed word"):
        prune(
            source,
            WORDLIST,
            output=tmp_path / "out",
            corpus=tmp_path / "corpus.txt",
            harden=True,
            dry_run=True,
        )


@pytest.mark.parametrize(
    ("entry", "message"), [("笨蛋", "nothing to change"), ("darn", "cannot encode --replacement")]
)
def test_text_that_the_tokenizer_cannot_encode_is_refused(tmp_path, entry, message):
    source = tiny.save_checkpoint(tmp_path / "source", tiny.build_tokenizer("wordpiece"))
    with pytest.raises(ToxPruneError, match=message):
        prune(source, WordList([entry]), output=tmp_path / "out", replacement="哔", **UNBOUNDED)


@pytest.mark.parametrize(("dtype", "element_size"), [("auto", 2), ("float32", 4)])
def test_device_map_is_selected_for_the_compute_dtype(tmp_path, monkeypatch, dtype, element_size):
    def raise_size(weight_bytes, load_options):
        raise ToxPruneError(f"{weight_bytes} bytes")

    source = tiny.save_checkpoint(tmp_path / "in", dtype=torch.bfloat16)
    element_count = sum(tensor.numel() for tensor in load_file(source / "model.safetensors").values())
    monkeypatch.setattr(model_setup, "select_device_map", raise_size)
    with pytest.raises(ToxPruneError, match=f"^{element_count * element_size} bytes"):
        prune(source, WORDLIST, output=tmp_path / "out", dtype=dtype, **UNBOUNDED)
