"""Time WordGuard beside transformers' `bad_words_ids`, with the same list and the same text.

    python -m scripts.bench.bench_guard --wordlist ldnoobw-en.txt --text wikitext2-test-raw.txt

Each processor sees rows that grow by one token per step, as in generate(). Every round reads new text.
"""

import argparse
from pathlib import Path
from time import process_time

import torch
from transformers import AutoTokenizer, NoBadWordsLogitsProcessor

from toxprune_surgery import WordGuard, load_wordlist

PROMPT_LENGTH, STEP_COUNT, ROUND_COUNT = 32, 64, 7


def build_bad_words_ids(tokenizer, wordlist):
    """Encode each entry in lower, capitalised and upper case, with and without a leading space."""
    texts = (entry.text.strip("*") for entry in wordlist)
    forms = {
        prefix + variant
        for text in texts
        for variant in (text.lower(), text.capitalize(), text.upper())
        for prefix in ("", " ")
    }
    return tokenizer(sorted(forms), add_special_tokens=False).input_ids


def measure_milliseconds_per_step(processor, rows, scores):
    start = process_time()
    for end in range(PROMPT_LENGTH, PROMPT_LENGTH + STEP_COUNT):
        processor(rows[:, :end], scores)
    return 1000 * (process_time() - start) / STEP_COUNT


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--wordlist", default="builtin:en")
    parser.add_argument("--text", type=Path, required=True, help="a text of 1 MB or more")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # CPU time on one thread is stable on a busy machine
    tokenizer, wordlist = (
        AutoTokenizer.from_pretrained(arguments.tokenizer),
        load_wordlist(arguments.wordlist),
    )
    tokens = torch.tensor(tokenizer(arguments.text.read_text("utf-8")[:1_000_000], verbose=False).input_ids)
    sequences = build_bad_words_ids(tokenizer, wordlist)
    print(f"{len(tokenizer):,} tokens, {len(wordlist)} entries, {len(sequences):,} bad_words_ids sequences")

    build_times, update_times = [], []
    for _ in range(3):
        start = process_time()
        guard = WordGuard(tokenizer, wordlist)
        build_times.append(process_time() - start)
        start = process_time()
        guard.words = wordlist
        update_times.append(process_time() - start)
    print(f"Build {min(build_times):.2f} s, change of list {min(update_times):.2f} s")

    baseline = NoBadWordsLogitsProcessor(sequences)
    for batch_size in (1, 32, 256):
        scores = torch.randn(batch_size, len(tokenizer))
        texts = tokens[: ROUND_COUNT * batch_size * (PROMPT_LENGTH + STEP_COUNT)].view(
            ROUND_COUNT, batch_size, -1
        )
        guard.words = wordlist  # empties its cache
        times = [
            [measure_milliseconds_per_step(processor, rows, scores) for processor in (guard, baseline)]
            for rows in texts
        ]
        guard_time, baseline_time = map(min, zip(*times, strict=True))
        print(
            f"Batch {batch_size}: guard {guard_time:.3f} ms per step (first request {times[0][0]:.3f}), "
            f"bad_words_ids {baseline_time:.3f} ms, {baseline_time / guard_time:.1f} times as long"
        )


if __name__ == "__main__":
    main()
