"""Compare the CPU time to encode clean text with and without an input mask.

python -m scripts.bench.bench_mask HuggingFaceTB/SmolLM2-135M-Instruct wikitext2-test-raw.txt
"""

import argparse
import time
from pathlib import Path
from typing import Any

import orjson
import tokenizers

from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.masking.normalizer import build_mask_step, set_mask_steps
from toxprune_surgery.masking.pattern import build_pattern
from toxprune_surgery.wordlist.loader import load_wordlist

_ROUND_COUNT = 5


def measure_cpu_seconds(tokenizer: Any, texts: list[str]) -> float:
    start = time.process_time()
    for text in texts:
        tokenizer.encode(text)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--wordlist", default="builtin:en")
    parser.add_argument("--lines", type=int, default=1000)
    arguments = parser.parse_args()
    wordlist = load_wordlist(arguments.wordlist)
    lines = arguments.text.read_text("utf-8").splitlines()
    texts = [line for line in lines if line.strip() and not wordlist.holds(line)][: arguments.lines]
    spec = ModelSource.open(arguments.model).read_json("tokenizer.json")
    step = build_mask_step(build_pattern(wordlist), "***")
    plain, masked = (
        tokenizers.Tokenizer.from_buffer(orjson.dumps(content))
        for content in (spec, set_mask_steps(spec, [step]))
    )
    changed_count = sum(plain.encode(text).ids != masked.encode(text).ids for text in texts)
    # The rounds alternate, so that a change in machine load affects both tokenizers.
    rounds = [
        [measure_cpu_seconds(tokenizer, texts) for tokenizer in (plain, masked)] for _ in range(_ROUND_COUNT)
    ]
    plain_seconds, masked_seconds = map(min, zip(*rounds, strict=True))
    ratio = masked_seconds / plain_seconds
    print(f"{len(texts):,} lines, {sum(map(len, texts)):,} characters, {changed_count} with different ids")
    print(f"regex: {len(step['pattern']['Regex']):,} characters for {len(wordlist):,} entries")
    print(f"{plain_seconds:.3f} s plain, {masked_seconds:.3f} s masked: {ratio:.2f} times")


if __name__ == "__main__":
    main()
