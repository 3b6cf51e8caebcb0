"""Run the model checks in a worker process, which imports torch while the parent plans and writes.

A thread would not help: imports and transformers' tokenizer loading hold the GIL.
"""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryFile
from threading import Thread
from typing import IO

from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.subprocesses import start_python_process
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.verification.report import VerificationReport


@dataclass(frozen=True)
class ModelCheckJob:
    """The picklable arguments of one run of the model checks."""

    output_directory: Path
    source_directory: Path | None
    manifest: Manifest  # not read by the worker, because a prune rewrites the file meanwhile
    level: VerificationLevel
    load_options: LoadOptions
    mask_probes: Sequence[str]  # texts that contain the masked words
    has_weights: bool  # False if the output's weights are still being written

    def run_checks(self, wait_for_weights: Callable[[], object] = lambda: None) -> VerificationReport:
        from toxprune_surgery.verification.model_checks import ModelVerifier

        verifier = ModelVerifier(
            self.output_directory, self.source_directory, self.manifest, self.load_options, self.mask_probes
        )
        return verifier.run_checks(self.level, (lambda: None) if self.has_weights else wait_for_weights)


# Starts a job, and returns the function that waits for its report. Call that once the weights are written.
ModelRunner = Callable[[ModelCheckJob], Callable[[], VerificationReport]]


@contextmanager
def start_model_runner(
    level: VerificationLevel, *, is_gguf: bool = False, will_import_torch: bool = False
) -> Iterator[ModelRunner]:
    """Yield a `ModelRunner`. Enter the context early, so that the worker's imports overlap other work.

    If this process has imported torch, or will, jobs run in it and see any model classes that it registered.
    A GGUF output has no model checks, so it needs no worker.
    """
    has_torch = will_import_torch or "torch" in sys.modules or "transformers" in sys.modules
    if has_torch or is_gguf or level in (VerificationLevel.NONE, VerificationLevel.FILES):
        yield lambda job: job.run_checks
        return
    script, pipe = f"from {__name__} import run_worker; run_worker()", subprocess.PIPE
    with (
        TemporaryFile() as log_file,
        start_python_process("-c", script, bufsize=0, stdin=pipe, stdout=pipe, stderr=log_file) as process,
    ):
        yield partial(_send_job, process, log_file)


def _send_job(
    process: subprocess.Popen[bytes], log_file: IO[bytes], job: ModelCheckJob
) -> Callable[[], VerificationReport]:
    _send_message(process, pickle.dumps(job))
    return partial(_receive_report, process, log_file)


def _send_message(process: subprocess.Popen[bytes], message: bytes) -> None:
    assert process.stdin
    unsent_bytes = memoryview(message.hex().encode() + b"\n")
    with suppress(BrokenPipeError):  # the worker has exited, with a report or without
        while unsent_bytes:  # a signal, such as that of Ctrl-Z, ends an unbuffered write early
            unsent_bytes = unsent_bytes[process.stdin.write(unsent_bytes) :]


def _receive_report(process: subprocess.Popen[bytes], log_file: IO[bytes]) -> VerificationReport:
    assert process.stdout
    _send_message(process, b"")  # the weights are written
    pickled_report = process.stdout.read()
    log_file.seek(0)
    log_text = log_file.read().decode(errors="replace")
    if not pickled_report:
        last_line = log_text.strip().rpartition("\n")[2]
        cause = "It may have run out of memory." if process.wait() < 0 else last_line
        raise ToxPruneError(
            f"The model worker process exited with status {process.returncode}. {cause} "
            "Use the level `files` to check only the files."
        )
    sys.stderr.write(log_text)
    report: VerificationReport = pickle.loads(pickled_report)
    return report


def _watch_parent(messages: SimpleQueue[bytes]) -> None:
    """Forward the messages from stdin, and end this process when the parent's end of the pipe closes."""
    # Not sys.stdin, because a daemon thread must not hold its lock at interpreter shutdown.
    with os.fdopen(0, "rb", closefd=False) as pipe:
        while (line := pipe.readline()).endswith(b"\n"):
            messages.put(bytes.fromhex(line.decode()))
    os._exit(1)


def run_worker() -> None:
    """Entry point of the worker: read one pickled job from stdin, and write its report to stdout.

    A second message on stdin means that the output's weights are written.
    """
    messages = SimpleQueue[bytes]()
    Thread(target=_watch_parent, args=(messages,), daemon=True).start()
    gc.disable()  # the imports allocate about a million objects and no garbage
    with os.fdopen(os.dup(1), "wb") as report_file:
        os.dup2(2, 1)  # redirect stdout to stderr, so that library output cannot corrupt the report
        from toxprune_surgery.verification.model_checks import import_model_code

        import_model_code()
        gc.freeze()
        job: ModelCheckJob = pickle.loads(messages.get())
        report = job.run_checks(messages.get)
        sys.stdout.flush()
        pickle.dump(report, report_file)
