"""Read text files in any encoding, and format text for display."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from toxprune_surgery.utils.errors import ToxPruneError

STDIN = "-"
# For a five-word list, correct detections have a confidence above 0.01, and spurious ones far below this.
_MIN_ENCODING_CONFIDENCE = 0.001
# Terminal control codes, and the bidirectional formatting characters that reorder displayed text.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace control characters with Python escapes such as \\x1b. Tabs and newlines are kept."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def format_truncated_list[T](
    items: Sequence[T], limit: int = 5, *, formatter: Callable[[T], str] = repr
) -> str:
    """Join the first `limit` items and count the rest: "'a', 'b' and 3 more"."""
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(formatter, items[:limit])) + suffix


def split_passages(text: str) -> list[str]:
    """Split each line into passages of at most 200 characters, at whitespace where possible."""
    return re.findall(r"\S.{0,199}(?<=\S)(?!\S)|\S{200}", text)


def get_display_name(path: str | Path) -> str:
    return "standard input" if str(path) == STDIN else str(path)


def read_text(path: str | Path, *, max_megabytes: int = 256) -> str:
    """Decode a file in its detected encoding and normalize line endings to "\\n". "-" is standard input."""
    import chardet

    name = get_display_name(path)
    data = _read_bytes(path, max_megabytes)
    detection = chardet.detect(
        data, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, max_bytes=len(data) or 1
    )
    encoding = detection["encoding"]
    if encoding is None or detection["confidence"] < _MIN_ENCODING_CONFIDENCE:
        raise ToxPruneError(f"{name} is not text in a known encoding. Save it as UTF-8 text or CSV.")
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise ToxPruneError(f"{name} is not valid {encoding} text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: str | Path, max_megabytes: int) -> bytes:
    max_bytes = max_megabytes * 10**6
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == STDIN else Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ToxPruneError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise ToxPruneError(
            f"{get_display_name(path)} is over the limit of {max_megabytes} MB. Use a smaller file."
        )
    return data
