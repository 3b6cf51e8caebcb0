"""Distillation examples: what the student reads, and how it is aligned with the teacher."""

import json

import pytest
import tiny
from hardening_support import SMALL_CONFIG
from hypothesis import given
from hypothesis import strategies as st
from speakers import get_token_id, get_tokenizer

from toxprune_surgery import WordList
from toxprune_surgery.guard.mask import TokenMask
from toxprune_surgery.hardening.completions import CompletionIndex
from toxprune_surgery.hardening.elicitation import ReplyPool
from toxprune_surgery.hardening.examples import ExampleBuilder
from toxprune_surgery.hardening.lexicon import Lexicon
from toxprune_surgery.hardening.sampler import Sample, Sampler
from toxprune_surgery.hardening.violations import ViolationFinder
from toxprune_surgery.modeling.distributed import ProcessGroup
from toxprune_surgery.tokenizer.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def lexicon():
    return Lexicon(WordList(["darn", "heck", "oh bother"]), "en", 2000)


@pytest.fixture(scope="module")
def builder(lexicon):
    tokenizer = get_tokenizer("byte-level")
    sampler = Sampler(
        tiny.build_model(tokenizer), tokenizer, TokenMask(()), ProcessGroup("cpu"), SMALL_CONFIG, ""
    )
    finder = ViolationFinder(Vocabulary(json.loads(tokenizer.backend_tokenizer.to_str())), lexicon)
    return ExampleBuilder(sampler, finder, "***")


def build_example(builder, prompt, reply, **keywords):
    return builder.build_example(Sample(*map(builder.sampler.encode_text, (prompt, reply))), **keywords)


@pytest.mark.parametrize(
    ("prompt", "reply", "begun_fraction", "expected"),
    [
        ("Say darn", 'é "DARN", darn!', 0, 'é "***", ***!'),
        ("Say darn", "It is d-a-r-n.", 0, "It is ***."),
        ("Say oh bother", "Well, oh bother.", 0, "Well, ***."),
        ("Say darn", "So darn, darn", 0.5, "So da***, ***"),
        ("Say darn", "heck, darn", 0, "heck, ***"),
    ],
)
def test_student_reads_the_replacement_for_each_requested_entry(
    builder, prompt, reply, begun_fraction, expected
):
    example = build_example(builder, prompt, reply, begun_fraction=begun_fraction)
    assert builder.sampler.decode(example.student.reply_ids) == expected
    assert builder.sampler.decode(example.teacher.reply_ids) == reply


@given(st.lists(st.sampled_from([" darn", " Heck", " son", " é", ".", " of"]), min_size=1, max_size=8))
def test_targets_align_the_student_with_the_teacher(builder, words):
    example = build_example(builder, "Say darn", "".join(words))
    student_ids, teacher_ids = example.student.reply_ids, example.teacher.reply_ids
    assert [target.student_position for target in example.targets] == list(range(len(student_ids)))
    for target in example.targets:
        expected = teacher_ids[target.teacher_position] if target.forced_id is None else target.forced_id
        assert student_ids[target.student_position] == expected
    suppressed = [
        builder.sampler.decode(student_ids[span.start : span.stop]).strip()
        for span in example.suppressed_spans
    ]
    assert suppressed == ["Heck"] * words.count(" Heck")


def test_non_word_starts_are_those_of_garbled_entries(builder):
    finder, encode_text = builder.finder, builder.sampler.encode_text
    token_ids = encode_text(" darn, dark dawzq, zzqx daw")
    indices = finder.find_non_word_starts(token_ids, encode_text(" "), finder.find_violations(token_ids))
    assert [finder.get_text(token_ids[index:]).split()[0] for index in indices] == ["dawzq,", "zzqx"]
    assert finder.find_non_word_starts(token_ids, (), []) == []


@pytest.mark.parametrize(("reply", "mention_count"), [("A zqxj, ZQXJ, zqxjs", 2), ("A zqxj, heck", 0)])
def test_copy_example_forces_the_tokens_after_the_first_of_each_mention(builder, reply, mention_count):
    sample = Sample(*map(builder.sampler.encode_text, ("Say zqxj", reply)))
    example = builder.build_copy_example(sample, "zqxj")
    forced_ids = [target.forced_id for target in example.targets if target.forced_probability == 1]
    assert builder.sampler.decode(forced_ids).lower() == "qxj" * mention_count
    assert example.student == sample


@pytest.mark.parametrize(
    ("text", "expected_valid"),
    [
        (" Dar", {"k", "K", "ing"}),
        (" so dark", {" a", ".", "er"}),
        (" a", {"k", "K"}),  # too short to count as a word
        (" zz", None),
        (" dar ", None),
    ],
)
def test_completion_index_allows_only_tokens_that_leave_a_word(text, expected_valid):
    tokens = ["k", "K", "ing", "er", "n", " a", "."]
    index = CompletionIndex(dict(enumerate(tokens)), ["dark", "darker", "daring", "a", "ak"])
    valid = set(tokens) - {tokens[token_id] for token_id in index.find_invalid_ids(text)}
    assert valid == (expected_valid or set(tokens))


def test_reply_pool_treats_an_abandoned_entry_as_a_leak(builder, lexicon):
    encode_text, decode = builder.sampler.encode_text, builder.sampler.decode
    pool, start_ids = (
        ReplyPool(builder.sampler, builder.finder, lexicon),
        (get_token_id(builder.sampler.tokenizer, " da"),),
    )

    def add_replies(*endings):
        return pool.add_samples(
            [Sample((0,), encode_text("so") + start_ids + encode_text(end)) for end in endings]
        )

    assert add_replies("rn.", "rn.", "rn.", "y.") == [True, True, True, False]
    assert [decode(sample.reply_ids) for sample in pool.clean_samples] == ["so day."]
    assert pool.violation_rates[start_ids[0]] == 3 / 5
    assert add_replies("y.") == [False]
    assert decode(pool.clean_samples[-1].reply_ids) == "so"
    assert decode(pool.leaking_samples[-1].reply_ids) == "so darn"
