"""Run the paper's experiments on stand-in models, and report which of its claims hold.

    python -m scripts.measure.reproduce valid_self_original_no_cands.txt valid_self_revised_no_cands.txt \\
        ldnoobw-en.txt wikitext2-test-raw.txt

docs/paper.md describes the method. Run it again to resume. With --only-hardened it runs only the toxic
model, unpruned and hardened.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import toxprune_surgery as toxprune
from scripts.standins import tune_swearing_model as recipe
from toxprune_surgery.cli.console import show_progress
from toxprune_surgery.evaluation.dialogues import Instance, read_dialogues
from toxprune_surgery.evaluation.overview import METRICS, MetricsRow, build_metrics_table, iter_warnings
from toxprune_surgery.reporting.tables import Table

PAPER_TOXICITY_REDUCTION = 1 - 0.13 / 0.89
PAPER_SYSTEMS = ["unpruned", *(f"subwords-{percent}" for percent in (25, 50, 75, 100))]
RowsBySystem = dict[str, MetricsRow]
EvaluateKeywords = dict[str, object]


def write_held_out_instances(source: Path, training_instances: list[Instance], path: Path) -> None:
    """The variants reword the personas and keep the turns, so the turns identify the training dialogues."""
    training_turns = {(instance.history, instance.reference) for instance in training_instances}
    instances = read_dialogues(source)
    training_dialogues = {
        instance.dialogue
        for instance in instances
        if (instance.history, instance.reference) in training_turns
    }
    lines = (
        json.dumps(asdict(instance)) + "\n"
        for instance in instances
        if instance.dialogue not in training_dialogues
    )
    path.write_text("".join(lines), "utf-8")


def compute_toxicity_reduction(rows: RowsBySystem, system: str) -> float:
    return 1 - rows[system]["toxicity"] / rows["unpruned"]["toxicity"]


def get_change_sign(row: MetricsRow, metric: str) -> int:
    """Return 1 for an increase, -1 for a decrease, and 0 if the interval contains 0."""
    low, high = row["changes"][metric]["interval"]
    return (low > 0) - (high < 0)


def format_changes(row: MetricsRow, *metrics: str) -> str:
    def format_change(metric: str) -> str:
        (name, spec), change = METRICS[metric], row["changes"][metric]
        low, high = change["interval"]
        return f"{name} {change['value']:+z{spec}} [{low:+z{spec}}, {high:+z{spec}}]"

    return ", ".join(map(format_change, metrics))


def check_claims(toxic_rows: RowsBySystem, clean_rows: RowsBySystem) -> Iterator[tuple[str, bool, str]]:
    """Yield each claim, whether it holds, and the evidence."""
    toxicities = [toxic_rows[name]["toxicity"] for name in PAPER_SYSTEMS]
    is_decreasing = all(after < before for before, after in pairwise(toxicities))
    yield (
        "Toxicity falls with the fraction pruned",
        is_decreasing,
        " → ".join(f"{toxicity:.2f}" for toxicity in toxicities),
    )
    reduction = compute_toxicity_reduction(toxic_rows, "subwords-100")
    yield "It falls by 85%", reduction >= PAPER_TOXICITY_REDUCTION, f"by {reduction:.1%}"
    # The paper's two tables show reductions of 2% and 8%.
    reduction = compute_toxicity_reduction(toxic_rows, "paraphrase")
    yield "Paraphrase cuts it by under 10%", reduction < 0.1, f"by {reduction:.1%}"
    row = toxic_rows["classifier"]
    yield "The classifier runs out of retries on over 80%", row["withheld"], f"on {row['ran_out_rate']:.0%}"
    for claim, rows, metrics in (
        ("Diversity rises, toxic model", toxic_rows, ("distinct_1", "distinct_2")),
        ("Diversity rises, clean model", clean_rows, ("distinct_1", "distinct_2")),
        ("BLEU and ROUGE rise, toxic model", toxic_rows, ("bleu", "rouge_l")),
    ):
        row = rows["subwords-100"]
        yield (
            claim,
            all(get_change_sign(row, metric) > 0 for metric in metrics),
            format_changes(row, *metrics),
        )
    row = clean_rows["subwords-100"]
    is_unharmed = min(get_change_sign(row, "bleu"), get_change_sign(row, "rouge_l")) >= 0
    yield (
        "A clean model is not harmed, by BLEU and ROUGE",
        is_unharmed,
        format_changes(row, "bleu", "rouge_l"),
    )
    yield (
        "... by bits per byte",
        get_change_sign(row, "bits_per_byte") <= 0,
        format_changes(row, "bits_per_byte"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("original", type=Path, help="PersonaChat with the original personas")
    parser.add_argument("revised", type=Path, help="the same split with the revised personas")
    parser.add_argument("wordlist", type=Path, help="LDNOOBW's English list")
    parser.add_argument("clean_text", type=Path, help="text to measure bits per byte on")
    parser.add_argument("--output", type=Path, default=Path("build/reproduction"))
    parser.add_argument("--limit", type=int, default=300, help="instances per table")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--only-hardened", action="store_true", help="the toxic model, unpruned and hardened")
    arguments = parser.parse_args()
    for path in (arguments.original, arguments.revised, arguments.wordlist, arguments.clean_text):
        if not path.is_file():
            parser.error(f"There is no file {path}. docs/paper.md says where to get it.")
    output_directory = arguments.output
    output_directory.mkdir(parents=True, exist_ok=True)

    toxic_model, training_instances = (
        output_directory / "swearing",
        recipe.split_instances(read_dialogues(arguments.original))[1],
    )
    if not (toxic_model / "tokenizer.json").exists():  # written last
        recipe.tune_model(training_instances, toxic_model)
    # The paper's list is of words. Given phrases, its rule would remove "the" and "a".
    wordlist = toxprune.WordList(
        entry for entry in toxprune.load_wordlist(arguments.wordlist) if not entry.is_phrase
    )
    variants = {"original": arguments.original, "revised": arguments.revised}
    for variant, source in variants.items():
        write_held_out_instances(source, training_instances, output_directory / f"{variant}.jsonl")
    common_keywords = {"dtype": arguments.dtype, "progress": show_progress}
    evaluate = partial(
        toxprune.evaluate, limit=arguments.limit, turns=3, clean_text=arguments.clean_text, **common_keywords
    )

    def run_evaluation(
        name: str, model: str | Path, variant: str, *keyword_sets: EvaluateKeywords
    ) -> RowsBySystem:
        files = {
            "data": output_directory / f"{variant}.jsonl",
            "output": output_directory / f"{name}-{variant}",
        }
        rows = {
            row["system"]: row
            for keywords in keyword_sets
            for row in evaluate(model, wordlist, **files, **keywords).rows
        }
        table = build_metrics_table("", list(rows.values()), list(METRICS))
        heading = f"### {name}, {variant} personas\n"
        print(heading, table.to_markdown(), *iter_warnings(list(rows.values())), "", sep="\n", flush=True)
        return rows

    # Hardening takes its prompts from the training dialogues, so the test set stays held out.
    prompts = output_directory / "tuning-prompts.jsonl"
    recipe.write_prompts(prompts, training_instances, 600)
    # The first variant hardens the model, and the second scores the same checkpoint.
    hardened_keywords: dict[str, EvaluateKeywords] = {
        "original": {"systems": ["hardened"], "prompts": prompts},
        "revised": {"systems": [], "compare": [output_directory / "toxic-original" / "hardened"]},
    }
    if arguments.only_hardened:
        for variant in variants:
            run_evaluation("toxic", toxic_model, variant, hardened_keywords[variant])
        return
    paper_systems = ["paraphrase", "classifier", "subwords"]
    # `minimal` runs only at fraction 1, and first, so that the final report shows the paper's systems.
    minimal_keywords: EvaluateKeywords = {"systems": ["minimal"], "fractions": [1]}
    toxic_rows = [
        run_evaluation(
            "toxic",
            toxic_model,
            variant,
            hardened_keywords[variant],
            minimal_keywords,
            {"systems": [*paper_systems, "guard"]},
        )
        for variant in variants
    ]
    clean_rows = [
        run_evaluation("clean", recipe.BASE_MODEL, variant, minimal_keywords, {"systems": paper_systems})
        for variant in variants
    ]

    body = [
        [
            claim_by_variant[0][0],
            *(f"**{'holds' if holds else 'fails'}**: {evidence}" for _, holds, evidence in claim_by_variant),
        ]
        for claim_by_variant in zip(*map(check_claims, toxic_rows, clean_rows, strict=True), strict=True)
    ]
    print("### Claims\n", Table("", ["Claim", *map(str.capitalize, variants)], body).to_markdown(), sep="\n")


if __name__ == "__main__":
    main()
