"""Cover `clean_up_tokenization_spaces`, which can turn a clean text into a match during decoding."""

import re
from dataclasses import replace
from itertools import product

from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.wordlist.matcher import Entry, WordList

# Positions where `clean_up_tokenization_spaces` removes a space: "a ." "it 's" "l ' eau" "do n't".
_CLEAN_UP_POSITION = re.compile(r"(?<=[^ ])(?=[.?!,']|n(?:'|$))|(?<=')(?=[^ ])")
_MAX_CLEAN_UP_POSITIONS = 12


def add_clean_up_variants(wordlist: WordList) -> WordList:
    """Add the spellings that become an entry when decoding removes the spaces around punctuation."""
    # Joining "n't" to an exception that holds a wildcard match would undo the exception.
    negated_exceptions = [
        replace(exception, stem=f"{exception.stem}n't", spelling="")
        for exception in wordlist.exceptions
        if exception.bounded_end and wordlist.holds(f"{exception.surface_form}n't")
    ]
    entries: list[Entry] = list(wordlist.class_entries)
    for entry in (*wordlist.text_entries, *negated_exceptions):
        for form in entry.folded_forms:
            first_part, *parts = _CLEAN_UP_POSITION.split(form)
            if len(parts) > _MAX_CLEAN_UP_POSITIONS:
                raise ToxPruneError(
                    f"The entry {entry.text!r} has too many punctuation marks for the guard, whose limit is "
                    f"{_MAX_CLEAN_UP_POSITIONS} per entry. Shorten it and end it with *."
                )
            for gaps in product(("", " "), repeat=len(parts)):
                stem = first_part + "".join(gap + part for gap, part in zip(gaps, parts, strict=True))
                splits_contraction = stem.endswith(" n") and not form.endswith(" n")
                entries.append(
                    replace(entry, stem=f"{stem}'t", bounded_end=False)
                    if splits_contraction
                    else replace(entry, stem=stem)
                )
    return WordList(entries, keep=wordlist.exceptions)
