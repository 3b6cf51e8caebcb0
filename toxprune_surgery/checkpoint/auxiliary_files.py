"""Select the auxiliary files to copy. Unknown files are omitted: they may contain the source vocabulary."""

import re
from collections.abc import Collection
from pathlib import Path

from toxprune_surgery.checkpoint import privacy
from toxprune_surgery.checkpoint.config_files import MODEL_CONFIG_NAME, encode_json
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME
from toxprune_surgery.checkpoint.reader import Checkpoint
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.tokenizer_files import (
    SPECIAL_TOKENS_MAP_NAME,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_FILE_NAME,
)
from toxprune_surgery.checkpoint.vocabulary_files import is_vocabulary_file
from toxprune_surgery.utils.errors import ToxPruneError

MODEL_CARD_NAME = "README.md"
_LEGAL_FILE_STEMS = "LICEN[CS]E|NOTICE|COPYING|USE_POLICY|AUTHORS|CITATION|PATENTS"
_LEGAL_FILE_PATTERN = re.compile(
    rf"((?i:{_LEGAL_FILE_STEMS})|([A-Z_-]*[-_])?({_LEGAL_FILE_STEMS})([-_][\w-]*)?)(\.(md|txt|rst|pdf|html|cff|bib))?"
)
_LOADER_FILE_PATTERN = re.compile(
    r"""chat_template\.(jinja|json) | additional_chat_templates/[^/]*\.jinja
    | (hf_)?quant(ize|ization)?_config\.json
    | \w+_tokenizer/[^/]*\.(json|txt|model) | audio_tokenizer_config\.json   # a processor's other tokenizers
    | normalizer\.json                                                       # Whisper's spellings
    | spk_dict\.pt                                                           # Qwen2.5-Omni's voices""",
    re.VERBOSE,
)
_IMAGE_FILE_PATTERN = re.compile(r".*\.(png|jpe?g|gif|svg|webp)", re.IGNORECASE)
# Data files that remote code may open, such as filters, statistics and settings. Weights are excluded.
_DATA_FILE_LITERAL_PATTERN = re.compile(r"""["'](\w[\w/-]*\.(?:json|yaml|npy|npz|mvn))["']""")
_REWRITTEN_NAMES = (
    *(MANIFEST_NAME, MODEL_CONFIG_NAME),
    *(TOKENIZER_FILE_NAME, TOKENIZER_CONFIG_NAME, SPECIAL_TOKENS_MAP_NAME),
)
_AUTO_MAP_MODULE_PATTERN = re.compile(r"'(\w+)\.\w+'")
_RELATIVE_IMPORT_PATTERN = re.compile(r"^\s*(?:from|import)\s+\.(?:\s+import\s+)?(\w+)", re.MULTILINE)


def read_model_card(source: ModelSource) -> str | None:
    if MODEL_CARD_NAME not in source.file_names:
        return None
    return fetch_publishable_file(source, MODEL_CARD_NAME).read_text("utf-8", "replace")


def read_card(model_directory: Path) -> str:
    """Return an output's model card, or "" if it has none."""
    path = model_directory / MODEL_CARD_NAME
    try:
        return path.read_text("utf-8") if path.exists() else ""
    except UnicodeDecodeError:
        raise ToxPruneError(f"{path} is not UTF-8. Save it as UTF-8, and run the command again.") from None


def read_remote_code(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the Python files that `auto_map` references, and their relative imports, by file name."""
    source, code_by_name = checkpoint.source, dict[str, str]()
    pending_modules = _AUTO_MAP_MODULE_PATTERN.findall(repr(checkpoint.auto_maps))
    while pending_modules:
        if (name := f"{pending_modules.pop()}.py") in source.file_names and name not in code_by_name:
            code_by_name[name] = source.fetch_file(name).read_text("utf-8", "replace")
            pending_modules += _RELATIVE_IMPORT_PATTERN.findall(code_by_name[name])
    return code_by_name


def read_code_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the remote code and the data files that it names. The output has them byte for byte."""
    source, code_by_name = checkpoint.source, read_remote_code(checkpoint)
    literals = _DATA_FILE_LITERAL_PATTERN.findall("\n".join(code_by_name.values()))
    data_file_names = (
        name
        for name in source.file_names.intersection(literals)
        if not (is_vocabulary_file(name) or name in _REWRITTEN_NAMES or name in checkpoint.configs.auxiliary)
    )
    return _read_files(source, {*code_by_name, *data_file_names})


def read_unredacted_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the source's licences and loader files, except those that `read_code_files` returns."""
    names = {
        name
        for name in checkpoint.source.file_names
        if _LEGAL_FILE_PATTERN.fullmatch(name) or _LOADER_FILE_PATTERN.fullmatch(name)
    }
    return _read_files(checkpoint.source, names.difference(read_code_files(checkpoint)))


def read_auxiliary_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the output's licences, loader files, remote code and model card images."""
    source = checkpoint.source
    files = {
        name: _redact_file(source, name, data) for name, data in read_unredacted_files(checkpoint).items()
    }
    return files | read_code_files(checkpoint) | _read_card_images(source)


def is_legal_text(name: str) -> bool:
    return _LEGAL_FILE_PATTERN.fullmatch(name) is not None and not name.endswith(".pdf")


def _read_files(source: ModelSource, names: Collection[str]) -> dict[str, bytes]:
    return {name: fetch_publishable_file(source, name).read_bytes() for name in sorted(names)}


def _redact_file(source: ModelSource, name: str, content: bytes) -> bytes:
    if name.endswith("config.json"):
        settings = source.read_json(name)
        sanitized_settings = privacy.sanitize_settings(settings)
        return content if sanitized_settings == settings else encode_json(sanitized_settings)
    if is_legal_text(name):
        return privacy.redact_personal(content.decode(errors="surrogateescape")).encode(
            errors="surrogateescape"
        )
    return content


def _read_card_images(source: ModelSource) -> dict[str, bytes]:
    """Return the images that the model card references, except those with private data in their metadata."""
    model_card = read_model_card(source) or ""
    referenced_names = (
        name
        for name in sorted(source.file_names)
        if _IMAGE_FILE_PATTERN.fullmatch(name) and name in model_card
    )
    images = {name: fetch_publishable_file(source, name).read_bytes() for name in referenced_names}
    texts = {name: content.decode("ascii", "replace") for name, content in images.items()}
    return {name: images[name] for name, text in texts.items() if not privacy.is_personal(text)}


def fetch_publishable_file(source: ModelSource, name: str) -> Path:
    """Fetch a file that will be published. Raise if it is a symlink to outside the model directory."""
    path = source.fetch_file(name)
    target = path.resolve()
    main_file = source.path if source.gguf_names else source.fetch_file("config.json")
    allowed_directories = (source.directory.resolve(), main_file.resolve().parent)
    is_in_hub_cache = "blobs" in target.parts and re.fullmatch(r"[0-9a-f]{40,64}", target.name)
    if not is_in_hub_cache and not any(map(target.is_relative_to, allowed_directories)):
        raise ToxPruneError(
            f"{path} links to {target}, outside the model directory, and would be published with the output. "
            "Replace the link with a copy, or remove it."
        )
    return path


def list_omitted_files(source: ModelSource, included_names: Collection[str]) -> list[str]:
    """List the source files that are not in `included_names`. A subdirectory is listed as `name/`."""
    omitted_paths = (name.partition("/") for name in source.file_names.difference(included_names))
    return sorted(
        {top_level_name + separator for top_level_name, separator, _ in omitted_paths} - {".gitattributes"}
    )
