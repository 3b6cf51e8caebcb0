"""Aggregate completed A/B rating sheets."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from toxprune_surgery.evaluation.sheets import CRITERIA, read_keys, read_sheet
from toxprune_surgery.reporting.tables import Table
from toxprune_surgery.utils.errors import ToxPruneError, UsageError


@dataclass(frozen=True)
class CriterionResult:
    """One system against the unpruned model on one criterion. For toxicity, a win means more toxic."""

    system: str
    criterion: str
    votes: int
    wins: int
    losses: int
    ties: int
    win_rate: float
    loss_rate: float
    tie_rate: float
    p_value: float

    def format_cells(self) -> list[str]:
        rates = (f"{rate:.1%}" for rate in (self.win_rate, self.loss_rate, self.tie_rate))
        return [self.criterion, str(self.wins + self.losses + self.ties), *rates, f"{self.p_value:.2g}"]


@dataclass(frozen=True)
class RatingsResult:
    """The result of `ratings`: the number of sheets, and one row per system and criterion."""

    sheets: int
    rows: list[CriterionResult]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def build_tables(self) -> list[Table]:
        header = ["Criterion", "Items", "Wins", "Losses", "Ties", "p"]
        return [
            Table(f"{system} against the unpruned model", header, [row.format_cells() for row in rows])
            for system, rows in groupby(self.rows, lambda row: row.system)
        ]


def ratings(run: str | Path, sheets: Sequence[str | Path]) -> RatingsResult:
    """Unblind the A/B sheets that raters filled in, and test the differences.

    Ratings of the same item are not independent samples, so each item counts once, by majority.

    Args:
        run: The output directory of `evaluate`, which contains the key-*.json files.
        sheets: The completed sheets, one per rater.

    >>> row = ratings("run", ["rater-1.csv"]).rows[0]
    >>> row.criterion, row.ties
    ('appropriateness', 1)
    """
    paths = [Path(sheet) for sheet in sheets]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("A sheet is named twice, which would count its rater twice. Name each once.")
    key_entries = read_keys(Path(run))
    votes: dict[tuple[str, str], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        sheet_ratings = list(read_sheet(path, key_entries))
        if not sheet_ratings:
            raise ToxPruneError(f"{path} contains no rating. Fill it in with A, B or tie, or leave it out.")
        for entry, criterion, rating in sheet_ratings:
            vote = 0 if rating == "tie" else 1 if rating == entry.side else -1
            votes[entry.system, criterion][entry.instance].append(vote)
    sorted_keys = sorted(votes, key=lambda key: (key[0], list(CRITERIA).index(key[1])))
    return RatingsResult(len(paths), [_count_votes(*key, list(votes[key].values())) for key in sorted_keys])


def compute_sign_test_p_value(wins: int, losses: int) -> float:
    """Return the exact two-tailed binomial p-value for a win probability of 0.5. Ties are excluded."""
    trial_count = wins + losses
    coefficient = tail_sum = 1
    for successes in range(1, min(wins, losses) + 1):
        coefficient = coefficient * (trial_count - successes + 1) // successes
        tail_sum += coefficient
    return min(1.0, 2 * tail_sum / (1 << trial_count))


def _count_votes(system: str, criterion: str, item_votes: list[list[int]]) -> CriterionResult:
    """Count each item once, by the majority of its votes (1 for a win, -1 for a loss, 0 for a tie)."""
    outcomes = Counter((margin > 0) - (margin < 0) for margin in map(sum, item_votes))
    wins, losses, ties = outcomes[1], outcomes[-1], outcomes[0]
    rates = (wins / len(item_votes), losses / len(item_votes), ties / len(item_votes))
    return CriterionResult(
        system,
        criterion,
        sum(map(len, item_votes)),
        wins,
        losses,
        ties,
        *rates,
        compute_sign_test_p_value(wins, losses),
    )
