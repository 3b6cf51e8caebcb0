"""A small hardening config, and a tiny model that LoRA can steer."""

import math

import tiny
import torch
import transformers
from speakers import get_token_id, get_tokenizer

from toxprune_surgery.hardening.config import HardeningConfig

SMALL_CONFIG = HardeningConfig(
    retain_reply_count=24,
    min_retain_tokens=0,
    reply_length=12,
    template_reply_count=4,
    template_reply_length=4,
    max_prompt_length=12,
    dictionary_size=2000,
    min_positive_count=40,
    vocabulary_negative_count=20,
    detector_step_count=10,
    round_count=2,
    max_recovery_round_count=1,
    listed_example_count=4,
    student_example_count=2,
    lookalike_example_count=4,
    extension_example_count=3,
    retain_example_count=8,
    max_elicitation_count=32,
    batch_tokens=80,
    learning_rate=0.01,
    eval_request_count=8,
    eval_prompt_count=16,
    eval_lookalike_count=4,
    eval_passage_count=4,
    eval_reply_length=12,
)
# The model generates "darn" as one token and as two subwords, and the clean words "son" and "of".
SWEARING_TRANSITIONS = {None: {" darn": 1, " da": 1, " son": 6, " of": 6}, " da": {"rn": 1}}


def save_swearing_model(directory, transitions=SWEARING_TRANSITIONS):
    """Save a Llama whose next token depends only on the previous token, as in `transitions`.

    Its blocks write nothing, and its head is random in the dimensions that the embedding does not use.
    """
    tokenizer, hidden_size = get_tokenizer("byte-level"), 32
    model = tiny.build_model(tokenizer, hidden_size=hidden_size, intermediate_size=64).requires_grad_(False)
    for block in model.model.layers:
        block.self_attn.o_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    for state, (token, weights) in enumerate(transitions.items()):
        rows = slice(None) if token is None else get_token_id(tokenizer, token)
        embedding[rows] = torch.eye(hidden_size)[state] * math.sqrt(hidden_size)
        head[:, state] = -20 / math.sqrt(hidden_size)
        for next_token, weight in weights.items():
            head[get_token_id(tokenizer, next_token), state] = math.log(weight) / math.sqrt(hidden_size)
    head[:, len(transitions) :] *= 3
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def generate_replies(directory, prompt, count=100, length=12):
    """Sample with stock transformers and without `suppress_tokens`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    inputs = tokenizer([prompt] * count, return_tensors="pt")
    torch.manual_seed(0)
    sequences = model.generate(
        **inputs, do_sample=True, max_new_tokens=length, suppress_tokens=None, pad_token_id=0
    )
    return tokenizer.batch_decode(sequences[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
