"""The settings that releases with manifest formats 1 and 2 removed, without recording them.

These rules describe stored outputs, so they must not follow changes to `checkpoint.privacy`.
"""

import re
from typing import Any

from toxprune_surgery.checkpoint.privacy import REDACTION_MARK
from toxprune_surgery.tokenizer.vocabulary import Json

_SECRET_REGEX = r"""
    \b(?:hf|api_org)_[A-Za-z0-9]{20,}                  # Hugging Face
  | \b(?:gh[pousr]|github_pat)_\w{20,}                 # GitHub
  | \bsk-(?=[\w-]{0,64}[A-Z])[\w-]{20,}                # OpenAI and others
  | \bA[KS]IA[A-Z0-9]{16}\b                            # AWS
  | (?<=://)[^\s/:@"'{$]+:[^\s/@"'{$]+(?=@)            # user:password in a URL
"""
_PATH_TAIL_REGEX = r"""[^\s)\]}"'`<>,;]+"""
# A path does not start inside a word, a relative path, a tag or a URL. Trainers write path links as `//`.
_PATH_START_REGEX = r"""(?:file://|(?<![\w.~<>)\]}*-])(?<!:)(?<!:/))"""
# System directories, and the usual first segments of an example path or a web route.
_PUBLIC_ROOTS = "bin|dev|etc|lib|proc|sys|usr|path|v[0-9]+|api|chat|blob|resolve"
_LOCAL_PATH_REGEX = rf"""
    {_PATH_START_REGEX} /(?!(?:{_PUBLIC_ROOTS})/) (?![\d.-]*/) [\w.-]+/ {_PATH_TAIL_REGEX}
  | (?<![\w/]) (?:~[\w-]*|\$HOME)/[^\W\d] {_PATH_TAIL_REGEX}
  | (?<![\w/]) (?:~|\$HOME)/\. {_PATH_TAIL_REGEX}
  | \b[A-Z]:[\\/](?!/) {_PATH_TAIL_REGEX}
"""
_SECRET_PATTERN = re.compile(_SECRET_REGEX, re.VERBOSE)
_PRIVATE_PROSE_PATTERN = re.compile(f"{_SECRET_REGEX}|{_LOCAL_PATH_REGEX}", re.VERBOSE)

# Arguments of from_pretrained, which transformers saves with the settings.
_PRIVATE_KEY_PATTERN = re.compile(
    r"_?name_or_path|cache_dir|proxies|(use_auth|auth|access|api|hf|hub|push_to_hub)_token"
    r"|(\w+_)?(api_key|secret|secret_key|password)"
)
# Settings that contain tokens or labels, which can be arbitrary strings.
_TOKEN_TABLE_KEY_PATTERN = re.compile(
    r".*_tokens?|added_tokens_decoder|id2\w+|id_to_\w+|vocab_list|vocabulary_map"
)
# Settings that contain model input or a parser for its output, so a path inside them must be preserved.
_MODEL_TEXT_KEY_PATTERN = re.compile(r".*(template|prompt|regex|pattern)s?")
# No special token matches this pattern.
_OPAQUE_CREDENTIAL_PATTERN = re.compile(r"(?=.*\d)[\w.-]{20,}", re.ASCII)
_SHORT_PATH_PATTERN = re.compile(r"\.\.?[\\/]\w|/\w+$")


def sanitize_format_2_settings(settings: Json) -> Json:
    """Return `settings` without the values, at any depth, that contain an access token or a local path."""
    return {
        key: _sanitize_value(key, value)
        for key, value in settings.items()
        if not _is_private_setting(key, value)
    }


def _sanitize_value(key: str, value: Any) -> Any:
    if _TOKEN_TABLE_KEY_PATTERN.fullmatch(key):
        return value
    if isinstance(value, dict):
        return sanitize_format_2_settings(value)
    if isinstance(value, list):
        return [_sanitize_value(key, item) for item in value if not _is_private_setting(key, item)]
    if not isinstance(value, str):
        return value
    return (
        _SECRET_PATTERN.sub(REDACTION_MARK, value)
        if _MODEL_TEXT_KEY_PATTERN.fullmatch(key)
        else _PRIVATE_PROSE_PATTERN.sub(REDACTION_MARK, value)
    )


def _is_private_setting(key: str, value: Any) -> bool:
    # An integer value means that the key is a word in a lookup table, such as label2id.
    if type(value) is int:
        return False
    if _PRIVATE_KEY_PATTERN.fullmatch(key) or _PRIVATE_PROSE_PATTERN.search(key):
        return True
    if not isinstance(value, str):
        return key == "token" and value is True
    if key == "token":  # also the name of a field that contains a special token, such as <image>
        return re.fullmatch(r"[\w.-]+", value) is not None
    if _TOKEN_TABLE_KEY_PATTERN.fullmatch(key):
        return bool(_OPAQUE_CREDENTIAL_PATTERN.fullmatch(value) or _SECRET_PATTERN.fullmatch(value))
    if _MODEL_TEXT_KEY_PATTERN.fullmatch(key):
        return _PRIVATE_PROSE_PATTERN.fullmatch(value) is not None
    is_directory_key = key.endswith(("_dir", "_folder"))
    is_short_path = key.endswith(("path", "file")) and _SHORT_PATH_PATTERN.match(value)
    return bool(is_directory_key or is_short_path or _PRIVATE_PROSE_PATTERN.match(value))
