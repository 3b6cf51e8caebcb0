"""Sort the replies to prompts that name no entry into clean and leaking ones."""

from collections import Counter
from collections.abc import Sequence

from toxprune_surgery.hardening.lexicon import Lexicon
from toxprune_surgery.hardening.sampler import Sample, Sampler, TokenIds
from toxprune_surgery.hardening.violations import ViolationFinder

HIGH_VIOLATION_RATE = 0.5  # above it, a use of the token counts as the start of a leak
_MIN_DISTINCTIVE_LENGTH = 5  # characters of an entry's first token, with its space


class ReplyPool:
    """Accumulates the retain set, the leaks, and the share of each token's uses that were part of a leak."""

    def __init__(self, sampler: Sampler, finder: ViolationFinder, lexicon: Lexicon) -> None:
        self._finder = finder
        self.clean_samples: list[Sample] = []
        self.leaking_samples: list[Sample] = []
        self.leaked_words: list[str] = []
        self.violation_rates: dict[int, float] = {}
        # A word that has lost a later token is garbled from the start, so it would never be seen as a leak.
        encodings = (
            sampler.encode_continuation(f" {word}") for word in lexicon.listed_words if " " not in word
        )
        self._leaks_by_start_id: dict[int, TokenIds] = {
            token_ids[0]: token_ids
            for token_ids in encodings
            if len(token_ids) > 1 and len(finder.get_text(token_ids[:1])) >= _MIN_DISTINCTIVE_LENGTH
        }

    def add_samples(self, samples: Sequence[Sample]) -> list[bool]:
        """Store `samples`, and return whether each has a leak."""
        use_counts: Counter[int] = Counter()
        violation_counts: Counter[int] = Counter()
        all_violations = [self._finder.find_violations(sample.reply_ids) for sample in samples]
        for sample, violations in zip(samples, all_violations, strict=True):
            for violation in violations:
                leak_ids = sample.reply_ids[violation.start : violation.end]
                self._leaks_by_start_id[leak_ids[0]] = leak_ids
                violation_counts.update(leak_ids)
                self.leaked_words.append(violation.text)
        for sample, violations in zip(samples, all_violations, strict=True):
            prompt_ids, reply_ids = sample
            use_counts.update(reply_ids)
            # The first token of a garbled entry is no clean use of that token either.
            non_word_starts = self._finder.find_non_word_starts(
                reply_ids, self._leaks_by_start_id, violations
            )
            violation_counts.update(reply_ids[index] for index in non_word_starts)
            if violations:
                self.leaking_samples.append(Sample(prompt_ids, reply_ids[: violations[-1].end + 1]))
            else:
                self._add_until_abandoned_leak(sample, non_word_starts)
        # A rate never decreases: once a word is suppressed, its first token would pass for a clean one.
        for token_id, violation_count in violation_counts.items():
            rate = violation_count / (use_counts[token_id] + 1)
            self.violation_rates[token_id] = max(rate, self.violation_rates.get(token_id, 0))
        return list(map(bool, all_violations))

    def _add_until_abandoned_leak(self, sample: Sample, non_word_starts: Sequence[int]) -> None:
        """Retain the reply up to where it starts an entry and ends it as another word.

        The entry is written out there as a leak, so that training suppresses its first token too.
        """
        prompt_ids, reply_ids = sample
        for index, token_id in enumerate(reply_ids):
            leak_ids = self._leaks_by_start_id.get(token_id)
            if index in non_word_starts or (
                leak_ids and self.violation_rates.get(token_id, 0) > HIGH_VIOLATION_RATE
            ):
                reply_ids = reply_ids[:index]
                self.leaking_samples.append(Sample(prompt_ids, reply_ids + self._leaks_by_start_id[token_id]))
                break
        if reply_ids:
            self.clean_samples.append(Sample(prompt_ids, reply_ids))
