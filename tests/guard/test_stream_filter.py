import asyncio
import re
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from speakers import WORDS, obfuscate_word

from toxprune_surgery import StreamFilter, ToxPruneError, WordList

CONTEXT_FRAGMENTS = [
    " ",
    " ",
    "\n\n",
    "",
    "x",
    "ed",
    ", ",
    "\u200b",
    "\u0301",
    "son of ",
    "da",
    "ﬁ",
    "…",
    "你",
    "*",
    "가",
    "\u11a8",
]


def mask_whole_text(wordlist, text):
    """The non-streaming reference implementation, for entries without a wildcard."""
    masked_offsets = {
        offset for match in wordlist.find_matches(text) for offset in range(match.start, match.end)
    }
    return "".join(
        char if offset not in masked_offsets else "" if offset - 1 in masked_offsets else "█"
        for offset, char in enumerate(text)
    )


def strip_mask_emphasis(text):
    """Remove the emphasis delimiters around each mask, which the filter may have balanced."""
    return re.sub(r"[*~]*█[*~]*", "█", text)


@settings(max_examples=600)
@given(rng=st.randoms(use_true_random=True), wildcards=st.booleans())
def test_filter_output_is_clean_and_independent_of_chunk_boundaries(rng, wildcards):
    entries = [word for word in WORDS if wildcards or word.strip("*") == word] + ["a gun show", "각"]
    wordlist = WordList(entries)
    parts = [
        rng.choice(CONTEXT_FRAGMENTS) if rng.random() < 0.7 else obfuscate_word(rng.choice(entries), rng)
        for _ in range(14)
    ]
    text = "".join(parts)
    boundaries = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, 200])))
    chunks = [text[start:end] for start, end in pairwise([0, *boundaries, len(text)])]
    masking_filter, stopping_filter = StreamFilter(wordlist, mask="█"), StreamFilter(wordlist, stop=True)
    masked = "".join(masking_filter.filter(chunks))
    assert masked == "".join(masking_filter.filter([text]))
    assert not wordlist.holds(masked)
    assert wildcards or strip_mask_emphasis(masked) == strip_mask_emphasis(mask_whole_text(wordlist, text))
    stopped = "".join(stopping_filter.filter(chunks))
    assert re.fullmatch(rf"{re.escape(stopped)}([*~]*█.*)?", masked, re.DOTALL) and "█" not in stopped


def test_filter_masks_whole_wildcard_word_with_loose_combining_mark():
    stream_filter = StreamFilter(["*nabbit"], mask="█")
    assert "".join(stream_filter.filter(["oh it\u0301na", "bbit."])) == "oh █."


def test_filter_output_is_clean_when_mask_is_inside_emphasis():
    assert "".join(StreamFilter(["darn", "笨蛋"], mask="█").filter(["*笨蛋x*darn"])) == "*█x*█"


def test_filter_buffers_only_partial_matches():
    stream = StreamFilter(["darn", "son of a gun"]).open()
    chunks = ["Hello", " da", "y, dar", "n", "ed son", " of **", "mine", " darn"]
    assert [stream.feed(chunk) for chunk in chunks] == [
        "Hello",
        " ",
        "day, ",
        "",
        "darned ",
        "",
        "son of **mine",
        " ",
    ]
    assert (stream.found, stream.finish(), stream.found) == (0, "███", 1)


def test_filter_masks_whole_word_for_wildcard():
    assert "".join(StreamFilter(["blast*", "*nabbit"]).filter("a blasted dagnabbit!")) == "a ███ ███!"


def test_filter_reads_no_chunk_after_stop():
    chunks = iter(["Oh", None, " heck", "!", " more"])
    assert "".join(StreamFilter(["heck"], stop=True).filter(chunks)) == "Oh "
    assert list(chunks) == [" more"]


@pytest.mark.parametrize(("stop", "expected"), [(False, ["a ███ b", "███"]), (True, ["a ", ""])])
def test_filter_serves_concurrent_async_streams(stop, expected):
    stream_filter = StreamFilter(["darn"], stop=stop)

    async def iter_characters(text):
        for char in text:
            await asyncio.sleep(0)
            yield char

    async def filter_text(text):
        return "".join([chunk async for chunk in stream_filter.afilter(iter_characters(text))])

    async def filter_concurrently():
        return await asyncio.gather(filter_text("a darn b"), filter_text("darn"))

    assert asyncio.run(filter_concurrently()) == expected


@pytest.mark.parametrize("unit", ["ha", "ha ", "x", "-", "\u0301"])
def test_filter_buffer_is_bounded_on_repetitive_text(unit):
    stream = StreamFilter(["*ha*", "ha ha", "x y"]).open()
    for _ in range(300):
        stream.feed(unit * 3)
    assert len(stream._stages[0]._scanner_state.context + stream._stages[0]._scanner_state.buffer) < 200


def test_filter_masks_phrase_across_long_whitespace_run():
    chunks = ["son of", *["\n"] * 999, "a g", *["\u200b"] * 999, "un."]
    assert "".join(StreamFilter(["son of a gun"]).filter(chunks)) == "███."


def test_filter_rejects_invalid_mask_and_chunk():
    with pytest.raises(ToxPruneError, match="mask"):
        StreamFilter(["bleep"], mask="[bleep]")
    with pytest.raises(ToxPruneError, match="not bytes"):
        StreamFilter(["darn"]).open().feed(b"darn")


def test_filter_imports_no_model_library():
    code = "import sys, toxprune_surgery as t; t.StreamFilter('builtin:en'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"torch", "transformers", "numpy"}.isdisjoint(modules.split())
