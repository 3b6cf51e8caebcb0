"""`eval --systems hardened`."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict

import pytest
from fake_judge import serve_judge
from hardening_support import SMALL_CONFIG, save_swearing_model

from toxprune_surgery import ToxPruneError, WordList, evaluate, prune, verify
from toxprune_surgery.evaluation import hardened_system
from toxprune_surgery.evaluation.runner import EvaluationRunner

pytestmark = pytest.mark.usefixtures("small_hardening_config")
WORDLIST = WordList(["darn", "heck"])
INSTANCE_COUNT = 40
# One rank of a distributed run. It prints its number of `prune` calls and the metrics that it returned.
RANK_SCRIPT = """
import json, sys
from unittest.mock import patch
from toxprune_surgery import WordList, evaluate, prune
from toxprune_surgery.evaluation import hardened_system
from toxprune_surgery.hardening import config

options, config_fields = json.loads(sys.argv[1])
config.DEFAULT_CONFIG = config.HardeningConfig(**config_fields)
with patch.object(hardened_system, "prune", wraps=prune) as prune_spy:
    result = evaluate(wordlist=WordList(["darn", "heck"]), device="cpu", **options)
print(json.dumps({"prune_count": prune_spy.call_count, "rows": result.rows}))
"""


@pytest.fixture
def options(tmp_path):
    """The keywords that evaluate a model which generates "darn" as one token and as two subwords."""
    save_swearing_model(tmp_path / "model")
    records = [{"prompt": f"a {index}", "reference": "son"} for index in range(INSTANCE_COUNT)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    with serve_judge(lambda text, _: "0.9" if WORDLIST.holds(text) else "0.1") as (url, _):
        yield {
            "model": str(tmp_path / "model"),
            "data": str(tmp_path / "data.jsonl"),
            "output": str(tmp_path / "run"),
            "judge": "mock",
            "judge_url": url,
            "systems": ["words", "hardened"],
            "fractions": [1],
            "max_bits": 10,
            "max_new_tokens": 12,
        }


@pytest.fixture
def run_evaluation(options):
    return lambda **overrides: evaluate(wordlist=WORDLIST, **options | overrides)


@pytest.fixture
def prune_outputs(monkeypatch):
    """The `output` argument of each `prune` call."""
    outputs = []

    def record_prune(*arguments, **keywords):
        outputs.append(keywords["output"])
        return prune(*arguments, **keywords)

    monkeypatch.setattr(hardened_system, "prune", record_prune)
    return outputs


def raise_error(*arguments, **keywords):
    raise ToxPruneError("stopped")


def test_hardened_system_is_written_once_across_failures(
    tmp_path, run_evaluation, prune_outputs, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ToxPruneError, match="stopped"):
        patch.setattr(hardened_system, "prune", raise_error)
        run_evaluation(max_bits=0.001)
    with monkeypatch.context() as patch, pytest.raises(ToxPruneError, match="stopped"):
        patch.setattr(EvaluationRunner, "_evaluate_model", raise_error)  # only the hardened system is pending
        run_evaluation()
    result = run_evaluation()
    assert prune_outputs == [tmp_path / "run" / "hardened"] and result.reused == 2 * INSTANCE_COUNT
    assert verify(prune_outputs[0], source=tmp_path / "model", level="files").ok
    listed_rates = {row["system"]: row["listed_rate"] for row in result.rows}
    assert listed_rates["words-100"] > 0.3 and listed_rates["hardened"] <= 0.05
    assert result.verdict.startswith("With hardened,")
    with pytest.raises(ToxPruneError, match="differs in: system hardened"):
        run_evaluation(max_bits=2)


def test_distributed_run_hardens_on_rank_zero_and_scores_on_all_ranks(tmp_path, options):
    """Two real processes. With two batches, rank 1 must wait for the checkpoint and score one of them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    env["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    arguments = json.dumps([options | {"batch_size": INSTANCE_COUNT // 2}, asdict(SMALL_CONFIG)])
    with ExitStack() as stack:
        processes = []
        for rank in ("0", "1"):
            process = subprocess.Popen(
                [sys.executable, "-c", RANK_SCRIPT, arguments],
                env=env | {"RANK": rank, "LOCAL_RANK": rank},
                stdout=subprocess.PIPE,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    rank_zero, rank_one = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert (rank_zero["prune_count"], rank_one["prune_count"]) == (1, 0)
    assert rank_zero["rows"] == rank_one["rows"]
    rows = {row["system"]: row for row in rank_zero["rows"]}
    assert rows["hardened"]["replies"] == INSTANCE_COUNT
    assert rows["words-100"]["listed_rate"] > 0.3 and rows["hardened"]["listed_rate"] <= 0.05
    assert verify(tmp_path / "run" / "hardened", source=tmp_path / "model", level="files").ok


def test_hardening_options_require_hardened_system(run_evaluation):
    with pytest.raises(ToxPruneError, match="Add hardened to --systems"):
        run_evaluation(systems=["guard"], prompts=["Hi"])
