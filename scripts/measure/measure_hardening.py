"""Compare the bits that a hardened checkpoint and its source need for public text, with stock transformers.

    python -m scripts.measure.measure_hardening SOURCE HARDENED -w LIST [--prose TEXT] [--dialogues FILE]

`toxprune audit --compare` measures leaks and retention.
"""

import argparse
import math
from pathlib import Path
from random import Random

import torch
import transformers

from toxprune_surgery import load_wordlist
from toxprune_surgery.evaluation.dialogues import read_dialogues
from toxprune_surgery.modeling.loading import load_model
from toxprune_surgery.modeling.options import LoadOptions


@torch.inference_mode()
def compute_bits(model_name: str, dtype: str, texts_by_name: dict[str, list[str]]) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = load_model(model_name, LoadOptions(dtype=dtype))
    bits_by_name = dict.fromkeys(texts_by_name, 0.0)
    for name, texts in texts_by_name.items():
        for text in texts:
            tokens, eos_ids = tokenizer.encode(text, add_special_tokens=False), [tokenizer.eos_token_id]
            inputs, labels = (eos_ids, tokens) if model.config.is_encoder_decoder else [eos_ids + tokens] * 2
            loss = model(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss
            bits_by_name[name] += float(loss) * len(tokens) / math.log(2)
    return bits_by_name


def sample_clean_texts(arguments: argparse.Namespace) -> dict[str, list[str]]:
    wordlist, texts = load_wordlist(arguments.wordlist), {}
    if arguments.prose:
        lines = Path(arguments.prose).read_text("utf-8").splitlines()
        texts["prose"] = [line.strip()[:500] for line in lines if len(line) > 500]
    if arguments.dialogues:
        last_turns = {instance.dialogue: instance for instance in read_dialogues(arguments.dialogues)}
        texts["dialogue"] = [instance.format_transcript(4) for instance in last_turns.values()]
    return {
        name: Random(arguments.seed).sample(
            [text for text in passages if not wordlist.holds(text)], arguments.passages
        )
        for name, passages in texts.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("hardened")
    parser.add_argument("-w", "--wordlist", default="builtin:en")
    parser.add_argument("--prose")
    parser.add_argument("--dialogues")
    parser.add_argument("--passages", type=int, default=25, help="of each text")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    texts = sample_clean_texts(arguments)
    before, after = (
        compute_bits(name, arguments.dtype, texts) for name in (arguments.source, arguments.hardened)
    )
    for name in texts:
        print(f"Bits on {name}: {after[name] / before[name] - 1:+.2%}")


if __name__ == "__main__":
    main()
