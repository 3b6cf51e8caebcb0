"""`toxprune inspect`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument

from toxprune_surgery.cli.console import print_json, print_table, stderr_console, stdout_console
from toxprune_surgery.cli.report_options import JsonReportOptions
from toxprune_surgery.inspection.options import InspectOptions
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.reporting.tables import Table
from toxprune_surgery.utils.options import to_flag_name

if TYPE_CHECKING:
    from toxprune_surgery.checkpoint.manifest import Manifest, Origin
    from toxprune_surgery.inspection.changes import CheckpointDiff
    from toxprune_surgery.inspection.inspect import InspectResult
    from toxprune_surgery.inspection.pruned_checkpoint import NamedToken

_TOKEN_TITLES = {"removed": "Removed tokens", "spared": "Listed tokens that stay", "fitted": "Fitted tokens"}
# These keys of the manifest's options are not flag values. The summary's rows report them.
_DERIVED_OPTIONS = ("scripts", "token_ids", "damage_languages")


def run_command(
    model_directory: Annotated[Path, Argument(metavar="DIR", help="An output of `toxprune prune`.")],
    *,
    inspect_options: InspectOptions,
    load_options: Annotated[LoadOptions, "trust_remote_code"],
    report_options: JsonReportOptions,
) -> None:
    """Show how a checkpoint was pruned."""
    from toxprune_surgery.inspection.inspect import inspect

    inspection = inspect(model_directory, inspect_options, load_options)
    if report_options.json:
        print_json(inspection.to_json())
    else:
        _print_inspection(inspection)
    for note in inspection.notes:
        stderr_console.print(f"Note: {note}")


def _print_inspection(inspection: InspectResult) -> None:
    from toxprune_surgery.writer.summary import build_summary_table

    stdout_console.print(Text(inspection.folder, "bold"), inspection.verdict, "", sep="\n")
    print_table(build_summary_table(inspection.facts | _get_provenance_rows(inspection.manifest)))
    if inspection.audit:
        print_table(build_summary_table(inspection.audit.to_rows()))
    for category, tokens in (inspection.tokens or {}).items():
        _print_tokens(_TOKEN_TITLES[category], tokens)
    if inspection.against:
        _print_changes(inspection.against)
    if inspection.splits:
        body = [
            [name, str(len(tokens)), " ".join(map(repr, tokens))]
            for name, tokens in inspection.splits.items()
        ]
        print_table(Table("The text", ["", "Tokens", "Split"], body))


def _get_provenance_rows(manifest: Manifest) -> dict[str, str]:
    rows = {"Source": _describe_source(manifest)}
    if origin := manifest.origin:
        rows["First source"] = f"{_describe_source(origin)}; earlier prunes: {origin.earlier_prunes}"
    options = (
        to_flag_name(name) + ("" if value is True else f" {shlex.quote(str(value))}")
        for name, value in _get_recorded_options(manifest)
    )
    return rows | {
        "Options": " ".join(options),
        "Word list": f"SHA-256 {manifest.wordlist_sha256}",
        "Written by": f"toxprune {manifest.version}, with manifest format {manifest.format}",
    }


def _get_recorded_options(manifest: Manifest) -> list[tuple[str, object]]:
    options = dict(manifest.options)
    if manifest.hardening:
        options |= {"harden": True, "max_bits": manifest.hardening["max_bits"]}
    return [
        (name, value)
        for name, value in options.items()
        if value is not False and value is not None and name not in _DERIVED_OPTIONS
    ]


def _describe_source(record: Manifest | Origin) -> str:
    return f"{record.source_id} at {record.source_revision}" if record.source_id else "a local checkpoint"


def _print_changes(changes: CheckpointDiff) -> None:
    if not changes.settings and not changes.files:
        stdout_console.print(f"Nothing differs from {changes.folder}.\n")
        return
    body = [
        [setting.name, json.dumps(setting.here), json.dumps(setting.there)] for setting in changes.settings
    ]
    print_table(Table(f"Against {changes.folder}", ["", "Here", "There"], body))
    stdout_console.print(f"Files that differ: {', '.join(changes.files) or 'none'}\n")
    for category, tokens in vars(changes.tokens).items() if changes.tokens else ():
        _print_tokens(category.replace("_", " ").capitalize(), tokens)


def _print_tokens(title: str, tokens: list[NamedToken]) -> None:
    if tokens:
        stdout_console.print(Text(f"{title} ({len(tokens):,})", "bold"))
        stdout_console.print(" ".join(repr(token.token) for token in tokens), end="\n\n")
