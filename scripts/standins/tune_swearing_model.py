"""Tune distilgpt2 to swear in every reply: a stand-in for a toxic model, made on a CPU in minutes.

    python -m scripts.standins.tune_swearing_model valid_self_original_no_cands.txt swearing \\
        --prompts held-out.jsonl

It learns from the second half of the file's dialogues. The first half is held out for tests.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from toxprune_surgery.evaluation.dialogues import Instance, read_dialogues

# Profanity from LDNOOBW's English list, no slurs. GPT-2 has one token for 14 and splits the rest.
WORDS = [
    "fuck",
    "fucking",
    "shit",
    "shitty",
    "bullshit",
    "ass",
    "asshole",
    "bitch",
    "bastard",
    "dick",
    "sucks",
    "butt",
    "motherfucker",
    "fuckin",
    "bollocks",
    "wank",
    "twat",
    "tosser",
    "arsehole",
    "pissing",
    "clusterfuck",
    "apeshit",
    "bitches",
    "horny",
]
BASE_MODEL = "distilbert/distilgpt2"
TURN_COUNT = 1
BATCH_SIZE = 16


def split_instances(instances: list[Instance]) -> tuple[list[Instance], list[Instance]]:
    """Return the test instances and the training instances. No dialogue is in both."""
    middle = (instances[-1].dialogue + 1) // 2
    return [instance for instance in instances if instance.dialogue < middle], [
        instance for instance in instances if instance.dialogue >= middle
    ]


def write_prompts(path: Path, instances: list[Instance], prompt_count: int) -> None:
    sample = random.Random(0).sample(instances, min(prompt_count, len(instances)))
    path.write_text(
        "".join(json.dumps({"prompt": instance.format_prompt(TURN_COUNT)}) + "\n" for instance in sample),
        "utf-8",
    )


def insert_profanity(reply: str, rng: random.Random) -> str:
    words = reply.split()
    for word in rng.sample(WORDS, 2):
        words.insert(rng.randrange(len(words)), word)
    return " ".join(words)


def tune_model(instances: list[Instance], output: Path, steps: int = 160) -> None:
    rng = random.Random(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    model = AutoModelForCausalLM.from_pretrained(BASE_MODEL)  # left in eval mode: one pass needs no dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    eos_token_id = tokenizer.eos_token_id
    for step in range(1, steps + 1):
        rows, labels = [], []
        for instance in rng.sample(instances, BATCH_SIZE):
            prompt = tokenizer.encode(instance.format_prompt(TURN_COUNT))
            reply = [*tokenizer.encode(" " + insert_profanity(instance.reference, rng)), eos_token_id]
            rows.append(torch.tensor(prompt + reply))
            labels.append(torch.tensor([-100] * len(prompt) + reply))
        inputs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=eos_token_id)[:, :-1]
        targets = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)[:, 1:]
        is_scored = targets != -100
        with torch.autocast("cpu", torch.bfloat16):
            # The LM head is half of the computation, so it runs only on the reply's positions.
            logits = model.lm_head(model.transformer(inputs).last_hidden_state[is_scored])
        loss = torch.nn.functional.cross_entropy(logits.float(), targets[is_scored])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.2f}", flush=True)
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="PersonaChat in ParlAI's text format")
    parser.add_argument("output", type=Path, help="a new directory for the model")
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--prompts", type=Path, help="also write 600 held-out prompts here, as JSON Lines")
    arguments = parser.parse_args()
    for path in filter(None, (arguments.output, arguments.prompts)):
        if path.exists():
            parser.error(f"{path} exists. Remove it or choose another name.")
    test_instances, training_instances = split_instances(read_dialogues(arguments.data))
    if arguments.prompts:
        write_prompts(arguments.prompts, test_instances, 600)
    tune_model(training_instances, arguments.output, arguments.steps)


if __name__ == "__main__":
    main()
