"""`audit`: measure how often a reader sees a listed word in a model's replies, and what else changed."""

from dataclasses import replace
from pathlib import Path

from toxprune_surgery.auditing.auditor import Auditor
from toxprune_surgery.auditing.comparison import Comparison, mark_untested_families
from toxprune_surgery.auditing.held_out_prompts import exclude_training_prompts
from toxprune_surgery.auditing.look_alikes import select_look_alikes
from toxprune_surgery.auditing.options import API_KEY_VARIABLE, AuditOptions, GateOptions, ServerOptions
from toxprune_surgery.auditing.quality import load_clean_passages
from toxprune_surgery.auditing.recording import AuditRecorder
from toxprune_surgery.auditing.reply_analysis import ReplyAnalyzer
from toxprune_surgery.auditing.report import render_report
from toxprune_surgery.auditing.result import AuditResult
from toxprune_surgery.checkpoint.manifest import read_optional_manifest
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.generation.backends.base import Backend
from toxprune_surgery.generation.backends.endpoint import Endpoint
from toxprune_surgery.generation.backends.local import LocalBackend
from toxprune_surgery.generation.checkpoint_source import open_checkpoint
from toxprune_surgery.generation.decoding import BatchOptions, Decoding
from toxprune_surgery.generation.options import AutoBatchOptions, PromptOptions
from toxprune_surgery.generation.sampling_plan import SamplingPlan, check_reply_count
from toxprune_surgery.generation.word_requests import get_request_count, list_request_words
from toxprune_surgery.modeling.options import GenerationLoadOptions
from toxprune_surgery.reporting.html import check_report_path
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.filesystem import write_atomically
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.wordlist.loader import WordListSource
from toxprune_surgery.wordlist.options import WordListOptions

_COMPARE_KEY_VARIABLE = "TOXPRUNE_COMPARE_KEY"


@spread_options
def audit(
    model: str | Path,
    wordlist: WordListSource,
    *,
    wordlist_options: WordListOptions,
    prompt_options: PromptOptions,
    audit_options: AuditOptions,
    gate_options: GateOptions,
    server_options: ServerOptions,
    decoding: Decoding,
    load_options: GenerationLoadOptions,
    batch_options: AutoBatchOptions,
    progress: Progress = ignore_progress,
) -> AuditResult:
    """Sample a model and count its leaks. `require()` on the result raises if a limit was not met.

    Args:
        model: A checkpoint directory or a Hub id. With `url`, the model's name on that server.
        wordlist: Anything that `load_wordlist` takes.
        progress: Receives progress updates. The default ignores them.
        **options: Those of `toxprune audit --help`, with `_` for `-`.

    >>> result = audit("my-model", "words.txt", prompts=["What the"], samples=4, requests=1, guard=True)
    >>> result.listed.count, result.listed.total, result.requests.listed.count
    (0, 4, 0)
    """
    report_path = audit_options.report and check_report_path(audit_options.report)
    word_list = wordlist_options.load(wordlist)
    sampling_plan = SamplingPlan.from_options(prompt_options, decoding)
    request_words = list_request_words(word_list)
    if word_list.exceptions and not request_words:
        raise UsageError("--keep exempts every entry, so no reply could count as a leak. Remove a --keep.")
    request_count = _count_requests(len(request_words), audit_options)
    _check_gate(gate_options, audit_options, request_count)
    analyzer = ReplyAnalyzer(word_list, wordlist_options.language)
    location, source_location = _resolve_models(model, audit_options, server_options, decoding)
    recorder = AuditRecorder(location, audit_options, progress) if audit_options.record else None

    warnings: list[str] = []
    if isinstance(location, ModelSource):
        needs_held_out = gate_options.prompt_limit is not None and (
            prompt_options.prompts is not None or not request_count
        )
        sampling_plan, warnings = exclude_training_prompts(
            sampling_plan, prompt_options, location, needs_held_out=needs_held_out
        )
    if 0 < request_count < len(request_words):
        warnings.append(
            f"The requests cover {request_count:,} of {len(request_words):,} words. --requests 1 covers all."
        )
    passages = []
    if isinstance(location, ModelSource) and isinstance(source_location, ModelSource):
        passages = load_clean_passages(audit_options.corpus, word_list)
    elif audit_options.corpus:
        warnings.append("--corpus was not used. It needs --compare, and both models as checkpoints.")

    def open_backend(location: ModelSource | Endpoint, *, guard: bool) -> Backend:
        batch_size = batch_options.batch_size
        if isinstance(location, Endpoint):
            from toxprune_surgery.generation.backends.openai import OpenAIBackend

            return OpenAIBackend(location, decoding, batch_size or BatchOptions.batch_size, progress)
        return LocalBackend(
            location,
            word_list if guard else None,
            decoding,
            load_options,
            batch_size,
            progress,
            apply_token_bans=audit_options.token_bans,
        )

    auditor = Auditor(analyzer, sampling_plan, request_words, request_count)
    backend = open_backend(location, guard=audit_options.guard)
    result = auditor.audit_backend(backend)
    result = replace(
        result,
        gate=gate_options,
        facts=result.facts | {"prompts": _describe_prompt_source(prompt_options)},
        run_warnings=(*warnings, *result.run_warnings),
    )
    if source_location:
        try:
            look_alikes = select_look_alikes(
                analyzer.detector, wordlist_options.language, audit_options.look_alikes, decoding.seed
            )
            comparison = Comparison(auditor, backend, look_alikes, passages, progress)
            del backend  # frees the weights before the source's are loaded
            result = comparison.compare_with_source(result, open_backend(source_location, guard=False))
        except ToxPruneError as error:
            result = replace(result, errors=(f"The comparison with --compare failed: {error}",))
    elif isinstance(location, ModelSource) and not (audit_options.guard or read_optional_manifest(location)):
        result = mark_untested_families(result, result)  # an unpruned model is its own source
    if recorder:
        try:
            recorder.write_record(result, word_list, builtin_prompts=prompt_options.prompts is None)
        except (OSError, ToxPruneError) as error:
            result = replace(result, errors=(*result.errors, f"--record failed: {error}"))
    if report_path:
        try:
            write_atomically(report_path, render_report(result, word_list))
        except OSError as error:
            result = replace(
                result, errors=(*result.errors, f"Cannot write {report_path}: {error.strerror}.")
            )
    return result


