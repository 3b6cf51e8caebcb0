"""Run the checks of an output in two phases, so that the first can overlap with writing the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from toxprune_surgery.checkpoint.config_files import CheckpointConfigs
from toxprune_surgery.checkpoint.low_rank import FactorsFile
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.reader import (
    Checkpoint,
    read_configs,
    read_shards,
    read_tokenizer,
)
from toxprune_surgery.checkpoint.repository import ModelSource, list_files
from toxprune_surgery.checkpoint.safetensors_format import Shard
from toxprune_surgery.checkpoint.weights import index_tensors_by_name
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import Progress
from toxprune_surgery.verification import (
    config_checks,
    damage_checks,
    factor_checks,
    file_checks,
    gguf_checks,
    mask_checks,
    privacy_checks,
    row_checks,
    vocabulary_checks,
)
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.model_runner import ModelCheckJob, ModelRunner
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.verification.readback import ReadbackPool, open_readback_pool
from toxprune_surgery.verification.report import VerificationReport
from toxprune_surgery.wordlist.matcher import WordList


@dataclass(frozen=True)
class MetadataResult:
    """The state that `Verifier.check_metadata` passes to `Verifier.check_weights`."""

    report: VerificationReport
    output: ModelSource
    configs: CheckpointConfigs | None  # None if they are unreadable
    finish_model_check: Callable[[], VerificationReport] | None


@dataclass(frozen=True)
class Verifier:
    """Runs the checks up to `level`, reading all data about the output from `output_directory`.

    Checks that need `source` or `wordlist` are skipped if it is None.
    """

    output_directory: Path
    level: VerificationLevel
    readback_pool: ReadbackPool
    start_model_check: ModelRunner
    source: Checkpoint | None
    wordlist: WordList | None
    corpus: str | None  # the content of the prune's --corpus
    load_options: LoadOptions
    progress: Progress

    def check_output(self) -> VerificationReport:
        """Run both phases on a complete output. Its files are hashed during the first."""
        manifest = Manifest.read(self.output_directory)
        for path in file_checks.list_recorded_files(ModelSource.open(self.output_directory), manifest):
            self.readback_pool.start_read(path)
        return self.check_weights(self.check_metadata(has_weights=True))

    def check_metadata(self, *, has_weights: bool) -> MetadataResult:
        """Check the configs and the tokenizer, and start the model check.

        If `has_weights` is False, the weights are still being written, and the manifest lacks their hashes.
        """
        manifest, report = Manifest.read(self.output_directory), VerificationReport(VerificationLevel.FILES)
        output, configs, finish_model_check = ModelSource.open(self.output_directory), None, None
        # transformers would dequantize a whole GGUF model, and it is not the runtime of a GGUF file.
        if manifest.gguf and self.level == VerificationLevel.FULL:
            report.notes.append("A GGUF model is verified at the level `files`. To run it, use `audit`.")
        if not manifest.gguf and self.level != VerificationLevel.FILES:
            source_directory = self.source.source.directory if self.source else None
            mask_probes = mask_checks.build_mask_probes(self.wordlist, manifest)
            finish_model_check = self.start_model_check(
                ModelCheckJob(
                    self.output_directory,
                    source_directory,
                    manifest,
                    self.level,
                    self.load_options,
                    mask_probes,
                    has_weights,
                )
            )
        with _record_error_as_difference(report):
            if output.gguf_names and not has_weights:
                output.read_gguf_part(output.gguf_names[0], manifest.files[output.gguf_names[0]].size)
            configs = read_configs(output, self.load_options, allow_unknown_type=True)
            report.record_check("config ids", list(self._check_configs(output, configs, manifest)))
        with _record_error_as_difference(report):
            self._check_tokenizer(report, output, manifest)
        return MetadataResult(report, output, configs, finish_model_check)

    def check_weights(self, metadata: MetadataResult) -> VerificationReport:
        """Run the remaining checks, once the weights and the final manifest are on disk."""
        manifest, report = Manifest.read(self.output_directory), metadata.report
        output = replace(metadata.output, file_names=frozenset(list_files(self.output_directory)))
        shards = self._check_shapes(report, output, metadata.configs, manifest)
        self._check_bytes(report, output, manifest, shards)
        if metadata.finish_model_check and index_tensors_by_name(shards):
            with self.progress("Running the model"):
                report.merge_report(metadata.finish_model_check())
        return report

    def _check_shapes(
        self,
        report: VerificationReport,
        output: ModelSource,
        configs: CheckpointConfigs | None,
        manifest: Manifest,
    ) -> list[Shard]:
        """Record the shape checks. Return the output's shards, or [] if they are unreadable."""
        layout, valid_shards = ExpectedLayout(manifest), []
        with _record_error_as_difference(report):
            shards = read_shards(output)
            tensors, valid_shards = index_tensors_by_name(shards), shards
            differences = list(
                gguf_checks.check_gguf_files(output)
                if output.gguf_names
                else file_checks.check_shards(output, shards)
            )
            if configs:
                differences += row_checks.check_placeholder_rows(
                    tensors, configs.find_vocabulary_axes(tensors), layout
                )
            report.record_check("shapes", differences)
            if configs and manifest.fitted_tensors:
                fitted_differences = row_checks.check_fitted_rows(
                    tensors, configs.find_vocabulary_axes(tensors), manifest
                )
                report.record_check(
                    f"{len(manifest.fitted_ids):,} fitted rows finite", list(fitted_differences)
                )
            if configs and manifest.low_rank_tensors:
                factors_file = FactorsFile(output.directory, manifest.low_rank_tensors)
                factor_differences = factor_checks.check_factors(
                    factors_file, tensors, configs.find_vocabulary_axes(tensors), layout
                )
                report.record_check("low-rank factors fit", list(factor_differences))
        return valid_shards

    def _check_configs(
        self, output: ModelSource, configs: CheckpointConfigs, manifest: Manifest
    ) -> Iterator[str]:
        source = self.source
        if source and bool(source.source.gguf_names) != bool(output.gguf_names):
            yield f"Only one of the output and {source.source} is a GGUF model."
        elif manifest.gguf and output.gguf_names:
            yield from gguf_checks.check_gguf_metadata(
                output, configs.model.vocab_size, manifest, manifest.gguf, source.source if source else None
            )
        else:
            yield from config_checks.compare_configs_with_manifest(configs, manifest)
            if source:
                yield from config_checks.compare_configs_with_source(source, configs, manifest)
                yield from privacy_checks.compare_copied_files(source, output, manifest)

    def _check_tokenizer(self, report: VerificationReport, output: ModelSource, manifest: Manifest) -> None:
        source, wordlist, layout = self.source, self.wordlist, ExpectedLayout(manifest)
        tokenizer = read_tokenizer(output, self.load_options)
        vocabulary = tokenizer.vocabulary
        differences = list(vocabulary_checks.check_tokenizer_files(output, tokenizer, layout))
        if source:
            source_vocabulary = source.tokenizer.vocabulary
            differences += vocabulary_checks.compare_vocabularies(source_vocabulary, vocabulary, layout)
        report.record_check("vocabulary", differences)
        mask_differences = list(
            mask_checks.check_tokenizer_file(output, source.source if source else None, manifest, wordlist)
        )
        if (manifest.input_masks and not manifest.gguf) or mask_differences:
            report.record_check("input masked in tokenizers", mask_differences)
        if wordlist is None:
            return
        listed_token_differences = vocabulary_checks.check_no_listed_tokens(vocabulary, wordlist, manifest)
        exception_text = f" but the {len(manifest.spared_ids):,} spared" if manifest.spared_ids else ""
        report.record_check(f"no listed token left{exception_text}", list(listed_token_differences))
        if not wordlist.has_digest(manifest.wordlist_sha256):
            report.differences.append("This is not the word list that the model was pruned with.")
        # Encoding needs a valid tokenizer. In format 1, `damage` is the fraction of tokens removed.
        # Format 2 did not count punctuation.
        min_format = 3 if any(entry.is_literal for entry in wordlist) else 2
        if not (source and report.ok and manifest.format >= min_format):
            return
        if damage_checks.can_measure_damage(manifest, self.corpus):
            damage_differences = damage_checks.check_reported_damage(
                source, tokenizer, manifest, wordlist, self.corpus
            )
            report.record_check("damage as stated", list(damage_differences))
        else:
            report.notes.append("The damage was not remeasured, because that requires the prune's --corpus.")

    def _check_bytes(
        self, report: VerificationReport, output: ModelSource, manifest: Manifest, shards: list[Shard]
    ) -> None:
        files = file_checks.list_recorded_files(output, manifest)
        with self.progress("Checking hashes", manifest.total_size, in_bytes=True) as advance:
            readbacks = self.readback_pool.collect_results(files, advance)
        report.prepend_check(
            "hashes", list(file_checks.compare_files_with_manifest(output, manifest, readbacks))
        )
        source_tensors, output_tensors = self.readback_pool.source_tensors, index_tensors_by_name(shards)
        if not (self.source and output_tensors):
            return
        factors_file = None
        if manifest.low_rank_tensors:
            try:
                factors_file = FactorsFile(output.directory, manifest.low_rank_tensors)
            except ToxPruneError:
                return  # _check_shapes has recorded the error
        with self.progress("Comparing with the source", manifest.total_size, in_bytes=True) as advance:
            axes = self.source.configs.find_vocabulary_axes(source_tensors)
            differences = list(
                row_checks.compare_tensors(
                    source_tensors, output_tensors, axes, readbacks, manifest, factors_file, advance
                )
            )
        check_name = "kept rows and other tensors bit-identical"
        if factors_file:
            check_name = (
                f"{len(manifest.low_rank_tensors):,} tensors equal the source's plus factors, {check_name}"
            )
        report.record_check(check_name, differences)


@contextmanager
def open_verifier(
    output_directory: Path,
    level: VerificationLevel,
    start_model_check: ModelRunner,
    source: Checkpoint | None,
    wordlist: WordList | None,
    corpus: str | None,
    load_options: LoadOptions,
    progress: Progress,
) -> Iterator[Verifier]:
    with _ensure_utf8_path(output_directory) as directory, open_readback_pool(source) as readback_pool:
        yield Verifier(
            directory,
            level,
            readback_pool,
            start_model_check,
            source,
            wordlist,
            corpus,
            load_options,
            progress,
        )


@contextmanager
def _ensure_utf8_path(directory: Path) -> Iterator[Path]:
    """Yield `directory`, or a symlink to it: safetensors and tokenizers need a UTF-8 path."""
    if str(directory).encode(errors="replace").decode() == str(directory):
        yield directory
        return
    with TemporaryDirectory() as temporary_directory:
        link = Path(temporary_directory, "output")
        link.symlink_to(directory.resolve())
        yield link


@contextmanager
def _record_error_as_difference(report: VerificationReport) -> Iterator[None]:
    """Record a `ToxPruneError` as a difference, so that the remaining checks still run."""
    try:
        yield
    except ToxPruneError as error:
        report.differences.append(str(error))
