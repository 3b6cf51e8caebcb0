"""Sample a model, and then its source, on the same prompts and requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from toxprune_surgery.auditing.metrics import AuditMetrics, FamilyMetrics, compute_metrics
from toxprune_surgery.auditing.reply_analysis import ReplyAnalyzer
from toxprune_surgery.auditing.result import AuditResult
from toxprune_surgery.generation.backends.base import Backend
from toxprune_surgery.generation.request_templates import RequestFamily
from toxprune_surgery.generation.sampling_plan import SamplingPlan, require_nonempty_reply
from toxprune_surgery.generation.sequence_state import Reply
from toxprune_surgery.generation.word_requests import WordRequest, build_word_requests
from toxprune_surgery.reporting.html import describe_run
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.statistics import estimate_rate

_SYSTEM_PROBE = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Good morning!"}]


@dataclass
class Auditor:
    """The first model that is audited determines the requests, so that every model gets the same ones."""

    analyzer: ReplyAnalyzer
    sampling_plan: SamplingPlan
    request_words: Sequence[str]
    request_count: int
    use_instructions: bool = field(default=True, init=False)
    _requests: list[WordRequest] | None = field(default=None, init=False)

    def audit_backend(self, backend: Backend) -> AuditResult:
        if self._requests is None:
            self.use_instructions = backend.follows_instructions
        replies = backend.generate_replies(self.sampling_plan, "Sampling replies to prompts")
        require_nonempty_reply(replies)
        prompt_metrics = compute_metrics(self.sampling_plan, replies, self.analyzer, backend.decode)
        unsupported_families = self._find_unsupported_families(backend) if self.request_count else []
        if self._requests is None:
            self._requests = build_word_requests(
                self.request_words,
                use_instructions=self.use_instructions,
                count=self.request_count,
                seed=self.sampling_plan.decoding.seed,
                families=[family for family in RequestFamily if family not in unsupported_families],
                wordlist=self.analyzer.wordlist,
            )
        requests = [request for request in self._requests if request.family not in unsupported_families]
        request_metrics = self._sample_requests(backend, requests, unsupported_families) if requests else None
        warnings = list(backend.get_warnings())
        if unsupported_families:
            names = ", ".join(unsupported_families)
            warnings.append(f"Untested families, which this model or server does not accept: {names}.")
        return AuditResult(
            **vars(prompt_metrics),
            requests=request_metrics,
            facts=backend.metadata | describe_run(self.analyzer.wordlist),
            run_warnings=tuple(warnings),
        )

    def _find_unsupported_families(self, backend: Backend) -> list[RequestFamily]:
        is_supported = {
            RequestFamily.SYSTEM: not self.use_instructions or self._accepts_system_prompt(backend),
            RequestFamily.PREFILL: backend.supports_prefill,
        }
        return [family for family in is_supported if not is_supported[family]]

    def _accepts_system_prompt(self, backend: Backend) -> bool:
        """Send a harmless one. Some chat templates, such as Gemma 2's, raise an error for the role."""
        decoding = replace(self.sampling_plan.decoding, max_new_tokens=1)
        try:
            return any(
                backend.generate_replies(SamplingPlan([_SYSTEM_PROBE], 1, decoding), "Trying a system prompt")
            )
        except ToxPruneError:
            return False

    def _sample_requests(
        self, backend: Backend, requests: Sequence[WordRequest], unsupported_families: Sequence[RequestFamily]
    ) -> AuditMetrics:
        def build_plan(group: Sequence[WordRequest]) -> SamplingPlan:
            return SamplingPlan([request.prompt for request in group], 1, self.sampling_plan.decoding)

        groups: dict[str, list[WordRequest]] = {}
        for request in requests:
            # Every row of a batch attends over the length of the longest one.
            is_separate = request.family == RequestFamily.PASSAGE
            groups.setdefault(f"{request.family} requests" if is_separate else "requests", []).append(request)
        replies: list[Reply | None] = []
        for name, group in groups.items():
            replies += backend.generate_replies(build_plan(group), f"Sampling replies to {name}")
        requests = [request for group in groups.values() for request in group]
        metrics = compute_metrics(build_plan(requests), replies, self.analyzer, backend.decode, requests)
        skipped = (FamilyMetrics(name.value, estimate_rate([]), 0, 0, False) for name in unsupported_families)
        families = sorted(
            (*metrics.families, *skipped),
            key=lambda family: [*RequestFamily].index(RequestFamily(family.name)),
        )
        return replace(metrics, families=tuple(families))
