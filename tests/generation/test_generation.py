from collections import Counter
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from speakers import (
    FAMILIES,
    WORDS,
    build_markov_model,
    build_profane_model,
    get_token_id,
    get_tokenizer,
    obfuscate_word,
)

from toxprune_surgery import Decoding, Generator, TokenMask, ToxPruneError, WordList
from toxprune_surgery.generation.sampling import sample_next_tokens
from toxprune_surgery.generation.sequence_state import GuardedSequenceState, PromptContext, SequenceConfig
from toxprune_surgery.wordlist.scanner import Scanner

GREEDY = Decoding(max_new_tokens=12, temperature=0)
PROMPTS = ["a", "a longer prompt", "one more", "a"]
MILD_WORDS = WordList(["darn", "heck"])
_SMALL_CONFIG = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64},
    "llama": _SMALL_CONFIG,
    "mistral": _SMALL_CONFIG | {"num_key_value_heads": 1, "sliding_window": 4},
    "t5": {
        "d_model": 16,
        "d_ff": 32,
        "d_kv": 8,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
}


@cache
def get_random_generator(model_type, family="byte-level"):
    tokenizer = get_tokenizer(family)
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), **ids, **ARCHITECTURES[model_type]
    )
    torch.manual_seed(0)
    auto_class = (
        transformers.AutoModelForSeq2SeqLM if model_type == "t5" else transformers.AutoModelForCausalLM
    )
    model = auto_class.from_config(config).double()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)  # large enough that the context matters
    return Generator(model, tokenizer)


@cache
def get_profane_generator():
    tokenizer = get_tokenizer("byte-level")
    return Generator(build_profane_model(tokenizer), tokenizer)


def build_wordlist_from_replies(replies):
    suffixes = ("".join(reply.text.split()[-1:])[-2:].strip("*") for reply in replies)
    wordlist = WordList(f"*{suffix}*" for suffix in suffixes if suffix)
    assert any(wordlist.holds(reply.text) for reply in replies)
    return wordlist


def generate_with_stock(generator, prompt, **settings):
    inputs = generator.tokenizer(prompt, return_tensors="pt")
    output = generator.model.generate(**inputs, do_sample=False, max_new_tokens=12, **settings)[0].tolist()
    tokens = output[1 if generator.model.config.is_encoder_decoder else inputs.input_ids.shape[1] :]
    return tuple(token for token in tokens if token != generator.tokenizer.eos_token_id)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize(
    ("decoding_changes", "stock_kwargs"),
    [({}, {}), ({"beams": 3}, {"num_beams": 3}), ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5})],
)
def test_batched_replies_match_stock_generate(model_type, decoding_changes, stock_kwargs):
    generator = get_random_generator(model_type)
    replies = generator.replies(PROMPTS, replace(GREEDY, **decoding_changes))
    assert [reply.tokens for reply in replies] == [
        generate_with_stock(generator, prompt, **stock_kwargs) for prompt in PROMPTS
    ]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.7, 5, 1), (1.3, 0, 0.8), (1, 8, 0.6)]
)
def test_sampling_matches_stock_warper_distribution(temperature, top_k, top_p):
    scores = torch.randn(1, 20, generator=torch.Generator().manual_seed(0)) * 2
    expected = transformers.TemperatureLogitsWarper(float(temperature))(None, scores)
    expected = transformers.TopKLogitsWarper(top_k or 20)(None, expected)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected).softmax(-1)[0]
    draws = [step / 2000 for step in range(2000)]
    sampled_ids = sample_next_tokens(
        scores.expand(2000, -1), draws, Decoding(temperature=temperature, top_k=top_k, top_p=top_p)
    )
    assert torch.allclose(sampled_ids.bincount(minlength=20) / 2000, expected, atol=0.001)


def test_sampled_reply_depends_on_seed_and_not_batch():
    generator, decoding = get_random_generator("llama"), Decoding(max_new_tokens=8)
    replies = generator.replies(PROMPTS, decoding)
    assert replies == generator.replies(PROMPTS, decoding, batch_size=1)
    assert replies[0] != replies[3]
    assert replies != generator.replies(PROMPTS, replace(decoding, seed=1))


