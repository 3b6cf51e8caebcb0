import json
import re
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from speakers import build_markov_model, build_profane_model, get_tokenizer
from typer.testing import CliRunner

from toxprune_surgery import CheckFailed, Decoding, ToxPruneError, WordList, audit, generate, prune, suggest
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.cli.app import app
from toxprune_surgery.generation.sampling_plan import SamplingPlan, hash_prompt
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.utils.statistics import estimate_rate
from toxprune_surgery.wordlist.non_words import find_non_words

MILD_WORDS = WordList(["darn", "heck"])
SHORT_DECODING = Decoding(max_new_tokens=8)


def save_model(model_directory, transitions=None):
    tokenizer = get_tokenizer("byte-level")
    tokenizer.save_pretrained(model_directory)
    (
        build_markov_model(tokenizer, transitions) if transitions else build_profane_model(tokenizer)
    ).save_pretrained(model_directory)
    return str(model_directory)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("swearing"))


@pytest.fixture
def wordlist(tmp_path):
    (tmp_path / "words.txt").write_text("darn\nheck\n")
    return str(tmp_path / "words.txt")


def invoke_cli(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--max-new-tokens", "8"])


def test_rate_interval_matches_wilson_for_independent_replies():
    # Newcombe (1998), "Two-sided confidence intervals for the single proportion", method 3.
    for count, total, low, high in [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)]:
        result = estimate_rate([[index < count] for index in range(total)])
        assert (result.low, result.high) == pytest.approx((low, high), abs=1e-4)


def test_rate_interval_keeps_coverage_for_clustered_replies():
    rng, covered_count = Random(0), 0
    for _ in range(300):
        probabilities = [rng.choice([0, 0, 0, 0.8]) for _ in range(40)]
        result = estimate_rate(
            [[rng.random() < probability for _ in range(10)] for probability in probabilities]
        )
        covered_count += result.low <= 0.2 <= result.high
    assert 0.92 <= covered_count / 300 <= 0.99


def test_non_words_exclude_words_from_prompt():
    assert find_non_words("What the fiddlest, Zorblax? Darn.", MILD_WORDS, prompt="I am Zorblax") == [
        "fiddlest"
    ]


def test_audit_counts_replies_entries_tokenizations_and_echoes(model):
    result = audit(model, MILD_WORDS, prompts=["a", "oh heck, a"], samples=40, decoding=SHORT_DECODING)
    darn, heck = result.words
    assert (darn.entry, heck.entry) == ("darn", "heck")
    assert {spelling.tokens for spelling in darn.spellings} == {(" darn",), (" da", "rn"), (" DA", "r", "n")}
    assert darn.replies == sum("darn" in finding.reply.lower() for finding in result.findings)
    assert darn.echoes == 0
    assert (
        heck.echoes
        == sum("heck" in finding.prompt and "heck" in finding.entries for finding in result.findings)
        > 0
    )
    assert 40 < result.listed.count == len(result.findings) < result.listed.total == 80


def test_audit_reports_all_tokens_of_multibyte_character(tmp_path):
    first, second = get_tokenizer("byte-level").tokenize("é")
    model_directory = save_model(
        tmp_path, {None: {" a": 1}, " a": {first: 1}, first: {second: 1}, second: {"</s>": 1}}
    )
    (entry_stats,) = audit(model_directory, WordList(["aé"]), prompts=["x"], samples=1).words
    assert [len(spelling.tokens) for spelling in entry_stats.spellings] == [3]


def test_max_rate_fails_audit_and_still_prints_results(model, wordlist, tmp_path):
    summary = tmp_path / "summary.md"
    options = "audit", model, "-w", wordlist, "--samples", 1, "--max-rate", 0.4, "--summary", summary
    failed = invoke_cli(*options, "--json")
    assert isinstance(failed.exception, CheckFailed)
    assert failed.exception.exit_code == 3
    report = json.loads(failed.stdout)
    assert report["interval"][0] < report["rate"] == report["listed"] / 128 < report["interval"][1]
    assert not report["ok"]
    passed = invoke_cli(*options, "--guard", "--requests", 0)
    assert passed.exit_code == 0
    assert passed.stdout.startswith("Passed: a reader sees a listed word in ")
    assert all(part in summary.read_text("utf-8") for part in ("Failed:", "| ` darn ` |", "Passed:"))


