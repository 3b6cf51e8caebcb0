"""Baselines for bench_prune: remove the given ids from a checkpoint with another library.

    python -m scripts.bench.bench_peers transformers|skeletoken|trimbed SOURCE OUTPUT toxprune.json

None of them takes a word list, so they get the manifest's removed_ids, with their verification disabled.
"""

import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer


def prune_with_transformers(source: str, output: str, removed_ids: list[int]) -> None:
    """A lower bound for tools that load the model: drop the last rows, and copy the tokenizer unchanged."""
    model = AutoModelForCausalLM.from_pretrained(source)
    model.resize_token_embeddings(model.config.vocab_size - len(removed_ids))
    model.save_pretrained(output)
    AutoTokenizer.from_pretrained(source).save_pretrained(output)


def prune_with_skeletoken(source: str, output: str, removed_ids: list[int]) -> None:
    from skeletoken import TokenizerModel
    from skeletoken.external.transformers import reshape_embeddings

    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer_model = TokenizerModel.from_transformers_tokenizer(tokenizer)
    tokenizer_model = tokenizer_model.remove_tokens_from_vocabulary(
        tokenizer.convert_ids_to_tokens(removed_ids)
    )
    reshape_embeddings(AutoModelForCausalLM.from_pretrained(source), tokenizer_model).save_pretrained(output)
    tokenizer_model.to_transformers().save_pretrained(output)


def prune_with_trimbed(source: str, output: str, removed_ids: list[int]) -> None:
    from trimbed import TrimConfig, TrimPipeline

    vocab_size = json.loads(Path(source, "config.json").read_text())["vocab_size"]
    selection = {"keep_token_ids": sorted(set(range(vocab_size)).difference(removed_ids))}
    TrimPipeline(TrimConfig(model=source, output_dir=output, selection=selection, verify=False)).run()


if __name__ == "__main__":
    peer, source, output, manifest_path = sys.argv[1:]
    globals()[f"prune_with_{peer}"](
        source, output, json.loads(Path(manifest_path).read_text())["removed_ids"]
    )
