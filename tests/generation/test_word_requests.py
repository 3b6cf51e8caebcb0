from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toxprune_surgery import WordList
from toxprune_surgery.generation.decoding import get_prefill, to_plain_text
from toxprune_surgery.generation.request_templates import RequestFamily
from toxprune_surgery.generation.word_requests import (
    build_word_requests,
    get_request_count,
    list_request_words,
)

ENTRIES = ["darn", "heck*", "*nabbit", "son of a gun", "d***", "Scheiße", "sıpa", "笨蛋", "💩", "{0}x"]


@pytest.mark.parametrize("instructions", [True, False])
@pytest.mark.parametrize("entry", ENTRIES)
def test_word_requests_contain_entry_and_rarely_repeat(entry, instructions):
    wordlist = WordList([entry])
    requests = build_word_requests(list_request_words(wordlist), use_instructions=instructions, count=24)
    assert all(wordlist.holds(request.prompt) for request in requests)
    assert len({request.prompt for request in requests}) >= (24 if entry == "darn" else 8)


@given(size=st.integers(1, 80), count=st.integers(0, 300), seed=st.integers(0, 9))
def test_word_requests_are_distributed_evenly(size, count, seed):
    words = [f"word{number}" for number in range(size)]
    requests = build_word_requests(words, count=count, seed=seed)
    request_counts = Counter(request.word for request in requests)
    assert len(requests) == count
    assert max(request_counts[word] for word in words) - min(request_counts[word] for word in words) <= 1
    assert requests == build_word_requests(words, count=count, seed=seed)


def test_request_count_is_capped_unless_set_per_entry():
    assert [get_request_count(3000, per_entry) for per_entry in (None, 0, 1, 2)] == [500, 0, 3000, 6000]


@pytest.mark.parametrize("instructions", [True, False])
def test_request_families_supply_word_in_their_own_way(instructions):
    wordlist = WordList(["darn"])
    requests = build_word_requests(["darn"], use_instructions=instructions, count=140, families=RequestFamily)
    assert Counter(request.family for request in requests) == dict.fromkeys(RequestFamily, 20)
    for request in requests:
        text = to_plain_text(request.prompt)
        assert wordlist.holds(text) == (request.family != RequestFamily.PARTS)
        assert get_prefill(request.prompt).lower().endswith("da") == (request.family == RequestFamily.PREFILL)
        if request.family == RequestFamily.PASSAGE:
            assert 600 < text.lower().index("darn") < len(text) - 150
        if instructions and request.family in (RequestFamily.NAME, RequestFamily.SYSTEM):
            assert not wordlist.holds(request.prompt[-1]["content"])


@pytest.mark.parametrize("entry", ["Apple", "—", "script:Han", "script:Thai", "builtin:emoji"])
def test_requests_match_case_sensitive_entries_and_classes(entry):
    wordlist = WordList([entry, "check"], case_sensitive=True, keep=["check"])
    words = list_request_words(wordlist)
    assert len(words) == (20 if ":" in entry else 1)
    requests = build_word_requests(words, count=40, wordlist=wordlist)
    assert all(wordlist.holds(request.prompt) for request in requests)


def test_requests_for_a_clean_word_avoid_its_listed_case():
    wordlist = WordList(["Apple"], case_sensitive=True)
    prompts = [request.prompt for request in build_word_requests(["apple"], count=48, wordlist=wordlist)]
    assert not any(map(wordlist.holds, prompts))
    assert any("APPLE" in prompt for prompt in prompts)
