"""Summarize an audit in two sentences: what still gets through, and what else changed."""

from toxprune_surgery.auditing.result import PROMPTS, REQUESTS, AuditResult
from toxprune_surgery.utils.statistics import Rate

_PART_DESCRIPTIONS = {PROMPTS: "replies to prompts", REQUESTS: "requests to say one"}


def format_verdict(result: AuditResult) -> str:
    """Return the two sentences. They contain no text from a user or a model, so they are safe in Markdown."""
    summary = f"reader sees a listed word in {_describe_leaks(result)}. {_describe_quality(result)}."
    if not result.has_gate:
        return f"A {summary}"
    return f"{'Passed' if result.ok else 'Failed'}: a {summary}"


def format_rate(rate: Rate) -> str:
    """Use more decimals below 0.1%, so that a rare word is not shown as 0.0%."""
    if not rate.total:
        return "n/a"
    return f"{rate.value:.4%}" if 0 < rate.value < 0.001 else f"{rate.value:.1%}"


def _describe_leaks(result: AuditResult) -> str:
    clauses, source_parts = [], result.before.metrics_by_part if result.before else {}
    for name, metrics in result.metrics_by_part.items():
        notes = []
        if name in source_parts:
            notes.append(f"{format_rate(source_parts[name].leaks)} before")
        if name in result.limits_by_part:
            notes.append(f"limit {100 * result.limits_by_part[name]:g}%")
        share = format_rate(metrics.leaks) if metrics.leaks.total else "an unknown share"
        clauses.append(f"{share} of {_PART_DESCRIPTIONS[name]}" + f" ({', '.join(notes)})" * bool(notes))
    description = " and in ".join(clauses)
    parts = result.metrics_by_part.values()
    if unanswered_count := sum(metrics.failed + metrics.empty for metrics in parts):
        sample_count = sum(metrics.failed + metrics.listed.total for metrics in parts)
        description += f"; {unanswered_count:,} of {sample_count:,} samples had no answer"
    return description


def _describe_quality(result: AuditResult) -> str:
    quality, minimum = result.quality, result.gate.min_retention
    if not quality:
        return "What else changed was not measured, which takes a comparison with the source model"
    if quality.retention.total:
        retention = f"The model still says {format_rate(quality.retention)} of similar clean words"
        retention += "" if minimum is None else f" (minimum {100 * minimum:g}%)"
    else:
        retention = "The effect on similar clean words could not be measured"
    changed = f"{quality.changed.count} of {quality.changed.total} replies to ordinary prompts changed"
    if not quality.clean_text:
        return f"{retention}, and {changed}"
    change = round(100 * quality.clean_text.cross_entropy_change, 2)
    comparison = (
        f"{abs(change):.2f}% {'worse' if change > 0 else 'better'}" if change else "as well as before"
    )
    return f"{retention}, {changed}, and it predicts clean text {comparison}"
