"""Prune one tiny model with moved ids and with kept ids, and classify the result."""

import shutil
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from unittest import mock

from scripts.sweep import models
from scripts.sweep.comparator import CheckpointComparator
from scripts.sweep.configs import MODEL_SIZES
from scripts.sweep.vocabulary import LISTED_WORDS
from toxprune_surgery import prune, verify
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.options import to_flag_name
from toxprune_surgery.verification import model_checks
from toxprune_surgery.wordlist.matcher import WordList


class Verdict(StrEnum):
    """The classification of a trial, ordered from worst to best. NOT_BUILT means untested."""

    WRONG = "wrong"
    UNVERIFIED = "unverified"  # the output is correct, but verification failed or compared no logits
    REFUSED = "refused"
    KEEP_IDS = "keep-ids"  # exact, and ids are kept by default
    EXACT = "exact"
    NOT_BUILT = "not built"


@dataclass
class Outcome:
    """The result of a trial for one model class."""

    verdict: Verdict
    reason: str = ""
    low_pad_id: bool = False  # whether the trial used a pad id below the removed ids
    verification_scope: str = ""  # the part of the model that verification runs for a large checkpoint
    keep_ids_reason: str = ""


def get_worst_outcome(outcomes: list[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: list(Verdict).index(outcome.verdict))


def run_trial(work_directory: Path, model_type: str, class_name: str, *, low_pad_id: bool = False) -> Outcome:
    source = work_directory / "source"
    errors = []
    for size in MODEL_SIZES:
        shutil.rmtree(work_directory, ignore_errors=True)
        try:
            models.save_tiny_model(source, model_type, class_name, size, low_pad_id=low_pad_id)
            comparator = CheckpointComparator(source, class_name)
            break
        except Exception as error:
            errors.append(error)
    else:
        return Outcome(Verdict.NOT_BUILT, format_error(errors[0]))

    try:
        keep_ids_reason = prune(source, WordList(LISTED_WORDS), policy="words", dry_run=True).keep_ids_reason
    except ToxPruneError as error:
        return _create_refusal_outcome(error, source)
    if keep_ids_reason and "pad id" in keep_ids_reason and not low_pad_id:
        return run_trial(work_directory, model_type, class_name, low_pad_id=True)

    default_outcome = _run_id_mode(source, comparator, expect_kept_ids=bool(keep_ids_reason))
    if default_outcome.verdict != Verdict.EXACT:
        return default_outcome
    flag = "move_ids" if keep_ids_reason else "keep_ids"
    flag_outcome = _run_id_mode(source, comparator, expect_kept_ids=not keep_ids_reason, **{flag: True})
    if flag_outcome.verdict in (Verdict.WRONG, Verdict.UNVERIFIED):
        return Outcome(flag_outcome.verdict, f"With {to_flag_name(flag)}: {flag_outcome.reason}")

    with mock.patch.object(model_checks, "MAX_UNTRUNCATED_MODEL_BYTES", 0):
        report = verify(work_directory / f"keep-{bool(keep_ids_reason)}", source=source, device="cpu")
    if not report.ok or report.level != "model":
        return Outcome(Verdict.UNVERIFIED, f"With truncated layers: {report.differences + report.notes}")
    check = next(check for check in report.passed if check.startswith("kept logits equal"))
    scope = check.removeprefix("kept logits equal ").strip("()")
    return Outcome(
        Verdict.KEEP_IDS if keep_ids_reason else Verdict.EXACT,
        flag_outcome.reason,
        low_pad_id,
        scope,
        keep_ids_reason or "",
    )


def _run_id_mode(
    source: Path, comparator: CheckpointComparator, *, expect_kept_ids: bool, **flags: bool
) -> Outcome:
    """Prune with `flags` and compare. `expect_kept_ids` is whether that prune should keep the ids."""
    output = source.with_name(f"keep-{expect_kept_ids}")
    options = {"output": output, "policy": "words", "device": "cpu", **flags}
    # First without verification: the prune itself must either be correct or raise.
    try:
        prune(source, WordList(LISTED_WORDS), verify="none", **options)
    except ToxPruneError as error:
        return _create_refusal_outcome(error, source)
    try:
        mismatches = list(comparator.find_mismatches(output, keep_ids=expect_kept_ids))
    except Exception as error:
        mismatches = [format_error(error)]
    if mismatches:
        return Outcome(Verdict.WRONG, "; ".join(mismatches))
    level = "full" if expect_kept_ids else "model"
    try:
        report = prune(source, WordList(LISTED_WORDS), overwrite=True, verify=level, **options).report
    except ToxPruneError as error:
        return Outcome(Verdict.UNVERIFIED, str(error))
    return Outcome(Verdict.EXACT) if report.level == level else Outcome(Verdict.UNVERIFIED, str(report.notes))


def _create_refusal_outcome(error: ToxPruneError, source: Path) -> Outcome:
    return Outcome(Verdict.REFUSED, str(error).replace(str(source), "The model"))


def format_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