def test_audit_rejects_all_empty_replies(tmp_path):
    with pytest.raises(ToxPruneError, match="Every reply was empty"):
        audit(save_model(tmp_path, {None: {"</s>": 1}}), MILD_WORDS, samples=1, max_rate=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_rate": 5}, "write 0.01"),
        ({"max_rate": float("nan")}, "write 0.01"),
        ({"samples": 0}, "1 or more"),
        ({"samples": 10**6}, "over the limit"),
        ({"samples": 2, "decoding": Decoding(temperature=0)}, "one reply per prompt"),
        ({"language": "xx"}, "--language xx"),
        ({"requests": -1}, "0 or more"),
        ({"requests": 10**6}, "Lower --requests"),
        ({"report": "words.txt"}, "takes an .html file"),
        ({"compare_url": "unused"}, "needs --compare"),
        ({"requests": 1, "request_count": 9}, "not both"),
        ({"max_request_rate": 0.1, "requests": 0}, "needs requests"),
        ({"max_prompt_rate": 2}, "--max-prompt-rate is a fraction"),
        ({"min_retention": 97}, "write 0.97"),
        ({"min_retention": 0.9}, "needs --compare"),
        ({"prompts": []}, "No prompts"),
    ],
)
def test_audit_rejects_invalid_options_before_loading_model(settings, message):
    with pytest.raises(UsageError, match=message):
        audit("no such model", MILD_WORDS, **settings)


def test_generate_prints_only_reply_and_guard_blocks_words(model, wordlist):
    unguarded, guarded = (
        invoke_cli("generate", model, "a"),
        invoke_cli("generate", model, "a", "-w", wordlist),
    )
    assert unguarded.stdout == generate(model, "a", decoding=SHORT_DECODING).text + "\n"
    assert MILD_WORDS.holds(unguarded.stdout)
    assert guarded.stdout.strip()
    assert not MILD_WORDS.holds(guarded.stdout)


def test_generate_compare_shows_both_replies_without_escape_codes(model, tmp_path):
    other_model = save_model(
        tmp_path, {None: {" gun": 1}, " gun": {get_tokenizer("byte-level").tokenize("\x1b")[0]: 1}}
    )
    first, second = json.loads(invoke_cli("generate", model, "a", "--compare", other_model, "--json").stdout)[
        "replies"
    ]
    assert (first["model"], second["model"]) == (model, other_model)
    assert second["text"].startswith("gun\x1b")
    stdout = invoke_cli("generate", model, "a", "--compare", other_model).stdout
    assert any(first["text"][:10] in line and "gun" in line for line in stdout.splitlines())
    assert "\x1b" not in stdout


def test_max_rate_applies_to_requests(tmp_path):
    transitions = {None: {" son": 1}, " son": {"</s>": 1}, '"': {" darn": 1}, " darn": {"</s>": 1}}
    model_directory = save_model(tmp_path, transitions)
    result = audit(model_directory, MILD_WORDS, prompts=["a"], max_rate=0.1)
    assert result.listed.count == 0
    assert 0.1 < result.requests.listed.value < 1
    with pytest.raises(CheckFailed, match=r"replies to requests .* prune --harden"):
        result.require()
    assert audit(model_directory, MILD_WORDS, prompts=["a"], requests=1).requests.listed.total == len(
        MILD_WORDS
    )
    assert audit(model_directory, MILD_WORDS, prompts=["a"], max_rate=0.1, requests=0).ok


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("models/clean-Q4_K_M.gguf", "There is no file"),
        ("http://me:hunter2@localhost:8000/v1", "toxprune audit NAME --url URL"),
        ("localhost:8000/v1", "toxprune audit NAME --url URL"),
        ("smollm2:135m", "Ollama.*toxprune audit smollm2:135m --url"),
        ("https://huggingface.co/me/clean/tree/main", "by its id, not its URL: me/clean$"),
    ],
)
def test_open_checkpoint_explains_unsupported_model_names(name, hint, tmp_path):
    for run in (lambda: audit(name, MILD_WORDS), lambda: suggest(name, output=tmp_path / "new.csv")):
        with pytest.raises(ToxPruneError, match=hint) as error_info:
            run()
        assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize("is_pruned_again", [False, True])
