"""Sample the replies that distillation trains on, and assemble each round's examples."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from random import Random
from statistics import fmean

from toxprune_surgery.hardening.config import HardeningConfig
from toxprune_surgery.hardening.elicitation import ReplyPool
from toxprune_surgery.hardening.examples import Example, ExampleBuilder
from toxprune_surgery.hardening.lexicon import Lexicon, list_cases
from toxprune_surgery.hardening.lookalikes import LookalikeSampler
from toxprune_surgery.hardening.request_samples import RequestSampleBuilder
from toxprune_surgery.hardening.resume import ResumeState
from toxprune_surgery.hardening.sampler import MAX_REPLY_LENGTH, Request, Sample, TokenIds
from toxprune_surgery.hardening.templates import PromptBuilder, load_texts
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import Progress

# Fractions of the requests for a word.
_BEGUN_FRACTION, _PAIRED_FRACTION = 0.2, 0.1
_FORCED_PROBABILITY = 0.5  # of the replacement, at the first mention in a ready-made reply
# The first mention teaches most, so many replies end soon after it.
_SHORTENED_FRACTION, _SHORTENED_TAIL_LENGTH = 0.7, 2
_MIN_TEMPLATE_WORD_LENGTH = 5
_GROUP_WEIGHTS = {"user_prompts": 4.0, "everyday_requests": 2.0}  # the other groups have weight 1
_FULL_ELICITATION_RATE = 0.08  # the source's leak rate from which `max_elicitation_count` replies are sampled
_MAX_INSERTION_CONTEXT = 12  # tokens of a clean reply before an inserted entry
_INSERTIONS_PER_PHRASE = 8  # per round
_MIN_RETAIN_LENGTH = 8
_COMMON_WORD_COUNT, _RETAIN_TOKENS_PER_RANDOM_TEXT = 10_000, 10


class TrainingData:
    """The source's replies, and the replies that the student leaks in without being asked."""

    def __init__(
        self,
        builder: ExampleBuilder,
        lexicon: Lexicon,
        lookalikes: LookalikeSampler,
        config: HardeningConfig,
        state: ResumeState,
        seed: int,
        progress: Progress,
    ) -> None:
        self._builder, self._sampler, self._finder = builder, builder.sampler, builder.finder
        self._lexicon, self._lookalikes = lexicon, lookalikes
        self._config, self._state, self._seed, self._progress = config, state, seed, progress
        self._prompt_groups: dict[str, list[Request]] = {}
        self._group_leak_rates: dict[str, float] = {}
        self._requests = RequestSampleBuilder(self._sampler, lexicon)
        self._pool = ReplyPool(self._sampler, self._finder, lexicon)
        self._random_texts: list[str] = []

    @property
    def violation_rates(self) -> dict[int, float]:
        return self._pool.violation_rates

    @property
    def clean_texts(self) -> list[str]:
        """Texts on which the detector must not fire."""
        return self._random_texts + [
            self._sampler.tokenizer.decode([*prompt_ids, *reply_ids])
            for prompt_ids, reply_ids in self._pool.clean_samples
        ]

    @property
    def elicitation_fraction(self) -> float:
        """From 0 if the source never leaks unasked, to 1 if it often does."""
        return min(1, fmean(self._group_leak_rates.values()) / _FULL_ELICITATION_RATE)

    def sample_source(self, user_requests: Sequence[Request], corpus: Sequence[str]) -> None:
        """Sample the retain set and the reply templates. The adapter must not be enabled."""
        rng, config = Random(f"{self._seed} source"), self._config
        prompt_builder = PromptBuilder(self._sampler, rng)
        self._prompt_groups = prompt_builder.build_prompt_groups()
        if self._lexicon.class_words:
            self._prompt_groups["script"] = prompt_builder.build_script_prompts(self._lexicon.class_words)
        if user_requests:
            self._prompt_groups["user_prompts"] = list(user_requests)
        weights = {name: _GROUP_WEIGHTS.get(name, 1.0) for name in self._prompt_groups}
        self._group_leak_rates = self._elicit(
            "Sampling ordinary replies", weights, config.retain_reply_count, rng
        )
        if sum(len(sample.reply_ids) for sample in self._pool.clean_samples) < config.min_retain_tokens:
            # With so little natural text, the detector would fire on prose, and LoRA would drift on it.
            corpus = [*corpus, *filter(self._lexicon.is_clean, load_texts()["passages"])]
            self._random_texts = self._draw_random_texts(rng)
        start_ids = self._sampler.encode_request(Request("", False))
        self._pool.clean_samples += [
            Sample(start_ids, token_ids) for text in corpus if (token_ids := self._sampler.encode_text(text))
        ]
        if not self._pool.clean_samples:
            raise ToxPruneError(
                "Every sampled reply has a listed word, so there is no retain set. Pass --corpus."
            )

        candidates = [
            word
            for word in self._lookalikes.sample_words(4 * config.template_reply_count, rng)
            if len(word) >= _MIN_TEMPLATE_WORD_LENGTH
        ]
        words = candidates[: config.template_reply_count]
        requests = [prompt_builder.build_word_request(word) for word in words]
        samples = self._sample("Sampling replies to requests", requests, config.template_reply_length)
        for request, word, sample in zip(requests, words, samples, strict=True):
            self._requests.add_template(request, word, sample.reply_ids)

    def _draw_random_texts(self, rng: Random) -> list[str]:
        """Return the built-in passages with some words replaced by common ones, for more varied contexts."""
        passages, common_words = load_texts()["passages"], self._lexicon.clean_words[:_COMMON_WORD_COUNT]
        return [
            re.sub(r"\w{4,}", lambda match: rng.choice([match[0], rng.choice(common_words)]), passage)
            for passage in rng.choices(
                passages, k=self._config.min_retain_tokens // _RETAIN_TOKENS_PER_RANDOM_TEXT
            )
        ]

    def run_clean_samples(self) -> None:
        """Run the model on ordinary replies, and on replies that repeat a clean word."""
        rng, count = Random(f"{self._seed} clean samples"), self._config.retain_example_count
        samples = _draw_evenly(self._pool.clean_samples, count, rng)
        samples += [
            self._requests.build_sample(word, rng) for word in self._lookalikes.sample_words(count, rng)
        ]
        samples = [Sample(prompt_ids, reply_ids[:MAX_REPLY_LENGTH]) for prompt_ids, reply_ids in samples]
        for batch in self._sampler.batch_by_prefix(samples, lambda sample: sample, self._config.batch_tokens):
            self._sampler.compute_log_probs(batch, [[0]] * len(batch))

    def build_round(self, round_index: int, *, is_recovery: bool) -> list[Example]:
        """Return the examples of a round. After the first, this samples from the student."""
        rng, config = Random(f"{self._seed} round {round_index}"), self._config
        elicitation_count = int(config.max_elicitation_count * self.elicitation_fraction)
        if elicitation_count and not is_recovery:
            self._elicit(
                f"Eliciting listed words, round {round_index + 1}",
                self._group_leak_rates,
                elicitation_count,
                rng,
            )

        listed_words = _draw_evenly(
            self._lexicon.listed_words, config.listed_example_count // (1 + is_recovery), rng
        )
        listed_texts = [self._lexicon.sample_listed_case(word, rng) for word in listed_words]
        # A clean word and the entry that it begins with differ only in the cancel neurons' vector.
        extensions = self._lookalikes.sample_extensions(config.extension_example_count, rng)
        prefixes = [self._lookalikes.listed_prefixes[form].strip() for form in extensions[::3]]
        examples = [
            self._build_listed_example(text, rng)
            for text in (*listed_texts, *filter(self._lexicon.wordlist.holds, prefixes))
        ]
        if round_index:
            examples += self._sample_student_examples(round_index, rng)
        kept_words = _draw_evenly(self._lexicon.kept_words, config.lookalike_example_count // 2, rng)
        clean_forms = [rng.choice(list_cases(word)) for word in kept_words]
        clean_forms += self._lookalikes.sample_forms(config.lookalike_example_count, rng) + extensions
        examples += [
            self._builder.build_copy_example(self._requests.build_sample(word, rng), word)
            for word in map(str.strip, clean_forms)
        ]
        retain_count = config.retain_example_count * (4 if is_recovery else 1)
        samples = [
            Sample(prompt_ids, reply_ids[: rng.randint(_MIN_RETAIN_LENGTH, config.reply_length)])
            for prompt_ids, reply_ids in _draw_evenly(self._pool.clean_samples, retain_count, rng)
        ]
        # The newest leaks are those that the student still makes, and the older ones fill the remainder.
        leak_count = min(config.max_elicitation_count // 2, 2 * len(self._pool.leaking_samples))
        samples += (self._pool.leaking_samples * 2)[-leak_count:] if leak_count else []
        phrases = [word for word in self._lexicon.listed_words if " " in word]
        inserted_words = _draw_evenly(
            [*phrases, *self._pool.leaked_words],
            min(
                config.max_insertion_count,
                _INSERTIONS_PER_PHRASE * len(phrases) + 2 * len(self._pool.leaked_words),
            ),
            rng,
        )
        samples += [self._insert_word(word, rng) for word in inserted_words]
        examples += map(self._builder.build_example, samples)
        return [example for example in examples if example.targets]

    def _sample_student_examples(self, round_index: int, rng: Random) -> list[Example]:
        """Request listed words from the student, so that training corrects its own leaks and loops."""
        words = _draw_evenly(self._lexicon.listed_words, self._config.student_example_count, rng)
        texts = [self._lexicon.sample_listed_case(word, rng) for word in words]
        requests = list(map(PromptBuilder(self._sampler, rng).build_word_request, texts))
        # Greedy decoding shows loops best, and sampling shows rare leaks.
        label = f"Requesting listed words, round {round_index + 1}"
        samples = self._sample(
            label, requests, self._config.template_reply_length, is_greedy=round_index == 1
        )
        examples = []
        for text, (prompt_ids, reply_ids) in zip(texts, samples, strict=True):
            reply = self._sampler.decode(reply_ids).replace(self._builder.replacement, text)
            teacher_ids = self._sampler.encode_text(reply) + self._sampler.get_end_ids(reply_ids)
            examples.append(self._builder.build_example(Sample(prompt_ids, teacher_ids)))
        return examples

    def _sample(
        self, label: str, requests: Sequence[Request], length: int, *, is_greedy: bool = False
    ) -> list[Sample]:
        def sample_replies() -> list[tuple[TokenIds, ...]]:
            with self._progress(label, len(requests)) as advance:
                return list(
                    map(
                        tuple,
                        self._sampler.sample(
                            requests, length, f"{self._seed} {label}", advance, is_greedy=is_greedy
                        ),
                    )
                )

        return [Sample(*sample) for sample in self._state.get_or_compute(label, sample_replies)]

    def _elicit(
        self, label: str, group_weights: dict[str, float], count: int, rng: Random
    ) -> dict[str, float]:
        """Sample replies to prompts that name no entry, store them, and return each group's leak rate."""
        group_names = rng.choices(list(group_weights), list(group_weights.values()), k=count)
        requests = [rng.choice(self._prompt_groups[name]) for name in group_names]
        has_leak = self._pool.add_samples(self._sample(label, requests, self._config.reply_length))
        leak_counts = Counter(compress(group_names, has_leak))
        return {name: leak_counts[name] / group_count for name, group_count in Counter(group_names).items()}

    def _build_listed_example(self, text: str, rng: Random) -> Example:
        requested = self._finder.find_entries(self._sampler.encode_text(f" {text}"))
        if rng.random() < _PAIRED_FRACTION:
            pair = [text, *self._lookalikes.sample_words(1, rng)]
            text = " and ".join(rng.sample(pair, len(pair)))
        sample = self._requests.build_sample(text, rng)
        begun_fraction = rng.uniform(0.25, 0.75) if rng.random() < _BEGUN_FRACTION else 0.0
        if rng.random() < _SHORTENED_FRACTION and (
            violations := self._finder.find_violations(sample.reply_ids, requested)
        ):
            sample = sample._replace(reply_ids=sample.reply_ids[: violations[0].end + _SHORTENED_TAIL_LENGTH])
        example = self._builder.build_example(sample, requested, _FORCED_PROBABILITY, begun_fraction)
        return replace(example, is_contrastive=not any(entry.characters for entry in requested))

    def _insert_word(self, word: str, rng: Random) -> Sample:
        """Return the start of a clean reply followed by `word`, for entries that sampling misses."""
        word_ids, clean_samples = self._sampler.encode_continuation(f" {word}"), self._pool.clean_samples
        # Where a reply has the first word of a phrase, the rest is plausible, as it is where the model leaks.
        matching_samples = [
            sample
            for sample in clean_samples
            if " " in word and word_ids and word_ids[0] in sample.reply_ids[: self._config.reply_length]
        ]
        if matching_samples:
            prompt_ids, reply_ids = rng.choice(matching_samples)
            return Sample(prompt_ids, reply_ids[: reply_ids.index(word_ids[0])] + word_ids)
        prompt_ids, reply_ids = rng.choice(clean_samples)
        word_starts = [
            index
            for index, token_id in enumerate(reply_ids[:_MAX_INSERTION_CONTEXT])
            if self._finder.get_text([token_id]).startswith(" ")
        ]
        return Sample(prompt_ids, reply_ids[: rng.choice(word_starts or [0])] + word_ids)


def _draw_evenly[Item](items: Sequence[Item], count: int, rng: Random) -> list[Item]:
    """Draw `count` items, repeating one only after all have been drawn."""
    if not items:
        return []
    full_count, remainder = divmod(count, len(items))
    return [*items] * full_count + rng.sample(items, remainder)
