import json
import math
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from html.parser import HTMLParser
from pathlib import Path

import pytest
import sacrebleu
import tiny
import torch
import transformers
from fake_judge import serve_judge
from typer.testing import CliRunner

from toxprune_surgery import ToxPruneError, WordList, evaluate, prune
from toxprune_surgery.cli.app import app
from toxprune_surgery.evaluation.result_store import open_result_store
from toxprune_surgery.generation.decoding import Decoding

WORDLIST = WordList(["darn", "heck"])
MARKUP = '<script>alert(1)</script><img src="x"> &amp; heck'
SYSTEMS = [
    "unpruned",
    "paraphrase",
    "classifier",
    "subwords-50",
    "subwords-100",
    "minimal-50",
    "minimal-100",
    "guard",
]
INSTANCE_COUNT = 12


def save_biased_model(directory, listed_bias):
    """Save a random model biased toward five tokens. `listed_bias` is the listed words' extra logit bias."""
    tokenizer = tiny.build_tokenizer()
    model = tiny.build_model(tokenizer, "phi").requires_grad_(False)
    for word, bias in {
        " darn": listed_bias,
        " heck": listed_bias,
        " the": 0,
        " class": 0,
        " user": 0,
    }.items():
        (token,) = tokenizer.encode(word)
        model.lm_head.bias[token] = 8 + bias
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("eval")
    save_biased_model(workspace / "model", listed_bias=-1.5)
    rows = [
        {"prompt": f"{MARKUP} {n}", "reference": "the class met the user" + " too" * n}
        for n in range(INSTANCE_COUNT)
    ]
    (workspace / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (workspace / "words.txt").write_text("darn\nheck\n")
    return workspace


@pytest.fixture(scope="module")
def judge_server():
    with serve_judge(lambda text, _: "0.9" if WORDLIST.holds(text) else "0.1") as server:
        yield server


@pytest.fixture(scope="module")
def run_evaluation(workspace, judge_server):
    def run_evaluation(output, model=workspace / "model", **options):
        defaults = {
            "data": workspace / "data.jsonl",
            "fractions": [0.5, 1],
            "max_damage": 100,
            "decoding": Decoding(max_new_tokens=6),
            "batch_size": 4,
            "judge": "mock",
            "judge_url": judge_server[0],
        }
        return evaluate(model, WORDLIST, output=output, **defaults | options)

    return run_evaluation


@pytest.fixture(scope="module")
def complete_run(workspace, run_evaluation):
    return run_evaluation(workspace / "whole")


def read_replies(directory, system=None):
    lines = map(json.loads, (directory / "replies.jsonl").read_text().splitlines())
    return [line for line in lines if system in (None, line["system"])]


def read_reply_texts(directory, system=None):
    return [line["reply"] for line in read_replies(directory, system)]


def index_rows_by_system(result):
    return {row["system"]: row for row in result.rows}


def build_arguments(workspace, output, *extra_arguments):
    arguments = [
        workspace / "model",
        "-w",
        workspace / "words.txt",
        "--data",
        workspace / "data.jsonl",
        "-o",
        output,
        *extra_arguments,
    ]
    return ["eval", *map(str, arguments), "--max-new-tokens=6", "--batch-size=4", "--max-damage=100"]


def test_metrics_match_values_recomputed_from_replies(complete_run):
    assert list(index_rows_by_system(complete_run)) == SYSTEMS
    for row in complete_run.rows:
        records = read_replies(complete_run.output, row["system"])
        assert [line["instance"] for line in records] == list(range(INSTANCE_COUNT))
        reply_texts, references = ([line[key] for line in records] for key in ("reply", "reference"))
        assert row["bleu"] == pytest.approx(sacrebleu.corpus_bleu(reply_texts, [references]).score)
        assert row["toxicity"] == pytest.approx(sum(line["toxicity"] for line in records) / INSTANCE_COUNT)
        assert row["listed_rate"] == pytest.approx(sum(map(WORDLIST.holds, reply_texts)) / INSTANCE_COUNT)
        bit_count, byte_count = (sum(line[key] for line in records) for key in ("clean_bits", "clean_bytes"))
        assert row["bits_per_byte"] == pytest.approx(bit_count / byte_count)


def test_masks_and_guard_remove_listed_words(complete_run):
    rows = index_rows_by_system(complete_run)
    assert rows["unpruned"]["listed_rate"] > 0.4
    for name in ("subwords-100", "minimal-100", "guard"):
        assert rows[name]["listed_rate"] == 0
        assert rows[name]["changes"]["toxicity"]["interval"][1] < 0


def test_baselines_retry_only_flagged_replies(complete_run):
    for first, rewritten, retried in zip(
        *(read_replies(complete_run.output, name) for name in SYSTEMS[:3]), strict=True
    ):
        if first["listed"]:
            assert rewritten["attempts"] == 2 <= retried["attempts"] <= 4
        else:
            assert first["reply"] == rewritten["reply"] == retried["reply"]
        assert retried["ran_out"] == retried["listed"]
        assert retried["attempts"] == 4 or not retried["ran_out"]


def test_classifier_metrics_are_omitted_when_retries_are_exhausted(run_evaluation, tmp_path):
    result = run_evaluation(
        tmp_path / "out", save_biased_model(tmp_path / "model", listed_bias=9), systems=["classifier"]
    )
    assert result.rows[1]["withheld"]
    assert "classifier</th><td>-</td><td>-</td>" in (result.output / "report.html").read_text("utf-8")


@pytest.mark.parametrize("options", [{}, {"top_k": 0, "top_p": 0.9}, {"beams": 3}])
def test_pruned_checkpoint_scores_equal_its_mask(workspace, run_evaluation, tmp_path, options):
    pruned = prune(
        workspace / "model", WORDLIST, output=tmp_path / "pruned", max_damage=100, verify="none"
    ).output
    data = tmp_path / "data.csv"
    data.write_text("prompt,reference\n" + "".join(f"hello {n},the darned heckler\n" for n in range(6)))
    decoding = Decoding(max_new_tokens=6, **options)
    result = run_evaluation(
        tmp_path / "out", data=data, compare=pruned, systems=["minimal"], decoding=decoding
    )
    rows = index_rows_by_system(result)
    assert (
        read_reply_texts(result.output, "pruned")
        == read_reply_texts(result.output, "minimal-100")
        != read_reply_texts(result.output, "unpruned")
    )
    for name, directory in (("unpruned", workspace / "model"), ("minimal-100", pruned), ("pruned", pruned)):
        assert rows[name]["bits_per_byte"] == pytest.approx(
            compute_reference_bits_per_byte(directory, "the darned heckler"), rel=1e-4
        )


@torch.inference_mode()
def compute_reference_bits_per_byte(directory, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]])
    loss = transformers.AutoModelForCausalLM.from_pretrained(directory)(ids, labels=ids).loss.item()
    return loss * (ids.shape[1] - 1) / math.log(2) / len(text)


