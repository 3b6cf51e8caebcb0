"""The prune pipeline: plan, write to a staging directory, verify, then rename to the output path."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from toxprune_surgery.checkpoint.fixed_ids import find_keep_ids_reason
from toxprune_surgery.checkpoint.manifest import FileRecord
from toxprune_surgery.checkpoint.redactions import require_publishable
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.generation.options import PromptsOnly
from toxprune_surgery.hardening.job import HardeningJob
from toxprune_surgery.hardening.metrics import HardeningMetrics
from toxprune_surgery.hardening.options import Hardening
from toxprune_surgery.masking.options import DEFAULT_REPLACEMENT, MaskingOptions
from toxprune_surgery.modeling.distributed import is_main_process
from toxprune_surgery.modeling.options import Dtype, LoadOptions
from toxprune_surgery.planning.options import Policy, SelectionOptions
from toxprune_surgery.planning.plan import Plan, create_plan, read_corpus, read_lists
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.verification.model_runner import start_model_runner
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.verification.report import VerificationReport
from toxprune_surgery.verification.verifier import MetadataResult, Verifier, open_verifier
from toxprune_surgery.verification.verify import require_device
from toxprune_surgery.wordlist.loader import WordListSource
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.options import WordListOptions
from toxprune_surgery.writer.checkpoint_writer import CheckpointWriter
from toxprune_surgery.writer.gguf_input_mask import GgufInputMasks
from toxprune_surgery.writer.gguf_writer import GgufWriter
from toxprune_surgery.writer.id_validation import validate_id_map
from toxprune_surgery.writer.input_mask import InputMasks
from toxprune_surgery.writer.manifest_writer import write_manifest
from toxprune_surgery.writer.options import OutputOptions
from toxprune_surgery.writer.staging import stage_output, validate_output_directory


@dataclass(frozen=True)
class PruneResult:
    """The plan, output path and verification report of a prune or a dry run."""

    output: Path
    plan: Plan
    vocab_size: int
    written: bool = False  # False for a dry run
    report: VerificationReport | None = None
    left_out: Sequence[str] = ()  # source files that were not copied to the output
    redacted_keys: Sequence[str] = ()  # settings and files from which private details were removed
    keep_ids_reason: str | None = None  # set if ids were preserved without --keep-ids
    hardening: HardeningMetrics | None = None
    input_replacements: Sequence[str] = ()  # one for each input mask of the output

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.output),
            "dry_run": not self.written,
            "vocab_size": self.vocab_size,
            "keep_ids": self.plan.selection_options.keep_ids,
            "keep_ids_reason": self.keep_ids_reason,
            **self.plan.to_json(),
            "hardening": self.hardening and self.hardening.to_json(),
            "input_replacements": list(self.input_replacements),
            "left_out": list(self.left_out) if self.written else None,
            "redacted_keys": list(self.redacted_keys) if self.written else None,
            "verification": self.report and self.report.to_json(),
        }


@spread_options
def prune(
    model: str | Path,
    wordlist: WordListSource = (),
    *,
    wordlist_options: WordListOptions,
    selection_options: SelectionOptions,
    masking_options: MaskingOptions,
    hardening_options: Hardening,
    prompt_options: PromptsOnly,
    output_options: OutputOptions,
    load_options: LoadOptions,
    progress: Progress = ignore_progress,
) -> PruneResult:
    """Write a copy of `model` without the tokens of `wordlist`. On any error, `output` is left unchanged.

    Args:
        model: A checkpoint directory, a Hub id, or a GGUF model: a file, a Modelfile or OWNER/REPO:Q4_K_M.
        wordlist: Any source that `load_wordlist` accepts. Optional with `token_ids`.
        progress: Called at the start of each step. The default displays nothing.
        **options: The options in `toxprune prune --help`, with `_` in place of `-`.

    >>> prune("my-model", "words.txt", output="clean", policy="words").report.ok
    True
    """
    if selection_options.keep_ids and output_options.pad_to > 1:
        raise UsageError("--keep-ids keeps every shape, so --pad-to cannot apply. Drop one of them.")
    if selection_options.keep_ids and output_options.move_ids:
        raise UsageError("--keep-ids and --move-ids contradict each other. Drop one of them.")
    if hardening_options.harden:
        selection_options = replace(selection_options, policy=selection_options.policy or Policy.WORDS)
    elif prompt_options.prompts is not None or load_options.device_map or load_options.dtype != Dtype.AUTO:
        raise UsageError("--prompts, --dtype and --device-map are for --harden. Add it, or drop them.")
    require_device(load_options)
    word_list, token_ids = read_lists(wordlist, wordlist_options, selection_options)
    if not len(word_list) and token_ids and hardening_options.harden:
        raise UsageError("--harden needs a word list. Add --wordlist beside --token-ids.")
    replacement = _get_replacement(masking_options, hardening_options.harden, word_list)
    source = ModelSource.open(model, load_options.revision)
    output = Path(os.path.expanduser(output_options.output or f"{source.name}-pruned"))  # noqa: PTH111 (never raises)
    if not output_options.dry_run:
        validate_output_directory(output, source.root_path, output_options.overwrite)

    def make_plan(options: SelectionOptions) -> Plan:
        plan = create_plan(
            source, word_list, corpus, wordlist_options.language, options, load_options, progress, token_ids
        )
        if not (hardening_options.harden or masking_options.mask_input):
            _require_removals(plan)
        return plan

    corpus = read_corpus(selection_options)
    hardening_job = (
        HardeningJob.from_options(
            word_list,
            corpus,
            masking_options.replacement,
            hardening_options,
            prompt_options,
            selection_options,
        )
        if hardening_options.harden
        else None
    )
    # Under `accelerate launch` every process trains, and only rank 0 writes.
    is_secondary_rank = hardening_options.harden and not is_main_process()
    level = VerificationLevel.NONE if output_options.dry_run or is_secondary_rank else output_options.verify
    resume_path = output.resolve().with_name(f".{output.resolve().name}.resume")
    writer_class = GgufWriter if source.gguf_names else CheckpointWriter
    with start_model_runner(
        level, is_gguf=bool(source.gguf_names), will_import_torch=hardening_options.harden
    ) as start_model_check:
        with source.detect_modification():
            plan, keep_ids_reason = _create_plan_with_id_mode(make_plan, selection_options, output_options)
            input_masks = (GgufInputMasks if source.gguf_names else InputMasks).build(
                plan.checkpoint, word_list, replacement if masking_options.mask_input else None, load_options
            )
            writer = writer_class(plan, output_options, input_masks=input_masks, replacement=replacement)
            validate_id_map(plan, writer.id_map)
            vocab_size = writer.id_map.map_row_count(writer.id_map.source_row_count)
            replacements = [mask.replacement for mask in input_masks.records] if input_masks else []
            result = PruneResult(
                output, plan, vocab_size, keep_ids_reason=keep_ids_reason, input_replacements=replacements
            )
            has_weights = source.repo is None or not output_options.dry_run
            if hardening_job:
                writer.validate_output(output, has_weights)
            if output_options.dry_run:
                if has_weights:
                    require_publishable(plan.checkpoint, output_options.allow_private_code)
                    writer.plan_shards()
                return result
        if hardening_job and is_secondary_rank:
            _apply_hardening(writer, hardening_job, load_options, resume_path, ignore_progress)
            return result
        with (
            stage_output(output, source.root_path, output_options.overwrite) as staging_directory,
            source.detect_modification(),
        ):
            if hardening_job:
                writer = _apply_hardening(writer, hardening_job, load_options, resume_path, progress)
            if output_options.verify == VerificationLevel.NONE:
                files, report = writer.write_files(staging_directory, progress), None
                write_manifest(writer, staging_directory, files, VerificationLevel.NONE)
            else:
                verify_load_options = replace(load_options, dtype=Dtype.AUTO, device_map=None)
                with open_verifier(
                    staging_directory,
                    level,
                    start_model_check,
                    plan.checkpoint,
                    word_list,
                    corpus,
                    verify_load_options,
                    progress,
                ) as verifier:
                    files, report = _write_and_verify(writer, staging_directory, verifier, output)
    if hardening_job:
        resume_path.unlink(missing_ok=True)
    hardening_metrics = (
        HardeningMetrics.from_json(writer.weight_update.metrics) if writer.weight_update else None
    )
    return replace(
        result,
        written=True,
        report=report,
        left_out=writer.list_omitted_files(files),
        redacted_keys=writer.redacted_keys,
        hardening=hardening_metrics,
    )


def _get_replacement(options: MaskingOptions, will_harden: bool, word_list: WordList) -> str | None:
    """Return the validated --replacement, or None if no step uses it."""
    if not (will_harden or options.mask_input):
        if options.replacement != DEFAULT_REPLACEMENT:
            raise UsageError("--replacement is for --mask-input and --harden. Add one of them, or drop it.")
        return None
    if not len(word_list):
        raise UsageError("--mask-input needs a word list. Add --wordlist beside --token-ids.")
    if word_list.holds(options.replacement):
        raise UsageError(
            f"The replacement {options.replacement!r} contains a listed word. Pass another --replacement."
        )
    return options.replacement


def _apply_hardening(
    writer: CheckpointWriter,
    job: HardeningJob,
    load_options: LoadOptions,
    resume_path: Path,
    progress: Progress,
) -> CheckpointWriter:
    # Imported lazily, so that a plain prune does not import torch.
    from toxprune_surgery.hardening.harden import harden

    tensors = writer.get_trainable_tensors()
    return replace(
        writer, weight_update=harden(writer.plan, job, tensors, load_options, resume_path, progress)
    )


def _write_and_verify(
    writer: CheckpointWriter, staging_directory: Path, verifier: Verifier, output: Path
) -> tuple[dict[str, FileRecord], VerificationReport]:
    level = verifier.level
    metadata_results: list[MetadataResult] = []

    def check_metadata(files: dict[str, FileRecord]) -> None:
        write_manifest(writer, staging_directory, files, level)
        metadata_results.append(verifier.check_metadata(has_weights=False))

    files = writer.write_files(staging_directory, verifier.progress, verifier.readback_pool, check_metadata)
    write_manifest(writer, staging_directory, files, level)
    report = verifier.check_weights(*metadata_results)
    hint = " Try without --move-ids." if writer.output_options.move_ids else ""
    report.require(f"{output} was not written.{hint}")
    if report.level != level:
        write_manifest(writer, staging_directory, files, report.level)
    return files, report


def _create_plan_with_id_mode(
    make_plan: Callable[[SelectionOptions], Plan],
    selection_options: SelectionOptions,
    output_options: OutputOptions,
) -> tuple[Plan, str | None]:
    """Return the plan and, if it preserves ids without --keep-ids, the reason."""
    plan = make_plan(selection_options)
    is_explicit = selection_options.keep_ids or output_options.move_ids
    reason = (
        None
        if is_explicit
        else find_keep_ids_reason(plan.checkpoint, CheckpointWriter(plan, output_options).id_map)
    )
    if reason is None:
        return plan, None
    if output_options.pad_to > 1:
        raise ToxPruneError(
            f"Ids and shapes are preserved, since {reason}. Drop --pad-to, or pass --move-ids."
        )
    if plan.checkpoint.source.gguf_names:  # llama.cpp tokenizes alike in both id modes
        return replace(plan, selection_options=replace(plan.selection_options, keep_ids=True)), reason
    # Plan again: with fixed ids, different tokens may be protected.
    return make_plan(replace(selection_options, keep_ids=True)), reason


def _require_removals(plan: Plan) -> None:
    if plan.selection.removed:
        return
    if plan.selection.earlier and plan.selection.earlier.took_these_pieces:
        cause = "the source was already pruned with this list"
    elif reasons := sorted({str(token.reason) for token in plan.selection.spared}):
        cause = f"every listed token is protected ({'; '.join(reasons)})"
    else:
        cause = "no token contains a listed word, and the policy removes no subword of one"
    raise ToxPruneError(
        f"The list would remove nothing: {cause}. Check the list and its --language, or allow more with "
        "--max-damage or --policy. --mask-input and --harden work on words that are not a single token."
    )
