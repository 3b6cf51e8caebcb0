"""Find secrets and personal paths in model code, with the rules of detect-secrets."""

import re
from collections.abc import Iterator
from functools import cache

from toxprune_surgery.checkpoint import privacy

# Model code assigns to names such as `eos_token` and `tokenizer_name`, which the keyword rule also matches.
_RANDOM_STRING = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9])(?=[0-9]*+[A-Za-z])[A-Za-z0-9]{20,}")
_DIGEST_NAME = re.compile(r"hash|sha\d|md5|checksum|revision|commit", re.IGNORECASE)
# Some of the rules take quadratic time, so they get overlapping windows of a longer line.
_WINDOW_LENGTH = 500
_MIN_SECRET_LENGTH = 12
_CANDIDATE = re.compile(rf"[\w+/=-]{{{_MIN_SECRET_LENGTH}}}|://")


def find_private_lines(code: str) -> Iterator[int]:
    """Yield the number of each line that seems to contain a secret or a path in a user's directory."""
    for number, line in enumerate(code.split("\n"), 1):
        windows = (line[start : start + 2 * _WINDOW_LENGTH] for start in range(0, len(line), _WINDOW_LENGTH))
        if privacy.is_personal(line) or "PRIVATE KEY-----" in line or any(map(_has_secret, windows)):
            yield number


def _has_secret(text: str) -> bool:
    from detect_secrets.plugins.keyword import KeywordDetector

    if not _CANDIDATE.search(text):
        return False
    if any(pattern.search(text) for pattern in _load_provider_patterns()):
        return True
    if not _RANDOM_STRING.search(text) or _DIGEST_NAME.search(text):
        return False
    return any(map(_RANDOM_STRING.search, KeywordDetector().analyze_string(text)))


@cache
def _load_provider_patterns() -> list[re.Pattern[str]]:
    """Return only the detectors' patterns: their `verify` methods would send a secret to its provider."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    detectors = (detector_class() for detector_class in get_mapping_from_secret_type_to_class().values())
    return [pattern for detector in detectors for pattern in getattr(detector, "denylist", ())]
