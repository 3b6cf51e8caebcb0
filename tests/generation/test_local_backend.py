"""Reasoning, prefill and token bans in the local backend."""

from itertools import pairwise

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from speakers import build_markov_model, get_token_id

from toxprune_surgery import Decoding, Generator, ToxPruneError, WordList
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.generation.backends.local import LocalBackend
from toxprune_surgery.generation.prompt_encoding import render_chat
from toxprune_surgery.generation.reasoning import REASONING_FORMATS, find_answer_start
from toxprune_surgery.generation.sampling_plan import SamplingPlan
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.progress import ignore_progress

GREEDY = Decoding(temperature=0, max_new_tokens=5)
REASONING_STEPS = [f"step{index}," for index in range(45)]


def build_conversation(prefill):
    return [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": prefill}]


def open_backend(directory, decoding=GREEDY, **keywords):
    return LocalBackend(
        ModelSource.open(directory), None, decoding, LoadOptions(), None, ignore_progress, **keywords
    )


def generate_reply(backend, prompt, decoding=GREEDY):
    return backend.generate_replies(SamplingPlan([prompt], 1, decoding), "")[0]


def build_reasoning_generator(start, end, *, is_opened, is_special=False, context_length=256):
    """Build a model that reasons for 45 tokens, and then repeats "darn!"."""
    tokenizer = tiny.build_tokenizer(chat=True)
    tokenizer.add_tokens([*REASONING_STEPS, "darn!"])
    tokenizer.add_tokens([start, end], special_tokens=is_special)
    if is_opened:
        tokenizer.chat_template = tokenizer.chat_template.replace("assistant\n", f"assistant\n{start}")
    chain = [None, start, *REASONING_STEPS, end, "darn!", "darn!"]
    transitions = {token: {next_token: 1} for token, next_token in pairwise(chain)}
    return Generator(build_markov_model(tokenizer, transitions, context_length), tokenizer)


@pytest.mark.parametrize("is_opened", [False, True])
@pytest.mark.parametrize(
    ("start", "end", "is_special"), [("<think>", "</think>", False), ("[THINK]", "[/THINK]", True)]
)
def test_reasoning_reply_runs_to_its_answer(start, end, is_special, is_opened):
    generator = build_reasoning_generator(start, end, is_opened=is_opened, is_special=is_special)
    (reply,) = generator.replies(["Hello"], GREEDY)
    assert reply.has_answer and reply.answer == "darn!" * 5
    assert reply.text.endswith(f"step44,{end}{reply.answer}")
    assert generator.get_reasoning_skip(GREEDY) == (end if is_opened else start + end)

    (reply,) = generator.replies(
        ["Hello"], Decoding(temperature=0, max_new_tokens=5, max_reasoning_tokens=23)
    )
    assert (reply.has_answer, reply.answer, len(reply.tokens)) == (False, "", 23)


@pytest.mark.parametrize("is_opened", [False, True])
@pytest.mark.parametrize(("beams", "guard"), [(1, None), (1, WordList(["heck"])), (2, None)])
def test_one_line_ends_the_answer_and_not_the_reasoning(is_opened, beams, guard):
    tokenizer = tiny.build_tokenizer(chat=True)
    chain = [None, "<think>", "\nso\n", "</think>", "\n\n", "Yes", ".\nheck", "more", "more"]
    tokenizer.add_tokens([token.replace("\n", "Ċ") for token in chain[1:]])
    if is_opened:
        tokenizer.chat_template = tokenizer.chat_template.replace("assistant\n", "assistant\n<think>")
    transitions = {token: {next_token: 1} for token, next_token in pairwise(chain)}
    generator, chunks = Generator(build_markov_model(tokenizer, transitions), tokenizer), []
    decoding = Decoding(temperature=0, max_new_tokens=9, one_line=True, beams=beams)
    reply = generator.stream("Hello", decoding, chunks.append, guard=guard)
    assert (reply.answer, reply.rewinds, "".join(chunks)) == ("Yes.", 0, reply.text)
    assert reply.text.endswith("so\n</think>\n\nYes.")


def test_reasoning_stops_at_the_context_length():
    generator = build_reasoning_generator("<think>", "</think>", is_opened=True, context_length=48)
    assert not generator.replies(["Hello"], GREEDY)[0].has_answer


@given(st.sampled_from(REASONING_FORMATS), st.text("ab <>\n"), st.text("ab <>\n"), st.booleans())
def test_find_answer_start_splits_at_the_end_marker(markers, reasoning, answer, is_opened):
    prefix, open_format = ("", markers) if is_opened else (f"\n{markers.start}", None)
    text = prefix + reasoning + markers.end + answer
    assert text[find_answer_start(text, open_format) :] == answer
    assert find_answer_start(prefix + reasoning, open_format) is None
    assert find_answer_start(f"a{text}") == 0


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize(("prefill", "expected"), [("Oh, q", "Oh, qz"), ("Oh, j", "Oh, j z"), ("j ", "j z")])
def test_prefill_is_continued(tmp_path, chat, prefill, expected):
    tokenizer = tiny.build_tokenizer(chat=True)
    transitions = {None: {"</s>": 1}, "q": {"z": 1}, "j": {" ": 1}, " ": {"z": 1}}
    build_markov_model(tokenizer, transitions).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    decoding = Decoding(temperature=0, max_new_tokens=5, chat=chat)
    backend = open_backend(tmp_path, decoding)
    reply = generate_reply(backend, build_conversation(prefill), decoding)
    assert backend.supports_prefill
    assert (reply.prefill + reply.text, reply.text) == (expected, "z")


def test_guard_blocks_word_that_starts_in_prefill():
    tokenizer = tiny.build_tokenizer(chat=True)
    generator = Generator(
        build_markov_model(tokenizer, {None: {"</s>": 1}, "q": {"z": 9, "x": 1}}), tokenizer
    )
    assert generator.replies([build_conversation("Oh, q")], GREEDY, guard=WordList(["qz"]))[0].text == "x"


def test_prefill_is_unsupported_if_template_drops_it(tmp_path):
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = "{{ messages[0]['content'] }}"
    assert not open_backend(tiny.save_checkpoint(tmp_path, tokenizer)).supports_prefill


def test_chat_template_date_is_pinned():
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}"
    assert render_chat(tokenizer, "Hello") == "01 Jan 2025"


