"""`toxprune verify`."""

from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, Exit

from toxprune_surgery.cli.console import print_json, show_progress, stderr_console, stdout_console
from toxprune_surgery.cli.flags import WordlistOption
from toxprune_surgery.cli.report_options import ReportOptions
from toxprune_surgery.modeling.options import VerifyLoadOptions
from toxprune_surgery.reporting.tables import to_code_span
from toxprune_surgery.utils.errors import CheckFailed
from toxprune_surgery.verification.options import VerificationOptions
from toxprune_surgery.wordlist.options import MatchOptions


def run_command(
    model_directory: Annotated[Path, Argument(metavar="DIR", help="An output of `toxprune prune`.")],
    wordlist: WordlistOption = None,
    *,
    wordlist_options: MatchOptions,
    verification_options: VerificationOptions,
    load_options: VerifyLoadOptions,
    report_options: ReportOptions,
) -> None:
    """Check a pruned checkpoint. Exits with 3 on any difference."""
    from toxprune_surgery.verification.verify import verify

    report = verify(
        model_directory,
        wordlist=wordlist,
        wordlist_options=wordlist_options,
        verification_options=verification_options,
        load_options=load_options,
        progress=show_progress,
    )
    verdict = "Passed" if report.ok else "Failed"
    findings = report.passed if report.ok else report.differences
    if report_options.json:
        print_json(report.to_json())
    else:
        stdout_console.print(
            Text.assemble((verdict, "bold green" if report.ok else "bold red"), f" {model_directory}")
        )
        stdout_console.print("\n".join(f"  - {finding}" for finding in findings))
        for note in report.notes:
            stderr_console.print(f"Note: {note}")
    bullet_list = "".join(f"\n- {to_code_span(finding)}" for finding in findings + report.notes)
    report_options.append_summary(
        f"### toxprune verify: {verdict.lower()} at level {report.level}\n{bullet_list}"
    )
    if not report.ok:
        raise Exit(CheckFailed.exit_code)
