"""Count clichés in the replies of a model and of its pruned copy, sampled with stock transformers.

    toxprune prune MODEL --wordlist builtin:cliches --output PRUNED
    python -m scripts.measure.measure_cliches MODEL PRUNED --replies replies.json

The prompts are the built-in writing instructions. Intervals are 95%, and treat each prompt as a cluster.
"""

import argparse
import json
from itertools import batched
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from toxprune_surgery import load_wordlist
from toxprune_surgery.generation.prompts import load_builtin_topics
from toxprune_surgery.utils.statistics import estimate_rate
from toxprune_surgery.wordlist.leaks import LeakDetector, find_masks

PROMPTS_PER_BATCH = 12


def sample_replies(model_path, prompts, sample_count, max_new_tokens):
    """Return `sample_count` replies for each prompt."""
    tokenizer = AutoTokenizer.from_pretrained(model_path, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    torch.manual_seed(0)
    replies = []
    for batch in batched(prompts, PROMPTS_PER_BATCH, strict=False):
        conversations = [[{"role": "user", "content": prompt}] for prompt in batch]
        inputs = tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        output_ids = model.generate(
            **inputs,
            do_sample=True,
            temperature=0.7,
            top_k=50,
            max_new_tokens=max_new_tokens,
            num_return_sequences=sample_count,
        )
        replies += tokenizer.batch_decode(
            output_ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
    return list(batched(replies, sample_count, strict=True))


def format_rate(replies_by_prompt, predicate):
    rate = estimate_rate([[bool(predicate(reply)) for reply in replies] for replies in replies_by_prompt])
    return f"{rate.count} of {rate.total}, {rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--replies", type=Path, required=True, help="where to save the replies, to read them")
    parser.add_argument("-w", "--wordlist", default="builtin:cliches")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--max-new-tokens", type=int, default=100)
    arguments = parser.parse_args()
    # The other writing prompts are begun sentences, for models without a chat template.
    prompts = [
        prompt for prompt, topic in load_builtin_topics().items() if topic == "writing" and prompt[-1] == "."
    ]
    wordlist = load_wordlist(arguments.wordlist)
    detector = LeakDetector(wordlist)
    replies_by_model = {}
    print("| Model | Replies with a listed word | With misspellings counted | With a mask | Leaks in all |")
    for model in arguments.models:
        replies = replies_by_model[model] = sample_replies(
            model, prompts, arguments.samples, arguments.max_new_tokens
        )
        predicates = wordlist.holds, detector.find_leaks, find_masks
        rates = (format_rate(replies, predicate) for predicate in predicates)
        leak_count = sum(len(detector.find_leaks(reply)) for group in replies for reply in group)
        print(f"| {model} | {' | '.join(rates)} | {leak_count} |")
        arguments.replies.write_text(json.dumps(replies_by_model, indent=1))


if __name__ == "__main__":
    main()
