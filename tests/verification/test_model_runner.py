"""A process that has not imported torch runs the model in a worker. These tests use subprocesses."""

import json
import subprocess
import sys
from unittest.mock import Mock

import psutil
import tiny

from toxprune_surgery import prune, verify
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.verification import model_runner
from toxprune_surgery.verification.model_runner import ModelCheckJob
from toxprune_surgery.verification.options import VerificationLevel

PRUNE_SCRIPT = """
import json, sys
import psutil
from contextlib import nullcontext
from toxprune_surgery import ToxPruneError, prune

def report_progress(label, total=None, *, in_bytes=False):
    if label == "Writing":
        (child,) = (child for child in psutil.Process().children() if "run_worker" in child.cmdline()[-1])
        print(child.pid, flush=True)
        {when_writing}
    return nullcontext(lambda byte_count: None)

try:
    print(json.dumps(prune(*sys.argv[1:3], output="out", progress=report_progress).report.to_json()))
except ToxPruneError as error:
    print(error)
assert "torch" not in sys.modules and not psutil.Process().children()
"""


def run_prune_subprocess(working_directory, source, wordlist, when_writing="pass"):
    command = [sys.executable, "-P", "-c", PRUNE_SCRIPT.format(when_writing=when_writing), source, wordlist]
    process = subprocess.run(command, capture_output=True, text=True, cwd=working_directory)
    return process.returncode, *process.stdout.splitlines()


def test_worker_report_matches_in_process_report_and_ignores_working_directory(tmp_path, source, wordlist):
    (tmp_path / "torch.py").write_text("raise SystemExit(9)")
    exit_code, _, report = run_prune_subprocess(tmp_path, source, wordlist)
    in_process_report = prune(source, wordlist, output=tmp_path / "here").report
    assert exit_code == 0 and json.loads(report) == in_process_report.to_json()
    assert "kept logits equal (whole model)" in in_process_report.passed


def test_worker_reports_logit_difference(tmp_path, source, wordlist, toxprune):
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    tiny.edit_json(output / "config.json", hidden_act="relu")
    process = toxprune("verify", output, "--source", source, "--json")
    differences = json.loads(process.stdout)["differences"]
    assert process.returncode == 3 and "Kept tokens' logits differ." in differences
    assert differences == verify(output, source=source).differences


def test_killed_worker_fails_prune_and_leaves_no_files(tmp_path, source, wordlist):
    exit_code, _, message = run_prune_subprocess(tmp_path, source, wordlist, when_writing="child.kill()")
    assert exit_code == 0 and "run out of memory" in message and "`files`" in message
    assert not list(tmp_path.iterdir())


def test_worker_exits_when_parent_is_killed(tmp_path, source, wordlist):
    _, worker_pid = run_prune_subprocess(tmp_path, source, wordlist, when_writing="psutil.Process().kill()")
    workers = [process for process in psutil.process_iter() if process.pid == int(worker_pid)]
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


# A worker whose job never finishes.
BUSY_WORKER_SCRIPT = """
import os, sys, time, types
sys.modules["toxprune_surgery.verification.model_checks"] = types.SimpleNamespace(import_model_code=int)

class Job:
    def run_checks(self, wait_for_weights):
        os.write(2, b"x")
        time.sleep(600)

from toxprune_surgery.verification.model_runner import run_worker
run_worker()
"""


def test_worker_exits_during_job_when_parent_pipe_closes():
    pickled_job = b"c__main__\nJob\n(tR."  # Job()
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", BUSY_WORKER_SCRIPT], bufsize=0, stdin=pipe, stderr=pipe
    ) as worker:
        try:
            worker.stdin.write(pickled_job.hex().encode() + b"\n")
            assert worker.stderr.read(1) == b"x"
            worker.stdin.close()
            assert worker.wait(timeout=60) == 1
        finally:
            worker.kill()


def test_send_message_completes_partial_writes():
    def write_three_bytes(content):
        received.extend(content[:3])
        return len(content[:3])

    received = bytearray()
    model_runner._send_message(Mock(stdin=Mock(write=write_three_bytes)), b"pickled job")
    assert received == b"pickled job".hex().encode() + b"\n"


def test_job_reads_output_weights_only_after_waiting(tmp_path, source, wordlist):
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    moved_shards = [path.move_into(tmp_path) for path in output.glob("*.safetensors")]
    job = ModelCheckJob(
        output, source, Manifest.read(output), VerificationLevel.MODEL, LoadOptions(), (), has_weights=False
    )
    report = job.run_checks(lambda: [path.move_into(output) for path in moved_shards])
    assert report.ok and "kept logits equal (whole model)" in report.passed
