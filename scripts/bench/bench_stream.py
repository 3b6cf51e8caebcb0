"""Time the stream filter on clean text, and backtracking on replies of growing length.

    python -m scripts.bench.bench_stream --text wikitext2-test-raw.txt

Backtracking is timed without a model: it is given the text's tokens one by one.
"""

import argparse
from pathlib import Path
from time import process_time

from transformers import AutoTokenizer

from toxprune_surgery import Decoding, StreamFilter, load_wordlist
from toxprune_surgery.generation.sequence_state import GuardedSequenceState, SequenceConfig
from toxprune_surgery.wordlist.scanner import Scanner

ROUND_COUNT, CHUNK_LENGTH, TOKEN_CHUNK_COUNT = 9, 4096, 20_000
EXCEPTIONS = ["Moby Dick", "magna cum laude", "Amazon rainforest"]


def measure_min_seconds(action):
    times = []
    for _ in range(ROUND_COUNT):
        start = process_time()
        action()
        times.append(process_time() - start)
    return min(times)


def measure_filter_seconds(stream_filter, chunks):
    return measure_min_seconds(lambda: list(stream_filter.filter(chunks)))


def replay_with_backtracking(tokenizer, wordlist, tokens):
    config = SequenceConfig(tokenizer.decode, (), Decoding(max_new_tokens=len(tokens) + 1))
    sequence = GuardedSequenceState(config, Scanner(wordlist))
    for token in tokens:
        sequence.append_token(token)
    sequence.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--wordlist", default="builtin:en")
    parser.add_argument("--text", type=Path, required=True, help="a text of 200 kB or more")
    arguments = parser.parse_args()
    tokenizer, wordlist = (
        AutoTokenizer.from_pretrained(arguments.tokenizer),
        load_wordlist(arguments.wordlist),
    )
    text = "\n".join(
        line for line in arguments.text.read_text("utf-8").split("\n") if not wordlist.holds(line)
    )
    tokens = tokenizer(text[:200_000], verbose=False).input_ids
    chunks = [text[start : start + CHUNK_LENGTH] for start in range(0, len(text), CHUNK_LENGTH)]
    token_texts = tokenizer.decode([[token] for token in tokens[:TOKEN_CHUNK_COUNT]])
    stream_filters = {
        "Filter": StreamFilter(wordlist),
        "Case-sensitive": StreamFilter(wordlist, case_sensitive=True),
        "With exceptions": StreamFilter(wordlist, keep=EXCEPTIONS),
        **{f"With {name}": StreamFilter([wordlist, name]) for name in ("script:Han", "builtin:emoji")},
    }
    for name, stream_filter in stream_filters.items():
        megabytes_per_second = len(text.encode()) / measure_filter_seconds(stream_filter, chunks) / 1e6
        microseconds = 1e6 * measure_filter_seconds(stream_filter, token_texts) / len(token_texts)
        print(
            f"{name}: {megabytes_per_second:.1f} MB/s in chunks of {CHUNK_LENGTH:,} characters, "
            f"{microseconds:.1f} µs per one-token chunk"
        )
    for length in (1000, 2000, 4000, 8000):
        seconds = measure_min_seconds(
            lambda length=length: replay_with_backtracking(tokenizer, wordlist, tokens[:length])
        )
        print(f"Backtracking, {length:,} tokens: {seconds:.3f} s")


if __name__ == "__main__":
    main()