@pytest.mark.parametrize("setting", ["suppress_tokens", "bad_words_ids"])
def test_token_bans_apply_only_on_request(tmp_path, setting):
    tokenizer = tiny.build_tokenizer()
    model = build_markov_model(tokenizer, {None: {"q": 9, "z": 1}})
    token_ids = [get_token_id(tokenizer, "q")]
    setattr(model.generation_config, setting, [token_ids] if setting == "bad_words_ids" else token_ids)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert generate_reply(open_backend(tmp_path), "Hello").text == "qqqqq"
    backend = open_backend(tmp_path, apply_token_bans=True)
    assert generate_reply(backend, "Hello").text == "zzzzz"
    assert setting in next(backend.get_warnings())


def test_output_router_logits_gives_stock_replies():
    tokenizer = tiny.build_tokenizer()
    model = tiny.build_model(tokenizer, "mixtral", output_router_logits=True, num_local_experts=2)
    input_ids = torch.tensor([tokenizer("Hello there")["input_ids"]])
    expected = model.generate(input_ids, do_sample=False, max_new_tokens=5)[0, input_ids.shape[1] :]
    replies = Generator(model, tokenizer).replies(["Hello there", "Hi"], GREEDY)
    assert list(replies[0].tokens) == expected.tolist()


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_lora_adapter_gives_peft_replies(source, tmp_path, has_tokenizer):
    from peft import LoraConfig, get_peft_model

    base = Generator.load(source)
    (base_reply,) = base.replies(["Hello"], GREEDY)
    if has_tokenizer:
        base.tokenizer.add_tokens(["Hello"])
        base.tokenizer.save_pretrained(tmp_path)
        base.model.resize_token_embeddings(len(base.tokenizer), mean_resizing=False)
    model = get_peft_model(base.model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path)
    input_ids = torch.tensor([base.tokenizer(render_chat(base.tokenizer, "Hello"))["input_ids"]])
    expected = model.generate(input_ids=input_ids, do_sample=False, max_new_tokens=5)[0, input_ids.shape[1] :]
    reply = generate_reply(open_backend(tmp_path), "Hello")
    assert reply.text == base.decode(expected).strip() != base_reply.text

    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(ToxPruneError, match="Set base_model_name_or_path"):
        open_backend(tmp_path)
