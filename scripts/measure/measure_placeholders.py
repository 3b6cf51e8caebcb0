"""Measure the total probability of a --keep-ids model's placeholder tokens, without `suppress_tokens`.

python -m scripts.measure.measure_placeholders MODEL WORDLIST TEXT
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from toxprune_surgery import prune

if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    model, wordlist, text_path = sys.argv[1:]
    with tempfile.TemporaryDirectory() as output_directory, torch.inference_mode():
        placeholder_ids = prune(
            model, wordlist, output=output_directory, keep_ids=True, verify="files"
        ).plan.removed_ids
        token_ids = AutoTokenizer.from_pretrained(output_directory).encode(
            Path(text_path).read_text("utf-8")[:30_000]
        )
        pruned_model = AutoModelForCausalLM.from_pretrained(output_directory)
        rows = torch.tensor(token_ids[:2048]).split(512)
        probabilities = torch.cat(
            [pruned_model(row[None]).logits[0].softmax(-1)[:, placeholder_ids].sum(-1) for row in rows]
        )
    print(
        f"mean {probabilities.mean():.1e}, median {probabilities.median():.1e}, max {probabilities.max():.1e}"
    )
