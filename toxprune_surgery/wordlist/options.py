"""The options for reading a word list."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from toxprune_surgery.utils.options import Options, option

if TYPE_CHECKING:
    from toxprune_surgery.wordlist.loader import WordListSource
    from toxprune_surgery.wordlist.matcher import WordList


@dataclass(frozen=True)
class WordListOptions(Options):
    """Options for parsing and matching a word list."""

    TITLE = "Word list"

    column: str | None = option(None, "NAME", "The word list's column that contains the words.")
    language: str = option("en", "CODE", "The word list's language.")
    case_sensitive: bool = option(False, None, "Match each entry only in the case in which it is written.")
    keep: Sequence[str] = option((), "WORD", "An exception: a word or phrase that stays allowed. Repeatable.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield all(str(word).strip("* ") for word in self.keep), "--keep received an empty word."

    def load(self, source: WordListSource) -> WordList:
        """Read `source` with these options."""
        from toxprune_surgery.wordlist.loader import load_wordlist  # --help needs no matcher

        return load_wordlist(source, column=self.column, case_sensitive=self.case_sensitive, keep=self.keep)


MatchOptions = Annotated[WordListOptions, "column", "case_sensitive", "keep"]
