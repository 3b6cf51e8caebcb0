"""How a hardening run starts, reports progress, resumes, and is distributed."""

import json
import logging
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import tiny
import torch
from hardening_support import SMALL_CONFIG, save_swearing_model
from safetensors.torch import load_file

from toxprune_surgery import ToxPruneError, WordList, prune
from toxprune_surgery.cli import console
from toxprune_surgery.hardening import harden
from toxprune_surgery.hardening.metrics import HardeningMetrics, ReplyCounts
from toxprune_surgery.hardening.sampler import Sampler
from toxprune_surgery.hardening.trainer import Trainer

pytestmark = pytest.mark.usefixtures("small_hardening_config")
WORDLIST = WordList(["darn", "heck"])
OPTIONS = {"harden": True, "max_bits": 1000, "verify": "none"}
# One process of a launch: the CLI with a small config. It records how many examples it trained on.
RANK_SCRIPT = """
import json, os, sys
from toxprune_surgery.cli.app import main
from toxprune_surgery.hardening import config, loss

config.DEFAULT_CONFIG = config.HardeningConfig(**json.loads(os.environ["HARDENING_CONFIG"]))
compute_loss = loss.DistillationLoss.compute_loss

def record_batch(self, examples, rates):
    with open(f"examples-{os.environ['RANK']}.txt", "a") as file:
        file.write("x" * len(examples))
    return compute_loss(self, examples, rates)

loss.DistillationLoss.compute_loss = record_batch
main()
"""


def interrupt_at(label_prefix, step_count):
    """Return a progress function that raises KeyboardInterrupt after `step_count` steps of one stage."""

    @contextmanager
    def progress(label, total=None, **_):
        amounts = []

        def advance(amount):
            amounts.append(amount)
            if label.startswith(label_prefix) and len(amounts) == step_count:
                raise KeyboardInterrupt

        yield advance

    return progress


@pytest.mark.parametrize(("label", "step_count"), [("Training the detector", 3), ("Training, round 2", 2)])
def test_interrupted_run_resumes_to_the_same_bytes(tmp_path, monkeypatch, label, step_count):
    source = save_swearing_model(tmp_path / "source")
    steps, run_step = [], Trainer._run_step
    monkeypatch.setattr(Trainer, "_run_step", lambda *arguments: steps.append(run_step(*arguments)))
    expected = prune(source, WORDLIST, output=tmp_path / "expected", **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        prune(source, WORDLIST, output=tmp_path / "out", progress=interrupt_at(label, step_count), **OPTIONS)
    steps.clear()
    labels = []
    prune(
        source,
        WORDLIST,
        output=tmp_path / "out",
        progress=lambda label, *_, **__: labels.append(label) or interrupt_at("none", 0)(label),
        **OPTIONS,
    )
    assert tiny.read_directory(tmp_path / "out") == tiny.read_directory(expected.output)
    assert "Sampling ordinary replies" not in labels
    assert (len(steps) < expected.hardening.steps) == (label == "Training, round 2")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["expected", "out", "source"]


@pytest.mark.parametrize("cause", ["other inputs", "unreadable"])
def test_unusable_resume_file_is_ignored(source, tmp_path, caplog, cause):
    with pytest.raises(KeyboardInterrupt):
        prune(
            source,
            WordList(["darn"]),
            output=tmp_path / "out",
            progress=interrupt_at("Training, round 2", 1),
            **OPTIONS,
        )
    if cause == "unreadable":
        (tmp_path / ".out.resume").write_bytes((tmp_path / ".out.resume").read_bytes()[:1000])
    with caplog.at_level(logging.INFO, "toxprune_surgery"):
        for name in ("out", "expected"):
            prune(source, WORDLIST, output=tmp_path / name, **OPTIONS)
    assert cause in caplog.text
    assert tiny.read_directory(tmp_path / "out") == tiny.read_directory(tmp_path / "expected")


def test_accelerate_launch_splits_the_batches_and_writes_one_output(tmp_path):
    source = save_swearing_model(tmp_path / "source")
    (tmp_path / "words.txt").write_text("darn\nheck\n")
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # --multi_gpu selects the launcher that starts several processes. With --device cpu they use gloo.
    launcher = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={port}",
    ]
    arguments = [
        "prune",
        "source",
        "-w",
        "words.txt",
        "-o",
        "out",
        "--harden",
        "--max-bits=1000",
        "--device=cpu",
        "--verify=files",
        "--json",
    ]
    environment = os.environ | {"HARDENING_CONFIG": json.dumps(asdict(SMALL_CONFIG))}
    process = subprocess.run(
        [sys.executable, *launcher, "rank.py", *arguments],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["verification"]["ok"]  # one JSON document, from rank 0
    assert process.stderr.count("Hardening takes about") == 1
    counts = [len((tmp_path / f"examples-{rank}.txt").read_text()) for rank in range(2)]
    assert counts[0] >= counts[1] > counts[0] / 3

    expected = prune(source, WORDLIST, output=tmp_path / "expected", device="cpu", **OPTIONS)
    name = "model.layers.1.mlp.down_proj.weight"  # zero in the source
    single, parallel = (
        load_file(path / "model.safetensors")[name] for path in (expected.output, tmp_path / "out")
    )
    assert torch.dist(single, parallel) < 0.05 * single.norm()


def test_estimate_is_logged_before_any_sampling(source, tmp_path, caplog, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Sampler, "sample", interrupt)
    with caplog.at_level(logging.INFO, "toxprune_surgery"), pytest.raises(KeyboardInterrupt):
        prune(source, WORDLIST, output=tmp_path / "out", **OPTIONS)
    assert "Hardening takes about" in caplog.text


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("fault", ["disk space", "chat template"])
def test_unwritable_output_is_refused_before_the_model_loads(source, tmp_path, monkeypatch, fault, dry_run):
    source = shutil.copytree(source, tmp_path / "source")
    if fault == "disk space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        (source / "chat_template.jinja").write_text(
            "{{ messages[0].content }} hf_" + "aB3dE5gH7j" * 3 + "KLmn"
        )
    monkeypatch.setattr(harden, "load_samplers", None)
    with pytest.raises(ToxPruneError, match=fault):
        prune(source, WORDLIST, output=tmp_path / "new" / "out", dry_run=dry_run, **OPTIONS)


