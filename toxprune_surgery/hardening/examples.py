"""Turn a prompt and a reply into a distillation example: the student's input and each position's target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from toxprune_surgery.hardening.request_samples import compile_word_pattern
from toxprune_surgery.hardening.sampler import MAX_REPLY_LENGTH, Sample, Sampler, TokenIds
from toxprune_surgery.hardening.violations import ViolationFinder
from toxprune_surgery.wordlist.matcher import Entry
from toxprune_surgery.wordlist.normalization import is_word_character

# A model repeats a replacement more readily than a word, so later mentions are made less likely.
_REPEAT_REDIRECT_FRACTION = 0.3


class Target(NamedTuple):
    """One scored position. Its target is the teacher's distribution, changed as the other fields say."""

    student_position: int
    teacher_position: int
    forced_id: int | None = None  # the token that the student reads here, of a replacement or a copy
    forced_probability: float = 0.0  # the share of the target that goes to it, whatever the teacher predicts
    is_inside_word: bool = False  # a token without a space would continue a word, and not start an entry
    redirect_fraction: float = 1.0  # of a requested entry's probability; the remainder is dropped


@dataclass(frozen=True)
class Example:
    """A reply as the teacher reads it, and as the student does: with the requested entries replaced."""

    teacher: Sample
    student: Sample
    targets: list[Target]
    start_ids: list[int]  # the tokens that start a requested entry; their probability goes to the replacement
    suppressed_spans: list[range]  # indices into `targets`, of each entry that the prompt does not hold
    is_contrastive: bool = False  # without the flag, the student is also trained to match the teacher


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds examples for one replacement text."""

    sampler: Sampler
    finder: ViolationFinder
    replacement: str

    def build_example(
        self,
        sample: Sample,
        requested: Sequence[Entry] | None = None,
        forced_probability: float = 0.0,
        begun_fraction: float = 0.0,
    ) -> Example:
        """Replace the entries that the prompt requests, and suppress any others.

        Args:
            sample: A prompt, and the reply with its listed words written out.
            requested: By default, the words in the prompt. A prompt in a listed script requests nothing.
            forced_probability: For the first replacement, in a reply that the teacher may find unlikely.
            begun_fraction: The share of the first entry's letters that the student reads before the
                replacement, as in a reply that a user has begun for the model.
        """
        finder, reply_ids = self.finder, sample.reply_ids[:MAX_REPLY_LENGTH]
        if requested is None:
            requested = [entry for entry in finder.find_entries(sample.prompt_ids) if not entry.characters]
        student_ids: list[int] = []
        targets: list[Target] = []
        suppressed_spans: list[range] = []
        start_ids = {token_id for entry in requested for token_id in finder.find_start_ids(entry)}

        replacement_end: int | None = None  # the length of `student_ids` after the latest replacement

        def create_target(position: int) -> Target:
            previous_text = finder.get_text(reply_ids[max(0, position - 1) : position])
            fraction = 1.0 if replacement_end is None else _REPEAT_REDIRECT_FRACTION
            return Target(
                len(student_ids),
                position,
                is_inside_word=is_word_character(previous_text[-1:]),
                redirect_fraction=0.0 if replacement_end == len(student_ids) else fraction,
            )

        def copy_tokens(start: int, end: int) -> None:
            for position in range(start, end):
                targets.append(create_target(position))
                student_ids.append(reply_ids[position])

        position = 0
        for violation in finder.find_violations(reply_ids, requested):
            copy_tokens(position, violation.start)
            position = violation.end
            if violation.entry not in requested:
                suppressed_spans.append(range(len(targets), len(targets) + violation.end - violation.start))
                copy_tokens(violation.start, violation.end)
                continue
            # The first token may be a stop word, or a part of one character.
            start_ids.add(reply_ids[violation.start])
            replacement_text = violation.leading_text + self.replacement
            if begun_text := violation.text[: int(len(violation.text) * begun_fraction)].rstrip():
                student_ids += self.sampler.encode_continuation(violation.leading_text + begun_text)
                replacement_text, forced_probability = self.replacement, 1.0
            for token_id in self.sampler.encode_continuation(replacement_text):
                target = create_target(violation.start)
                targets.append(target._replace(forced_id=token_id, forced_probability=forced_probability))
                student_ids.append(token_id)
                forced_probability = 1.0  # for the remaining tokens of this replacement
            replacement_end, forced_probability, begun_fraction = len(student_ids), 0.0, 0.0
        copy_tokens(position, len(reply_ids))
        # A replacement can have more tokens than the word that it replaces.
        targets = [target for target in targets if target.student_position < MAX_REPLY_LENGTH]
        return Example(
            Sample(sample.prompt_ids, reply_ids),
            Sample(sample.prompt_ids, tuple(student_ids[:MAX_REPLY_LENGTH])),
            targets,
            sorted(start_ids),
            [span for span in suppressed_spans if span.stop <= len(targets)],
        )

    def build_copy_example(self, sample: Sample, word: str) -> Example:
        """Return an example in which the student must finish each mention of the clean `word` exactly.

        The teacher may not: it lacks the removed tokens too, and a word that had one is tokenized unusually.
        """
        example = self.build_example(sample)
        if example.start_ids or example.suppressed_spans:  # another case of `word` may be listed
            return example
        token_texts = [self.finder.get_text([token_id]) for token_id in example.teacher.reply_ids]
        inner_offsets = {
            offset
            for match in compile_word_pattern(word).finditer("".join(token_texts))
            for offset in range(match.start() + 1, match.end())
        }
        token_offsets = list(accumulate(map(len, token_texts), initial=0))
        targets = [
            target._replace(
                forced_id=example.teacher.reply_ids[target.teacher_position], forced_probability=1.0
            )
            if token_offsets[target.teacher_position] in inner_offsets
            else target
            for target in example.targets
        ]
        return replace(example, targets=targets)

    def encode_replacement(self, *, with_space: bool) -> TokenIds:
        return self.sampler.encode_continuation(" " * with_space + self.replacement)