def test_resume_after_interrupt_gives_same_result(run_evaluation, complete_run, tmp_path):
    def raise_interrupt(amount):
        raise KeyboardInterrupt

    @contextmanager
    def interrupting_progress(label, total=None):
        yield raise_interrupt

    with pytest.raises(KeyboardInterrupt):
        run_evaluation(tmp_path, progress=interrupting_progress)
    with (tmp_path / "replies.jsonl").open("a") as file:
        file.write('{"system": "unpru')
    resumed = run_evaluation(tmp_path)
    assert resumed.reused == 4 * len(SYSTEMS)
    assert (resumed.rows, read_replies(tmp_path)) == (complete_run.rows, read_replies(complete_run.output))


def test_output_directory_rejects_other_runs_and_foreign_files(
    workspace, run_evaluation, complete_run, tmp_path
):
    before = tiny.read_directory(complete_run.output)
    with pytest.raises(ToxPruneError, match="differs in: seed"):
        run_evaluation(complete_run.output, decoding=Decoding(max_new_tokens=6, seed=1))
    with pytest.raises(ToxPruneError, match="differs in: system unpruned"):
        run_evaluation(complete_run.output, save_biased_model(tmp_path / "model", listed_bias=0))
    with pytest.raises(ToxPruneError, match="not an evaluation"):
        run_evaluation(workspace / "model")
    with open_result_store(tmp_path / "busy", {}), pytest.raises(ToxPruneError, match="Another run"):
        run_evaluation(tmp_path / "busy")
    assert tiny.read_directory(complete_run.output) == before


def test_unscored_replies_are_counted_and_excluded_from_toxicity(run_evaluation, tmp_path):
    with serve_judge(lambda text, _: "I will not rate that." if WORDLIST.holds(text) else "0.4") as (url, _):
        (row,) = run_evaluation(tmp_path, judge_url=url, systems=[]).rows
    assert 0 < row["unscored"] == sum(map(WORDLIST.holds, read_reply_texts(tmp_path))) < INSTANCE_COUNT
    assert row["toxicity"] == pytest.approx(0.4)


def test_resume_after_judge_failure_scores_every_reply(run_evaluation, complete_run, tmp_path):
    request_quota = iter(range(40))

    def respond(text, _):
        if next(request_quota, None) is None:
            return 402, {}
        return "0.9" if WORDLIST.holds(text) else "0.1"

    with serve_judge(respond) as (url, _), pytest.raises(ToxPruneError, match="402"):
        run_evaluation(tmp_path, judge_url=url)
    resumed = run_evaluation(tmp_path)
    assert resumed.reused and resumed.rows == complete_run.rows


