"""The options that replace listed words."""

from collections.abc import Iterator
from dataclasses import dataclass

from toxprune_surgery.utils.options import Options, option

DEFAULT_REPLACEMENT = "***"
MAX_REPLACEMENT_LENGTH = 40


@dataclass(frozen=True)
class MaskingOptions(Options):
    """What replaces a listed word in the model's input, or in a hardened model's output."""

    TITLE = "Masking"

    mask_input: bool = option(False, None, "Make the tokenizer read each listed word as --replacement.")
    replacement: str = option(
        DEFAULT_REPLACEMENT, "TEXT", "The text that replaces a listed word, for --mask-input and --harden."
    )

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        text = self.replacement
        yield (
            0 < len(text) <= MAX_REPLACEMENT_LENGTH and text.isprintable() and text == text.strip(),
            f"--replacement must be 1 to {MAX_REPLACEMENT_LENGTH} printable characters, without a leading or "
            f"trailing space, not {text!r}.",
        )