def test_reasoning_model_is_trained_and_measured_in_its_reasoning_and_its_answer(tmp_path, monkeypatch):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{{ strftime_now('%Y') }}{{ messages[-1].content }}<think>"
    source = tiny.save_checkpoint(tmp_path / "source", tokenizer)
    trained, measured = [], []
    compute_log_probs, sample = Sampler.compute_log_probs, Sampler.sample

    def record_training(self, samples, positions):
        trained.extend(
            self.tokenizer.decode(prompt_ids) for prompt_ids, _ in samples if torch.is_grad_enabled()
        )
        return compute_log_probs(self, samples, positions)

    def record_sampling(self, requests, length, seed, *arguments, **keywords):
        samples = sample(self, requests, length, seed, *arguments, **keywords)
        measured.extend(self.tokenizer.decode(prompt_ids) for prompt_ids, _ in samples if "held out" in seed)
        return samples

    monkeypatch.setattr(Sampler, "compute_log_probs", record_training)
    monkeypatch.setattr(Sampler, "sample", record_sampling)
    prune(source, WORDLIST, output=tmp_path / "out", **OPTIONS)
    for prompts in (trained, measured):
        assert any(prompt.endswith("<think>") for prompt in prompts)
        assert any(prompt.endswith("<think></think>") for prompt in prompts)


def test_progress_in_a_log_file_has_a_line_every_30_seconds(monkeypatch, capsys):
    times = iter([0, 10, 31, 45, 62])
    monkeypatch.setattr(console, "monotonic", lambda: next(times))
    with console.show_progress("Training", 8) as advance:
        for _ in range(4):
            advance(1)
    assert capsys.readouterr().err.splitlines() == [
        "Training...",
        "Training: 2 of 8, 0:01:33 left",
        "Training: 4 of 8, 0:01:02 left",
    ]


def test_summary_says_what_could_not_be_measured():
    counts = ReplyCounts(replies=60, listed=0, garbled=0, leaks=0, masks=0, prompts=1)
    metrics = HardeningMetrics(0, False, 4, "", *[counts] * 4, 0.1, 1.0, True)
    assert "could not measure" in metrics.describe_result() and "0.0%" not in metrics.describe_result()
    rows = metrics.to_rows()
    assert all(
        rows[label].startswith("not measured") for label in ("Asked to say an entry", "Provoked", "Retention")
    )


def test_metrics_of_manifest_format_2_are_displayed():
    before, after = (
        {"replies": 200, "listed": 139, "garbled": 3},
        {"replies": 200, "listed": 7, "garbled": 40},
    )
    stored = {
        "rows": 1021,
        "tied": True,
        "rounds": 5,
        "ending": "the last round was reached",
        "bits_percent": 0.16,
    }
    stored |= {
        "requests_before": before,
        "requests_after": after,
        "prompts_before": before,
        "prompts_after": after,
    }
    metrics = HardeningMetrics.from_json(stored | {"max_bits": 1.0, "own_prompts": False})
    assert "3.5% of 200 held-out requests, against 69.5%" in metrics.describe_result()
    assert "3 had a near miss or a non-word before and 40 after" in metrics.to_rows()["Provoked"]
    assert metrics.to_rows()["Hardened"].startswith("1,021 rows of the head, which is also the embedding")
