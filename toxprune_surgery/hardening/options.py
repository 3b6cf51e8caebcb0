"""The options of `prune --harden`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from toxprune_surgery.utils.options import Options, option


@dataclass(frozen=True)
class Hardening(Options):
    """Whether to harden, and the budget for it."""

    TITLE = "Hardening"

    harden: bool = option(
        False,
        None,
        "Also train the model to write --replacement, or another word, in place of a listed word.",
    )
    max_bits: float = option(
        1.0, "PERCENT", "The largest increase in bits on clean text that training may cause."
    )

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield 0 < self.max_bits < math.inf, f"--max-bits is a finite percentage above 0, not {self.max_bits}."
