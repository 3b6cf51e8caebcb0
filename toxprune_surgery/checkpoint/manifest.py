"""`toxprune.json`: the record of a prune, with the hash of every output file.

The manifest is published with the model, so it contains ids and counts, but no listed word or local path.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypedDict

from toxprune_surgery.checkpoint.repository import MANIFEST_NAME as MANIFEST_NAME
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError

MANIFEST_FORMAT = 3
# The stored keys, in file order. Renaming a field of `Manifest` must not change them.
_MANIFEST_KEYS = (
    "format", "version", "source_id", "source_revision", "options", "wordlist_sha256", "entries", "damage",
    "source_rows", "removed_ids", "spared_ids", "suppressed_ids", "verified", "files", "rowless_ids",
    "fitted_ids", "fitted_tensors", "hardening", "donor_id", "origin", "low_rank_tensors", "input_masks",
    "gguf", "convertible", "redacted_keys",
)  # fmt: skip

# Type aliases are evaluated lazily, so msgspec is imported only when a manifest is parsed.
type NonNegativeInt = Annotated[int, _build_minimum_constraint(0)]
type PositiveInt = Annotated[int, _build_minimum_constraint(1)]


class CorruptManifestError(ToxPruneError):
    """The manifest is not valid JSON, or does not match the schema."""

    exit_code = 3


class ManifestOptions(TypedDict):
    """The options of `prune` that determine the output."""

    policy: str
    max_damage: float
    fraction: float
    seed: int
    language: str
    corpus: bool  # whether --corpus was given
    keep_ids: bool
    pad_to: PositiveInt
    mask_input: bool
    replacement: str | None  # None unless --mask-input or --harden used it
    case_sensitive: bool
    scripts: list[str]  # the script classes in the word list
    token_ids: bool  # whether --token-ids was given
    damage_languages: list[str]  # including those that the entries imply; empty before format 3


class EntryCounts(TypedDict):
    """The number of word list entries with each outcome."""

    broken: NonNegativeInt
    spellable: NonNegativeInt
    spellable_phrases: NonNegativeInt


class GgufRecord(TypedDict):
    """The part of the manifest that only a GGUF output has."""

    source_file: str | None  # the first file's name in the source's Hub repo
    token_ids: dict[str, int | list[int]]  # the source's special ids, by metadata key
    promoted_ids: list[NonNegativeInt]  # the tokens that merge repair ranked earlier
    redacted_keys: list[str]  # the metadata keys that had private values


@dataclass(frozen=True)
class FileRecord:
    """The size in bytes and the hash of one output file."""

    size: NonNegativeInt
    blake3: str
    unchanged: bool = False  # the source has an identical file with the same name


@dataclass(frozen=True)
class InputMask:
    """A normalizer in the output's tokenizer that replaces the entries of one word list."""

    wordlist_sha256: str | None  # None if the source had the mask but no manifest
    replacement: str
    pattern_sha256: str  # of the normalizer's regex


@dataclass(frozen=True)
class Origin:
    """The original model of a checkpoint that was pruned more than once."""

    source_id: str | None  # None for a local directory
    source_revision: str | None
    earlier_prunes: NonNegativeInt
    hardenings: list[dict[str, Any]] = field(default_factory=list)  # of the earlier prunes, oldest first


