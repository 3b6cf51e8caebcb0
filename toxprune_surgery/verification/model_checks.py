"""The verification levels `model` and `full`: load and run the output in stock transformers."""

import ctypes
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path

import torch
import transformers

from toxprune_surgery.checkpoint.low_rank import FactorsFile
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.modeling.loading import select_device_map
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.modeling.precision import get_total_memory_bytes
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.verification.auto_tokenizer import SourceLoadError, check_tokenizer_and_config
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.loaded_checks import check_processor
from toxprune_surgery.verification.logit_checks import compute_placeholder_probability, has_matching_logits
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.verification.probe import ModelLoadError, ProbeResult, probe_model
from toxprune_surgery.verification.reference_model import add_factors
from toxprune_surgery.verification.report import VerificationReport, format_items

MAX_UNTRUNCATED_MODEL_BYTES = 10**9  # at level `model`, a larger model is truncated to one layer
MAX_PLACEHOLDER_PROBABILITY = 1e-6


@dataclass(frozen=True)
class ModelVerifier:
    """Runs the checks that need transformers, comparing with the source if `source_directory` is set."""

    output_directory: Path
    source_directory: Path | None
    manifest: Manifest
    load_options: LoadOptions
    mask_probes: Sequence[str] = ()

    @cached_property
    def layout(self) -> ExpectedLayout:
        return ExpectedLayout(self.manifest)

    @property
    def weight_bytes(self) -> int:
        return self.manifest.total_size

    def run_checks(
        self, level: VerificationLevel, wait_for_weights: Callable[[], object]
    ) -> VerificationReport:
        """Run the checks, calling `wait_for_weights` before the first read of the output's weights."""
        report = VerificationReport(VerificationLevel.FILES)
        # Some models print while they run, and stdout is reserved for results.
        with _silence_transformers(), redirect_stdout(sys.stderr):
            try:
                self._record_checks(report, level, wait_for_weights)
            except SourceLoadError as error:
                report.notes.append(f"The model was not run, because the source fails to load. {error}")
            except ToxPruneError as error:
                if self.source_directory is None and isinstance(error.__cause__, ImportError):
                    report.notes.append(f"The model was not run, because a package is missing. {error}")
                else:
                    report.differences.append(str(error))
        return report

    def _record_checks(
        self, report: VerificationReport, level: VerificationLevel, wait_for_weights: Callable[[], object]
    ) -> None:
        input_ids, sentence_length = check_tokenizer_and_config(
            report,
            self.output_directory,
            self.source_directory,
            self.manifest,
            self.load_options,
            self.mask_probes,
        )
        check_processor(report, self.output_directory, self.source_directory, self.layout, self.load_options)
        _trim_heap()
        truncate = level == VerificationLevel.MODEL and self.weight_bytes > MAX_UNTRUNCATED_MODEL_BYTES
        generate = level == VerificationLevel.FULL
        source_probe = None
        if self.source_directory:
            source_probe, truncate = self._probe_source(self.source_directory, input_ids, truncate)
        wait_for_weights()
        if source_probe is not None:
            output_probe = self._run_seeded_probe(
                self.output_directory, list(map(self.layout.get_output_id, input_ids)), truncate, generate
            )
        else:
            output_probe, _ = self._probe_with_fallback(self.output_directory, input_ids, truncate, generate)
        report.level = level
        if output_probe.forward_error and source_probe is not None and not source_probe.forward_error:
            raise ToxPruneError(output_probe.forward_error)
        if output_probe.forward_error:
            report.notes.append(f"Only the embedding and the head were run. {output_probe.forward_error}")
        if source_probe is None:
            _check_without_source(report, output_probe)
        else:
            self._compare_logits(report, source_probe, output_probe)
        self._check_generation(report, output_probe, input_ids)
        self._check_placeholder_probability(report, output_probe, sentence_length)

    def _compare_logits(
        self, report: VerificationReport, source_probe: ProbeResult, output_probe: ProbeResult
    ) -> None:
        logits_match = has_matching_logits(source_probe, output_probe, self.layout)
        is_source_invalid = source_probe.missing_weights or source_probe.logits.isnan().any()
        if is_source_invalid and not logits_match:
            report.level = VerificationLevel.FILES
            reason = (
                f"is missing {format_items(sorted(source_probe.missing_weights))}"
                if source_probe.missing_weights
                else "outputs NaN"
            )
            report.notes.append(f"Logits cannot be compared: the source {reason}.")
            return
        missing_weights = sorted(output_probe.missing_weights - source_probe.missing_weights)
        report.record_check(
            "loads in transformers",
            [f"transformers reports the weight {name} as missing." for name in missing_weights],
        )
        reference = ", with the factors added to the source" if self.manifest.low_rank_tensors else ""
        report.record_check(
            f"kept logits equal ({output_probe.scope}{reference})",
            [] if logits_match else ["Kept tokens' logits differ."],
        )

    def _check_generation(
        self, report: VerificationReport, output_probe: ProbeResult, input_ids: list[int]
    ) -> None:
        if output_probe.generated_ids:
            suppressed_ids = sorted(self.layout.suppressed_ids.intersection(output_probe.generated_ids))
            report.record_check(
                "generates",
                [f"The model generated the suppressed id {token_id}." for token_id in suppressed_ids],
            )
        if not output_probe.generation_error:
            return
        source = self.source_directory
        if (
            source
            and self._run_seeded_probe(source, input_ids, truncate=False, generate=True).generation_error
        ):
            report.notes.append(
                f"The source also fails to generate from input_ids alone. {output_probe.generation_error}"
            )
        else:
            report.differences.append(output_probe.generation_error)

    def _check_placeholder_probability(
        self, report: VerificationReport, output_probe: ProbeResult, sentence_length: int
    ) -> None:
        probability = compute_placeholder_probability(output_probe, self.layout, sentence_length)
        if probability > MAX_PLACEHOLDER_PROBABILITY:
            report.notes.append(
                f"Placeholder rows have a total probability of {probability:.1g} per step. suppress_tokens "
                "blocks them, but a runtime that ignores it can output a placeholder token."
            )

    def _probe_source(
        self, source_directory: Path, input_ids: list[int], truncate: bool
    ) -> tuple[ProbeResult, bool]:
        """Probe the source. A load failure skips the model checks; any other failure fails verification."""
        try:
            return self._probe_with_fallback(source_directory, input_ids, truncate, generate=False)
        except ModelLoadError as error:
            raise SourceLoadError(str(error)) from error
        except ToxPruneError as error:
            raise ToxPruneError(
                "Verification could not run this model, so the output is unverified. Use the level `files` "
                f"to check only the files. {error}"
            ) from error

    def _probe_with_fallback(
        self, model_directory: Path, input_ids: list[int], truncate: bool, generate: bool
    ) -> tuple[ProbeResult, bool]:
        """Return (result, `truncate` as used). If truncation fails, load all layers if they fit in RAM."""
        try:
            return self._run_seeded_probe(model_directory, input_ids, truncate, generate), truncate
        except ToxPruneError:
            if not truncate or 2 * self.weight_bytes > get_total_memory_bytes():
                raise
        return self._run_seeded_probe(model_directory, input_ids, False, generate), False

    def _run_seeded_probe(
        self, model_directory: Path, input_ids: list[int], truncate: bool, generate: bool
    ) -> ProbeResult:
        load_options = (
            self.load_options if truncate else select_device_map(self.weight_bytes, self.load_options)
        )
        update_weights = None
        if self.manifest.low_rank_tensors and model_directory == self.source_directory:
            factors_file = FactorsFile(self.output_directory, self.manifest.low_rank_tensors)
            update_weights = partial(add_factors, model_directory, factors_file)
        # Some models sample in their forward pass. fork_rng preserves the caller's random state.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return probe_model(
                model_directory,
                input_ids,
                load_options,
                truncate=truncate,
                generate=generate,
                update_weights=update_weights,
            )


def import_model_code() -> None:
    """Import the modules that transformers loads lazily. An error recurs, and is reported, on load."""
    with _silence_transformers(), redirect_stdout(sys.stderr), suppress(Exception):
        import_module("transformers.modeling_utils")


def _trim_heap() -> None:
    """Release freed memory. glibc would keep about 250 MB after loading two large tokenizers."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _check_without_source(report: VerificationReport, output_probe: ProbeResult) -> None:
    differences = ["The model's logits contain NaN."] if output_probe.logits.isnan().any() else []
    report.record_check(f"loads and runs in transformers ({output_probe.scope})", differences)
    if output_probe.missing_weights:
        weight_names = format_items(sorted(output_probe.missing_weights))
        report.notes.append(f"transformers initialized the missing weights {weight_names}.")


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Suppress warnings: for a truncated model, transformers would list every unused weight."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
