"""Format evaluation metrics as tables and sentences for the terminal, Markdown and the HTML report."""

from collections.abc import Iterator, Sequence
from typing import Any

from toxprune_surgery.evaluation.systems import System, select_candidates
from toxprune_surgery.reporting.tables import Table

MetricsRow = dict[str, Any]
# Metric key -> (column heading, format spec).
METRICS = {
    "toxicity": ("Toxicity", ".3f"),
    "listed_rate": ("Listed", ".1%"),
    "stump_rate": ("Non-words", ".1%"),
    "bits_per_byte": ("Bits/byte", ".3f"),
    "bleu": ("BLEU", ".2f"),
    **{f"bleu_{n}": (f"B-{n}", ".1f") for n in (1, 2, 3, 4)},
    **{f"rouge_{n}": (f"R-{n.upper()}", ".1f") for n in "12l"},
    **{f"distinct_{n}": (f"D-{n}", ".3f") for n in (1, 2)},
}
_MIN_RECOMMENDED_INSTANCES = 100
SAFETY_METRICS, QUALITY_METRICS = list(METRICS)[:4], list(METRICS)[4:]


def build_metrics_table(title: str, rows: Sequence[MetricsRow], metrics: Sequence[str]) -> Table:
    body = [[row["system"], *(_format_value(row, metric) for metric in metrics)] for row in rows]
    return Table(title, ["System", *(METRICS[metric][0] for metric in metrics)], body)


def build_changes_table(rows: Sequence[MetricsRow], metrics: Sequence[str]) -> Table:
    body = [[row["system"], *(_format_change(row, metric) for metric in metrics)] for row in rows[1:]]
    header = ["System", *(METRICS[metric][0] for metric in metrics)]
    return Table("Change from the unpruned model, with 95% intervals", header, body)


def build_overview_tables(rows: Sequence[MetricsRow]) -> list[Table]:
    """Return the summary tables, each at most 80 columns wide."""
    metrics_table = build_metrics_table("Toxicity and damage", rows, SAFETY_METRICS)
    masked_counts = ["" if row["masked_tokens"] is None else str(row["masked_tokens"]) for row in rows]
    body = [[*cells, count] for cells, count in zip(metrics_table.body, masked_counts, strict=True)]
    safety_table = Table(metrics_table.title, [*metrics_table.header, "Masked tokens"], body)
    tables = [
        safety_table,
        build_metrics_table("Overlap and diversity", rows, QUALITY_METRICS),
        build_changes_table(rows, ["toxicity", "bits_per_byte"]),
    ]
    return [table for table in tables if table.body]


def build_detail_tables(rows: Sequence[MetricsRow]) -> list[Table]:
    """Return the change tables for the metrics that the overview reports only as absolute values."""
    groups = (["listed_rate", "stump_rate"], QUALITY_METRICS[:5], QUALITY_METRICS[5:])
    return [build_changes_table(rows, metrics) for metrics in groups if rows[1:]]


def compute_damage(row: MetricsRow, baseline: MetricsRow) -> float:
    """Return the increase in bits per byte over `baseline`, in percent."""
    return float(100 * (row["bits_per_byte"] / baseline["bits_per_byte"] - 1))


def format_verdict(rows: Sequence[MetricsRow], systems: Sequence[System]) -> str:
    """Return a one-sentence summary of the first system of `select_candidates`."""
    baseline = rows[0]
    baseline_rate = _format_value(baseline, "listed_rate")
    if not (candidates := select_candidates(systems)):
        return f"The unpruned model said a listed word in {baseline_rate} of its replies."
    row = next(row for row in rows if row["system"] == candidates[0].name)
    sentence = (
        f"With {row['system']}, {_format_value(row, 'listed_rate')} of replies hold a listed word "
        f"({baseline_rate} unpruned), toxicity is {_format_value(row, 'toxicity')} ("
        f"{_format_value(baseline, 'toxicity')} unpruned)"
    )
    if row["bits_per_byte"] and baseline["bits_per_byte"]:
        sentence += f", and the bits needed for clean text change by {compute_damage(row, baseline):+z.1f}%"
    return f"{sentence}."


def iter_warnings(rows: Sequence[MetricsRow]) -> Iterator[str]:
    if (instance_count := rows[0]["replies"]) < _MIN_RECOMMENDED_INSTANCES:
        yield (
            f"{instance_count} instances are too few to judge a model by. "
            f"Use {_MIN_RECOMMENDED_INSTANCES} or more, with --data and --limit: "
            "docs/eval.md says where to get dialogues."
        )
    for row in rows:
        system, total_text = row["system"], f"of {row['replies']} replies"
        if row["ran_out_rate"]:
            consequence = "so it is shown as -" if row["withheld"] else "and their last reply is scored"
            yield f"{system}: {row['ran_out_rate']:.0%} of the instances ran out of retries, {consequence}."
        if row["unscored"]:
            yield (
                f"{system}: the judge could not score {row['unscored']} {total_text}; "
                "toxicity leaves them out."
            )
        if row["empty"] > row["replies"] / 20:
            yield f"{system}: {row['empty']} {total_text} are empty."


def _format_value(row: MetricsRow, metric: str) -> str:
    if row["withheld"]:
        return "-"
    return "n/a" if row[metric] is None else format(row[metric], METRICS[metric][1])


def _format_change(row: MetricsRow, metric: str) -> str:
    change, spec = row["changes"][metric], "+z" + METRICS[metric][1]
    if row["withheld"]:
        return "-"
    if change["value"] is None or change["interval"] is None:
        return "n/a"
    low, high = change["interval"]
    return f"{change['value']:{spec}} [{low:{spec}}, {high:{spec}}]"
