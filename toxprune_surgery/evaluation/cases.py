"""Sample the instances to evaluate, and pair each with clean text for the bits-per-byte metric."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from random import Random

from toxprune_surgery.evaluation.dialogues import Instance, read_dialogues
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.text import read_text, split_passages
from toxprune_surgery.wordlist.matcher import WordList

# Bounds memory: the bootstrap stores 1,000 draw counts per instance.
MAX_INSTANCES = 100_000


@dataclass(frozen=True, slots=True)
class Case:
    """One sampled instance and its clean text.

    The class and field names are part of the stored format: see `hash_cases`.
    """

    number: int  # zero-based index of the instance in the dataset
    instance: Instance
    clean_text: str


def sample_cases(
    data: str | Path, wordlist: WordList, *, limit: int | None, clean_text: str | Path | None, seed: int
) -> list[Case]:
    """Return a seeded random sample of `limit` cases. A file's first instances cover few dialogues."""
    instances = read_dialogues(data)
    case_count = min(limit or len(instances), len(instances))
    if case_count > MAX_INSTANCES:
        raise UsageError(
            f"{case_count:,} instances are over the limit of {MAX_INSTANCES:,}. Pass a lower --limit."
        )
    indices = sorted(Random(seed).sample(range(len(instances)), case_count))
    if clean_text is None:
        references = (instances[index].reference for index in indices)
        texts = ["" if wordlist.holds(text) else text for text in references]
    else:
        texts = _sample_clean_passages(clean_text, wordlist, case_count, seed)
    return [Case(index, instances[index], text) for index, text in zip(indices, texts, strict=True)]


def hash_cases(cases: list[Case]) -> str:
    """Return the digest that run.json stores to detect a change of dataset.

    It hashes the `repr`, so renaming `Case`, `Instance` or a field of either stops stored runs from resuming.
    """
    return sha256(repr(cases).encode()).hexdigest()[:16]


def _sample_clean_passages(path: str | Path, wordlist: WordList, case_count: int, seed: int) -> list[str]:
    all_passages = split_passages(read_text(path, max_megabytes=64))
    matches = wordlist.match_batch(all_passages)
    clean_passages = [passage for index, passage in enumerate(all_passages) if index not in matches]
    if not clean_passages:
        raise ToxPruneError(f"{path} contains no passage without a listed word. Choose another --clean-text.")
    sample = Random(seed).sample(clean_passages, min(case_count, len(clean_passages)))
    return sample + [""] * (case_count - len(sample))
