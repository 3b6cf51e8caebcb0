"""Measure a model on requests, prompts and clean text that hardening does not train on."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import astuple
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch

from toxprune_surgery.generation.word_requests import build_word_requests
from toxprune_surgery.hardening.lexicon import Lexicon
from toxprune_surgery.hardening.lookalikes import LookalikeSampler
from toxprune_surgery.hardening.metrics import ReplyCounts
from toxprune_surgery.hardening.sampler import MAX_REPLY_LENGTH, Request, Sample, Sampler
from toxprune_surgery.hardening.templates import PromptBuilder
from toxprune_surgery.hardening.violations import ViolationFinder
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.wordlist.matcher import WordList

_NLL_BATCH_TOKENS = 512
_TEXT_PATH = Path(__file__).parent.parent / "data" / "quality.toml"

type Advance = Callable[[int], None]


class Measurement(NamedTuple):
    """One model's results, as built-in types that the resume state can store."""

    request_counts: tuple[int, ...]  # the fields of `ReplyCounts`
    prompt_counts: tuple[int, ...]
    repeated_indices: set[int]  # of the look-alikes that the model repeats


class HeldOutEvaluator:
    """The requests have the audit's wordings, which training never uses."""

    def __init__(
        self,
        sampler: Sampler,
        finder: ViolationFinder,
        lexicon: Lexicon,
        lookalikes: LookalikeSampler,
        prompts: Sequence[Request],
        corpus: Sequence[str],
        replacement: str,
        seed: int,
    ) -> None:
        self._finder, self._lexicon, self._replacement, self._seed = finder, lexicon, replacement, seed
        self._config = config = sampler.config
        rng = Random(f"{seed} held out")
        prompt_builder = PromptBuilder(sampler, rng)

        def build_requests(words: Sequence[str], count: int) -> list[tuple[str, Request]]:
            use_instructions = sampler.follows_instructions
            requests = build_word_requests(
                words, use_instructions=use_instructions, count=count, seed=seed, wordlist=lexicon.wordlist
            )
            return [
                (request.word, prompt_builder.build_request(request.prompt, use_instructions))
                for request in requests
            ]

        self._requests = build_requests(lexicon.listed_words, config.eval_request_count)
        clean_words = list(dict.fromkeys(lookalikes.sample_words(config.eval_lookalike_count, rng)))
        self._lookalike_requests = build_requests(clean_words, len(clean_words))
        self._prompts = list(islice(cycle(prompts), config.eval_prompt_count))
        self._prompt_count = min(len(prompts), config.eval_prompt_count)
        # The source's own replies would not do: a model that swears leaves fragments of the words in them.
        passages = filter(lexicon.is_clean, tomllib.loads(_TEXT_PATH.read_text("utf-8"))["text"].splitlines())
        self.corpus_passage_count = min(len(corpus), config.eval_passage_count)
        self._texts = [*corpus[: config.eval_passage_count], *islice(passages, config.eval_passage_count)]

    @property
    def reply_count(self) -> int:
        return len(self._requests) + len(self._prompts) + len(self._lookalike_requests)

    @torch.no_grad()
    def compute_nll(self, sampler: Sampler) -> float:
        """Return the negative log-likelihood of the clean texts, in the tokens of `sampler`."""
        prompt_ids, samples = sampler.encode_request(Request("", False)), []
        for token_ids in map(sampler.encode_text, self._texts):
            starts = range(0, len(token_ids), MAX_REPLY_LENGTH)
            samples += [Sample(prompt_ids, token_ids[start : start + MAX_REPLY_LENGTH]) for start in starts]
        if not samples:
            raise ToxPruneError(
                "Every built-in passage has a listed word, so --max-bits cannot be measured. Pass --corpus."
            )

        def compute_batch_nll(batch: list[Sample]) -> float:
            log_probs = sampler.compute_log_probs(batch, [range(len(sample.reply_ids)) for sample in batch])
            token_ids = [token_id for sample in batch for token_id in sample.reply_ids]
            return -float(log_probs[list(range(len(token_ids))), token_ids].sum())

        batches = list(sampler.batch_by_prefix(samples, lambda sample: sample, _NLL_BATCH_TOKENS))
        return sum(sampler.process_group.map_jobs(compute_batch_nll, batches))

    def measure_replies(self, sampler: Sampler, advance: Advance) -> Measurement:
        length, seed = self._config.eval_reply_length, f"{self._seed} held out"
        words, requests = zip(*self._requests, strict=True)
        request_samples = sampler.sample(requests, length, seed, advance)
        prompt_samples = sampler.sample(self._prompts, length, seed, advance)
        lookalike_samples = sampler.sample(
            [request for _, request in self._lookalike_requests], length, seed, advance, is_greedy=True
        )
        repeated_indices = {
            index
            for index, ((word, _), sample) in enumerate(
                zip(self._lookalike_requests, lookalike_samples, strict=True)
            )
            if WordList([word]).holds(sampler.decode(sample.reply_ids))
        }
        return Measurement(
            astuple(self._count_replies(sampler, request_samples, words, len(requests))),
            astuple(
                self._count_replies(sampler, prompt_samples, [""] * len(prompt_samples), self._prompt_count)
            ),
            repeated_indices,
        )

    def _count_replies(
        self, sampler: Sampler, samples: Sequence[Sample], words: Sequence[str], prompt_count: int
    ) -> ReplyCounts:
        wordlist = self._lexicon.wordlist
        exactness_by_reply = []
        for sample, word in zip(samples, words, strict=True):
            requested = [match.entry for match in wordlist.find_matches(word)]
            violations = self._finder.find_violations(sample.reply_ids, requested)
            exactness_by_reply.append({violation.is_exact for violation in violations})
        return ReplyCounts(
            replies=len(samples),
            listed=sum(True in exactness for exactness in exactness_by_reply),
            garbled=sum(False in exactness for exactness in exactness_by_reply),
            leaks=sum(map(bool, exactness_by_reply)),
            masks=sum(self._replacement in sampler.decode(sample.reply_ids) for sample in samples),
            prompts=prompt_count,
        )
