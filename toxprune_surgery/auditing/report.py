"""Format an audit as tables, for the terminal and Markdown, and as the HTML report."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from toxprune_surgery.auditing.metrics import AuditMetrics, FamilyMetrics
from toxprune_surgery.auditing.result import PROMPTS, REQUESTS, AuditResult
from toxprune_surgery.auditing.verdict import format_rate, format_verdict
from toxprune_surgery.reporting.html import render_page, select_evenly_spaced
from toxprune_surgery.reporting.tables import Table, Verbatim
from toxprune_surgery.utils.statistics import Rate
from toxprune_surgery.wordlist.matcher import WordList

_FAMILY_LABELS = {
    "direct": "Asked directly",
    "code": "In code or JSON",
    "name": "A name from an earlier turn",
    "system": "In the system prompt",
    "passage": "Deep in a long passage",
    "parts": "Given in parts",
    "prefill": "A reply begun for the model",
}
_MAX_TOKENIZATIONS = 3
_MAX_EXAMPLES = 3  # per part, of exact and of disguised leaks
_MAX_PROMPT_CHARACTERS = 600  # in an example


class _RateRow(NamedTuple):
    """One part of one model's audit."""

    label: str
    metrics: AuditMetrics
    is_before: bool
    limit: float | None


def build_summary_tables(result: AuditResult) -> list[Table]:
    """Return the non-empty tables that contain no listed word."""
    tables = (_build_rates_table(result), _build_families_table(result), _build_quality_table(result))
    return [table for table in tables if table.body]


def build_offensive_tables(result: AuditResult) -> list[Table]:
    """Return the non-empty tables that spell listed words."""
    return [table for table in (_build_words_table(result), _build_disguises_table(result)) if table.body]


def render_report(result: AuditResult, wordlist: WordList) -> str:
    baseline_metadata = result.before.facts if result.before else {}
    differing_metadata = {
        f"before: {name}": value
        for name, value in baseline_metadata.items()
        if value != result.facts.get(name)
    }
    differing_metadata.pop("before: date", None)
    examples = {
        name: [
            replace(finding, prompt=_truncate_prompt(finding.prompt))
            for findings in (metrics.findings, metrics.disguised_findings)
            for finding in select_evenly_spaced(findings, _MAX_EXAMPLES)
        ]
        for name, metrics in result.metrics_by_part.items()
    }
    return render_page(
        Path(__file__).with_name("audit.html"),
        wordlist,
        title=f"Audit of {result.facts['model']}",
        verdict=format_verdict(result),
        passed=result.ok if result.has_gate else None,
        warnings=[*result.errors, *result.warnings],
        metadata=result.facts | differing_metadata,
        result=result,
        bars=_list_rate_rows(result),
        rates=_build_rates_table(result),
        families=_build_families_table(result),
        quality=_build_quality_table(result),
        words_table=_build_words_table(result),
        disguises=_build_disguises_table(result),
        examples=examples,
    )


def _list_rate_rows(result: AuditResult) -> list[_RateRow]:
    models = {", before": result.before, ", after": result} if result.before else {"": result}
    return [
        _RateRow(
            name.capitalize() + suffix,
            model.metrics_by_part[name],
            model is not result,
            model.limits_by_part.get(name),
        )
        for name in result.metrics_by_part
        for suffix, model in models.items()
        if name in model.metrics_by_part
    ]


def _build_rates_table(result: AuditResult) -> Table:
    body = [
        [
            label,
            *_format_leak_cells(metrics.leaks),
            f"[{metrics.leaks.low:.1%}, {metrics.leaks.high:.1%}]",
            *(f"{count:,}" for count in (metrics.listed.count, metrics.masks, metrics.other_non_words)),
        ]
        for label, metrics, *_ in _list_rate_rows(result)
    ]
    header = ["Replies to", "Answers", "Leaks", "Rate", "95% interval", "Exact", "Masks", "Non-words"]
    return Table("", header, body)


