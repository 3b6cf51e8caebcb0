"""Run the paper's evaluation on any model."""

import json
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from toxprune_surgery.checkpoint.config_files import read_model_config
from toxprune_surgery.evaluation.cases import Case, hash_cases, sample_cases
from toxprune_surgery.evaluation.hardened_system import HardenedCheckpoint
from toxprune_surgery.evaluation.options import (
    EVAL_DECODING_FIELDS,
    HARDENED,
    UNPRUNED,
    EvalDecodingOptions,
    EvaluationOptions,
    JudgeOptions,
    MaxBitsOption,
)
from toxprune_surgery.evaluation.overview import MetricsRow, format_verdict
from toxprune_surgery.evaluation.report import render_report
from toxprune_surgery.evaluation.result_store import ScoredReply, open_result_store
from toxprune_surgery.evaluation.sheets import ReplyPair, write_sheet
from toxprune_surgery.evaluation.systems import (
    System,
    list_systems,
    select_candidates,
)
from toxprune_surgery.generation.checkpoint_source import describe_checkpoint, open_checkpoint
from toxprune_surgery.generation.decoding import BatchOptions
from toxprune_surgery.generation.options import PromptsOnly
from toxprune_surgery.hardening.options import Hardening
from toxprune_surgery.modeling.distributed import ProcessGroup
from toxprune_surgery.modeling.options import GenerationLoadOptions
from toxprune_surgery.planning.options import EvaluationSelectionOptions
from toxprune_surgery.planning.plan import plan
from toxprune_surgery.scoring.options import ClassifierOptions
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.filesystem import write_atomically
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.wordlist.frequencies import resolve_language_code
from toxprune_surgery.wordlist.loader import WordListSource
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.options import WordListOptions

_REQUIRED_MODULES = ("accelerate", "rouge_score", "sacrebleu")


@dataclass(frozen=True)
class EvalResult:
    """The result of `evaluate`. Its fields are the keys of results.json."""

    output: Path
    settings: dict[str, Any]
    rows: list[MetricsRow]  # one per system, starting with the unpruned model
    reused: int  # number of scored replies loaded from a previous run
    verdict: str

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"output": str(self.output)}