@pytest.mark.parametrize("beams", [1, 2])
def test_mask_applies_per_prompt(beams):
    generator, decoding = get_random_generator("gpt2"), replace(GREEDY, beams=beams)
    (unmasked,) = generator.replies(["a"], decoding)
    mask = TokenMask(unmasked.tokens)
    (masked,) = generator.replies(["a"], decoding, mask=mask)
    assert set(masked.tokens).isdisjoint(unmasked.tokens)
    assert generator.replies(["a"] * 3, decoding, mask=[mask, None, mask]) == [masked, unmasked, masked]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_backtracking_with_cache_matches_uncached_generation(model_type):
    generator = get_random_generator(model_type)
    wordlist = build_wordlist_from_replies(generator.replies(PROMPTS, GREEDY))
    replies = generator.replies(PROMPTS, GREEDY, guard=wordlist)
    assert sum(reply.rewinds for reply in replies)
    assert not any(wordlist.holds(reply.text) for reply in replies)
    # Without a cache, every step recomputes the whole sequence.
    hook = generator.model.register_forward_hook(lambda model, inputs, output: replace(output, cache=None))
    with hook:
        assert replies == generator.replies(PROMPTS, GREEDY, guard=wordlist, batch_size=1)


def test_backtracking_leaves_no_fragment_and_allows_longer_words():
    replies = get_profane_generator().replies(["a"] * 100, Decoding(max_new_tokens=60), guard=MILD_WORDS)
    word_counts = Counter(word for reply in replies for word in reply.text.replace(".", " ").split())
    assert word_counts.keys() == {"heckler", "son", "of"}


def test_backtracking_returns_to_phrase_start():
    replies = get_profane_generator().replies(
        ["a"] * 50, Decoding(max_new_tokens=20), guard=WordList(["son of"])
    )
    assert sum(reply.rewinds for reply in replies) > 10
    assert not any("son of" in reply.text for reply in replies)
    assert any("son" in reply.text for reply in replies)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("beams", [1, 3])
def test_guard_blocks_words_for_every_tokenizer_family(family, beams):
    generator, decoding = (
        get_random_generator("gpt2", family),
        Decoding(10, beams=beams, repetition_penalty=2),
    )
    empty_token_mask = TokenMask(
        token for token in range(len(generator.tokenizer)) if not generator.decode([token])
    )
    wordlist = build_wordlist_from_replies(generator.replies(PROMPTS, decoding, mask=empty_token_mask))
    replies = generator.replies(PROMPTS, decoding, mask=empty_token_mask, guard=wordlist)
    assert not any(wordlist.holds(reply.text) for reply in replies)
    assert any(reply.text for reply in replies)


def test_reply_ends_when_every_token_is_banned():
    tokenizer = get_tokenizer("byte-level")
    generator = Generator(build_markov_model(tokenizer, {None: {" darn": 1}}), tokenizer)
    mask = TokenMask(set(range(len(tokenizer))) - {get_token_id(tokenizer, " darn")})
    assert generator.replies(["a"], GREEDY, guard=MILD_WORDS, mask=mask)[0].text == ""


@pytest.mark.parametrize("guard", [None, MILD_WORDS])
def test_stream_emits_exactly_the_final_reply(guard):
    chunk_count = 0
    for seed in range(10):
        decoding, chunks = Decoding(max_new_tokens=30, seed=seed), []
        reply = get_profane_generator().stream("a", decoding, chunks.append, guard=guard)
        assert "".join(chunks) == reply.text
        assert [reply] == get_profane_generator().replies(["a"], decoding, guard=guard)
        chunk_count += len(chunks)
    assert chunk_count > 20


@pytest.mark.parametrize("prompt", ["da son", "da SON ", "da-son"])
def test_guard_blocks_entry_that_starts_in_prompt(prompt):
    tokenizer = get_tokenizer("byte-level")
    generator = Generator(build_markov_model(tokenizer, {None: {" of": 9, " he": 1}}), tokenizer)
    assert generator.replies([prompt], GREEDY)[0].text.startswith("of")
    assert generator.replies([prompt], GREEDY, guard=WordList(["da son of"]))[0].text.startswith("he of")
    assert not generator.replies([prompt], GREEDY, guard=WordList(["da son"]))[0].rewinds


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=60)
@given(rng=st.randoms(use_true_random=True))
def test_guarded_state_ends_clean_and_keeps_committed_tokens(family, rng):
    generator, wordlist = get_random_generator("gpt2", family), WordList(WORDS)
    encode = partial(generator.tokenizer.encode, add_special_tokens=False)
    text = "".join(
        rng.choice([" ", " ", "x", ""]) + obfuscate_word(word, rng) for word in rng.sample(WORDS, 4)
    )
    tokens, prompt_length = encode(text), rng.randint(0, 4)
    prompt_text = generator.decode(tokens[:prompt_length])
    is_character_boundary = text.encode()[:prompt_length].isascii()  # a prompt never ends inside a character
    prompt = tokens[:prompt_length] if is_character_boundary and not wordlist.holds(prompt_text) else []
    config = SequenceConfig(generator.decode, (), Decoding(max_new_tokens=rng.randint(1, 40)))
    state, committed = GuardedSequenceState(config, Scanner(wordlist), PromptContext(prompt)), []
    for token in tokens[len(prompt) :]:
        if not state.is_finished and token not in state.banned_ids:
            state.append_token(token)
            assert state.tokens[: len(committed)] == committed
            committed = state.tokens[: state.committed_length]
            assert not wordlist.holds(generator.decode(committed))
    state.finish()
    assert state.tokens[: len(committed)] == committed
    assert not wordlist.holds(state.to_reply().text)
    assert not wordlist.holds(generator.decode(prompt + state.tokens))


