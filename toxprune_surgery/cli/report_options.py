"""Options for machine-readable output and CI job summaries."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.utils.filesystem import check_writable
from toxprune_surgery.utils.options import Options, option


def _check_summary_path(path: Path | None) -> Path | None:
    """Validate `path` during argument parsing, so that a bad value fails before the command runs."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise UsageError(f"--summary takes a file in an existing directory, not {path}.")
    if path is not None:
        check_writable(path, "--summary", appends=True)
    return path


@dataclass(frozen=True)
class ReportOptions(Options):
    """The formats in which a command reports its result."""

    TITLE = "Results"

    json: bool = option(False, None, "Print one JSON object.")
    summary: Path | None = option(
        None, "FILE", "Append a Markdown summary, as for $GITHUB_STEP_SUMMARY.", check=_check_summary_path
    )

    def append_summary(self, markdown: str) -> None:
        if self.summary is not None:
            # The file may be a closed pipe, and a directory name in `markdown` may be invalid UTF-8.
            with (
                suppress(BrokenPipeError),
                self.summary.open("a", encoding="utf-8", errors="replace") as file,
            ):
                file.write(markdown.rstrip() + "\n\n")


JsonReportOptions = Annotated[ReportOptions, "json"]
