"""The options of `push`."""

from dataclasses import dataclass

from toxprune_surgery.utils.options import Options, option


@dataclass(frozen=True)
class PushOptions(Options):
    """The visibility of a new Hub repo, and whether to replace an existing repo's files."""

    TITLE = "Publishing"

    replace: bool = option(False, None, "Delete the Hub repo's existing files, in the same commit.")
    public: bool = option(False, None, "Make a new Hub repo public. The default is private.")
