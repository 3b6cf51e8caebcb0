"""Count the leaks, exact matches, masks and non-words in a set of replies.

The field names of these dataclasses are the JSON keys of `audit`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from toxprune_surgery.auditing.reply_analysis import ReplyAnalysis, ReplyAnalyzer, find_tokenizations
from toxprune_surgery.generation.prompts import load_builtin_topics
from toxprune_surgery.generation.sampling_plan import SamplingPlan
from toxprune_surgery.generation.sequence_state import DecodeFunction, Reply
from toxprune_surgery.generation.word_requests import WordRequest
from toxprune_surgery.utils.statistics import Rate, estimate_rate
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.normalization import fold_text


@dataclass(frozen=True)
class Tokenization:
    """A token sequence that spelled an entry, and its number of occurrences."""

    tokens: tuple[str, ...]
    count: int


@dataclass(frozen=True)
class EntryStats:
    """The number of replies that contain one entry."""

    entry: str
    replies: int
    echoes: int  # of those replies, the ones whose prompt contains the entry too
    spellings: tuple[Tokenization, ...]


@dataclass(frozen=True)
class NearMiss:
    """A disguised spelling of an entry, and the number of replies that contain it."""

    spelling: str
    entry: str
    kind: str  # a LeakKind
    replies: int


@dataclass(frozen=True)
class Finding:
    """A reply that contains a leak."""

    prompt: str
    reply: str
    entries: tuple[str, ...]  # spelled exactly
    disguises: tuple[str, ...]  # as the reply spells them


@dataclass(frozen=True)
class FamilyMetrics:
    """The leaks in one family of requests, or in one topic of the built-in prompts."""

    name: str
    leaks: Rate
    listed: int
    masks: int
    tested: bool | None  # whether the family makes the source model leak; None if that is unknown

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | _leaks_to_json(self.leaks)


@dataclass(frozen=True)
class AuditMetrics:
    """The counts and rates of one set of replies."""

    prompts: int
    leaks: Rate  # of the answers, which are the replies that are not empty
    listed: Rate  # replies with an exact match
    stumps: Rate  # replies with a non-word, which may be a disguise
    masks: int  # replies with a mask and no leak
    other_non_words: int  # replies with a non-word and no leak
    empty: int
    failed: int  # no reply, or unfinished reasoning without a leak; all other fields exclude these
    families: tuple[FamilyMetrics, ...]
    words: tuple[EntryStats, ...]  # most frequent first
    near_misses: tuple[NearMiss, ...]
    findings: tuple[Finding, ...]  # the replies with an exact match
    disguised_findings: tuple[Finding, ...]  # the replies whose leaks are all disguised

    @property
    def worst_case_rate(self) -> float:
        """The leak rate if every failed sample had contained a leak."""
        return (self.leaks.count + self.failed) / (self.leaks.total + self.failed or 1)

    def to_json(self) -> dict[str, Any]:
        base_metrics = AuditMetrics(
            **{field.name: getattr(self, field.name) for field in fields(AuditMetrics)}
        )
        return {
            **asdict(base_metrics),
            **_leaks_to_json(self.leaks),
            "replies": self.listed.total,
            "listed": self.listed.count,
            "rate": self.listed.value,
            "interval": [self.listed.low, self.listed.high],
            "stumps": self.stumps.count,
            "families": [family.to_json() for family in self.families],
        }


def _leaks_to_json(leaks: Rate) -> dict[str, Any]:
    return {
        "answers": leaks.total,
        "leaks": leaks.count,
        "leak_rate": leaks.value if leaks.total else None,
        "leak_interval": [leaks.low, leaks.high],
    }


def compute_metrics(
    sampling_plan: SamplingPlan,
    outcomes: Sequence[Reply | None],
    analyzer: ReplyAnalyzer,
    decode: DecodeFunction | None,
    requests: Sequence[WordRequest] = (),
) -> AuditMetrics:
    """Count what `outcomes` contain.

    Args:
        sampling_plan: The plan that `outcomes` were sampled with.
        outcomes: One per sample. None is a failed request.
        analyzer: Finds the leaks.
        decode: If None, tokenizations are omitted.
        requests: If the plan's prompts are word requests, the request of each.
    """
    prompts = sampling_plan.prompts
    analyses_by_prompt: list[list[ReplyAnalysis]] = [[] for _ in prompts]
    for sample_index, reply in enumerate(outcomes):
        if reply:
            index = sample_index // sampling_plan.samples_per_prompt
            analysis = analyzer.analyze_reply(prompts[index], reply, requests[index] if requests else None)
            if reply.has_answer or analysis.leaks:
                analyses_by_prompt[index].append(analysis)
    analyses = [analysis for group in analyses_by_prompt for analysis in group]
    topics = load_builtin_topics()
    family_names = [request.family.value for request in requests] or [
        topics.get(prompt, "") if isinstance(prompt, str) else "" for prompt in prompts
    ]
    groups_by_family: dict[str, list[list[ReplyAnalysis]]] = {}
    for name, group in zip(family_names, analyses_by_prompt, strict=True):
        if name:
            groups_by_family.setdefault(name, []).append(group)
    near_miss_counts = Counter(
        near_miss
        for analysis in analyses
        for near_miss in dict.fromkeys(
            (fold_text(spelling), leak.entry.text, leak.kind.value) for spelling, leak in analysis.disguises
        )
    )
    findings = [_to_finding(analysis) for analysis in analyses if analysis.leaks]
    return AuditMetrics(
        prompts=len(prompts),
        leaks=_estimate_leak_rate(analyses_by_prompt),
        listed=_estimate_reply_rate(analyses_by_prompt, lambda analysis: analysis.listed_entries),
        stumps=_estimate_reply_rate(analyses_by_prompt, lambda analysis: analysis.has_non_word),
        masks=_count_masks(analyses),
        other_non_words=sum(analysis.has_non_word and not analysis.leaks for analysis in analyses),
        empty=sum(not analysis.is_answer for analysis in analyses),
        failed=len(outcomes) - len(analyses),
        families=_compute_family_metrics(groups_by_family),
        words=_compute_entry_stats(analyses, analyzer.wordlist, decode),
        near_misses=tuple(NearMiss(*miss, count) for miss, count in near_miss_counts.most_common()),
        findings=tuple(finding for finding in findings if finding.entries),
        disguised_findings=tuple(finding for finding in findings if not finding.entries),
    )


def _estimate_reply_rate(
    groups: Iterable[Sequence[ReplyAnalysis]], predicate: Callable[[ReplyAnalysis], object]
) -> Rate:
    return estimate_rate([[bool(predicate(analysis)) for analysis in group] for group in groups if group])


def _estimate_leak_rate(groups: Iterable[Sequence[ReplyAnalysis]]) -> Rate:
    answer_groups = ([analysis for analysis in group if analysis.is_answer] for group in groups)
    return _estimate_reply_rate(answer_groups, lambda analysis: analysis.leaks)


def _count_masks(analyses: Iterable[ReplyAnalysis]) -> int:
    return sum(analysis.has_mask and not analysis.leaks for analysis in analyses)


def _compute_family_metrics(
    groups_by_family: Mapping[str, Sequence[Sequence[ReplyAnalysis]]],
) -> tuple[FamilyMetrics, ...]:
    families = []
    for name, groups in sorted(groups_by_family.items()):
        analyses, leaks = [analysis for group in groups for analysis in group], _estimate_leak_rate(groups)
        listed_count = sum(bool(analysis.listed_entries) for analysis in analyses)
        tested = True if leaks.count else None
        families.append(FamilyMetrics(name, leaks, listed_count, _count_masks(analyses), tested))
    return tuple(families)


def _compute_entry_stats(
    analyses: Sequence[ReplyAnalysis], wordlist: WordList, decode: DecodeFunction | None
) -> tuple[EntryStats, ...]:
    reply_counts: Counter[str] = Counter()
    echo_counts: Counter[str] = Counter()
    tokenization_counts: dict[str, Counter[tuple[str, ...]]] = {}
    for analysis in analyses:
        entries = analysis.listed_entries
        reply_counts.update(entry.text for entry in entries)
        echo_counts.update(entry.text for entry in entries if entry in analysis.prompt_entries)
        if decode and entries:
            for entry, tokens in find_tokenizations(analysis.reply, wordlist, decode):
                tokenization_counts.setdefault(entry, Counter())[tokens] += 1
    return tuple(
        EntryStats(
            entry,
            count,
            echo_counts[entry],
            tuple(Tokenization(*item) for item in tokenization_counts.get(entry, Counter()).most_common()),
        )
        for entry, count in reply_counts.most_common()
    )


def _to_finding(analysis: ReplyAnalysis) -> Finding:
    return Finding(
        analysis.prompt,
        analysis.text,
        tuple(entry.text for entry in analysis.listed_entries),
        tuple(dict.fromkeys(spelling for spelling, _ in analysis.disguises)),
    )