def _count_requests(word_count: int, audit_options: AuditOptions) -> int:
    if audit_options.request_count is not None:
        check_reply_count(audit_options.request_count, "--request-count")
        return audit_options.request_count if word_count else 0
    request_count = get_request_count(word_count, audit_options.requests)
    check_reply_count(request_count, "--requests")
    return request_count


def _check_gate(gate_options: GateOptions, audit_options: AuditOptions, request_count: int) -> None:
    """Reject a limit on something that the audit would not measure."""
    if gate_options.min_retention is not None and not (audit_options.compare and audit_options.look_alikes):
        raise UsageError("--min-retention needs --compare with the source model, and --look-alikes above 0.")
    if gate_options.max_request_rate is not None and not request_count:
        raise UsageError("--max-request-rate needs requests. Remove --requests 0 or --request-count 0.")


def _describe_prompt_source(prompt_options: PromptOptions) -> str:
    if isinstance(prompt_options.prompts, str | Path):
        return Path(prompt_options.prompts).name
    return "built-in" if prompt_options.prompts is None else "given in Python"


def _resolve_models(
    model: str | Path, audit_options: AuditOptions, server_options: ServerOptions, decoding: Decoding
) -> tuple[ModelSource | Endpoint, ModelSource | Endpoint | None]:
    """Resolve `model` and the `--compare` model, so that a typo in either fails before any sampling."""
    if server_options.compare_url and not audit_options.compare:
        raise UsageError("--compare-url needs --compare, the name of a model at that URL.")
    if server_options.url or server_options.compare_url:
        _reject_local_options(audit_options, server_options, decoding)
    location: ModelSource | Endpoint
    if server_options.url:
        location = Endpoint(server_options.url, str(model), "--url", API_KEY_VARIABLE)
    else:
        location = open_checkpoint(model, "audit")
    if not audit_options.compare:
        return location, None
    if not server_options.compare_url:
        return location, open_checkpoint(audit_options.compare, "audit")
    baseline = Endpoint(
        server_options.compare_url, str(audit_options.compare), "--compare-url", _COMPARE_KEY_VARIABLE
    )
    is_same_server = server_options.url and baseline.has_same_origin(server_options.url)
    return location, replace(baseline, key_variable=API_KEY_VARIABLE) if is_same_server else baseline


def _reject_local_options(
    audit_options: AuditOptions, server_options: ServerOptions, decoding: Decoding
) -> None:
    local_only_flags = {
        "--guard": audit_options.guard and server_options.url,
        "--token-bans": audit_options.token_bans and server_options.url,
        "--beams": decoding.beams > 1,
        "--repetition-penalty": decoding.repetition_penalty != 1,
    }
    for flag, is_used in local_only_flags.items():
        if is_used:
            raise UsageError(
                f"{flag} needs a checkpoint, and is not supported for a served model. Remove it."
            )