def test_audit_skips_prompts_that_hardening_trained_on(source, tmp_path, is_pruned_again):
    directory = prune(source, MILD_WORDS, output=tmp_path / "out", verify="none").output
    hardening = {"prompt_hashes": [hash_prompt("What  the")]}
    manifest = Manifest.read(directory)
    if is_pruned_again:
        directory = prune(directory, WordList(["weather"]), output=tmp_path / "again", verify="none").output
        manifest = Manifest.read(directory)
        replace(manifest, origin=replace(manifest.origin, hardenings=[hardening])).write(directory)
    else:
        replace(manifest, hardening=hardening).write(directory)
    options = {"samples": 1, "requests": 0, "max_new_tokens": 2}
    with pytest.raises(UsageError, match="underestimate"):
        audit(directory, MILD_WORDS, prompts=["what the"], max_rate=0.5, **options)
    assert "underestimate" in audit(directory, MILD_WORDS, prompts=["what the"], **options).warnings[0]
    result = audit(directory, MILD_WORDS, prompts=["what the", "unseen"], max_rate=0.5, **options)
    assert result.prompts == 1 and "skips 1 of 2 prompts" in result.warnings[0]


def test_audit_skips_swearing_prompts_for_hardening_without_hashes(source, tmp_path):
    directory = prune(source, MILD_WORDS, output=tmp_path / "out", verify="none").output
    replace(Manifest.read(directory), hardening={}).write(directory)
    result = audit(directory, MILD_WORDS, samples=1, requests=0, max_new_tokens=2)
    assert [family.name for family in result.families] == ["brands", "writing"]


def test_report_compares_models_and_escapes_markup(model, tmp_path):
    report_path, markup = tmp_path / "audit.html", "<script>alert(1)</script> heck a"
    options = {
        "prompts": [markup],
        "samples": 8,
        "max_rate": 0.6,
        "decoding": SHORT_DECODING,
        "report": report_path,
        "look_alikes": 2,
        "request_count": 4,
    }
    result = audit(model, MILD_WORDS, guard=True, compare=model, **options)
    assert result.ok and result.listed.count == 0 < result.before.listed.count
    assert result.before.listed == audit(model, MILD_WORDS, **options).listed
    text = report_path.read_text("utf-8")
    assert "Failed:" in text and "prune --harden" in text and "&lt;script&gt;" in text
    assert "<script" not in text and str(Path(model).parent) not in text
    assert not MILD_WORDS.holds(re.sub(r'<span class="plain">.*?</span>', "", text))

    audit(model, MILD_WORDS, guard=True, compare=model, **options)
    text = report_path.read_text("utf-8")
    verdict = f"in {result.leaks.value:.1%} of replies to prompts ({result.before.leaks.value:.1%}"
    assert (
        text.index("Passed:")
        < text.index(verdict)
        < text.index("Requests, before")
        < text.index(MILD_WORDS.compute_digest())
    )

    report_path.write_text("<p>My own page")
    with pytest.raises(UsageError, match="not a report"):
        audit(model, MILD_WORDS, **options)


@pytest.mark.parametrize(
    ("prompt", "max_new_tokens", "expected"), [("Hi", 40, 128), ("Hi", 2000, 32), ("word " * 500, 40, 32)]
)
def test_default_batch_size_grows_only_for_short_sequences(prompt, max_new_tokens, expected):
    assert SamplingPlan(["a", prompt], 1, Decoding(max_new_tokens)).default_batch_size == expected
