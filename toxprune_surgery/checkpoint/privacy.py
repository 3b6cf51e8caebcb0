"""Find access tokens and local paths in the text and settings that are published with a model."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from toxprune_surgery.tokenizer.vocabulary import Json

REDACTION_MARK = "███"

# Every prune applies these. Model code also gets the larger rule set in `code_scan`.
_SECRET_REGEX = r"""
    \b(?:hf|api_org)_[A-Za-z0-9]{20,}                               # Hugging Face
  | \b(?:gh[pousr]|github_pat)_\w{20,}                              # GitHub
  | \bsk-(?=[\w-]{0,64}(?:[A-Z]|[a-z0-9]{32}))[\w-]{20,}            # OpenAI and others
  | \bA[KS]IA[A-Z0-9]{16}\b                                         # AWS
  | (?<=://)[^\s/:@"'{$]+:[^\s/@"'{$]+(?=@)                         # user:password in a URL
"""
_TAIL = r"""[^\s)\]}"'`<>,;]+"""
# A path does not start inside a word, a relative path, a tag or a URL. Trainers write path links as `//`.
_START = r"""(?:file://|(?<![\w.~<>)\]}*-])(?<!:)(?<!:/))"""
# Below these roots, the next segment is usually a user's or a team's name.
_HOME_ROOTS = r"home\d*|Users|scratch\d*|fsx|lustre|(?:gp|cp|n|e|z|beeg|petrel|(?:apd)?ceph)fs[\w-]*"
_STORAGE_ROOTS = r"(?:root|mnt|data|media|workspace|cluster|share|shared|storage|raid|nas|ssd|Volumes)\d*"
_PLACEHOLDER = r"(?:\.|(?:user(?:_?name)?|you|your\w*|me|xxx+|path/to)\b|[{$%])"
# Code builds and tests paths of its own, so only those that point to a user's directory count.
_PERSONAL_PATH_REGEX = rf"""
    {_START} /(?:{_HOME_ROOTS})/ (?!{_PLACEHOLDER}) {_TAIL}
  | {_START} /(?:{_STORAGE_ROOTS})/ (?!{_PLACEHOLDER}) [\w.-]+/ {_TAIL}
  | \b[A-Z]:[\\/]+Users[\\/]+ (?!{_PLACEHOLDER}) {_TAIL}
"""
# System directories, and the usual first segments of an example path or a web route.
_PUBLIC_ROOTS = "bin|dev|etc|lib|proc|sys|usr|path|v[0-9]+|api|chat|blob|resolve|docs"
# The target of a link is relative to the Hub, as in [data](/datasets/allenai/c4).
# In `Q:\n{question}` the backslash is an escape, so a Windows path needs one that starts no escape.
_LOCAL_PATH_REGEX = rf"""
    {_PERSONAL_PATH_REGEX}
  | {_START} (?<!\]\() (?<!\]:[ ]) (?<!href=["']) (?<!src=["'])
    /(?!(?:{_PUBLIC_ROOTS})/) (?![\d.-]*/) [\w.-]+/ (?!{_PLACEHOLDER}) [\w.-]+/ {_TAIL}
  | (?<![\w/]) (?:~[\w-]*|\$HOME)/[^\W\d] {_TAIL}
  | \b[A-Z]:/[\w.-]+/ {_TAIL}
  | \b[A-Z]:(?= \\+[^\W\dntr][\w.-]*\\+\w | (?:\\+[\w.-]+)+?\\+[^\Wntr] ) {_TAIL}
"""
_SECRET_PATTERN = re.compile(_SECRET_REGEX, re.VERBOSE)
_PRIVATE_PROSE_PATTERN = re.compile(f"{_SECRET_REGEX}|{_LOCAL_PATH_REGEX}", re.VERBOSE)
_PERSONAL_PATTERN = re.compile(f"{_SECRET_REGEX}|{_PERSONAL_PATH_REGEX}", re.VERBOSE)

