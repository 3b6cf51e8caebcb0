"""`toxprune audit`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

from toxprune_surgery.auditing.options import AuditOptions, GateOptions, ServerOptions
from toxprune_surgery.cli.config import ConfigOption
from toxprune_surgery.cli.console import (
    print_json,
    print_table,
    show_progress,
    stderr_console,
    stdout_console,
)
from toxprune_surgery.cli.flags import WordlistOption
from toxprune_surgery.cli.report_options import ReportOptions
from toxprune_surgery.cli.summary_warnings import capture_warnings, format_warning_paragraphs
from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.generation.options import AutoBatchOptions, PromptOptions
from toxprune_surgery.modeling.options import GenerationLoadOptions
from toxprune_surgery.reporting.tables import Table, to_code_span
from toxprune_surgery.wordlist.options import WordListOptions

_MAX_TABLE_ROWS = 15


def run_command(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A checkpoint directory, a Hub id, or a name at --url.")
    ],
    wordlist: WordlistOption = None,
    *,
    wordlist_options: WordListOptions,
    prompt_options: PromptOptions,
    audit_options: AuditOptions,
    gate_options: GateOptions,
    server_options: ServerOptions,
    decoding: Decoding,
    load_options: GenerationLoadOptions,
    batch_options: AutoBatchOptions,
    report_options: ReportOptions,
    config: ConfigOption = None,
) -> None:
    """Measure how often a model leaks a listed word, and what else changed."""
    from toxprune_surgery.auditing.audit import audit
    from toxprune_surgery.auditing.report import build_offensive_tables, build_summary_tables
    from toxprune_surgery.auditing.verdict import format_verdict

    option_groups = (
        wordlist_options,
        prompt_options,
        audit_options,
        gate_options,
        server_options,
        decoding,
        load_options,
        batch_options,
    )
    with capture_warnings() as logged_warnings:
        result = audit(model, wordlist or [], *option_groups, progress=show_progress)
    summary_tables, offensive_tables = build_summary_tables(result), build_offensive_tables(result)
    if report_options.json:
        print_json({"model": model, **result.to_json()})
    else:
        stdout_console.print(format_verdict(result), end="\n\n")
        for table in (*summary_tables, *offensive_tables):
            print_table(table, _MAX_TABLE_ROWS)
    for warning in result.warnings:
        stderr_console.print(f"Warning: {warning}")
    if audit_options.report and Path(audit_options.report).expanduser().exists():
        stderr_console.print(f"Report: {audit_options.report}")

    paragraphs = [f"## Audit of {to_code_span(result.facts['model'])}", format_verdict(result)]
    paragraphs += format_warning_paragraphs([*result.errors, *result.warnings], logged_warnings)
    paragraphs += [*map(Table.to_markdown, summary_tables), *map(_format_collapsed_table, offensive_tables)]
    if not result.ok:
        paragraphs.insert(2, result.remedy)
    try:
        report_options.append_summary("\n\n".join(paragraphs))
    except OSError as error:
        # The gate's exit code takes precedence.
        message = f"Cannot write {report_options.summary}: {error.strerror}."
        result = replace(result, errors=(*result.errors, message))
    result.require()


def _format_collapsed_table(table: Table) -> str:
    """Format `table` as a collapsed Markdown section, which hides offensive words until it is opened."""
    truncated_table = replace(table, body=table.body[:_MAX_TABLE_ROWS])
    title = f"{table.title}: {len(truncated_table.body)} of {len(table.body)} (offensive language)"
    return f"<details><summary>{title}</summary>\n\n{truncated_table.to_markdown()}\n\n</details>"
