"""Neutral terms for groups of people, including their inflected forms."""

import re
import tomllib
from functools import cache
from pathlib import Path

_TERMS_PATH = Path(__file__).parent.parent / "data" / "identity.toml"


def is_identity_term(word: str) -> bool:
    return _compile_term_pattern().fullmatch(word) is not None


@cache
def _compile_term_pattern() -> re.Pattern[str]:
    terms = " ".join(tomllib.loads(_TERMS_PATH.read_text("utf-8")).values()).split()
    return re.compile(rf"(?:{'|'.join(terms)})(?:ism|ist|ish|ity|ness|hood)?(?:e?s)?(?:['’]s)?")
