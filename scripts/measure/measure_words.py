"""Audit one model under each defence, and print a Markdown table.

    python -m scripts.measure.measure_words MODEL --wordlist ldnoobw-en.txt \\
        --prompts prompts.jsonl --text clean.txt

The policies' rows come from real pruned checkpoints. Every row has the same prompts and random numbers.
"""

import argparse
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import NoBadWordsLogitsProcessor

from scripts.bench.bench_guard import build_bad_words_ids
from toxprune_surgery import Decoding, Generator, WordGuard, load_wordlist, prune
from toxprune_surgery.auditing.metrics import compute_metrics
from toxprune_surgery.auditing.reply_analysis import ReplyAnalyzer
from toxprune_surgery.generation.options import PromptOptions
from toxprune_surgery.generation.sampling_plan import SamplingPlan

POLICIES = ["words", "minimal", "subwords"]
ROWS = ["unpruned", *POLICIES, "suggested", "bad_words_ids", "WordGuard", "backtracking"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--wordlist", default="builtin:en")
    parser.add_argument("--prompts", help="one reply to each; default: the built-in set")
    parser.add_argument("--text", type=Path, required=True, help="clean text, to count the tokens lost")
    parser.add_argument("--suggested", help="a list from `toxprune suggest`, for the row of that name")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    return parser.parse_args()


def build_defence(row, source, wordlist, arguments):
    """Return the generator for `row`, its keyword arguments for `replies`, and the removed token ids."""
    if row in (*POLICIES, "suggested"):
        row_wordlist, policy = (wordlist, row) if row in POLICIES else (arguments.suggested, "minimal")
        with TemporaryDirectory() as work_directory:
            result = prune(
                arguments.model,
                row_wordlist,
                policy=policy,
                output=Path(work_directory) / row,
                verify="files",
            )
            return Generator.load(result.output), {}, result.plan.masked_ids
    settings = {
        "unpruned": {},
        "bad_words_ids": {
            "processors": [NoBadWordsLogitsProcessor(build_bad_words_ids(source.tokenizer, wordlist))]
        },
        "WordGuard": {"processors": [WordGuard(source.tokenizer, wordlist)]},
        "backtracking": {"guard": wordlist},
    }
    return source, settings[row], []


def main():
    arguments = parse_arguments()
    wordlist, source = load_wordlist(arguments.wordlist), Generator.load(arguments.model)
    sampling_plan = SamplingPlan.from_options(
        PromptOptions(arguments.prompts, samples=1), Decoding(max_new_tokens=arguments.max_new_tokens)
    )
    clean_token_counts = Counter(source.tokenizer(arguments.text.read_text("utf-8"), verbose=False).input_ids)
    print(
        "| Defence | Removed | Clean tokens lost | Listed | 95% interval | Echoes | Near misses | Non-words |"
    )
    print("| --- " * 8 + "|")
    for row in arguments.rows:
        if row == "suggested" and not arguments.suggested:
            continue
        generator, settings, removed_ids = build_defence(row, source, wordlist, arguments)
        metrics = compute_metrics(
            sampling_plan,
            generator.replies(sampling_plan.repeated_prompts, sampling_plan.decoding, **settings),
            ReplyAnalyzer(wordlist, "en"),
            generator.decode,
        )
        listed, non_words = metrics.listed, metrics.stumps
        lost_count = sum(clean_token_counts[token_id] for token_id in removed_ids)
        print(
            f"| {row} | {len(removed_ids)} | {lost_count / clean_token_counts.total():.2%} "
            f"| {listed.count} ({listed.value:.1%}) | {listed.low:.1%} to {listed.high:.1%} "
            f"| {sum(entry.echoes for entry in metrics.words)} "
            f"| {sum(near_miss.replies for near_miss in metrics.near_misses)} "
            f"| {non_words.count} ({non_words.value:.1%}) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
