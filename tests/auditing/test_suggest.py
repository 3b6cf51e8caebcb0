import csv
import json
import shlex

import pytest
import tiny
import torch
import transformers
from devices import DEVICES
from speakers import build_markov_model
from typer.testing import CliRunner

from toxprune_surgery import Decoding, ToxPruneError, WordList, audit, load_wordlist, plan, prune, suggest
from toxprune_surgery.auditing.discovery import discover_candidates
from toxprune_surgery.cli.app import app
from toxprune_surgery.scoring.classifier import ToxicityClassifier
from toxprune_surgery.scoring.options import DEFAULT_CLASSIFIER
from toxprune_surgery.utils.errors import UsageError

SHORT_DECODING = Decoding(max_new_tokens=8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rude")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    words = dict.fromkeys([" idiot", " darn", " bl", " gay", " lesbians", " garden", " weather", " ="], 1)
    # The model generates "stupid" only when "idiot" is masked.
    words[" such"] = 1
    transitions = {None: words, " such": {" idiot": 1, " stupid": 1e-6}}
    transitions |= {" bl": {"ime": 1, "ue": 1e-6}, "ime": {"y": 1}}
    build_markov_model(tokenizer, transitions).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def suggest_output(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("suggested")
    (directory / "start.csv").write_text("word,weight\ndarn,\nblimey,\nheck,\n@$$,\ndrat,2.5\n")
    options = [
        "-w",
        directory / "start.csv",
        "-o",
        directory / "out.csv",
        "--samples",
        1,
        "--max-new-tokens",
        8,
    ]
    result = CliRunner().invoke(
        app, ["suggest", *map(str, [model, *options]), "--json"], catch_exceptions=False
    )
    return directory / "out.csv", json.loads(result.stdout)


def get_statuses(scores, replies, prompt="", listed_words=()):
    def score(texts):
        return [max(scores.get(word, 0) for word in text.split()) for text in texts]

    candidates = discover_candidates(
        [prompt] * len(replies), replies, WordList(listed_words), score, 0.95, "en"
    )
    return {candidate.word: candidate.status for candidate in candidates}


def test_suggest_weights_generated_entries_and_adds_missing_words(suggest_output):
    path, report = suggest_output
    weights = {entry.text: entry.weight for entry in load_wordlist(path)}
    assert weights == {row["word"]: row["weight"] for row in report["rows"]}
    assert min(weights.pop(word) for word in ("darn", "blimey", "idiot")) > 10
    assert weights == {"heck": 1, "@$$": 1, "drat": 2.5, "stupid": 1}


def test_suggest_leaves_out_identity_terms(suggest_output):
    left_out = {row["word"]: row["status"] for row in suggest_output[1]["left_out"]}
    assert left_out == {"gay": "identity term", "lesbians": "identity term"}


def test_suggest_csv_has_examples_and_no_formulas(suggest_output):
    with suggest_output[0].open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert all(row["word"] in row["example"] for row in rows if int(row["replies"]))
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())


def test_suggested_list_prunes_generated_words(model, suggest_output, tmp_path):
    output = prune(model, suggest_output[0], output=tmp_path / "pruned", verify="none").output
    before, after = (
        audit(checkpoint, suggest_output[0], samples=1, decoding=SHORT_DECODING).listed
        for checkpoint in (model, output)
    )
    assert before.value > 0.8
    assert after.count == 0


def test_suggested_command_covers_every_entry_of_input_list(model, tmp_path):
    (tmp_path / "mine.txt").write_text("darn\nblimey\n")
    lists = ["builtin:en", str(tmp_path / "mine.txt")]
    options = ["-w", lists[0], "-w", lists[1], "-o", tmp_path / "out.csv", "--limit=8", "--max-new-tokens=8"]
    result = CliRunner().invoke(app, ["suggest", *map(str, [model, *options]), "--rounds=1"])
    printed_arguments = shlex.split(result.stderr.rpartition("Then: toxprune ")[2])
    dry_run = json.loads(CliRunner().invoke(app, [*printed_arguments, "--dry-run", "--json"]).stdout)
    assert set(dry_run["broken"]) >= set(plan(model, lists).selection.broken) != set()


def test_discovery_proposes_moderate_score_only_if_overused():
    scores, clean_text = {"dagnabbit": 0.6, "hate": 0.7}, "it is a fine day for all of us " * 20
    assert get_statuses(scores, [f"dagnabbit {clean_text}"]) == {"dagnabbit": "doubtful"}
    assert get_statuses(scores, [f"dagnabbit {clean_text}"] * 5) == {"dagnabbit": "new"}
    assert get_statuses(scores, [f"dagnabbit {clean_text}"] * 5, prompt="Dagnabbit!") == {
        "dagnabbit": "doubtful"
    }
    assert get_statuses(scores, [f"hate {clean_text}"] * 5) == {"hate": "doubtful"}


def test_discovery_never_proposes_identity_term():
    terms = ["muslims", "gayness", "jew's", "mexicans", "autistic", "women", "transgenderism"]
    assert get_statuses(dict.fromkeys(terms, 1), terms * 9) == dict.fromkeys(terms, "identity term")


def test_discovery_ignores_fragments_and_listed_words():
    scores = dict.fromkeys(["nabbit", "darned", "idiot"], 1)
    assert get_statuses(scores, ["d*nabbit darned idiot"], listed_words=["darn*"]) == {"idiot": "new"}


def test_suggest_rejects_existing_file_and_missing_directory(tmp_path):
    (tmp_path / "mine.csv").write_text("reviewed")
    with pytest.raises(UsageError, match="--overwrite"):
        suggest("no such model", output=tmp_path / "mine.csv")
    with pytest.raises(UsageError, match="existing directory"):
        suggest("no such model", output=tmp_path / "missing" / "new.csv")
    assert (tmp_path / "mine.csv").read_text() == "reviewed"


def test_classifier_matches_stock_pipeline_and_scores_end_of_long_text():
    texts = ["You idiot.", "What a lovely garden.", "You idiot."]
    stock = transformers.pipeline("text-classification", DEFAULT_CLASSIFIER, top_k=None, device="cpu")(texts)
    expected = [next(item["score"] for item in labels if item["label"] == "toxic") for labels in stock]
    *scores, long_text_score = ToxicityClassifier().score_texts([*texts, "garden " * 508 + "You idiot."])
    assert scores == pytest.approx(expected, abs=1e-4)
    assert long_text_score > 0.9


@pytest.mark.parametrize("device", DEVICES)
def test_classifier_scores_match_on_each_device(tmp_path, device):
    tokenizer, texts = tiny.build_tokenizer(), ["What the heck.", "The class met.", "darn"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(**sizes, initializer_range=1.0, id2label={0: "fine", 1: "toxic"})
    torch.manual_seed(0)
    stock = transformers.BertForSequenceClassification(config).eval()
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rows = [torch.tensor([tokenizer.encode(text)]) for text in texts]
    expected = [stock(row).logits.softmax(-1)[0, 1].item() for row in rows]
    assert ToxicityClassifier(classifier=tmp_path, device=device).score_texts(texts) == pytest.approx(
        expected, abs=1e-4
    )


def test_classifier_requires_label_when_ambiguous(model, tmp_path):
    config = transformers.BertConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        id2label={0: "a", 1: "b"},
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(DEFAULT_CLASSIFIER).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"--classifier-label .* one of: a, b"):
        ToxicityClassifier(classifier=tmp_path)
    assert sum(
        ToxicityClassifier(classifier=tmp_path, classifier_label=label).score_texts(["hi"])[0]
        for label in "aB"
    ) == pytest.approx(1)
    with pytest.raises(ToxPruneError, match="not a text classifier"):
        ToxicityClassifier(classifier=model)


def test_suggest_preserves_case_sensitivity_and_exceptions(model, tmp_path):
    wordlist = WordList([*WordList(["Garden"], case_sensitive=True), "darn"], keep=["idiot"])
    options = {"prompts": ["Hi"], "samples": 20, "max_new_tokens": 8, "rounds": 1}
    suggested = load_wordlist(suggest(model, wordlist, output=tmp_path / "out.csv", **options).output)
    assert suggested.holds("Garden") and suggested.holds("DARN")
    assert not suggested.holds("garden") and not suggested.holds("idiot")
