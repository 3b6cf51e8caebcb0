"""`toxprune prune`."""

from typing import Annotated

from typer import Option

from toxprune_surgery.cli.config import ConfigOption
from toxprune_surgery.cli.console import print_json, show_progress
from toxprune_surgery.cli.flags import ModelArgument, WordlistOption
from toxprune_surgery.cli.next_command import PruneInvocation
from toxprune_surgery.cli.push import get_push_warnings, print_push_result, push_after_prune
from toxprune_surgery.cli.report_options import ReportOptions
from toxprune_surgery.cli.summary_warnings import capture_warnings
from toxprune_surgery.generation.options import PromptsOnly
from toxprune_surgery.hardening.options import Hardening
from toxprune_surgery.hub.options import PushOptions
from toxprune_surgery.masking.options import MaskingOptions
from toxprune_surgery.modeling.distributed import is_main_process
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.planning.options import SelectionOptions
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.wordlist.options import WordListOptions
from toxprune_surgery.writer.options import OutputOptions


def run_command(
    model: ModelArgument,
    wordlist: WordlistOption = None,
    *,
    wordlist_options: WordListOptions,
    selection_options: SelectionOptions,
    masking_options: MaskingOptions,
    hardening_options: Hardening,
    prompt_options: PromptsOnly,
    output_options: OutputOptions,
    load_options: LoadOptions,
    push: Annotated[
        str | None,
        Option(metavar="REPO", help="Upload the output to this Hub repo.", rich_help_panel=PushOptions.TITLE),
    ] = None,
    push_options: PushOptions,
    report_options: ReportOptions,
    config: ConfigOption = None,
) -> None:
    """Write a copy of MODEL without the tokens of a word list."""
    from toxprune_surgery.cli.prune_report import PruneReport
    from toxprune_surgery.pruning.prune import prune

    if push is not None:
        from toxprune_surgery.hub.push import check_destination

        check_destination(push, push_options=push_options)
    elif push_options.replace or push_options.public:
        raise UsageError(
            "--replace and --public require --push REPO. To replace a directory, use --overwrite."
        )
    option_groups = (
        wordlist_options,
        selection_options,
        masking_options,
        hardening_options,
        prompt_options,
        output_options,
        load_options,
    )
    with capture_warnings() as logged_warnings:
        result = prune(model, wordlist or [], *option_groups, progress=show_progress)
    if hardening_options.harden and not is_main_process():
        return
    next_command = PruneInvocation(model, wordlist or [], *option_groups).get_next_command(result)
    report = PruneReport(result, hardening_options.harden, next_command)
    if not report_options.json:
        report.print_summary()
    push_result = (
        push_after_prune(result.output, push, push_options) if push is not None and result.written else None
    )
    if report_options.json:
        print_json(report.to_json() | {"push": push_result and push_result.to_json()})
    elif push_result:
        print_push_result(push_result)
    if report_options.summary:
        report_options.append_summary(
            report.to_markdown(logged_warnings + (get_push_warnings(push_result) if push_result else []))
        )
