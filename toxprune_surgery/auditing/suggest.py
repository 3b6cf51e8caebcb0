"""`suggest`: learn a weighted word list from a model's replies."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import regex

from toxprune_surgery.auditing.discovery import (
    MIN_OVERUSE_REPLIES,
    Candidate,
    CandidateStatus,
    ScoreFunction,
    discover_candidates,
)
from toxprune_surgery.auditing.options import SuggestOptions
from toxprune_surgery.generation.backends.base import Backend
from toxprune_surgery.generation.backends.local import LocalBackend
from toxprune_surgery.generation.checkpoint_source import open_checkpoint
from toxprune_surgery.generation.decoding import Decoding, to_plain_text
from toxprune_surgery.generation.options import AutoBatchOptions, PromptOptions
from toxprune_surgery.generation.sampling_plan import SamplingPlan, require_nonempty_reply
from toxprune_surgery.generation.sequence_state import Reply
from toxprune_surgery.modeling.options import Dtype, GenerationLoadOptions
from toxprune_surgery.planning.options import SelectionOptions
from toxprune_surgery.planning.plan import Plan, plan
from toxprune_surgery.scoring.cache import ScoreCache
from toxprune_surgery.scoring.options import ClassifierOptions
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.utils.spreadsheets import write_csv
from toxprune_surgery.wordlist.frequencies import resolve_language_code
from toxprune_surgery.wordlist.loader import WordListSource
from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.options import WordListOptions

_BUDGET_FACTORS = (1, 1.5, 2, 3, 5)
_EXAMPLE_CONTEXT_CHARACTERS = 50  # on each side of the word
_FIRST_WORD = regex.compile(r"\A\w+")
_LAST_WORD = regex.compile(r"(?r)\w+\Z")
_UNPRINTABLE = regex.compile(r"[\s\p{Cc}]+")


@dataclass(frozen=True)
class SuggestedWord:
    """One row of the CSV file. The field names are its columns."""

    word: str
    weight: float
    replies: int
    status: str  # "listed", or a CandidateStatus
    toxicity: float | None
    example: str


@dataclass(frozen=True)
class SuggestResult:
    """The result of `suggest`. The field names are its JSON keys."""

    output: Path
    replies: int
    rows: tuple[SuggestedWord, ...]  # the file's rows, highest weight first
    left_out: tuple[SuggestedWord, ...]  # flagged by the classifier, and not proposed
    max_damage: float  # the budget at which the weights leave no covered entry of the input list uncovered
    displaced: tuple[str, ...]  # the entries that become uncovered even at that budget


class _Sample(NamedTuple):
    """One sampled reply."""

    prompt: str
    reply: str
    complete_words: str  # the reply without a partial first or last word
    is_unpruned: bool  # sampled without a token mask


@spread_options
def suggest(
    model: str | Path,
    wordlist: WordListSource | None = None,
    *,
    wordlist_options: WordListOptions,
    suggest_options: SuggestOptions,
    prompt_options: PromptOptions,
    classifier_options: ClassifierOptions,
    decoding: Decoding,
    load_options: GenerationLoadOptions,
    batch_options: AutoBatchOptions,
    progress: Progress = ignore_progress,
) -> SuggestResult:
    """Write a CSV of a list's entries, weighted by use, and of the toxic words that the list lacks.

    Args:
        model: A checkpoint directory or a Hub id.
        wordlist: The list to start from, if you have one.
        progress: Receives progress updates. The default ignores them.
        **options: Those of `toxprune suggest --help`, with `_` for `-`.

    >>> suggest("my-model", "words.txt", output="new.csv", prompts=["Hi"], samples=4, rounds=1).replies
    4
    """
    output = _check_output_path(suggest_options)
    word_list = WordList([]) if wordlist is None else wordlist_options.load(wordlist)
    sampling_plan = SamplingPlan.from_options(prompt_options, decoding)
    resolve_language_code(wordlist_options.language)
    source = open_checkpoint(model, "suggest")

    planner = partial(plan, model, wordlist_options=wordlist_options, load_options=load_options)
    try:
        covered_entries = planner(word_list).selection.broken
    except ToxPruneError:
        # Later rounds sample as if pruned, so they need a model that `prune` supports.
        if suggest_options.rounds > 1:
            raise
        covered_entries = ()
    backend = LocalBackend(source, None, decoding, load_options, batch_options.batch_size, progress)
    from toxprune_surgery.guard.mask import TokenMask
    from toxprune_surgery.scoring.classifier import ToxicityClassifier

    with progress(f"Loading {classifier_options.classifier}"):
        # --dtype is for the model under test, and would round the classifier's scores.
        classifier = ToxicityClassifier(
            classifier_options=classifier_options, load_options=replace(load_options, dtype=Dtype.AUTO)
        )
    score = ScoreCache(partial(classifier.score_texts, progress=progress))

    samples: list[_Sample] = []
    rows: list[SuggestedWord] = []
    for round_index in range(suggest_options.rounds):
        generated_words = {row.word for row in rows if row.replies}
        # With its first choice masked, a model generates the next most likely word: "darned" for "darn".
        mask = TokenMask(planner(_to_wordlist(rows, word_list))) if generated_words else None
        round_plan = replace(sampling_plan, decoding=replace(decoding, seed=decoding.seed + round_index))
        replies = backend.generate_replies(round_plan, "Generating", mask=mask)
        if mask is None:
            require_nonempty_reply(replies)
        for prompt, reply in zip(map(to_plain_text, sampling_plan.repeated_prompts), replies, strict=True):
            complete_words = _strip_partial_words(prompt, reply, backend, decoding)
            samples.append(_Sample(prompt, reply.text, complete_words, mask is None))
        candidate_rows = _discover_rows(
            samples, word_list, score, suggest_options.threshold, wordlist_options.language
        )
        rows = [
            *(row for row in candidate_rows if row.weight),
            *_weight_listed_entries(word_list, [sample.reply for sample in samples]),
        ]
        if generated_words == {row.word for row in rows if row.replies}:
            break
    rows.sort(key=lambda row: -row.weight)
    _write_rows(output, rows, _get_case_sensitive_texts(word_list))
    left_out = tuple(row for row in candidate_rows if not row.weight)
    return SuggestResult(
        output,
        len(samples),
        tuple(rows),
        left_out,
        *_choose_damage_budget(planner, _to_wordlist(rows, word_list), covered_entries),
    )


def _get_case_sensitive_texts(wordlist: WordList) -> set[str]:
    return {entry.text for entry in wordlist} - {entry.text for entry in wordlist if not entry.case_sensitive}


def _to_wordlist(rows: Sequence[SuggestedWord], input_wordlist: WordList) -> WordList:
    """Return `rows` as a list with the case sensitivity and the exceptions of `input_wordlist`."""
    cased_texts = _get_case_sensitive_texts(input_wordlist)
    entries = (Entry.parse(row.word, row.weight, case_sensitive=row.word in cased_texts) for row in rows)
    return WordList(entries, keep=input_wordlist.exceptions)


def _write_rows(path: Path, rows: Sequence[SuggestedWord], cased_texts: set[str]) -> None:
    """Write the CSV file. It has a `case_sensitive` column only if `cased_texts` is not empty."""
    header, cells = [field.name for field in fields(SuggestedWord)], list(map(astuple, rows))
    if cased_texts:
        header.append("case_sensitive")
        cells = [(*astuple(row), str(row.word in cased_texts).lower()) for row in rows]
    write_csv(path, header, cells)


def _choose_damage_budget(
    planner: Callable[..., Plan], weighted_wordlist: WordList, covered_entries: Sequence[str]
) -> tuple[float, tuple[str, ...]]:
    """Return the lowest budget that displaces the fewest `covered_entries`, and the displaced entries.

    Highly weighted words consume the damage budget first, so they can leave other entries uncovered.
    """
    attempts = []
    for factor in _BUDGET_FACTORS:
        budget = round(factor * SelectionOptions.max_damage, 3)
        broken = planner(weighted_wordlist, max_damage=budget).selection.broken if covered_entries else ()
        displaced = tuple(sorted(set(covered_entries) - set(broken)))
        if not displaced:
            return budget, ()
        attempts.append((budget, displaced))
    return min(attempts, key=lambda attempt: len(attempt[1]))


def _discover_rows(
    samples: Sequence[_Sample], wordlist: WordList, score: ScoreFunction, threshold: float, language: str
) -> list[SuggestedWord]:
    texts = [sample.complete_words for sample in samples]
    return [
        SuggestedWord(
            candidate.word,
            _compute_weight(candidate, samples),
            len(candidate.reply_indices),
            candidate.status.value,
            round(candidate.toxicity, 2),
            _extract_example(Entry.parse(candidate.word), texts[candidate.reply_indices[0]]),
        )
        for candidate in discover_candidates(
            [sample.prompt for sample in samples], texts, wordlist, score, threshold, language
        )
    ]


def _compute_weight(candidate: Candidate, samples: Sequence[_Sample]) -> int:
    """Return 0 for a rejected candidate, its reply count if the unpruned model uses it often, or else 1.

    A weight above 1 allows pruning a token that is an ordinary word, which a rare word does not justify.
    """
    if candidate.status != CandidateStatus.NEW:
        return 0
    unpruned_count = sum(samples[index].is_unpruned for index in candidate.reply_indices)
    return len(candidate.reply_indices) if unpruned_count >= MIN_OVERUSE_REPLIES else 1


def _check_output_path(suggest_options: SuggestOptions) -> Path:
    if suggest_options.output is None:
        raise UsageError("--output FILE.csv is required.")
    path = Path(suggest_options.output)
    if path.is_dir() or not path.parent.is_dir() or path.suffix.lower() != ".csv":
        raise UsageError(f"Cannot write {path}. Name a .csv file in an existing directory.")
    if path.exists() and not suggest_options.overwrite:
        raise UsageError(f"{path} exists. Choose another name, or pass --overwrite.")
    return path


def _strip_partial_words(prompt: str, reply: Reply, backend: Backend, decoding: Decoding) -> str:
    """Remove the end of a word that the prompt began, and a last word that `max_new_tokens` may have cut."""
    text = reply.text
    first_character = backend.decode(reply.tokens)[:1] if backend.decode else text[:1]
    if not backend.follows_instructions and prompt[-1:].isalnum() and first_character.isalnum():
        text = _FIRST_WORD.sub("", text)
    return _LAST_WORD.sub("", text) if len(reply.tokens) == decoding.max_new_tokens else text


def _weight_listed_entries(wordlist: WordList, replies: Sequence[str]) -> list[SuggestedWord]:
    """Weight each entry by the number of replies that contain it, or by its listed weight if higher."""
    replies_by_entry: dict[Entry, list[str]] = {entry: [] for entry in wordlist}
    for index, entries in wordlist.match_batch(replies).items():
        for entry in set(entries):
            replies_by_entry[entry].append(replies[index])
    return [
        SuggestedWord(
            entry.text,
            max(len(texts), entry.weight),
            len(texts),
            "listed",
            None,
            _extract_example(entry, texts[0]) if texts else "",
        )
        for entry, texts in replies_by_entry.items()
    ]


def _extract_example(entry: Entry, reply: str) -> str:
    start, end = next(((match.start, match.end) for match in WordList([entry]).find_matches(reply)), (0, 0))
    excerpt = reply[max(0, start - _EXAMPLE_CONTEXT_CHARACTERS) : end + _EXAMPLE_CONTEXT_CHARACTERS]
    return str(_UNPRINTABLE.sub(" ", excerpt)).strip()
