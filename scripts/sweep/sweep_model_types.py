"""Prune a tiny random model of every language-model type in transformers, and write docs/support.md.

python -m scripts.sweep.sweep_model_types                 every type; exits 1 if one is wrong or unverified
python -m scripts.sweep.sweep_model_types llama t5        only these types; does not write the page
"""

import argparse
import gc
import multiprocessing
import os
import resource
import sys
import tempfile
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
# A fork does not inherit thread pools, and tiny models do not benefit from them.
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_DEACTIVATE_ASYNC_LOAD="1")

import transformers

from scripts.sweep.models import get_classes_by_type
from scripts.sweep.page import render_page
from scripts.sweep.trial import Outcome, Verdict, format_error, get_worst_outcome, run_trial

_PAGE_PATH = Path(__file__).parents[2] / "docs" / "support.md"
_TIMEOUT_SECONDS = 120
_MAX_MEMORY_BYTES = 8 * 2**30


def run_isolated_trial(model_type: str, class_name: str) -> Outcome:
    """Run the trial in a forked process, which inherits the imported modules and isolates crashes."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = (sender, Path(temporary_directory, "trial"), model_type, class_name)
        child = multiprocessing.get_context("fork").Process(target=_send_outcome, args=arguments)
        child.start()
        sender.close()
        outcome = Outcome(Verdict.WRONG, "The trial crashed or timed out.")
        with suppress(EOFError):
            outcome = receiver.recv() if receiver.poll(_TIMEOUT_SECONDS) else outcome
        child.kill()
        child.join()
        return outcome


def _send_outcome(sender: Connection, work_directory: Path, model_type: str, class_name: str) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    try:
        sender.send(run_trial(work_directory, model_type, class_name))
    except Exception as error:
        sender.send(Outcome(Verdict.WRONG, format_error(error)))


def preload_modules() -> None:
    """Silence logging and run one trial, so that lazy imports happen once, before forking."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_trial(Path(temporary_directory, "trial"), "llama", "LlamaForCausalLM")
    gc.freeze()


def main() -> int:
    classes_by_type = get_classes_by_type()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    requested_types = parser.parse_args().types
    if unknown_types := [name for name in requested_types if name not in classes_by_type]:
        parser.error(f"transformers has no language model of the type {unknown_types[0]}")
    preload_modules()
    outcomes = {}
    for name in requested_types or classes_by_type:
        outcome = outcomes[name] = get_worst_outcome(
            [run_isolated_trial(name, class_name) for class_name in classes_by_type[name]]
        )
        print(
            name,
            outcome.verdict,
            outcome.verification_scope,
            outcome.keep_ids_reason,
            outcome.reason,
            sep="\t",
            flush=True,
        )
    if not requested_types:
        _PAGE_PATH.write_text(render_page(outcomes), "utf-8")
    return any(outcome.verdict in (Verdict.WRONG, Verdict.UNVERIFIED) for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
