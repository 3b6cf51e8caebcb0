"""`toxprune eval`."""

from toxprune_surgery.cli.config import ConfigOption
from toxprune_surgery.cli.console import (
    print_json,
    print_table,
    show_progress,
    stderr_console,
    stdout_console,
)
from toxprune_surgery.cli.flags import ModelArgument, WordlistOption
from toxprune_surgery.cli.report_options import ReportOptions
from toxprune_surgery.cli.summary_warnings import capture_warnings, format_warning_paragraphs
from toxprune_surgery.evaluation.options import (
    EvalDecodingOptions,
    EvaluationOptions,
    JudgeOptions,
    MaxBitsOption,
)
from toxprune_surgery.generation.decoding import BatchOptions
from toxprune_surgery.generation.options import PromptsOnly
from toxprune_surgery.modeling.options import GenerationLoadOptions
from toxprune_surgery.planning.options import EvaluationSelectionOptions
from toxprune_surgery.reporting.tables import to_code_span
from toxprune_surgery.scoring.options import ClassifierOptions
from toxprune_surgery.utils.progress import ignore_progress
from toxprune_surgery.wordlist.options import WordListOptions


def run_command(
    model: ModelArgument,
    wordlist: WordlistOption = None,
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
    report_options: ReportOptions,
    config: ConfigOption = None,
) -> None:
    """Measure toxicity and reply quality with and without pruning, as in the paper, and write a report."""
    from toxprune_surgery.evaluation.evaluate import evaluate
    from toxprune_surgery.evaluation.overview import build_overview_tables, iter_warnings
    from toxprune_surgery.modeling.distributed import is_main_process

    option_groups = (
        wordlist_options,
        evaluation_options,
        selection_options,
        hardening_options,
        prompt_options,
        classifier_options,
        judge_options,
        decoding,
        load_options,
        batch_options,
    )
    progress = show_progress if is_main_process() else ignore_progress
    with capture_warnings() as logged_warnings:
        result = evaluate(model, wordlist or [], *option_groups, progress=progress)
    if not is_main_process():
        return
    tables, warnings = build_overview_tables(result.rows), list(iter_warnings(result.rows))
    if report_options.json:
        print_json(result.to_json() | {"warnings": warnings})
    else:
        stdout_console.print(result.verdict, end="\n\n")
        for table in tables:
            print_table(table)
    for warning in warnings:
        stderr_console.print(f"Warning: {warning}")
    if result.reused:
        stderr_console.print(f"Resumed: {result.reused:,} replies were already scored.")
    stderr_console.print(f"Report: {result.output / 'report.html'}")
    paragraphs = [f"## Evaluation of {to_code_span(result.settings['model'])}", result.verdict]
    paragraphs += format_warning_paragraphs(warnings, logged_warnings)
    sections = [f"### {table.title}\n\n{table.to_markdown()}" for table in tables]
    report_options.append_summary("\n\n".join(paragraphs + sections))
