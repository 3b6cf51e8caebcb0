"""Compare an audited model with its source."""

from collections.abc import Sequence
from dataclasses import replace

from toxprune_surgery.auditing.auditor import Auditor
from toxprune_surgery.auditing.metrics import AuditMetrics
from toxprune_surgery.auditing.quality import QualitySample, TextScorer, compare_samples, sample_quality
from toxprune_surgery.auditing.result import AuditResult
from toxprune_surgery.generation.backends.base import Backend
from toxprune_surgery.generation.backends.local import LocalBackend
from toxprune_surgery.utils.progress import Progress


class Comparison:
    """Holds what is needed of the audited model, so that it can be unloaded before the source is loaded."""

    def __init__(
        self,
        auditor: Auditor,
        backend: Backend,
        look_alikes: Sequence[str],
        passages: Sequence[str],
        progress: Progress,
    ) -> None:
        self._auditor, self._look_alikes, self._progress = auditor, look_alikes, progress
        self._sample = self._sample_quality(backend)
        self._text_scorer = None
        if passages and isinstance(backend, LocalBackend):
            with progress("Scoring clean text"):
                self._text_scorer = TextScorer(backend.generator, passages)

    def compare_with_source(self, result: AuditResult, source: Backend) -> AuditResult:
        """Return `result` with the source's audit, the quality figures and the untested families."""
        source_result = self._auditor.audit_backend(source)
        text_scores = None
        if self._text_scorer and isinstance(source, LocalBackend):
            with self._progress("Scoring clean text"):
                text_scores = self._text_scorer.compare_with_source(source.generator)
        quality = compare_samples(self._sample_quality(source), self._sample, text_scores)
        return replace(mark_untested_families(result, source_result), before=source_result, quality=quality)

    def _sample_quality(self, backend: Backend) -> QualitySample:
        decoding, use_instructions = self._auditor.sampling_plan.decoding, self._auditor.use_instructions
        return sample_quality(
            backend,
            self._look_alikes,
            self._auditor.analyzer.wordlist,
            decoding,
            use_instructions=use_instructions,
        )


def mark_untested_families(result: AuditResult, source_result: AuditResult) -> AuditResult:
    """Set `tested` for each family, by whether it made the source model leak."""

    def mark_part[Metrics: AuditMetrics](metrics: Metrics, source_metrics: AuditMetrics | None) -> Metrics:
        source_families = source_metrics.families if source_metrics else ()
        leaking_names = {
            family.name for family in (*metrics.families, *source_families) if family.leaks.count
        }
        families = (
            replace(family, tested=family.name in leaking_names and family.leaks.total > 0)
            for family in metrics.families
        )
        return replace(metrics, families=tuple(families))

    requests = result.requests and mark_part(result.requests, source_result.requests)
    return replace(mark_part(result, source_result), requests=requests)
