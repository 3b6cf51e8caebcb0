"""Select a model's GGUF files by name, and name the output's files."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.text import format_truncated_list

_PART_PATTERN = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_QUANTIZATION_PATTERN = re.compile(
    r"(?:^|[-._])((?:I|P?T)?Q\d(?:_[A-Z0-9]{1,3}){0,3}|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)$", re.IGNORECASE
)
# Repos store these beside a model: projectors, importance matrices and draft heads.
_COMPANION_PATTERN = re.compile(r"mmproj|^imatrix|imatrix$|^mtp-", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_ollama_blob(name: str) -> bool:
    return name.startswith("sha256") and not is_gguf_name(name)


def list_part_names(name: str) -> tuple[str, ...]:
    """Return the names of all parts of the split model that has the part `name`, or else only `name`."""
    match = _PART_PATTERN.fullmatch(name)
    return format_part_names(match[1], int(match[2])) if match and int(match[2]) > 1 else (name,)


def format_part_names(stem: str, part_count: int) -> tuple[str, ...]:
    """Name the parts as llama.cpp does, since it derives the other names from the first."""
    if part_count == 1:
        return (f"{stem}.gguf",)
    return tuple(f"{stem}-{number:05d}-of-{part_count:05d}.gguf" for number in range(1, part_count + 1))


def get_model_stem(name: str) -> str:
    """Return a file name without its directory, part number and extension."""
    name = PurePosixPath(name).name
    if match := _PART_PATTERN.fullmatch(name):
        return match[1]
    return name[: -len(".gguf")] if is_gguf_name(name) else name


def get_quantization_tag(name: str) -> str | None:
    """Return the tag, such as Q4_K_M, that ends the file name `name`."""
    match = _QUANTIZATION_PATTERN.search(get_model_stem(name))
    return match[1].upper() if match else None


def is_same_quantization(name: str, other_name: str) -> bool:
    """Whether one tag selects both GGUF files. A companion file, such as a projector, has no such tag."""
    is_companion = any(_COMPANION_PATTERN.search(get_model_stem(item)) for item in (name, other_name))
    tag, other_tag = (get_quantization_tag(item) or get_model_stem(item) for item in (name, other_name))
    return tag == other_tag and not is_companion


def select_model_files(file_names: Iterable[str], tag: str | None, location: str) -> tuple[str, ...]:
    """Return the parts of the one model in `file_names` that matches `tag`: a quantization or a file name."""
    models_by_stem: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    for name in filter(is_gguf_name, file_names):
        if name == tag:
            return list_part_names(name)
        if not _COMPANION_PATTERN.search(get_model_stem(name)):
            models_by_stem[get_model_stem(name)].add(list_part_names(name))
    # A model may be stored both whole and split. Equal names in two directories are different models.
    all_models = sorted(
        parts for models in models_by_stem.values() for parts in models if len(parts) == min(map(len, models))
    )
    tag_pattern = re.compile(rf"(^|[-._]){re.escape(tag or '')}$", re.IGNORECASE)
    matches = [parts for parts in all_models if not tag or tag_pattern.search(get_model_stem(parts[0]))]
    if len(matches) == 1:
        return matches[0]
    if not all_models:
        raise ToxPruneError(f"{location} has no GGUF model file. Check the name.")
    count_text = f"{len(matches)} GGUF models" if matches else "no GGUF model"
    raise ToxPruneError(
        f"{location} has {count_text}{f' with the tag {tag}' if tag else ''}. Pass the path of one file or, "
        "on the Hub, OWNER/REPO:QUANTIZATION or OWNER/REPO:FILE. The files are "
        f"{format_truncated_list([parts[0] for parts in matches or all_models], limit=30)}."
    )
