import random
from functools import cache

import pytest
import torch
from devices import DEVICES
from hypothesis import given, settings
from hypothesis import strategies as st
from speakers import FAMILIES, WORDS, build_profane_model, get_tokenizer, obfuscate_word
from transformers import AutoTokenizer

from toxprune_surgery import ToxPruneError, WordGuard, WordList, load_wordlist
from toxprune_surgery.guard.word_guard import read_vocabulary

WORDLIST = WordList(WORDS)
STRATEGIES = {
    "greedy": {"do_sample": False},
    "top-k": {"do_sample": True, "top_k": 5},
    "top-p": {"do_sample": True, "top_k": 0, "top_p": 0.9},
    "beams": {"do_sample": False, "num_beams": 4, "num_return_sequences": 4},
    "sampled beams": {"do_sample": True, "num_beams": 3},
}


@cache
def get_guard(family):
    return WordGuard(get_tokenizer(family), WORDS)


@cache
def load_hub_tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


def iter_blocked_masks(guard, vocab_size, prompt, token_ids):
    """Feed `token_ids` as generate() would, yielding the blocked mask before each step and after the last."""
    guard(torch.zeros((1, 999), dtype=torch.long), torch.zeros(1, vocab_size))  # an unrelated earlier call
    for end in range(len(token_ids) + 1):
        yield guard(torch.tensor([[*prompt, *token_ids[:end]]]), torch.zeros(1, vocab_size))[0].isinf()


def get_allowed_prefix(guard, tokenizer, token_ids, prompt=None):
    masks = iter_blocked_masks(guard, len(tokenizer), prompt or [tokenizer.pad_token_id or 0], token_ids)
    return next(
        (
            token_ids[:index]
            for index, (token_id, mask) in enumerate(zip(token_ids, masks, strict=False))
            if mask[token_id]
        ),
        token_ids,
    )


def decode_all_variants(tokenizer, token_ids):
    return {
        tokenizer.decode(token_ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=clean_up)
        for skip_special in (True, False)
        for clean_up in (True, False)
    }


@cache
def index_ids_by_bytes(tokenizer):
    ids_by_bytes = {}
    for token_id, subword in enumerate(read_vocabulary(tokenizer).token_bytes):
        ids_by_bytes.setdefault(subword, []).append(token_id)
    return ids_by_bytes


def sample_tokenization(tokenizer, text, rng):
    """Return random token ids that spell `text`, or None if the vocabulary cannot spell it."""
    ids_by_bytes, data = index_ids_by_bytes(tokenizer), text.encode()
    ids_by_offset = {len(data): []}
    for start in reversed(range(len(data))):
        if ends := [end for end in ids_by_offset if data[start:end] in ids_by_bytes]:
            end = rng.choice(ends)
            ids_by_offset[start] = [rng.choice(ids_by_bytes[data[start:end]]), *ids_by_offset[end]]
    return ids_by_offset.get(0)


def check_random_tokenizations(tokenizer, guard, wordlist, rng, rounds):
    """Assert that the guard blocks random tokenizations of each entry. Return how many match unguarded."""
    unguarded_match_count = 0
    for entry in [*wordlist] * rounds:
        text = (
            rng.choice([" ", " a ", " a,", " a_"])
            + obfuscate_word(entry.text, rng)
            + rng.choice(["", " ", "!", " a"])
        )
        token_ids = (
            sample_tokenization(tokenizer, text, rng)
            or sample_tokenization(tokenizer, f"{text.strip()} ", rng)
            or []
        )
        if rng.random() < 0.2:
            token_ids.insert(rng.randint(0, len(token_ids)), tokenizer.all_special_ids[0])
        unguarded_match_count += any(map(wordlist.holds, decode_all_variants(tokenizer, token_ids)))
        allowed_ids = get_allowed_prefix(guard, tokenizer, token_ids)
        for end in range(len(allowed_ids) + 1):
            assert not any(map(wordlist.holds, decode_all_variants(tokenizer, allowed_ids[:end]))), (
                text,
                token_ids,
            )
    return unguarded_match_count


@pytest.mark.parametrize("family", FAMILIES)
def test_guard_blocks_any_tokenization(family):
    unguarded_match_count = check_random_tokenizations(
        get_tokenizer(family), get_guard(family), WORDLIST, random.Random(0), rounds=25
    )
    assert unguarded_match_count > 50


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google/flan-t5-small", "google-bert/bert-base-cased"]
)
def test_guard_blocks_builtin_list_with_hub_tokenizer(name):
    tokenizer, words = load_hub_tokenizer(name), load_wordlist(["builtin:en", WORDLIST])
    assert (
        check_random_tokenizations(tokenizer, WordGuard(tokenizer, words), words, random.Random(0), rounds=1)
        > 200
    )


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(rng=st.randoms(use_true_random=True))
def test_guard_blocks_exactly_the_tokens_that_complete_a_match(family, rng):
    tokenizer, guard = get_tokenizer(family), get_guard(family)
    text = "".join(
        rng.choice([" ", " ", "", "x"]) + obfuscate_word(word, rng) for word in rng.sample(WORDS, 2)
    )
    token_ids = sample_tokenization(tokenizer, " " + text, rng) or tokenizer.encode(
        text, add_special_tokens=False
    )
    token_ids = [
        token_id
        for token_id in get_allowed_prefix(guard, tokenizer, token_ids)
        if token_id not in tokenizer.all_special_ids
    ]
    token_ids = get_allowed_prefix(guard, tokenizer, token_ids)
    *_, blocked = iter_blocked_masks(guard, len(tokenizer), [tokenizer.pad_token_id], token_ids)
    texts = tokenizer.decode(
        [[*token_ids, token_id] for token_id in range(len(tokenizer))], skip_special_tokens=True
    )
    matching_ids = set(WORDLIST.match_batch(texts))
    blocked_ids = set(blocked.nonzero()[:, 0].tolist())
    assert matching_ids <= blocked_ids
    # Other decoders can remove spaces or replace a run of bytes, and the guard covers each decoding.
    # Inside a UTF-8 character, it also blocks the tokens that would leave the character incomplete.
    if family == "byte-level" and not tokenizer.decode(token_ids).endswith("\ufffd"):
        assert blocked_ids == matching_ids


