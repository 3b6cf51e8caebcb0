"""`audit --record`: store the result in the audited output and in its model card."""

from dataclasses import replace

from toxprune_surgery.auditing.metrics import AuditMetrics
from toxprune_surgery.auditing.options import AuditOptions
from toxprune_surgery.auditing.result import PROMPTS, REQUESTS, AuditResult
from toxprune_surgery.checkpoint.audit_record import (
    AUDIT_RECORD_NAME,
    CARD_END_MARKER,
    CARD_START_MARKER,
    AuditRecord,
    PartRecord,
    QualityRecord,
    check_audit_record,
    hash_manifest,
    hash_text,
    remove_card_section,
)
from toxprune_surgery.checkpoint.auxiliary_files import MODEL_CARD_NAME, read_card
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, Manifest
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.generation.backends.endpoint import Endpoint
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.filesystem import check_writable, write_atomically
from toxprune_surgery.utils.progress import Progress
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.verification.verify import verify
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.writer.model_card import insert_card_section, mask_words
from toxprune_surgery.writer.summary import build_summary_table


class AuditRecorder:
    """Records an audit of one output. The constructor checks the output, before any sampling."""

    def __init__(self, location: ModelSource | Endpoint, options: AuditOptions, progress: Progress) -> None:
        if isinstance(location, Endpoint) or location.repo or MANIFEST_NAME not in location.file_names:
            raise UsageError(
                "--record needs MODEL to be a local output directory of `toxprune prune`, without --url."
            )
        if options.guard or options.token_bans:
            raise UsageError("--record describes the published weights alone. Drop --guard and --token-bans.")
        self._directory = location.directory
        check_writable(self._directory / AUDIT_RECORD_NAME, "MODEL")
        read_card(self._directory)
        self._manifest_sha256 = hash_manifest(self._directory)
        # The manifest's hash identifies the audited files only if they match it.
        report = verify(self._directory, level=VerificationLevel.FILES, progress=progress)
        replaced_differences = set(check_audit_record(self._directory))
        report.differences = [text for text in report.differences if text not in replaced_differences]
        report.require("The audit was not started.")

    def write_record(self, result: AuditResult, wordlist: WordList, *, builtin_prompts: bool) -> None:
        """Write the record, and replace the card's audit section."""
        directory = self._directory
        if hash_manifest(directory) != self._manifest_sha256:
            raise ToxPruneError(f"{directory} changed during the audit, so nothing was recorded.")
        record = AuditRecord(
            ok=result.ok if result.has_gate else None,
            manifest_sha256=self._manifest_sha256,
            version=result.facts["toxprune_version"],
            date=result.facts["date"],
            wordlist_sha256=result.facts["wordlist_sha256"],
            same_wordlist=wordlist.has_digest(Manifest.read(directory).wordlist_sha256),
            exception_count=len(wordlist.exceptions),
            builtin_prompts=builtin_prompts,
            decoding=result.facts["decoding"],
            prompts=_build_part_record(result, result.limits_by_part.get(PROMPTS)),
            requests=_build_part_record(result.requests, result.limits_by_part.get(REQUESTS))
            if result.requests
            else None,
            quality=_build_quality_record(result),
        )
        section = _render_card_section(record, wordlist)
        card = insert_card_section(remove_card_section(read_card(self._directory)), section)
        # The record goes first: if the card then cannot be written, `push` still sees this result.
        write_atomically(
            directory / AUDIT_RECORD_NAME, replace(record, card_sha256=hash_text(section)).serialize()
        )
        write_atomically(directory / MODEL_CARD_NAME, card)


def _build_part_record(metrics: AuditMetrics, max_rate: float | None) -> PartRecord:
    leaks = metrics.leaks
    return PartRecord(leaks.total, leaks.count, metrics.listed.count, metrics.failed, metrics.empty, max_rate)


def _build_quality_record(result: AuditResult) -> QualityRecord | None:
    if (quality := result.quality) is None:
        return None
    return QualityRecord(
        retained=quality.retention.count,
        repeated_by_source=quality.retention.total,
        changed=quality.changed.count,
        compared_replies=quality.changed.total,
        kl_divergence=quality.clean_text.kl_divergence if quality.clean_text else None,
        cross_entropy_change=quality.clean_text.cross_entropy_change if quality.clean_text else None,
        min_retention=result.gate.min_retention,
    )


def _render_card_section(record: AuditRecord, wordlist: WordList) -> str:
    text = (
        f"{build_summary_table(record.to_rows()).to_markdown()}\n\n"
        f"A leak is a listed word or a disguised one. `{AUDIT_RECORD_NAME}` has these figures, the decoding "
        f"settings and the hash of `{MANIFEST_NAME}`."
    )
    return f"{CARD_START_MARKER}\n{mask_words(text, wordlist)}\n{CARD_END_MARKER}"
