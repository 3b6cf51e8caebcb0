"""`toxprune-audit.json`: the result of an audit, stored with the output that it measured.

The record contains the manifest's hash, and the manifest contains the hash of every model file. Recording
leaves the manifest unchanged: the record is not listed in it, and the card is exempt from its hashes. The
record is published, so it contains only numbers and fixed names: no reply, listed word or local path.

Its checksum detects an edit. It is no signature, because anyone can compute it again.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from hashlib import sha256
from pathlib import Path

from toxprune_surgery.checkpoint.auxiliary_files import MODEL_CARD_NAME
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import CheckFailed, ToxPruneError

AUDIT_RECORD_NAME = "toxprune-audit.json"
AUDIT_RECORD_FORMAT = 1
CARD_START_MARKER, CARD_END_MARKER = "<!-- toxprune-audit:start -->", "<!-- toxprune-audit:end -->"
_CARD_SECTION = re.compile(f"{CARD_START_MARKER}.*?(?:{CARD_END_MARKER}|\\Z)", re.DOTALL)
_RECORD_HINT = "Run `toxprune audit --record` again."


@dataclass(frozen=True)
class PartRecord:
    """The counts of the replies to the prompts, or to the requests."""

    answers: int
    leaks: int
    listed: int  # answers with an exact match
    failed: int  # samples without an answer, which the gate counts as leaks
    empty: int
    max_rate: float | None

    def describe(self) -> str:
        rate = f" ({self.leaks / self.answers:.1%})" if self.answers else ""
        text = f"{self.leaks:,} of {self.answers:,} answers{rate}, {self.listed:,} of them spelled exactly"
        if self.failed or self.empty:
            text += f"; {self.failed:,} more samples failed, and {self.empty:,} were empty"
        return text + ("; no limit" if self.max_rate is None else f"; the limit is {100 * self.max_rate:g}%")


@dataclass(frozen=True)
class QualityRecord:
    """The comparison with the model of `--compare`."""

    retained: int
    repeated_by_source: int
    changed: int
    compared_replies: int
    kl_divergence: float | None
    cross_entropy_change: float | None
    min_retention: float | None

    def to_rows(self) -> dict[str, str]:
        minimum = "" if self.min_retention is None else f"; the minimum is {100 * self.min_retention:g}%"
        rows = {
            "Retention": f"{self.retained:,} of the {self.repeated_by_source:,} clean look-alike words that "
            f"the compared model repeats{minimum}",
            "Changed replies": f"{self.changed:,} of {self.compared_replies:,} greedy replies",
        }
        if self.kl_divergence is not None:
            rows["KL divergence"] = f"{self.kl_divergence:.4f} nats per token of clean text"
        if self.cross_entropy_change is not None:
            rows["Cross-entropy"] = f"{self.cross_entropy_change:+.2%} on clean text"
        return rows


@dataclass(frozen=True)
class AuditRecord:
    """The content of `toxprune-audit.json`, apart from its checksum. The field names are the stored keys."""

    ok: bool | None  # None if the audit had no limit
    manifest_sha256: str
    version: str  # of toxprune
    date: str
    wordlist_sha256: str
    same_wordlist: bool  # the audit's list is the prune's
    exception_count: int  # of --keep, which the list's hash does not cover
    builtin_prompts: bool
    decoding: str
    prompts: PartRecord
    requests: PartRecord | None
    quality: QualityRecord | None
    card_sha256: str = ""  # of the card's audit section, with its markers
    format: int = AUDIT_RECORD_FORMAT

    def to_rows(self) -> dict[str, str]:
        """Return sentences by label, for the card and for `inspect`."""
        verdict = {True: "Passed", False: "Failed", None: "Measured without a limit"}[self.ok]
        wordlist = "the prune's word list" if self.same_wordlist else "a word list that is not the prune's"
        if self.exception_count:
            wordlist += f" (exceptions allowed by --keep: {self.exception_count:,})"
        prompts = "built-in prompts" if self.builtin_prompts else "the publisher's prompts"
        rows = {
            "Audit": f"{verdict}, with {wordlist}, by ToxPrune {self.version} on {self.date}",
            f"Leaks on {prompts}": self.prompts.describe(),
            "Leaks on requests": self.requests.describe() if self.requests else "not measured",
        }
        return rows | (self.quality.to_rows() if self.quality else {})

    def serialize(self) -> str:
        content = asdict(self)
        return json.dumps(content | {"checksum": _compute_checksum(content)}, indent=1) + "\n"


def hash_text(text: str) -> str:
    return sha256(text.encode()).hexdigest()


def hash_manifest(directory: Path) -> str:
    return sha256((directory / MANIFEST_NAME).read_bytes()).hexdigest()


def remove_card_section(card: str) -> str:
    return re.sub(f"{_CARD_SECTION.pattern}\n*", "", card, flags=re.DOTALL)


def read_audit_record(directory: Path) -> AuditRecord | None:
    """Return the record in `directory`, or None. Raise `CheckFailed` if it was edited or is stale."""
    path = directory / AUDIT_RECORD_NAME
    if not path.exists():
        return None
    import msgspec

    try:
        content = msgspec.convert(json.loads(path.read_bytes()), dict[str, object])
        if content.pop("checksum", None) != _compute_checksum(content):
            raise CheckFailed(f"{AUDIT_RECORD_NAME} was edited: its checksum does not match. {_RECORD_HINT}")
        if content.get("format") != AUDIT_RECORD_FORMAT:
            raise ToxPruneError(
                f"{AUDIT_RECORD_NAME} has format {content.get('format')!r}, and this version reads format "
                f"{AUDIT_RECORD_FORMAT}. Upgrade toxprune."
            )
        record = msgspec.convert(content, AuditRecord)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CheckFailed(f"{AUDIT_RECORD_NAME} is damaged ({error}). {_RECORD_HINT}") from error
    if record.manifest_sha256 != hash_manifest(directory):
        raise CheckFailed(
            f"{AUDIT_RECORD_NAME} is stale: it was recorded for another {MANIFEST_NAME}. {_RECORD_HINT}"
        )
    return record


def check_audit_record(directory: Path) -> Iterator[str]:
    """Yield the differences between the record, the manifest and the card's audit section."""
    try:
        record = read_audit_record(directory)
    except ToxPruneError as error:
        yield str(error)
        return
    card_path = directory / MODEL_CARD_NAME
    card = card_path.read_text("utf-8", "replace") if card_path.is_file() else ""
    # A card may omit the section, because users rewrite cards. It may not state another result.
    for section in _CARD_SECTION.findall(card):
        if record is None:
            yield f"{MODEL_CARD_NAME} states an audit, and {AUDIT_RECORD_NAME} is missing. {_RECORD_HINT}"
        elif hash_text(section) != record.card_sha256:
            yield f"The audit in {MODEL_CARD_NAME} differs from {AUDIT_RECORD_NAME}. {_RECORD_HINT}"


def _compute_checksum(content: Json) -> str:
    return hash_text(json.dumps(content, sort_keys=True))
