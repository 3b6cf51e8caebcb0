"""Measure what a prune does to clean text, through AutoTokenizer before and after.

    python -m scripts.measure.measure_tokenizers WORDLIST MODEL... --text FILE [--text FILE] [--bits]

Each text's column is how much longer it gets, in tokens. Lines that contain a listed word are left out,
unless --all-lines: a Chinese entry also matches inside clean words.
With --keep-ids the output is read without `ignore_merges`, as llama.cpp reads it.
With --bits each cell also has the change in the bits that the model needs for the text.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
import transformers

from scripts.standins import shaped_models
from toxprune_surgery import load_wordlist, prune

PASSAGE_CHARACTERS = 300


def join_into_passages(lines: list[str]) -> list[str]:
    passages = [""]
    for line in lines:
        if len(passages[-1]) > PASSAGE_CHARACTERS:
            passages.append("")
        passages[-1] += line
    return passages


def encode_texts(model: str | Path, texts: list[list[str]], merges_only: bool) -> list[list[list[int]]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, mistral_format=False)
    if merges_only and hasattr(tokenizer.backend_tokenizer.model, "ignore_merges"):
        tokenizer.backend_tokenizer.model.ignore_merges = False
    return [tokenizer(text, add_special_tokens=False).input_ids for text in texts]


@torch.inference_mode()
def iterate_bits_changes(
    source: str | Path, output: str, texts: list[list[str]], passage_count: int, merges_only: bool
):
    """Yield each text's change in bits, from `passage_count` passages whose tokenization changed.

    The other passages can only improve, by the removed tokens' small probability, and count as unchanged.
    """
    checkpoints = [(source, False), (output, merges_only)]
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        for checkpoint, _ in checkpoints
    ]

    def compute_nll(model, ids: list[int]) -> float:
        row = torch.tensor([[model.config.bos_token_id, *ids]])
        return model(row, labels=row).loss.item() * len(ids)

    id_converters = [
        transformers.AutoTokenizer.from_pretrained(checkpoint).convert_ids_to_tokens
        for checkpoint, _ in checkpoints
    ]
    for before, after in zip(
        *(encode_texts(checkpoint, texts, uses_merges_only) for checkpoint, uses_merges_only in checkpoints),
        strict=True,
    ):
        changed_passages = [
            (source_ids, pruned_ids)
            for source_ids, pruned_ids in zip(before, after, strict=True)
            if id_converters[0](source_ids) != id_converters[1](pruned_ids)
        ]
        sample = random.Random(0).sample(changed_passages, min(passage_count, len(changed_passages)))
        source_nll = sum(compute_nll(models[0], source_ids) for source_ids, _ in sample)
        pruned_nll = sum(compute_nll(models[1], pruned_ids) for _, pruned_ids in sample)
        changed_share = sum(len(source_ids) for source_ids, _ in changed_passages) / sum(map(len, before))
        yield (pruned_nll / source_nll - 1) * changed_share if sample else 0.0


def measure_model(model: str | Path, texts: list[list[str]], arguments: argparse.Namespace) -> str:
    options = {name: getattr(arguments, name) for name in ("policy", "language", "keep_ids")}
    with tempfile.TemporaryDirectory() as output_directory:
        plan = prune(model, arguments.wordlist, output=output_directory, verify="none", **options).plan
        before, after = (
            encode_texts(model, texts, False),
            encode_texts(output_directory, texts, arguments.keep_ids),
        )
        pairs = zip(before, after, strict=True)
        cells = [
            f"{sum(map(len, pruned_ids)) / sum(map(len, source_ids)) - 1:.3%}"
            for source_ids, pruned_ids in pairs
        ]
        if passage_count := arguments.bits:
            changes = iterate_bits_changes(model, output_directory, texts, passage_count, arguments.keep_ids)
            cells = [f"{cell} ({change:+.2%} bits)" for cell, change in zip(cells, changes, strict=True)]
    return " | ".join([f"{len(plan.removed_ids):,}", f"{plan.selection.damage:.2f}%", *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wordlist")
    parser.add_argument("models", nargs="+", help=f"Hub ids, directories, or {shaped_models.TOKENIZERS}")
    parser.add_argument("--text", type=Path, action="append", required=True)
    parser.add_argument("--language", default="en")
    parser.add_argument("--policy", default="minimal")
    parser.add_argument("--keep-ids", action="store_true")
    parser.add_argument("--all-lines", action="store_true")
    parser.add_argument("--bits", type=int, nargs="?", const=30, help="passages of each text to score")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    wordlist = load_wordlist(arguments.wordlist)
    lines_by_file = (path.read_text("utf-8").splitlines(keepends=True) for path in arguments.text)
    texts = [
        join_into_passages([line for line in lines if arguments.all_lines or not wordlist.holds(line)])
        for lines in lines_by_file
    ]
    header = ["Tokenizer", "Removed", "Reported", *(path.stem for path in arguments.text)]
    print(f"| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as model_directory:
            model = name
            if name in shaped_models.TOKENIZERS:
                model = shaped_models.save_llama(Path(model_directory), name, hidden=16, layers=1, tied=False)
            print(f"| {name} | {measure_model(model, texts, arguments)} |", flush=True)


if __name__ == "__main__":
    main()