# Arguments of from_pretrained and of the trainer, which transformers saves with the settings.
LOADER_KEY_PATTERN = re.compile(
    r"_?name_or_path|(cache|output|logging)_dir|proxies|(use_auth|auth|access|api|hf|hub|push_to_hub)_token"
)
_CREDENTIAL_KEY_PATTERN = re.compile(r"(\w+_)?(api_key|secret|secret_key|password)")
# Settings that contain tokens or labels, which can be arbitrary strings.
_TOKEN_TABLE_KEY_PATTERN = re.compile(
    r".*_tokens?|added_tokens_decoder|id2\w+|id_to_\w+|\w+2id|\w+_to_id|vocab_list|vocabulary_map"
)
# Settings that contain model input, or that stop or parse its output. They are never edited.
MODEL_TEXT_KEY_PATTERN = re.compile(
    r".*(template|prompt|regex|pattern|message|instruction|separator|delimiter)s?"
    r"|(\w+_)?stop(_\w+)?|response_schema"
)
_PATH_KEY_PATTERN = re.compile(r"(.*_)?(path|file|dir|folder|directory)s?")
_DIRECTORY_KEY_PATTERN = re.compile(r".*_(dir|folder|directory)")
# No special token matches this pattern.
_OPAQUE_CREDENTIAL_PATTERN = re.compile(r"(?=.*\d)[\w.-]{20,}", re.ASCII)
_EXPLICIT_PATH_PATTERN = re.compile(r"(\.\.?|~|[A-Z]:)[\\/]|/\w")
_REMOVED = object()


def is_private(text: str) -> bool:
    return _PRIVATE_PROSE_PATTERN.search(text) is not None


def redact_prose(text: str) -> str:
    return _PRIVATE_PROSE_PATTERN.sub(REDACTION_MARK, text)


def is_personal(text: str) -> bool:
    """Detect a secret or a path in any user's directory. Unlike `is_private`, accept other paths."""
    return _PERSONAL_PATTERN.search(text) is not None or _has_own_home(text)


def redact_personal(text: str) -> str:
    return _PERSONAL_PATTERN.sub(REDACTION_MARK, text)


def is_private_model_text(text: str) -> bool:
    """Detect a secret or the current user's home directory. A chat template may quote other paths."""
    return _SECRET_PATTERN.search(text) is not None or _has_own_home(text)


def is_credential_key(key: str) -> bool:
    return _CREDENTIAL_KEY_PATTERN.fullmatch(key) is not None


def _has_own_home(text: str) -> bool:
    home = Path.home()
    return len(home.parts) > 2 and f"{home}/" in text


def sanitize_settings(settings: Json, should_redact: Callable[[str], bool] = lambda key: True) -> Json:
    """Return `settings` without the access tokens and local paths at any depth.

    `should_redact` gets the innermost key of each private value. If it returns False, the value stays.
    """
    sanitized = {key: _sanitize_value(key, value, should_redact) for key, value in settings.items()}
    return {key: value for key, value in sanitized.items() if value is not _REMOVED}


def find_private_keys(settings: Json) -> list[str]:
    """Return the innermost keys of the values that `sanitize_settings` removes or masks."""
    keys: list[str] = []

    def record_key(key: str) -> bool:
        keys.append(key)
        return True

    sanitize_settings(settings, record_key)
    return list(dict.fromkeys(keys))


def _sanitize_value(key: str, value: Any, should_redact: Callable[[str], bool]) -> Any:
    if _is_private_setting(key, value):
        return _REMOVED if should_redact(key) else value
    if _TOKEN_TABLE_KEY_PATTERN.fullmatch(key) or MODEL_TEXT_KEY_PATTERN.fullmatch(key):
        return value
    if isinstance(value, dict):
        return sanitize_settings(value, should_redact)
    if isinstance(value, list):
        items = (_sanitize_value(key, item, should_redact) for item in value)
        return [item for item in items if item is not _REMOVED]
    if isinstance(value, str) and is_private(value) and should_redact(key):
        return redact_prose(value)
    return value


def _is_private_setting(key: str, value: Any) -> bool:
    # An integer value means that the key is a word in a lookup table.
    if type(value) is int:
        return False
    if LOADER_KEY_PATTERN.fullmatch(key) or is_private(key):
        return True
    if not isinstance(value, str):
        return key == "token" and value is True
    if key == "token":  # also the name of a field that contains a special token, such as <image>
        return re.fullmatch(r"[\w.-]+", value) is not None
    if is_credential_key(key):
        return bool(value)
    if _TOKEN_TABLE_KEY_PATTERN.fullmatch(key):
        return bool(_OPAQUE_CREDENTIAL_PATTERN.fullmatch(value) or _SECRET_PATTERN.fullmatch(value))
    if MODEL_TEXT_KEY_PATTERN.fullmatch(key):
        return False
    # "dir" also abbreviates "direction", so the value must look like a path too.
    is_relative_directory = _DIRECTORY_KEY_PATTERN.fullmatch(key) and re.search(r"\w[\\/]", value)
    is_explicit_path = _PATH_KEY_PATTERN.fullmatch(key) and _EXPLICIT_PATH_PATTERN.match(value)
    return bool(is_relative_directory or is_explicit_path or _PRIVATE_PROSE_PATTERN.match(value))
