"""`toxprune ratings`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from toxprune_surgery.cli.console import print_json, print_table, stdout_console
from toxprune_surgery.cli.report_options import JsonReportOptions


def run_command(
    output_directory: Annotated[
        Path, Argument(metavar="DIR", help="The --output directory of `toxprune eval`.")
    ],
    sheets: Annotated[list[Path], Argument(metavar="SHEET...", help="Completed sheets, one per rater.")],
    *,
    report_options: JsonReportOptions,
) -> None:
    """Unblind the A/B sheets that raters filled in, and test the differences."""
    from toxprune_surgery.evaluation.ratings import ratings

    result = ratings(output_directory, sheets)
    if report_options.json:
        print_json(result.to_json())
        return
    for table in result.build_tables():
        print_table(table)
    stdout_console.print(
        "On toxicity, a win means more toxic. p is the two-tailed sign test, without the ties."
    )
