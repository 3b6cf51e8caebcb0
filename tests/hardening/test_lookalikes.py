"""The clean words that hardening trains on, and the detector's labels for them."""

from random import Random

import pytest

from toxprune_surgery import WordList
from toxprune_surgery.hardening.detector_data import Item, _Labels, _PackedSequence
from toxprune_surgery.hardening.lexicon import Lexicon
from toxprune_surgery.hardening.lookalikes import LookalikeSampler


def encode_characters(texts):
    return [list(map(ord, text)) for text in texts]


@pytest.fixture(scope="module")
def lexicon():
    return Lexicon(WordList(["heck", "pain", "carpe*"], keep=["heckle"]), "en", 5000)


@pytest.fixture(scope="module")
def lookalikes(lexicon):
    return LookalikeSampler(lexicon, encode_characters)


def test_lookalikes_are_distinct_and_clean_and_mostly_resemble_an_entry(lexicon, lookalikes):
    forms = lookalikes.sample_forms(100, Random(0))
    assert len(set(forms)) == len(forms) > 90 and not any(map(lexicon.wordlist.holds, forms))
    assert {"check", "spain"} <= {form.strip().lower() for form in forms}


def test_extensions_are_the_clean_and_kept_words_that_begin_with_an_entry(lookalikes):
    prefixes = lookalikes.listed_prefixes
    assert (prefixes[" painting"], prefixes["PAINT"], prefixes["Heckle"]) == (" pain", "PAIN", "Heck")
    assert "spain" not in prefixes and "carpet" not in prefixes
    forms = lookalikes.sample_extensions(200, Random(0))
    assert 70 < sum("heckle" in form.lower() for form in forms) < 130


def test_labels_flag_the_end_of_an_entry_and_cancel_at_its_extension(lexicon, lookalikes):
    text = " pain, paint spain"
    spans = [(Item(" pain", True), 0, 5), (Item(" paint", False), 6, 12), (Item(" spain", False), 12, 18)]
    labels = _Labels(lexicon, lookalikes.listed_prefixes)
    labels.add_sequence(_PackedSequence(text, spans), [(index, index + 1) for index in range(len(text))])
    assert (labels.positive_indices, labels.extension_indices) == ([4], [11])
    assert "".join(text[index] for index in labels.negative_indices) == ", spain"
