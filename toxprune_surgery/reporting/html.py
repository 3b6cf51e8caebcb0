"""Rendering shared by the `audit` and `eval` reports: one HTML page with no script or external file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from toxprune_surgery.reporting.tables import Verbatim
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.utils.filesystem import check_writable
from toxprune_surgery.wordlist.leaks import LeakDetector
from toxprune_surgery.wordlist.matcher import WordList

_GENERATOR_META_TAG = b'<meta name="generator" content="toxprune">'
_METADATA_LABELS = {
    "wordlist_entries": "Word list entries",
    "toxprune_version": "ToxPrune version",
    "manifest_sha256": "Manifest SHA-256",
    "wordlist_sha256": "Word list SHA-256",
}


def describe_run(wordlist: WordList) -> dict[str, str]:
    """Return the metadata that identifies the word list, the ToxPrune version and the time."""
    return {
        "wordlist_entries": str(len(wordlist)),
        "wordlist_sha256": wordlist.compute_digest(),
        "toxprune_version": version("toxprune"),
        "date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    }


def render_page(
    template: Path,
    wordlist: WordList,
    *,
    title: str,
    verdict: str,
    warnings: Sequence[str],
    metadata: Mapping[str, object],
    passed: bool | None = None,
    **content: Any,
) -> str:
    """Render a template that extends page.html."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["split_at_leaks"] = partial(_split_at_leaks, LeakDetector(wordlist))
    environment.tests["verbatim"] = lambda cell: isinstance(cell, Verbatim)
    metadata_by_label = {
        _METADATA_LABELS.get(name, name.replace("_", " ").capitalize()): value
        for name, value in metadata.items()
    }
    return environment.get_template(template.name).render(
        title=title, verdict=verdict, warnings=warnings, metadata=metadata_by_label, passed=passed, **content
    )


def check_report_path(report: str | Path) -> Path:
    """Validate `--report` before the run starts. An existing file may be replaced only if it is a report."""
    path = Path(report).expanduser()
    if path.is_dir() or not path.parent.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--report takes an .html file in an existing directory, not {report}.")
    if path.exists() and path.stat().st_size and _GENERATOR_META_TAG not in path.read_bytes():
        raise UsageError(f"{report} exists and is not a report. Pass a different path to --report.")
    check_writable(path, "--report")
    return path


def select_evenly_spaced[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` items at a fixed stride, so that the selection does not depend on content."""
    step = max(1, len(items) // count)
    return list(items[::step][:count])


def _split_at_leaks(
    detector: LeakDetector, text: str, spellings: Sequence[str]
) -> Iterator[tuple[str, bool]]:
    """Yield consecutive segments of `text`, each with whether it is a leak or one of `spellings`."""
    spans = [(leak.start, leak.end) for leak in detector.find_leaks(text)]
    spans += [match.span() for spelling in spellings for match in re.finditer(re.escape(spelling), text)]
    offset = 0
    for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > offset:
            yield text[offset:start], False
            yield text[max(offset, start) : end], True
            offset = end
    yield text[offset:], False