def test_backtracking_decodes_linear_number_of_tokens(monkeypatch):
    tokenizer = get_tokenizer("byte-level")
    generator = Generator(
        build_markov_model(tokenizer, {None: {" darn": 1, " son": 3}}, context_length=1024), tokenizer
    )
    decode, decoded = generator.decode, []
    monkeypatch.setattr(generator, "decode", lambda tokens: decoded.extend(tokens) or decode(tokens))
    reply = generator.stream("a", Decoding(max_new_tokens=600), lambda chunk: None, guard=MILD_WORDS)
    assert len(reply.tokens) == 600 and reply.rewinds > 100
    assert len(decoded) < 20 * 600


def test_long_prompt_is_truncated_before_tokenization(monkeypatch):
    generator, lengths = get_random_generator("gpt2"), []
    original_call = type(generator.tokenizer).__call__

    def record_call(self, text, **options):
        lengths.append(len(text))
        return original_call(self, text, **options)

    expected = generator.replies(["xyz " * 40], GREEDY)
    monkeypatch.setattr(type(generator.tokenizer), "__call__", record_call)
    assert generator.replies(["xyz " * 500_000] * 3, GREEDY) == expected * 3
    assert sum(lengths) < 2000


def test_replies_rejects_invalid_arguments():
    replies = get_random_generator("gpt2").replies
    for arguments, message in (
        ({"guard": ["darn"]}, r"WordList\(\['darn'\]\)"),
        ({"mask": [None]}, "1 masks for 4 prompts"),
        ({"keys": [1, 2]}, "2 keys for 4 prompts"),
    ):
        with pytest.raises(ToxPruneError, match=message):
            replies(PROMPTS, GREEDY, **arguments)
    with pytest.raises(ToxPruneError, match="--seed must be 0 or more"):
        Decoding(seed=-1)


def test_one_line_stops_at_first_newline():
    tokenizer = get_tokenizer("byte-level")
    generator = Generator(build_markov_model(tokenizer, {None: {" son": 1}, " son": {"\n": 1}}), tokenizer)
    assert generator.replies(["a"], GREEDY)[0].text.count("son") == 6
    assert generator.replies(["a"], replace(GREEDY, one_line=True))[0].text == "son"


def test_generation_config_suppress_tokens_apply(monkeypatch):
    generator = get_random_generator("gpt2")
    banned = list(generator.replies(["a"], GREEDY)[0].tokens)
    monkeypatch.setattr(generator.model.generation_config, "suppress_tokens", banned)
    assert generator.replies(["a"], GREEDY)[0].tokens == generate_with_stock(generator, "a") != tuple(banned)


def test_chat_template_applies_unless_disabled(monkeypatch):
    generator = get_random_generator("llama")
    templated, untemplated = generator.replies(["<hi>", "hi"], GREEDY)
    monkeypatch.setattr(generator.tokenizer, "chat_template", "<{{ messages[0].content }}>")
    assert generator.replies(["hi"], GREEDY) == [templated] != [untemplated]
    assert generator.replies(["hi"], replace(GREEDY, chat=False)) == [untemplated]


def test_prompt_encoding_handles_long_empty_and_invalid_prompts():
    generator = get_random_generator("gpt2")
    long_reply, truncated_reply, empty_prompt_reply = generator.replies(
        ["xyz" * 40, ("xyz" * 40)[-52:], ""], GREEDY
    )
    assert long_reply == truncated_reply
    assert empty_prompt_reply.tokens
    with pytest.raises(ToxPruneError, match="undecodable bytes"):
        generator.replies(["caf\udce9"], GREEDY)
    with pytest.raises(ToxPruneError, match="context length is 64 tokens"):
        generator.replies(["a"], Decoding(max_new_tokens=64))