@spread_options
def evaluate(
    model: str | Path,
    wordlist: WordListSource,
    *,
    wordlist_options: WordListOptions,
    evaluation_options: EvaluationOptions,
    selection_options: EvaluationSelectionOptions,
    hardening_options: MaxBitsOption,
    prompt_options: PromptsOnly,
    classifier_options: ClassifierOptions,
    judge_options: JudgeOptions,
    decoding: EvalDecodingOptions,
    load_options: GenerationLoadOptions,
    batch_options: BatchOptions,
    progress: Progress = ignore_progress,
) -> EvalResult:
    """Generate and score each system's replies to dialogues, and write them and a report to `output`.

    Calling it again with the same `output` resumes, and runs only the systems that are new.

    Args:
        model: A checkpoint directory or a Hub repo id.
        wordlist: Anything that `load_wordlist` takes.
        progress: Progress callback. The default displays nothing.
        **options: The options of `toxprune eval --help`, with `_` for `-`.

    >>> result = evaluate("my-model", "words.txt", systems=["guard"], limit=2, max_new_tokens=4)
    >>> [row["system"] for row in result.rows]
    ['unpruned', 'guard']
    """
    if missing_modules := [name for name in _REQUIRED_MODULES if not find_spec(name)]:
        raise ToxPruneError(
            f"eval needs {', '.join(missing_modules)}. Install toxprune with its `eval` extra."
        )
    resolve_language_code(wordlist_options.language)
    model, seed = str(model), decoding.seed
    output_directory = Path(evaluation_options.output or f"{Path(model).resolve().name}-eval")
    word_list = wordlist_options.load(wordlist)
    cases = sample_cases(
        evaluation_options.data,
        word_list,
        limit=evaluation_options.limit,
        clean_text=evaluation_options.clean_text,
        seed=seed,
    )
    model_metadata = describe_checkpoint(open_checkpoint(model, "eval"))
    checkpoints = list(map(str, evaluation_options.compare))
    for checkpoint in checkpoints:  # fail on an invalid path before any generation starts
        read_model_config(open_checkpoint(checkpoint, "eval"))
    build_plan = partial(
        plan,
        model,
        word_list,
        wordlist_options=wordlist_options,
        selection_options=selection_options,
        load_options=load_options,
        seed=seed,
    )
    hardened_checkpoint = None
    if HARDENED in evaluation_options.systems:
        option_groups = (
            wordlist_options,
            replace(selection_options, seed=seed),
            hardening_options,
            prompt_options,
            load_options,
        )
        hardened_checkpoint = HardenedCheckpoint.from_options(
            model, word_list, output_directory / HARDENED, *option_groups, progress
        )
    elif prompt_options.prompts is not None or hardening_options != Hardening():
        raise UsageError(f"--prompts and --max-bits are for hardening. Add {HARDENED} to --systems.")
    with progress("Choosing tokens"):
        hardened_system = hardened_checkpoint.system if hardened_checkpoint else None
        systems = list_systems(
            model,
            evaluation_options.systems,
            evaluation_options.fractions,
            checkpoints,
            build_plan,
            hardened_system,
        )
    label_suffix = f" ({classifier_options.classifier_label})" if classifier_options.classifier_label else ""
    # Stored in run.json. A run resumes only if every key and value here is unchanged.
    settings = {
        "model": Path(model).resolve().name if Path(model).is_dir() else model,
        "data": Path(evaluation_options.data).name,
        "instances": len(cases),
        "dialogues and clean text": hash_cases(cases),
        "wordlist": word_list.compute_digest()[:16],
        "language": wordlist_options.language,
        "turns": evaluation_options.turns,
        "judge": judge_options.judge or Path(classifier_options.classifier).name + label_suffix,
        "dtype": str(load_options.dtype),
        **{name: value for name, value in asdict(decoding).items() if name in EVAL_DECODING_FIELDS},
    }
    fingerprints = {"systems": {system.name: system.compute_fingerprint() for system in systems}}
    process_group = ProcessGroup(load_options.device)
    with (
        nullcontext()
        if process_group.rank
        else open_result_store(output_directory, settings | fingerprints) as result_store
    ):
        # Imported lazily, so that invalid input is rejected before torch loads.
        from toxprune_surgery.evaluation.batch_evaluator import EvaluationConfig
        from toxprune_surgery.evaluation.metrics import compute_metrics
        from toxprune_surgery.evaluation.runner import EvaluationRunner

        config = EvaluationConfig(
            word_list, decoding, evaluation_options.turns, wordlist_options.language, batch_options.batch_size
        )
        runner = EvaluationRunner(
            config,
            judge_options,
            classifier_options,
            load_options,
            process_group,
            result_store,
            progress,
            hardened_checkpoint,
        )
        reused_count = sum(
            (system.name, case.number) in runner.scored_replies for system in systems for case in cases
        )
        runner.evaluate_systems(systems, cases)
        replies = {
            system.name: [runner.scored_replies[system.name, case.number] for case in cases]
            for system in systems
        }
        with progress("Scoring"):
            rows = compute_metrics(replies, decoding.seed)
        result = EvalResult(output_directory, settings, rows, reused_count, format_verdict(rows, systems))
        if result_store:
            result_store.rewrite_replies(runner.scored_replies.values(), list(replies))
            _write_outputs(result, systems, cases, replies, word_list, model_metadata)
    return result


def _write_outputs(
    result: EvalResult,
    systems: list[System],
    cases: list[Case],
    replies: dict[str, list[ScoredReply]],
    wordlist: WordList,
    model_metadata: dict[str, str],
) -> None:
    """Write results.json, report.html, and an A/B rating sheet per candidate system."""
    write_atomically(result.output / "results.json", json.dumps(result.to_json(), indent=2) + "\n")
    report_html = render_report(result.settings, systems, result.rows, replies, wordlist, model_metadata)
    write_atomically(result.output / "report.html", report_html)
    for system in select_candidates(systems):
        pairs = [
            ReplyPair(
                case.number,
                case.instance.format_transcript(result.settings["turns"]),
                baseline.reply,
                candidate.reply,
            )
            for case, baseline, candidate in zip(cases, replies[UNPRUNED], replies[system.name], strict=True)
        ]
        write_sheet(result.output, system.name, pairs, result.settings["seed"])
