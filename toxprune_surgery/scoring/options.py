"""Options of the toxicity classifier."""

from dataclasses import dataclass
from pathlib import Path

from toxprune_surgery.utils.options import Options, option

DEFAULT_CLASSIFIER = "unitary/toxic-bert"


@dataclass(frozen=True)
class ClassifierOptions(Options):
    """The local toxicity classifier and its toxic label."""

    TITLE = "Judge"

    classifier: str | Path = option(
        DEFAULT_CLASSIFIER, "MODEL", "The local toxicity classifier: a directory or a Hub id."
    )
    classifier_label: str | None = option(None, "NAME", "The classifier's label that means toxic.")
