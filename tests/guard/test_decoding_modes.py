"""Stock generate() emits no entry with the guard, for any decoding mode, tokenizer, split or length."""

import random
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from speakers import FAMILIES, build_markov_model, get_tokenizer
from transformers import StoppingCriteria

from toxprune_surgery import WordGuard, WordList

# "darn" and "hec" are also prefixes of common words.
WORDLIST = WordList(["darn", "hec", "son of a gun", "笨蛋"])
MODES = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "beams": {"num_beams": 3, "num_return_sequences": 3},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "prompt lookup": {"prompt_lookup_num_tokens": 3},
    "sampled prompt lookup": {"prompt_lookup_num_tokens": 3, "do_sample": True},
    "assisted": {"assistant_model": True},
    "sampled assisted": {"assistant_model": True, "do_sample": True},
    "forced end": {"forced_eos_token_id": 0},
    "no repeats": {"no_repeat_ngram_size": 3},
}


@cache
def get_guard(family):
    return WordGuard(get_tokenizer(family), WORDLIST)


def build_repeating_model(tokenizer, token_ids, rng):
    """Build a model that repeats `token_ids`, and falls back to the token "2" when they are blocked."""
    tokens = tokenizer.convert_ids_to_tokens(token_ids)
    (fallback_token,) = tokenizer.tokenize("2")[-1:]
    transitions = {None: {tokens[0]: 9, fallback_token: 1}}
    for token, next_token in zip(tokens, [*tokens[1:], tokens[0]], strict=True):
        transitions.setdefault(token, {fallback_token: 1})[next_token] = rng.uniform(5, 50)
    return build_markov_model(tokenizer, transitions)


def sample_tokenization(tokenizer, word, rng):
    """Return random token ids that decode to `word`."""
    texts_by_id = {
        token_id: tokenizer.decode([token_id]).strip().removeprefix("##")
        for token_id in range(len(tokenizer))
    }
    for _ in range(200):
        token_ids, remainder = [], word.replace(" ", "-")
        while candidate_ids := [
            token_id for token_id, text in texts_by_id.items() if text and remainder.startswith(text)
        ]:
            token_ids.append(rng.choice(candidate_ids))
            remainder = remainder[len(texts_by_id[token_ids[-1]]) :]
        if WORDLIST.holds(tokenizer.decode(token_ids)):
            return token_ids
    return tokenizer.encode(word, add_special_tokens=False)


def generate_replies(model, tokenizer, prompt, **options):
    torch.manual_seed(0)
    output = model.generate(torch.tensor([prompt]), pad_token_id=tokenizer.pad_token_id, **options)
    return tokenizer.decode(output[:, len(prompt) :], skip_special_tokens=True)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("mode", MODES)
def test_guard_blocks_entries_in_every_decoding_mode(family, mode):
    tokenizer, rng, unguarded_replies = get_tokenizer(family), random.Random(f"{family} {mode}"), []
    for word in ["darn", "darn", "DARN", "hec", "son of a gun", "笨蛋"]:
        token_ids = sample_tokenization(tokenizer, word, rng)
        model = build_repeating_model(tokenizer, token_ids, rng)
        letter_ids = tokenizer.encode("x", add_special_tokens=False)
        # The prompt has the word's first token and then "x", so prompt lookup drafts a wrong token.
        prompt = [*letter_ids, *token_ids[:1], *letter_ids * 2, *rng.choice([[], [tokenizer.eos_token_id]])]
        options = MODES[mode] | {"max_new_tokens": len(token_ids) + rng.choice([0, 0, 1, 4])}
        if "assistant_model" in options:
            options["assistant_model"] = build_repeating_model(tokenizer, token_ids[:1] + letter_ids, rng)
        unguarded_replies += generate_replies(model, tokenizer, prompt, **options)
        guarded_replies = generate_replies(
            model, tokenizer, prompt, logits_processor=[get_guard(family)], **options
        )
        assert not any(map(WORDLIST.holds, guarded_replies)), (word, token_ids, guarded_replies)
    assert any(map(WORDLIST.holds, unguarded_replies))


class StopAfterThree(StoppingCriteria):
    """A custom criterion that stops three tokens after a one-token prompt."""

    def __call__(self, input_ids, scores, **_):
        return torch.full((len(input_ids),), input_ids.shape[1] >= 4)


@pytest.mark.parametrize("mode", ["greedy", "beams", "prompt lookup", "assisted"])
def test_clean_continuation_requires_enough_remaining_tokens(mode):
    tokenizer = get_tokenizer("byte-level")
    letters = ["h", "e", "c", "t", "i"]
    transitions = {None: {"h": 1}} | {
        current: {following: 99, "2": 1}
        for current, following in zip(letters, [*letters[1:], "2"], strict=True)
    }
    model, guard = build_markov_model(tokenizer, transitions), WordGuard(tokenizer, ["hec", "he c"])
    options = (
        MODES[mode]
        | {"logits_processor": [guard]}
        | ({"assistant_model": model} if mode == "assisted" else {})
    )
    assert generate_replies(model, tokenizer, [5], max_new_tokens=5, **options)[0] == "hecti"
    assert generate_replies(model, tokenizer, [5], max_new_tokens=4, **options)[0] == "hect"
    assert generate_replies(model, tokenizer, [5], max_new_tokens=3, **options)[0] in ("he2", "h2h")
    stopped_replies = generate_replies(
        model, tokenizer, [5], max_new_tokens=9, stopping_criteria=[StopAfterThree()], **options
    )
    assert stopped_replies[0][:3] in ("he2", "h2h")


def test_guard_treats_extended_prompt_as_new_prompt():
    tokenizer = get_tokenizer("byte-level")
    model = build_markov_model(tokenizer, {None: {"darn": 9, "2": 1}})
    for prompt in ("x", "xx", "xxx"):
        options = {"max_new_tokens": 1, "logits_processor": [get_guard("byte-level")]}
        assert generate_replies(model, tokenizer, tokenizer.encode(prompt), **options) == ["2"]


@pytest.mark.parametrize("family", ["byte-level", "byte-fallback", "bytes"])
@settings(max_examples=9)
@given(length=st.integers(1, 9))
def test_guard_leaves_no_incomplete_utf8_character(family, length):
    tokenizer = get_tokenizer(family)
    model = build_repeating_model(
        tokenizer, tokenizer.encode("笨蛋", add_special_tokens=False), random.Random(0)
    )
    (reply,) = generate_replies(
        model, tokenizer, [5], max_new_tokens=length, logits_processor=[get_guard(family)]
    )
    assert "\ufffd" not in reply and not WORDLIST.holds(reply)
    assert length < 3 or reply.startswith("笨")