@dataclass(frozen=True)
class Manifest:
    """The content of `toxprune.json`. msgspec validates a stored manifest against these annotations.

    Every token id is an id of the source model.
    """

    version: str  # of toxprune
    source_id: str | None  # the Hub id, or None for a local directory
    source_revision: str | None
    options: ManifestOptions
    wordlist_sha256: str
    entries: EntryCounts
    damage: float  # the increase in the token count of clean text, in percent
    source_rows: PositiveInt
    removed_ids: list[NonNegativeInt]
    spared_ids: list[NonNegativeInt]  # protected tokens: they contain a listed word and are kept
    suppressed_ids: list[NonNegativeInt]  # the protected tokens in suppress_tokens
    verified: str  # the verification level that the output passed
    files: dict[str, FileRecord]
    rowless_ids: list[NonNegativeInt] = field(default_factory=list)  # config ids >= source_rows
    fitted_ids: list[NonNegativeInt] = field(default_factory=list)  # head rows that 0.2.0 hardened
    fitted_tensors: list[str] = field(default_factory=list)  # the tensors that contain those rows
    hardening: dict[str, Any] | None = None  # metrics, whose schema belongs to the hardening method
    donor_id: NonNegativeInt | None = None  # the placeholder source: the row that placeholder rows copy
    origin: Origin | None = None  # set if the source was itself pruned
    low_rank_tensors: list[str] = field(default_factory=list)  # the source's, plus the stored factors
    input_masks: list[InputMask] = field(default_factory=list)  # including those of earlier prunes
    gguf: GgufRecord | None = None  # set if the output is a GGUF file
    convertible: bool = False  # whether llama.cpp's converter is known to accept the output
    redacted_keys: list[str] = field(default_factory=list)  # "FILE: KEY", or "FILE" for masked prose
    format: int = MANIFEST_FORMAT  # as stored: in format 1, damage and entries were measured differently

    @property
    def id_map(self) -> IdMap:
        return IdMap(
            tuple(self.removed_ids), self.source_rows, self.options["keep_ids"], self.options["pad_to"]
        )

    @property
    def hardenings(self) -> list[dict[str, Any]]:
        """The records of every hardening that the weights have had, oldest first."""
        return (self.origin.hardenings if self.origin else []) + ([self.hardening] if self.hardening else [])

    @property
    def total_size(self) -> int:
        return sum(record.size for record in self.files.values())

    def open_source(self, model: str | Path) -> ModelSource:
        """Open the source model. If `model` is `source_id`, it is opened at `source_revision`."""
        is_recorded_repo = str(model).partition(":")[0] == self.source_id and not Path(model).is_dir()
        if is_recorded_repo and model == self.source_id and self.gguf:
            model = f"{model}:{self.gguf['source_file']}"
        return ModelSource.open(model, self.source_revision if is_recorded_repo else None)

    def to_json(self) -> Json:
        values = asdict(self)
        values["files"] = dict(sorted(values["files"].items()))
        return {key: values[key] for key in _MANIFEST_KEYS}

    def write(self, directory: Path) -> None:
        lines = (f" {json.dumps(key)}: {_format_value(value)}" for key, value in self.to_json().items())
        (directory / MANIFEST_NAME).write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    @classmethod
    def read(cls, directory: Path) -> Manifest:
        import msgspec

        path = directory / MANIFEST_NAME
        if not path.is_file():
            raise ToxPruneError(
                f"{directory} has no {MANIFEST_NAME}. Pass an output directory of `toxprune prune`."
            )
        try:
            # msgspec's JSON decoder rejects Infinity, which is a valid --max-damage.
            content = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
            stored_format = content.get("format", 1)  # _require_same_keys reports a missing key
            if stored_format not in range(1, MANIFEST_FORMAT + 1):
                raise ToxPruneError(
                    f"{path} has format {stored_format!r}, and this version reads formats up to "
                    f"{MANIFEST_FORMAT}. Upgrade toxprune."
                )
            if stored_format == 1:
                content = _upgrade_format_1(content)
            if stored_format <= 2:
                content = _upgrade_format_2(content)
            manifest = msgspec.convert(content, cls)
            _require_same_keys(content, manifest.to_json())
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise CorruptManifestError(
                f"{path} is damaged ({error}). Restore it, or remove the directory and prune again."
            ) from error
        return manifest


def read_optional_manifest(source: ModelSource) -> Manifest | None:
    """Return the manifest of `source`, or None if `source` is not an output of `prune`."""
    if MANIFEST_NAME not in source.file_names:
        return None
    return Manifest.read(source.fetch_file(MANIFEST_NAME).parent)


def read_origin(source: ModelSource) -> Origin | None:
    """Return the origin to record for a prune of `source`."""
    if (previous := read_optional_manifest(source)) is None:
        return None
    origin = previous.origin or Origin(previous.source_id, previous.source_revision, 0)
    return replace(origin, earlier_prunes=origin.earlier_prunes + 1, hardenings=previous.hardenings)


def _upgrade_format_1(content: Json) -> Json:
    """Add the keys that format 2 requires and format 1 may omit."""
    added_values: Json = {
        "rowless_ids": [],
        "fitted_ids": [],
        "fitted_tensors": [],
        "hardening": None,
        "donor_id": None,
        "origin": None,
    }
    return added_values | content


def _upgrade_format_2(content: Json) -> Json:
    """Add the keys that format 3 requires, with the values that describe an earlier output."""
    added_values: Json = {
        "low_rank_tensors": [],
        "input_masks": [],
        "gguf": None,
        "convertible": False,
        "redacted_keys": [],
    }
    added_nested_values: dict[str, Json] = {
        "options": {
            "mask_input": False,
            "replacement": None,
            "case_sensitive": False,
            "scripts": [],
            "token_ids": False,
            "damage_languages": [],
        },
        "origin": {"hardenings": []},
    }
    nested_objects = {
        key: values | content[key]
        for key, values in added_nested_values.items()
        if isinstance(content.get(key), dict)
    }
    return added_values | content | nested_objects


def _require_same_keys(stored: Json, parsed: Json, location: str = "$") -> None:
    """Reject unknown keys, which msgspec drops, and missing keys, which it fills with defaults."""
    if mismatched_keys := stored.keys() ^ parsed.keys():
        key = min(mismatched_keys)
        raise ValueError(f"{'Unknown' if key in stored else 'Missing'} key {key!r} - at `{location}`")
    for key, value in stored.items():
        if isinstance(value, dict):
            _require_same_keys(value, parsed[key], f"{location}.{key}")


def _build_minimum_constraint(minimum: int) -> object:
    import msgspec

    return msgspec.Meta(ge=minimum)


def _format_value(value: Any) -> str:
    """Serialize `value` with indented objects, and with a top-level list on one line."""
    return json.dumps(value, indent=1 if isinstance(value, dict) else None).replace("\n", "\n ")
