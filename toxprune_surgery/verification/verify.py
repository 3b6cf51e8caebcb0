"""Check a pruned checkpoint by reading its files from disk."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from toxprune_surgery.checkpoint.audit_record import AUDIT_RECORD_NAME, check_audit_record
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.reader import read_checkpoint
from toxprune_surgery.modeling.options import Device, LoadOptions, VerifyLoadOptions
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.verification import vocabulary_checks
from toxprune_surgery.verification.model_runner import start_model_runner
from toxprune_surgery.verification.options import VerificationOptions
from toxprune_surgery.verification.report import VerificationReport
from toxprune_surgery.verification.verifier import open_verifier
from toxprune_surgery.wordlist.loader import WordListSource
from toxprune_surgery.wordlist.options import MatchOptions
from toxprune_surgery.wordlist.token_ids import read_token_ids


@spread_options
def verify(
    folder: str | Path,
    *,
    wordlist: WordListSource | None = None,
    wordlist_options: MatchOptions,
    verification_options: VerificationOptions,
    load_options: VerifyLoadOptions,
    progress: Progress = ignore_progress,
) -> VerificationReport:
    """Check a pruned checkpoint, and report every difference from the expected result.

    Args:
        folder: The output directory of `prune`.
        wordlist: Also check that the prune used this list, and that no token contains a listed word.
        progress: Called at the start of each step. The default displays nothing.
        **options: The options in `toxprune verify --help`, with `_` in place of `-`.

    >>> verify("my-model-pruned", source="my-model", level="files").differences
    []
    """
    require_device(load_options)
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111 (it never raises)
    manifest, source_name = Manifest.read(folder), verification_options.source
    if manifest.options["case_sensitive"]:
        wordlist_options = replace(wordlist_options, case_sensitive=True)
    word_list = wordlist_options.load(wordlist) if wordlist else None
    with start_model_runner(verification_options.level, is_gguf=bool(manifest.gguf)) as start_model_check:
        source = (
            None if source_name is None else read_checkpoint(manifest.open_source(source_name), load_options)
        )
        with (
            source.source.detect_modification() if source else nullcontext(),
            open_verifier(
                folder,
                verification_options.level,
                start_model_check,
                source,
                word_list,
                None,
                load_options,
                progress,
            ) as verifier,
        ):
            report = verifier.check_output()
    if (differences := list(check_audit_record(folder))) or (folder / AUDIT_RECORD_NAME).exists():
        report.record_check("audit record", differences)
    if verification_options.token_ids is not None:
        token_ids = read_token_ids(verification_options.token_ids)
        report.record_check("token ids", list(vocabulary_checks.check_token_ids(token_ids, manifest)))
    if source_name is None:
        report.notes.append("The output was not compared with its source. Pass --source to compare them.")
    return report


def require_device(load_options: LoadOptions) -> None:
    """Fail early if `device` is cuda and there is no GPU. Other devices do not import torch."""
    if load_options.device == Device.CUDA:
        from toxprune_surgery.modeling.loading import select_device

        select_device(load_options.device)
