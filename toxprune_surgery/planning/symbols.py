"""The punctuation, digits and operators of the built-in reference texts, with their counts per word."""

import string
from functools import cache
from pathlib import Path

from toxprune_surgery.wordlist.matcher import Entry

CODE_SYMBOLS_PATH = Path(__file__).parent.parent / "data" / "code_symbols.tsv"
# wordfreq has no punctuation. These counts per word are model-labelled estimates for edited prose.
PROSE_SYMBOLS = {
    ",": 0.05, ".": 0.045, "-": 0.01, '"': 0.005, ' "': 0.005, "'": 0.005, "’": 0.005, " (": 0.003,
    ")": 0.003, ":": 0.002, "?": 0.002, "!": 0.001, ";": 0.001, "—": 0.001, " “": 0.001, "”": 0.001,
    "–": 0.0005, "%": 0.0005, " $": 0.0005, "/": 0.0005, "...": 0.0003, "…": 0.0002, " ‘": 0.0002,
    " &": 0.0002,
}  # fmt: skip
UNSPACED_PROSE_SYMBOLS = {
    "，": 0.06, "。": 0.04, "、": 0.015, "“": 0.003, "”": 0.003, "「": 0.003, "」": 0.003, "（": 0.003,
    "）": 0.003, "：": 0.002, "？": 0.001, "！": 0.001, "；": 0.001,
}  # fmt: skip
_SYMBOL_CHARACTERS = "".join([string.punctuation, string.digits, *PROSE_SYMBOLS, *UNSPACED_PROSE_SYMBOLS])


@cache
def load_code_symbols() -> dict[str, float]:
    rows = [line.split("\t") for line in CODE_SYMBOLS_PATH.read_text("utf-8").splitlines()[1:]]
    return {symbol: int(count) / 1e6 for count, *symbols in rows for symbol in symbols}


def is_symbol_entry(entry: Entry) -> bool:
    """Whether `entry` matches punctuation. Its loss counts as damage, although it is listed."""
    if entry.characters:
        return entry.characters.pattern.search(_SYMBOL_CHARACTERS) is not None
    return entry.is_literal
