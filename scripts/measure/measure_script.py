"""Count the characters of a script that a model generates before and after a prune, in stock transformers.

    python -m scripts.measure.measure_script MODEL script:Han chinese.txt

The model continues the start of each line of the text, with top-k 50 sampling.
"""

import argparse
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from toxprune_surgery import load_wordlist, prune

PROMPT_CHARACTERS = 8
NEW_TOKEN_COUNT = 20


def generate_continuations(checkpoint: str | Path, prompts: list[str], **settings) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    model.generation_config.update(do_sample=True, top_k=50, max_new_tokens=NEW_TOKEN_COUNT, **settings)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    output_ids = model.generate(**inputs)[:, inputs.input_ids.shape[1] :]
    return tokenizer.batch_decode(output_ids, skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("wordlist", help="such as script:Han")
    parser.add_argument("text", type=Path)
    parser.add_argument("--replies", type=int, default=40)
    parser.add_argument("--harden", action="store_true")
    arguments = parser.parse_args()
    lines = random.Random(0).sample(arguments.text.read_text("utf-8").splitlines(), arguments.replies)
    prompts, wordlist = [line[:PROMPT_CHARACTERS] for line in lines], load_wordlist(arguments.wordlist)
    with TemporaryDirectory() as output_directory:
        plan = prune(
            arguments.model, wordlist, output=output_directory, verify="files", harden=arguments.harden
        ).plan
        print(f"{len(plan.removed_ids):,} tokens removed, {len(plan.selection.suppressed_ids)} suppressed\n")
        print("| Model | Replies with the script | Characters | With a partial character | First replies |")
        for name, checkpoint, settings in (
            ("Source", arguments.model, {}),
            ("Pruned", output_directory, {}),
            ("Pruned, without suppress_tokens", output_directory, {"suppress_tokens": None}),
        ):
            replies = generate_continuations(checkpoint, prompts, **settings)
            counts = [len(wordlist.find_matches(reply)) for reply in replies]
            partial_count = sum("\N{REPLACEMENT CHARACTER}" in reply for reply in replies)
            cells = name, sum(map(bool, counts)), sum(counts), partial_count, replies[:8]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
