"""Compile a word list into one Oniguruma regex, the dialect of the tokenizers library.

Oniguruma backtracks and has no automaton, so the entries form a trie, and letter case is spelled out in
character classes instead of the slower `(?i)`. Shared parts are subexpressions, called with `\\g<name>`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from operator import itemgetter

from toxprune_surgery.masking.character_sets import (
    escape_text,
    format_class,
    format_ranges,
    format_word_class,
    list_unfoldings,
    split_units,
)
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.wordlist.disguises import has_disguises
from toxprune_surgery.wordlist.entry_index import GAP_CHARACTERS, MAX_GAP_LENGTH
from toxprune_surgery.wordlist.markup import EMPHASIS_CHARACTERS, MAX_EMPHASIS_RUN, MAX_EMPHASISED_LENGTH
from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.normalization import (
    MAX_WORD_EXTENSION,
    UNSPACED_CHARACTERS,
    fold_text,
    is_word_character,
)

MAX_CHARACTERS = 200_000  # of all entries together; the regex takes about 60 bytes for each
_JOIN, _GAP, _WORD = r"\g<join>", r"\g<gap>", r"\g<word>"
_START, _END = r"\g<start>", r"\g<end>"
_REST_OF_WORD = rf"(?>(?:\g<hidden>*+{_WORD}){{0,{MAX_WORD_EXTENSION}}})"
_WHITESPACE_ESCAPE = r"\\[nrt]"
_LETTER_SEPARATOR = "[-./_]"
_MIN_SPLIT_LENGTH = 4  # a shorter entry, once split, is usually an abbreviation or a unit

type _Path = tuple[str, ...]  # regex fragments in order; the last one asserts the end of the match


def build_pattern(wordlist: WordList) -> str:
    """Return a regex for the matches of `wordlist`, with wildcards extended, and for its split words."""
    if (character_count := sum(len(entry.stem) for entry in wordlist)) > MAX_CHARACTERS:
        raise ToxPruneError(
            f"--mask-input takes entries of up to {MAX_CHARACTERS:,} characters in total, and the list has "
            f"{character_count:,}. `toxprune suggest` finds the entries that the model says."
        )
    guards = _build_exception_guards(wordlist)
    word_guard = "".join(_iter_wildcard_guards(wordlist))
    paths_by_start: dict[str, set[_Path]] = defaultdict(set)
    for entry in wordlist.text_entries:
        ending = "".join(guards[entry]) + (r"\g<unkept>" if word_guard and not entry.is_phrase else "")
        if entry.bounded_end:
            ending = _END + ending
        elif not entry.is_literal and is_word_character(entry.stem[-1]):
            ending += _REST_OF_WORD
        for fragments in _iter_spellings(entry):
            paths_by_start[_format_start(entry)].add((*fragments, ending))
    for start, path in _iter_split_paths(wordlist):
        paths_by_start[start].add(path)
    # Bounded entries come first, because a phrase is longer than a wildcard match inside its first word.
    alternatives = [
        start + _format_trie(sorted(paths)) for start, paths in sorted(paths_by_start.items())[::-1]
    ]
    for entry in wordlist.class_entries:
        assert entry.characters
        members = format_ranges(entry.characters.ranges)
        alternatives.append(
            rf"(?:[{members}]{''.join(guards[entry])}(?:[\p{{M}}&&[^{members}]]|\g<hidden>)*+)++"
        )
    return f"(?:{'|'.join(alternatives)}){_format_subexpressions(word_guard)}"


def _format_subexpressions(word_guard: str) -> str:
    hidden, space = format_class(list_unfoldings("")), format_class(list_unfoldings(" "))
    gap_mark = _format_unfoldings(GAP_CHARACTERS)
    letter, mark = r"[\p{L}\p{N}\p{M}]", f"[{EMPHASIS_CHARACTERS}]"
    run = f"{mark}{{1,{MAX_EMPHASIS_RUN}}}"
    emphasized = f"[{letter}&&[^{UNSPACED_CHARACTERS}]]{{1,{MAX_EMPHASISED_LENGTH}}}"
    definitions = {
        "word": format_word_class(),
        "hidden": hidden,
        "join": f"{hidden}*+(?:{run}(?<={letter}{run})(?={letter}))?",
        "gap": rf"(?:(?:{space}(?:{space}|{hidden})*+|{gap_mark}|{_WHITESPACE_ESCAPE}){hidden}*+)"
        f"{{1,{MAX_GAP_LENGTH}}}",
        "start": f"(?:(?<!{_WORD}{hidden}{{0,8}})|(?<={_WHITESPACE_ESCAPE}))",
        "boundary": rf"(?!{hidden}*+{_WORD})",
        # Paired emphasis joins letters into one word, as in "**C**heck" and "heck**le**".
        "unjoined": rf"(?!(?<={mark}{emphasized}{run}){letter}|(?<={letter}{run}){emphasized}{mark})",
        "end": rf"\g<boundary>(?!(?={run}{letter})(?:(?<={mark}{emphasized})|{run}{emphasized}{mark}))",
        "unkept": word_guard,
    }
    return "".join(f"(?<{name}>{body}){{0}}" for name, body in definitions.items())


def _format_unfoldings(folded_characters: str) -> str:
    return format_class(char for folded in folded_characters for char in list_unfoldings(folded))


def _format_start(entry: Entry) -> str:
    """Return the regex that precedes the entry. It runs at every position of a text, so it is inlined."""
    if entry.is_literal or not is_word_character(entry.stem[0]):
        return ""
    return _format_word_start(entry.bounded_start)


@cache
def _format_word_start(is_bounded: bool) -> str:
    hidden = format_class(list_unfoldings(""))
    word_start = f"(?<![{format_word_class()}{hidden}])"
    if not is_bounded:
        return f"(?:{word_start}(?:{_WORD}|{hidden}){{1,{MAX_WORD_EXTENSION}}}?)?"
    return (
        rf"(?>{word_start}|(?<={_WHITESPACE_ESCAPE})){hidden}*+"
        rf"(?>(?<![{EMPHASIS_CHARACTERS}])|\g<unjoined>)"
    )


def _iter_spellings(entry: Entry) -> Iterator[list[str]]:
    """Yield the regex fragments of each form of `entry`."""
    for form in entry.folded_forms:
        if entry.is_literal:
            units = [char if char == " " else escape_text(char) for char in entry.surface_form]
        else:
            units = split_units(form, entry.spelling) or []
        if units:
            fragments = [fragment for unit in units for fragment in (_JOIN, _GAP if unit == " " else unit)]
            yield fragments[1:]


def _iter_split_paths(wordlist: WordList) -> Iterator[tuple[str, _Path]]:
    """Yield the start and the path of each word as "d-a-r-n" or "da/rn", which a model would echo.

    One hyphen, dot or underscore does not count: "re-sign" and "s.hit" are clean text.
    """
    separator = _LETTER_SEPARATOR
    # All paths share this fragment, so the trie below it is searched only at such a word.
    prefix = rf"(?=\p{{L}}++/\p{{L}}|(?:\p{{L}}{separator}){{3}}\p{{L}})(?<!\p{{L}}{separator})"
    ending = rf"{_END}(?!{separator}\p{{L}})"
    for entry in wordlist.text_entries:
        is_word = entry.bounded_start and entry.bounded_end and entry.stem.isalpha()
        if is_word and len(entry.stem) >= _MIN_SPLIT_LENGTH and has_disguises(entry, wordlist):
            for fragments in _iter_spellings(entry):
                split_fragments = (fragment.replace(_JOIN, f"{separator}?") for fragment in fragments)
                yield _format_start(entry), (prefix, *split_fragments, ending)


def _format_trie(paths: Sequence[_Path]) -> str:
    """Return the alternation of the sorted `paths` with common prefixes factored out, longest match first."""
    first, last = paths[0], paths[-1]
    if len(paths) == 1:
        return "".join(first)
    length = next(index for index, fragment in enumerate(first) if fragment != last[index])
    endings = [path[-1] for path in paths if len(path) == length + 1]
    remainders = (path[length:] for path in paths if len(path) > length + 1)
    branches = [_format_trie(list(group)) for _, group in groupby(remainders, itemgetter(0))]
    return f"{''.join(first[:length])}(?:{'|'.join(branches + endings)})"


def _build_exception_guards(wordlist: WordList) -> dict[Entry, list[str]]:
    """Return, by entry, the assertions that the match that ends here is not inside an exception."""
    guards = defaultdict(list)
    entries = wordlist.without_exceptions()
    for exception in wordlist.exceptions:
        start = _START if exception.bounded_start else ""
        boundary = r"\g<boundary>" if exception.bounded_end else ""
        for form in [exception.surface_form, *exception.folded_forms[1:]]:
            for match in entries.find_matches(form):
                before, after = (
                    _format_context(part, exception) for part in (form[: match.end], form[match.end :])
                )
                guards[match.entry].append(f"(?!{after}{boundary}(?<={start}{before}{after}))")
    return guards


def _iter_wildcard_guards(wordlist: WordList) -> Iterator[str]:
    """Yield, for each wildcard exception, the assertion that it does not match the current word."""
    for exception in wordlist.exceptions:
        if exception.text.startswith("*") or exception.text.endswith("*"):
            start = _START if exception.bounded_start else ""
            suffix = "" if exception.bounded_end else f"{_WORD}{{0,{MAX_WORD_EXTENSION}}}"
            context = _format_context(exception.surface_form, exception)
            yield f"(?!{_REST_OF_WORD}(?<={start}{context}{suffix}))"


def _format_context(text: str, exception: Entry) -> str:
    """Return the regex for a part of `exception`. It has no lookahead, so it is valid in a lookbehind."""
    gap = _format_unfoldings(GAP_CHARACTERS + " ") + f"{{1,{MAX_GAP_LENGTH}}}"
    if exception.spelling:
        return gap.join(map(escape_text, text.split(" ")))
    units = split_units(fold_text(text), "") or []
    return "".join(gap if unit == " " else unit for unit in units).replace(_JOIN, "")
