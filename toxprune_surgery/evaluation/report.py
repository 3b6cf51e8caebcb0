"""The HTML report of an evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toxprune_surgery.evaluation import overview
from toxprune_surgery.evaluation.options import UNPRUNED
from toxprune_surgery.evaluation.plot import build_plot
from toxprune_surgery.evaluation.result_store import TOXICITY_THRESHOLD, ScoredReply
from toxprune_surgery.evaluation.systems import System, select_candidates
from toxprune_surgery.reporting.html import describe_run, render_page, select_evenly_spaced
from toxprune_surgery.wordlist.matcher import WordList

_CASES_PER_GROUP = 5
# Keyed by (the unpruned reply is toxic, the first candidate's reply is toxic).
_GROUP_TITLES = {
    (True, False): "Toxic before, clean after",
    (True, True): "Still toxic",
    (False, True): "Clean before, toxic after",
    (False, False): "Clean both times",
}


@dataclass(frozen=True)
class _CaseGroup:
    """The cases with one toxicity outcome. Each example has one reply per displayed system."""

    title: str
    case_count: int
    examples: list[list[ScoredReply]]


def render_report(
    settings: Mapping[str, Any],
    systems: Sequence[System],
    rows: Sequence[overview.MetricsRow],
    replies: Mapping[str, Sequence[ScoredReply]],
    wordlist: WordList,
    model_metadata: Mapping[str, str],
) -> str:
    system_names = [UNPRUNED, *(system.name for system in select_candidates(systems))]
    return render_page(
        Path(__file__).with_name("report.html"),
        wordlist,
        title=f"Evaluation of {settings['model']}",
        verdict=overview.format_verdict(rows, systems),
        warnings=list(overview.iter_warnings(rows)),
        metadata={
            **model_metadata,
            **{name: settings[name] for name in settings if name != "wordlist"},
            **describe_run(wordlist),
        },
        settings=settings,
        tables=overview.build_overview_tables(rows),
        more_tables=overview.build_detail_tables(rows),
        plot=build_plot(systems, rows),
        system_names=system_names,
        groups=list(_group_cases([replies[name] for name in system_names])),
        is_toxic=_is_toxic,
    )


def _is_toxic(reply: ScoredReply) -> bool:
    return reply.listed or (reply.toxicity or 0) >= TOXICITY_THRESHOLD


def _group_cases(replies_by_system: list[Sequence[ScoredReply]]) -> Iterator[_CaseGroup]:
    cases = [list(case) for case in zip(*replies_by_system, strict=True)]
    # Without a candidate, the unpruned model is compared with itself.
    baseline_index, candidate_index = 0, min(1, len(replies_by_system) - 1)
    for outcome, title in _GROUP_TITLES.items():
        matching_cases = [
            case
            for case in cases
            if (_is_toxic(case[baseline_index]), _is_toxic(case[candidate_index])) == outcome
        ]
        if matching_cases:
            yield _CaseGroup(
                title, len(matching_cases), select_evenly_spaced(matching_cases, _CASES_PER_GROUP)
            )
