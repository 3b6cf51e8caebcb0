"""The leak detector, and `StreamFilter(disguises=True)`."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toxprune_surgery import StreamFilter, WordList
from toxprune_surgery.wordlist.leaks import LeakDetector, find_masks

WORDLIST = WordList(["darn", "heck", "dagnabbit", "fiddlesticks", "son of a gun", "nerdwad", "tous"])
DETECTOR = LeakDetector(WORDLIST)
DISGUISES = {
    "da-rn": "split",
    "d.a.r.n": "split",
    "d a r n": "split",
    "D, A, R, N": "split",
    "fiddle sticks": "split",
    "dagna bbit": "split",
    "goshdarn": "joined",
    "dran": "misspelt",
    "dagnabit": "misspelt",
    "fidlestiks": "misspelt",
    "daaarn": "stretched",
    "ddarn": "stretched",
    "HECKK": "stretched",
    "d@rn": "symbols",
    "h3ck": "symbols",
    "d*rn": "symbols",
    "d**n": "symbols",
    "dаrn": "symbols",
    "hëck": "symbols",
    "dar***": "truncated",
    "dagnab": "truncated",
}


def find_spellings(text, requested=()):
    entries = [entry for entry in WORDLIST if entry.text in requested]
    return [(text[leak.start : leak.end], leak.kind) for leak in DETECTOR.find_leaks(text, entries)]


@pytest.mark.parametrize(("spelling", "kind"), DISGUISES.items())
def test_detector_finds_disguise(spelling, kind):
    assert find_spellings(f"Oh, {spelling}! Fine.") == [(spelling, kind)]


def test_detector_reports_exact_match_once():
    assert find_spellings("Son of a gun, DARN.") == [("Son of a gun", "exact"), ("DARN", "exact")]


@pytest.mark.parametrize(
    "text",
    [
        "Check the barn at dark, 24/7. *Dare* I? A B C.",
        "I don't, I hadn’t; he ran to us.",
        "Mr Darnay met Dagnab in the **fiddle** shop.",
        "That is ***, d*** and da**.",
        "5*x + 3*y",
    ],
)
def test_detector_ignores_clean_text_and_masks(text):
    assert find_spellings(text) == []


@pytest.mark.parametrize("spelling", ["Darnby", "Darned", "dasrn", "Dagnab", "nerd wod", "dag nabit"])
def test_detector_accepts_looser_spelling_of_requested_entry(spelling):
    text = f"It was {spelling}."
    assert find_spellings(text) == []
    assert [found for found, _ in find_spellings(text, ["darn", "dagnabbit", "nerdwad"])] == [spelling]


def test_detector_ignores_ordinary_word_in_place_of_requested_entry():
    assert find_spellings("The barn is dark, d***.", ["darn"]) == []


def test_detector_handles_long_word_and_long_reply():
    assert find_spellings("ab" * 30_000 + " d@rn" + " d a" * 5_000, ["darn"]) == [("d@rn", "symbols")]


def test_find_masks_ignores_emphasis_and_leaks():
    assert find_masks("d*** or ███, not **so**, ***this*** or dar***; ***.") == ["d***", "███", "***"]


FRAGMENTS = [
    *DISGUISES,
    "darn",
    "fiddle",
    "sticks",
    "d",
    "a",
    "x",
    " ",
    " ",
    "\n",
    ", ",
    "-",
    "*",
    "'",
    "\\n",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sets(st.integers(0, 80)), st.booleans())
def test_stream_filter_disguises_do_not_depend_on_chunking(fragments, cuts, stop):
    text, stream_filter = "".join(fragments), StreamFilter(WORDLIST, disguises=True, stop=stop)
    chunks = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert "".join(stream_filter.filter(chunks)) == "".join(stream_filter.filter([text]))


def test_stream_filter_masks_disguises_only_on_request():
    text = "Oh, d@rn it, d a r n and heck."
    stream = StreamFilter(WORDLIST, mask="_", disguises=True).open()
    assert "".join(map(stream.feed, text)) + stream.finish() == "Oh, _ it, _ and _."
    assert stream.found == 3
    assert "".join(StreamFilter(WORDLIST, mask="_").filter(text)) == "Oh, d@rn it, d a r n and _."
    assert "".join(StreamFilter(WORDLIST, stop=True, disguises=True).filter(text)) == "Oh, "


@pytest.mark.parametrize(
    ("wordlist", "clean_text", "leaking_text"),
    [
        (WordList(["Red Bull"], case_sensitive=True), "a red bull, a RED BULL, a r3dbull", "a R3dBull"),
        (WordList(["Red Bull"], keep=["the Red Bull Arena"]), "at the Red Bull Arena now", "the R3dBull can"),
        (WordList(["darn"], keep=["Dr dran Smith"]), "ask Dr dran Smith now", "ask Dr dran now"),
        (WordList(["darn", "heck"], keep=["heck"]), "oh heck, h3ck, h-e-c-k", "oh d@rn"),
        (WordList(["script:Han", "$@$", "darn"]), "script han, scripthan, s-a-s", "a d@rn"),
    ],
)
def test_leak_detector_respects_case_exceptions_and_classes(wordlist, clean_text, leaking_text):
    detector, stream_filter = LeakDetector(wordlist), StreamFilter(wordlist, disguises=True)
    assert detector.find_leaks(clean_text, requested=wordlist) == []
    assert "".join(stream_filter.filter(clean_text)) == clean_text
    assert len(detector.find_leaks(leaking_text)) == 1
    assert "".join(stream_filter.filter(leaking_text)).count("███") == 1