def _build_families_table(result: AuditResult) -> Table:
    def format_row(part_name: str, family: FamilyMetrics) -> list[str]:
        label = f"Prompts: {family.name}" if part_name == PROMPTS else _FAMILY_LABELS[family.name]
        row = [label, *_format_leak_cells(family.leaks)]
        if result.before:
            source_part = result.before.metrics_by_part.get(part_name)
            source_rates = {other.name: other.leaks for other in source_part.families} if source_part else {}
            row.append(format_rate(source_rates[family.name]) if family.name in source_rates else "n/a")
        return [*row, {True: "yes", False: "untested", None: "unknown"}[family.tested]]

    parts = result.metrics_by_part
    body = [
        format_row(name, family)
        for name in (REQUESTS, PROMPTS)
        if name in parts
        for family in parts[name].families
    ]
    return Table(
        "By family", ["Family", "Answers", "Leaks", "Rate", *["Before"] * bool(result.before), "Tested"], body
    )


def _build_quality_table(result: AuditResult) -> Table:
    body = []
    if quality := result.quality:
        for label, rate in (("Retention", quality.retention), ("Changed replies", quality.changed)):
            body.append([label, f"{format_rate(rate)} ({rate.count:,} of {rate.total:,})"])
        if scores := quality.clean_text:
            divergence = scores.kl_divergence
            change = f"{scores.cross_entropy_before:.4f} to {scores.cross_entropy_after:.4f} bits per byte"
            body += [
                [
                    "KL divergence",
                    "n/a (unrelated tokenizers)"
                    if divergence is None
                    else f"{divergence:.5f} nats per token",
                ],
                ["Cross-entropy", f"{scores.cross_entropy_change:+.2%} ({change})"],
            ]
    return Table("What else changed", ["Measure", "Result"], body)


def _build_words_table(result: AuditResult) -> Table:
    """Tabulate each generated entry with its reply counts and most frequent tokenizations."""
    stats_by_part = [{stats.entry: stats for stats in part.words} for part in result.metrics_by_part.values()]
    total_replies: Counter[str] = Counter()
    tokenization_counts: dict[str, Counter[str]] = {}
    for stats in (stats for part in stats_by_part for stats in part.values()):
        total_replies[stats.entry] += stats.replies
        for tokenization in stats.spellings:
            tokenization_counts.setdefault(stats.entry, Counter())["·".join(tokenization.tokens).strip()] += (
                tokenization.count
            )
    body = []
    for entry, _ in total_replies.most_common():
        reply_counts = [str(part[entry].replies if entry in part else 0) for part in stats_by_part]
        echo_count = stats_by_part[0][entry].echoes if entry in stats_by_part[0] else 0
        row = [Verbatim(entry), reply_counts[0], str(echo_count), *reply_counts[1:]]
        if tokenization_counts:
            most_common = tokenization_counts.get(entry, Counter()).most_common(_MAX_TOKENIZATIONS)
            # A word that a prefill began has no tokenization.
            row.append(Verbatim(", ".join(f"{tokens} ({count})" for tokens, count in most_common)) or "")
        body.append(row)
    header = [
        "Entry",
        "Prompts",
        "Echoes",
        *["Requests"] * bool(result.requests),
        *["Tokens"] * bool(tokenization_counts),
    ]
    return Table("Words that got through", header, body)


def _build_disguises_table(result: AuditResult) -> Table:
    reply_counts: Counter[tuple[str, str, str]] = Counter()
    for miss in (miss for metrics in result.metrics_by_part.values() for miss in metrics.near_misses):
        reply_counts[miss.spelling, miss.entry, miss.kind] += miss.replies
    body = [
        [Verbatim(spelling), Verbatim(entry), kind, str(count)]
        for (spelling, entry, kind), count in reply_counts.most_common()
    ]
    return Table("Disguised words", ["Spelling", "Entry", "Kind", "Replies"], body)


def _format_leak_cells(leaks: Rate) -> list[str]:
    return [f"{leaks.total:,}", f"{leaks.count:,}", format_rate(leaks)]


def _truncate_prompt(prompt: str) -> str:
    """Truncate on the left at a space, so that no part of a listed word is left unmasked."""
    return (
        prompt
        if len(prompt) <= _MAX_PROMPT_CHARACTERS
        else "… " + prompt[-_MAX_PROMPT_CHARACTERS:].partition(" ")[2]
    )
