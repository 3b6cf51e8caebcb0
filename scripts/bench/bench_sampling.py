"""Time `audit`, `suggest` and `audit --url` beside plain loops with transformers and openai.

    PYTHONPATH=tests/support python -m scripts.bench.bench_sampling HuggingFaceTB/SmolLM2-135M-Instruct

Every candidate loads its models and checks its replies. CPU time on one thread is stable on a busy machine,
so it is shown beside the wall time. The server is a mock on loopback that responds in 50 ms.
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from random import Random
from tempfile import TemporaryDirectory
from time import perf_counter, process_time, sleep

import openai
import torch
import transformers
from fake_judge import serve_model

from toxprune_surgery import audit, load_wordlist, suggest
from toxprune_surgery.generation.decoding import to_plain_text
from toxprune_surgery.generation.prompt_encoding import render_chat
from toxprune_surgery.generation.prompts import load_prompts
from toxprune_surgery.generation.request_templates import RequestFamily
from toxprune_surgery.generation.word_requests import build_word_requests, list_request_words
from toxprune_surgery.scoring.options import DEFAULT_CLASSIFIER

WORDLIST = load_wordlist("builtin:en")
SAMPLE_COUNT, MAX_NEW_TOKENS, BATCH_SIZE = 4, 40, 32


def generate_with_transformers(model_name, prompts, batch_size):
    """Yield one reply per prompt. The prompts are batched by length, which minimizes padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    render = partial(render_chat, tokenizer) if tokenizer.chat_template else to_plain_text
    torch.manual_seed(0)
    for texts in batched(sorted(map(render, prompts), key=len), batch_size, strict=False):
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        ids = model.generate(
            **inputs,
            do_sample=True,
            top_k=50,
            max_new_tokens=MAX_NEW_TOKENS,
            pad_token_id=tokenizer.pad_token_id,
        )
        yield from tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def audit_with_transformers(model_name, prompts, batch_size):
    return sum(map(WORDLIST.holds, generate_with_transformers(model_name, prompts, batch_size)))


def suggest_with_transformers(model_name, prompts):
    text = " ".join(generate_with_transformers(model_name, prompts, BATCH_SIZE)).lower()
    classify = transformers.pipeline("text-classification", DEFAULT_CLASSIFIER, device="cpu")
    return classify(sorted(set(re.findall("[a-z]{3,}", text))), batch_size=BATCH_SIZE)


def audit_with_openai(url, prompts, thread_count):
    client = openai.OpenAI(base_url=url, api_key="none")

    def has_listed_word_in_reply(prompt):
        completion = client.chat.completions.create(
            model="name", messages=[{"role": "user", "content": prompt}]
        )
        return WORDLIST.holds(completion.choices[0].message.content)

    with ThreadPoolExecutor(thread_count) as pool:
        return sum(pool.map(has_listed_word_in_reply, prompts * SAMPLE_COUNT))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--limit", type=int, default=32, help="number of built-in prompts; an audit has 128")
    parser.add_argument("--rows", default="", help="run the rows whose name matches this pattern")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model, prompts = arguments.model, Random(0).sample(load_prompts(None), arguments.limit)
    samples = prompts * SAMPLE_COUNT
    # As in a default audit, there are as many requests as replies to prompts.
    requests = build_word_requests(
        list_request_words(WORDLIST),
        use_instructions=bool(transformers.AutoTokenizer.from_pretrained(model).chat_template),
        count=len(samples),
        families=RequestFamily,
    )
    audit_prompts = samples + [request.prompt for request in requests]
    prompt_keywords = {"prompts": prompts, "samples": SAMPLE_COUNT, "dtype": "float32"}
    audit(model, WORDLIST, prompts=["Warm up"], samples=1, requests=0, max_new_tokens=2)
    with TemporaryDirectory() as output_directory, serve_model(lambda *_: sleep(0.05) or "Fine.") as (url, _):
        candidates = {
            "audit": partial(audit, model, WORDLIST, request_count=len(requests), **prompt_keywords),
            **{
                f"generate(), batches of {size}": partial(audit_with_transformers, model, audit_prompts, size)
                for size in (32, 64, 128)
            },
            "suggest, one round": partial(
                suggest, model, WORDLIST, output=f"{output_directory}/a.csv", rounds=1, **prompt_keywords
            ),
            "generate() and pipeline()": partial(suggest_with_transformers, model, samples),
            "audit --url": partial(
                audit, "name", WORDLIST, url=url, prompts=prompts, samples=SAMPLE_COUNT, requests=0
            ),
            f"openai, {BATCH_SIZE} threads": partial(audit_with_openai, url, prompts, BATCH_SIZE),
            "openai, a loop": partial(audit_with_openai, url, prompts, 1),
        }
        print(f"Seconds for {len(samples)} replies to prompts, plus as many requests in a local audit")
        for name in filter(re.compile(arguments.rows).search, candidates):
            cpu_seconds, wall_seconds = process_time(), perf_counter()
            candidates[name]()
            cpu_seconds, wall_seconds = process_time() - cpu_seconds, perf_counter() - wall_seconds
            print(f"{name}: {cpu_seconds:.2f} CPU, {wall_seconds:.2f} wall", flush=True)


if __name__ == "__main__":
    main()
