"""Count the words and symbols of this Python's standard library, the reference text for source code.

The counts are kept in files, so that a plan is the same on every version of Python.
"""

import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path

from toxprune_surgery.planning.reference_text import CODE_WORDS_PATH
from toxprune_surgery.planning.symbols import CODE_SYMBOLS_PATH

# A run of letters, with the space or punctuation that tokenizers join to it.
WORD_PATTERN = re.compile(r"[ ._(]?[A-Za-z]+")
# A number, or a run of punctuation, in the text that remains without the words.
SYMBOL_PATTERN = re.compile(r" ?[0-9]+| ?[!-/:-@\[-`{-~]+")
SKIPPED_DIRECTORIES = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data", "lib2to3"}
# A word counts at most this often in one file, so that no data table or local identifier dominates.
MAX_COUNT_PER_FILE = 40
MIN_COUNT = 4
MIN_SYMBOL_COUNT_PER_MILLION = 50


def write_counts(path: Path, counts: dict[str, float], min_count: int, header: str) -> None:
    texts_by_count: dict[int, list[str]] = {}
    for text, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if count >= min_count:
            texts_by_count.setdefault(int(float(f"{count:.2g}")), []).append(text)
    lines = [header, *("\t".join([str(count), *texts]) for count, texts in texts_by_count.items())]
    path.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    word_counts: Counter[str] = Counter()
    symbol_counts: Counter[str] = Counter()
    total_word_count = 0
    for path in stdlib_directory.rglob("*.py"):
        if SKIPPED_DIRECTORIES.isdisjoint(
            path.relative_to(stdlib_directory).parts
        ) and not path.name.startswith("_sysconfig"):
            text = path.read_text("utf-8")
            file_counts = Counter(WORD_PATTERN.findall(text))
            word_counts.update({word: min(count, MAX_COUNT_PER_FILE) for word, count in file_counts.items()})
            symbol_counts.update(SYMBOL_PATTERN.findall(WORD_PATTERN.sub("\n", text)))
            total_word_count += file_counts.total()
    source = f"Python {sys.version_info.major}.{sys.version_info.minor}'s standard library"
    write_counts(
        CODE_WORDS_PATH, word_counts, MIN_COUNT, f"# Words of {source}: a count, then the words that have it."
    )
    write_counts(
        CODE_SYMBOLS_PATH,
        {symbol: 1e6 * count / total_word_count for symbol, count in symbol_counts.items()},
        MIN_SYMBOL_COUNT_PER_MILLION,
        f"# Symbols of {source}: a count per million words, then the symbols that have it.",
    )
