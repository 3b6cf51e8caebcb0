"""Render the result of a prune as terminal text, JSON and Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rich.text import Text

from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.cli.console import print_table, stderr_console, stdout_console
from toxprune_surgery.cli.next_command import NextCommand
from toxprune_surgery.cli.summary_warnings import format_warning_paragraphs
from toxprune_surgery.planning.plan import Plan
from toxprune_surgery.pruning.prune import PruneResult
from toxprune_surgery.reporting.tables import Table, Verbatim, to_code_span
from toxprune_surgery.utils.text import format_truncated_list
from toxprune_surgery.writer.model_card import mask_words
from toxprune_surgery.writer.summary import PruneSummary, build_summary_table

_MAX_PLAN_ROWS = 10  # per table
_DRY_RUN_HARDENING_NOTICE = "A dry run does not harden. The figures below describe only the removed tokens."


@dataclass(frozen=True)
class PruneReport:
    """The output of `toxprune prune`, for a written checkpoint or a dry run."""

    result: PruneResult
    will_harden: bool
    next_command: NextCommand | None

    def print_summary(self) -> None:
        result = self.result
        stdout_console.print(Text.assemble((self._title, "bold green"), " ", str(result.output)))
        stdout_console.print(self._verdict, end="\n\n")
        print_table(build_summary_table(self._build_rows(include_words=True)))
        if not result.written:
            _print_plan(result.plan)
        for warning in self._warnings:
            stderr_console.print(f"Warning: {warning}")
        if self.next_command:
            stderr_console.print(f"Next, {self.next_command.purpose}:\n  {self.next_command.command}")

    def to_json(self) -> dict[str, Any]:
        content = self.result.to_json()
        if not self.result.written:
            affected_words = self.result.plan.find_affected_words()
            content["removed"] = [
                token | {"touches": affected_words[token["id"]]} for token in content["removed"]
            ]
        return content

    def to_markdown(self, logged_warnings: Sequence[str]) -> str:
        """Mask listed words, in warnings and the command too, because a CI job summary may be public."""
        paragraphs = [
            f"### toxprune: {self._title.lower()} {to_code_span(self.result.output.name)}",
            self._verdict,
            build_summary_table(self._build_rows(include_words=False)).to_markdown(),
            *format_warning_paragraphs([], [*logged_warnings, *self._warnings]),
        ]
        if self.next_command:
            paragraphs.append(f"Next, {self.next_command.purpose}: {to_code_span(self.next_command.command)}")
        return mask_words("\n\n".join(paragraphs), self.result.plan.wordlist.without_exceptions())

    @property
    def _title(self) -> str:
        return "Wrote" if self.result.written else "Would write"

    @cached_property
    def _summary(self) -> PruneSummary:
        result = self.result
        return (
            PruneSummary.from_manifest(Manifest.read(result.output))
            if result.written
            else replace(PruneSummary.from_plan(result.plan), input_replacements=result.input_replacements)
        )

    @property
    def _verdict(self) -> str:
        return (
            _DRY_RUN_HARDENING_NOTICE
            if self.will_harden and not self.result.written
            else self._summary.verdict
        )

    @cached_property
    def _warnings(self) -> list[str]:
        return self.result.plan.notes + (self.result.report.notes if self.result.report else [])

    def _build_rows(self, *, include_words: bool) -> dict[str, str]:
        """Return the summary's rows, each followed by the details that the manifest does not store."""
        result, selection = self.result, self.result.plan.selection
        details: dict[str, dict[str, str]] = {}
        if selection.survivors:
            usual_count = sum(entry.usual for entry in selection.survivors)
            details["Entries"] = {
                "Spellable": f"{len(selection.survivors):,}, of which {usual_count:,} in their usual "
                f"spelling, and {len(selection.spellable_in_capitals):,} only in capitals"
            }
            if include_words:
                hint = "; --dry-run gives the reason for each" if result.written else ""
                details["Entries"]["Likeliest"] = (
                    format_truncated_list([entry.written for entry in selection.survivors]) + hint
                )
        if selection.spared:
            reasons = "; ".join(sorted({token.reason for token in selection.spared}))
            details["Listed tokens that stay"] = {"Why they stay": reasons}
        if result.keep_ids_reason:
            details["Token ids"] = {"Why those ids": Verbatim(f"kept, since {result.keep_ids_reason}")}
        rows: dict[str, str] = {}
        for label, description in self._summary.to_rows().items():
            rows |= {label: description} | details.get(label, {})
        if result.left_out:
            rows["Files left out"] = Verbatim(format_truncated_list(result.left_out))
        return rows


def _print_plan(plan: Plan) -> None:
    selection = plan.selection
    removed = sorted(selection.removed, key=lambda token: -token.cost)
    affected_words = plan.find_affected_words(token.id for token in removed[:_MAX_PLAN_ROWS])
    tables = [
        Table(
            "Removed, the costliest first",
            ["id", "token", "kind", "cost %", "entry", "clean words"],
            [
                [
                    str(token.id),
                    repr(token.token),
                    token.reason,
                    f"{token.cost:.4f}",
                    token.entry,
                    ", ".join(affected_words.get(token.id, ())),
                ]
                for token in removed
            ],
        ),
        Table(
            "Listed tokens that stay",
            ["id", "token", "because"],
            [[str(token.id), repr(token.token), token.reason] for token in selection.spared],
        ),
        Table(
            "Still spellable, the likeliest first",
            ["entry", "as", "because"],
            [[entry.entry, " ".join(map(repr, entry.tokens)), entry.reason] for entry in selection.survivors],
        ),
    ]
    for table in tables:
        if table.body:
            print_table(table, _MAX_PLAN_ROWS)
