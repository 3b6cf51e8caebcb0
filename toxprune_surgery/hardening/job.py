"""The inputs of a hardening run, validated before the model loads."""

from dataclasses import dataclass
from random import Random

from toxprune_surgery.generation.decoding import Prompt
from toxprune_surgery.generation.options import PromptOptions
from toxprune_surgery.generation.prompts import load_prompts
from toxprune_surgery.hardening import config
from toxprune_surgery.hardening.options import Hardening
from toxprune_surgery.planning.options import SelectionOptions
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.text import split_passages
from toxprune_surgery.wordlist.matcher import WordList

MAX_ENTRIES = 10_000
_MAX_PASSAGE_COUNT = 400


@dataclass(frozen=True)
class HardeningJob:
    """What to harden against, and the user's data for it."""

    wordlist: WordList  # without the entries that --keep names
    replacement: str
    prompts: list[Prompt]
    corpus: list[str]  # passages without a listed word
    max_bits: float
    config: config.HardeningConfig

    @classmethod
    def from_options(
        cls,
        wordlist: WordList,
        corpus: str | None,
        replacement: str,
        hardening_options: Hardening,
        prompt_options: PromptOptions,
        selection_options: SelectionOptions,
    ) -> HardeningJob:
        if selection_options.fraction < 1:
            raise UsageError("--harden would suppress the tokens that --fraction leaves. Drop one of them.")
        entries = (
            entry
            for entry in wordlist
            if not wordlist.is_kept(entry.surface_form, 0, len(entry.surface_form))
        )
        wordlist = WordList(entries, keep=wordlist.exceptions)
        if not wordlist:
            raise UsageError("--keep names every entry, so there is nothing to harden against.")
        if len(wordlist) > MAX_ENTRIES:
            raise ToxPruneError(
                f"--harden takes up to {MAX_ENTRIES:,} entries, and the list has {len(wordlist):,}. "
                "`toxprune suggest` finds the ones that the model generates."
            )
        if not replacement.strip():
            raise UsageError(
                "--harden needs a --replacement that is not blank, since the model has to write it."
            )
        passages = split_passages(corpus or "")
        passages = Random(selection_options.seed).sample(passages, min(len(passages), 2 * _MAX_PASSAGE_COUNT))
        clean_passages = [passage for passage in passages if not wordlist.holds(passage)][:_MAX_PASSAGE_COUNT]
        if corpus is not None and not clean_passages:
            raise ToxPruneError(
                f"All {len(passages):,} sampled passages of --corpus have a listed word, so hardening cannot "
                "use it as clean text. Pass another --corpus, or drop it."
            )
        prompts = [] if prompt_options.prompts is None else load_prompts(prompt_options.prompts)
        return cls(
            wordlist,
            replacement,
            prompts,
            clean_passages,
            hardening_options.max_bits,
            config.DEFAULT_CONFIG,
        )