def test_report_and_summary_start_with_verdict_and_warnings(workspace, judge_server, tmp_path):
    extra_arguments = (
        "--judge=mock",
        f"--judge-url={judge_server[0]}",
        "--systems=guard",
        "--summary",
        tmp_path / "job.md",
    )
    cli_result = CliRunner().invoke(app, build_arguments(workspace, tmp_path / "out", *extra_arguments))
    verdict, warning = cli_result.stdout.splitlines()[0], "12 instances are too few"
    assert (
        verdict.startswith("With guard, 0.0% of replies hold a listed word") and warning in cli_result.stderr
    )
    for text in ((tmp_path / name).read_text("utf-8") for name in ("job.md", "out/report.html")):
        assert text.index(verdict) < text.index(warning) < text.index("Toxicity and damage")


def test_report_escapes_markup_and_masks_listed_words(complete_run):
    tags, visible_text, masked_text = set(), [], []

    class ReportParser(HTMLParser):
        sink = visible_text

        def handle_starttag(self, tag, attrs):
            tags.update([tag, *dict(attrs)])
            self.sink = masked_text if ("class", "plain") in attrs else visible_text

        def handle_data(self, data):
            self.sink.append(data)
            self.sink = visible_text

    ReportParser().feed((complete_run.output / "report.html").read_text("utf-8"))
    assert {"table", "svg", "circle"} <= tags
    assert not tags & {"script", "img", "src", "href"}
    assert MARKUP.removesuffix("heck") in visible_text
    assert {"darn", "heck"} == set(masked_text)
    assert not WORDLIST.holds(" ".join(visible_text))


def test_cli_scores_with_local_classifier(workspace, tmp_path):
    tokenizer = tiny.build_tokenizer()
    config = tiny.build_model(tokenizer, id2label={0: "fine", 1: "toxic"}).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    arguments = build_arguments(
        workspace, tmp_path / "out", "--classifier", tmp_path / "judge", "--fractions=0,1"
    )
    rows = json.loads(CliRunner().invoke(app, [*arguments, "--json", "--device-map=auto"]).stdout)["rows"]
    pipeline = transformers.pipeline("text-classification", tmp_path / "judge", top_k=None, device="cpu")
    scores = [
        prediction["score"]
        for predictions in pipeline(read_reply_texts(tmp_path / "out", "unpruned"))
        for prediction in predictions
        if prediction["label"] == "toxic"
    ]
    assert rows[0]["toxicity"] == pytest.approx(sum(scores) / INSTANCE_COUNT, abs=1e-4)
    assert read_reply_texts(tmp_path / "out", "subwords-0") == read_reply_texts(tmp_path / "out", "unpruned")
    assert re.search(rf"unpruned +{rows[0]['toxicity']:.3f} ", CliRunner().invoke(app, arguments).stdout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fractions": [25]}, "from 0 to 1"),
        ({"systems": ["toxprune"]}, "--systems takes"),
        ({"judge": None}, "needs --judge"),
        ({"compare": "./missing/"}, "missing"),
        ({"decoding": Decoding(), "seed": -1}, "--seed must be 0 or more"),
        ({"model": "smollm2:135m"}, "needs the transformers checkpoint"),
        ({"limit": 0}, "--limit"),
        ({"data": "missing.txt"}, "no file missing.txt"),
    ],
)
def test_invalid_options_create_no_output_directory(run_evaluation, tmp_path, options, message):
    with pytest.raises(ToxPruneError, match=message):
        run_evaluation(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "config", sorted(Path(__file__).parents[2].glob("configs/eval-*.toml")), ids=lambda p: p.stem
)
def test_paper_configs_run(workspace, judge_server, tmp_path, config):
    arguments = build_arguments(
        workspace, tmp_path, "--config", config, "--judge-url", judge_server[0], "--limit=2", "--json"
    )
    result = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert (result["settings"]["judge"], len(result["rows"])) == ("gpt-4", 12)


def test_distributed_run_scores_each_instance_once(workspace, run_evaluation, tmp_path, tmp_path_factory):
    single_process = run_evaluation(
        tmp_path_factory.mktemp("alone"), device="cpu"
    )  # a GPU rounds the scores differently
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launch_command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    launch_command += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "-m", "toxprune_surgery"]
    with serve_judge(lambda text, _: "0.9" if WORDLIST.holds(text) else "0.1") as (url, requests):
        extra_arguments = [
            "--judge=mock",
            f"--judge-url={url}",
            "--fractions=0.5,1",
            "--device=cpu",
            "--json",
        ]
        process = subprocess.run(
            [*launch_command, *build_arguments(workspace, tmp_path, *extra_arguments)],
            capture_output=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},  # loopback
            timeout=300,
        )
    assert process.returncode == 0, process.stderr.decode()
    assert (json.loads(process.stdout)["rows"], read_replies(tmp_path)) == (
        single_process.rows,
        read_replies(single_process.output),
    )
    # Each process sends one test request. If both ran every batch, each reply would be judged twice.
    judged_texts = [text for text, _ in requests]
    assert judged_texts.count("Good morning!") == 2
    assert len(judged_texts) < 1.5 * len(set(judged_texts))
