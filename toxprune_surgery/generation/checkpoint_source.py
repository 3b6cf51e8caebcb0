"""Open and identify the checkpoint that `audit`, `suggest` or `eval` generates from."""

import re
from hashlib import sha256
from pathlib import Path

from toxprune_surgery.checkpoint.gguf.file_names import get_quantization_tag
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, read_optional_manifest
from toxprune_surgery.checkpoint.repository import TAGGED_REPO_PATTERN, ModelSource
from toxprune_surgery.utils.errors import ToxPruneError

_HUB_MODEL_URL = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", re.IGNORECASE
)
_SERVER_URL = re.compile(r"https?://|[\w.-]+:\d{2,5}(/|$)", re.IGNORECASE)
_OLLAMA_NAME = re.compile(r"[\w./-]{2,}:[\w.-]+")


def open_checkpoint(model: str | Path, command: str) -> ModelSource:
    """Open `model`. For a URL or an Ollama name, raise an error that names the fix."""
    name = str(model)
    # An Ollama name may look the same, but its tag is seldom a quantization.
    is_hub_gguf = (match := TAGGED_REPO_PATTERN.fullmatch(name)) and get_quantization_tag(match[2])
    if not Path(name).exists() and not is_hub_gguf:
        if match := _HUB_MODEL_URL.match(name):
            raise ToxPruneError(f"Name a Hub model by its id, not its URL: {match[1]}")
        if _SERVER_URL.match(name):  # the message omits the URL, which may contain an API key
            raise _build_served_model_error(command, "MODEL is a URL.", "NAME --url URL")
        if _OLLAMA_NAME.fullmatch(name):
            cause = f"{name} looks like the name of a model in Ollama."
            raise _build_served_model_error(command, cause, f"{name} --url http://localhost:11434/v1")
    source = ModelSource.open(model)
    if source.gguf_names and command == "eval":
        raise ToxPruneError(f"{name} is in GGUF format, and `eval` needs the transformers checkpoint.")
    return source


def _build_served_model_error(command: str, cause: str, arguments: str) -> ToxPruneError:
    hint = f"To audit a served model, run: toxprune audit {arguments} -w LIST"
    if command != "audit":
        hint = f"`{command}` needs the transformers checkpoint, as a directory or a Hub id. {hint}"
    return ToxPruneError(f"{cause} {hint}")


def describe_checkpoint(source: ModelSource) -> dict[str, str]:
    """Return the metadata that identifies a checkpoint in a report. It contains no local path."""
    metadata = {"model": source.repo or source.name, "revision": source.revision}
    if manifest := read_optional_manifest(source):
        # The manifest contains every file's hash, so its own hash identifies the whole checkpoint.
        metadata["manifest_sha256"] = sha256(source.fetch_file(MANIFEST_NAME).read_bytes()).hexdigest()
        metadata |= {"pruned_from": manifest.source_id, "source_revision": manifest.source_revision}
    return {key: value for key, value in metadata.items() if value}
