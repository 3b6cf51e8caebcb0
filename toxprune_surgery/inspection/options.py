"""The options of `inspect`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toxprune_surgery.utils.options import Options, option


@dataclass(frozen=True)
class InspectOptions(Options):
    """Optional inputs that add sections to the output of `inspect`."""

    TITLE = "What to show"

    source: str | Path | None = option(None, "MODEL", "Name the tokens, from the model that was pruned.")
    against: str | Path | None = option(None, "DIR", "Show what differs from this other output.")
    text: str | None = option(None, "SENTENCE", "Show how this splits into tokens, before and after.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        text = self.text or ""
        yield text.encode(errors="replace").decode() == text, "--text is not UTF-8. Type or paste it again."