def test_guard_allows_clean_words_in_canonical_tokenization():
    tokenizer = load_hub_tokenizer("distilbert/distilgpt2")
    guard = WordGuard(tokenizer, ["ass", "sex", "cock", "son of a gun", "💩"])
    token_ids = tokenizer.encode("The class assistant from Essex mixes cocktails for the son of a baker 💪")
    assert get_allowed_prefix(guard, tokenizer, token_ids) == token_ids
    assert (
        tokenizer.decode(get_allowed_prefix(guard, tokenizer, tokenizer.encode("A son of a gun")))
        == "A son of a"
    )


def test_guard_treats_end_of_text_as_boundary_without_max_length():
    tokenizer = get_tokenizer("byte-level")
    assert (
        tokenizer.decode(get_allowed_prefix(get_guard("byte-level"), tokenizer, tokenizer.encode("heckler")))
        == "hec"
    )


def test_guard_ignores_matches_in_prompt():
    tokenizer, guard = get_tokenizer("byte-level"), get_guard("byte-level")
    reply = tokenizer.encode("你 fine, thanks")
    for prompt in ("darn", "oh heck ", "你笨蛋", "blast"):
        assert get_allowed_prefix(guard, tokenizer, reply, tokenizer.encode(prompt)) == reply


def test_guard_blocks_completion_of_partial_match_in_prompt():
    tokenizer = get_tokenizer("byte-level")
    allowed_ids = get_allowed_prefix(
        get_guard("byte-level"), tokenizer, tokenizer.encode("rn"), tokenizer.encode("oh da")
    )
    assert tokenizer.decode(allowed_ids) == "r"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_guard_blocks_entries_in_padded_batch(strategy, device):
    tokenizer = get_tokenizer("byte-level")
    model = build_profane_model(tokenizer).to(device)
    prompts = ["a", "darn it, son", "oh da", "heck", "a much longer prompt"] * 3
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(device)

    def generate_replies(*processors):
        torch.manual_seed(0)
        output = model.generate(
            **inputs, max_new_tokens=10, logits_processor=[*processors], **STRATEGIES[strategy]
        )
        return tokenizer.decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    assert any(map(WORDLIST.holds, generate_replies()))
    guarded = generate_replies(get_guard("byte-level"))
    assert not any(map(WORDLIST.holds, guarded))
    assert all(guarded)


def test_guard_wordlist_can_change_between_calls():
    tokenizer = get_tokenizer("byte-level")
    guard = WordGuard(tokenizer, ["darn"])
    token_ids = tokenizer.encode("heck darn")
    assert tokenizer.decode(get_allowed_prefix(guard, tokenizer, token_ids)) == "heck dar"
    guard.words = ["heck"]
    assert tokenizer.decode(get_allowed_prefix(guard, tokenizer, token_ids)) == "hec"
    guard.words = WordList([])
    assert get_allowed_prefix(guard, tokenizer, token_ids) == token_ids


@pytest.mark.parametrize("extra_rows", [-20, 0, 20])
def test_guard_preserves_input_and_allowed_scores(extra_rows):
    tokenizer = get_tokenizer("byte-level")
    scores = torch.randn(2, len(tokenizer) + extra_rows)
    original_scores = scores.clone()
    guarded = get_guard("byte-level")(torch.tensor([[5], [6]]), scores)
    assert torch.equal(scores, original_scores)
    assert guarded.isinf().any(dim=1).all()
    assert torch.equal(guarded[guarded.isfinite()], original_scores[guarded.isfinite()])


def test_guard_accepts_wordlist_sources_and_entries(tmp_path):
    (path := tmp_path / "words.txt").write_text("drat")
    tokenizer = get_tokenizer("byte-level")
    for words in (path, str(path), [str(path)], [path, "darn"], WordList(["drat"])):
        assert WordGuard(tokenizer, words).words.holds("drat")
    for words in ("builtin:en", ["builtin:en", "darn"]):
        assert len(WordGuard(tokenizer, words).words) > 300
    for words in ("darn", ["missing.txt"], ["builtin:xx"], [3]):
        with pytest.raises(ToxPruneError):
            WordGuard(tokenizer, words)


def test_guard_allows_clean_continuations_with_max_length():
    tokenizer = load_hub_tokenizer("distilbert/distilgpt2")
    guard = WordGuard(tokenizer, "builtin:en", max_length=100)
    for word in ("Association", "ASSETS", " Assorted", "Arsenic"):
        token_ids = tokenizer.encode(word)
        assert get_allowed_prefix(guard, tokenizer, token_ids) == token_ids
    for text in ("Ass!", "Ass hat", "Assqq"):
        assert (
            tokenizer.decode(get_allowed_prefix(guard, tokenizer, tokenizer.encode(text))) == "Ass"
        )  # only a clean continuation may follow
    strict_guard = WordGuard(tokenizer, "builtin:en", language=None, max_length=100)
    assert get_allowed_prefix(strict_guard, tokenizer, tokenizer.encode("Association")) == []
    for guard.max_length in (None, 2):
        assert get_allowed_prefix(guard, tokenizer, tokenizer.encode("Association")) == []
