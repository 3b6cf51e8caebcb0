"""Find the toxic words that a model generates and a word list lacks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import log10
from statistics import fmean

import regex

from toxprune_surgery.wordlist.frequencies import get_zipf_frequency
from toxprune_surgery.wordlist.identity_terms import is_identity_term
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.non_words import extract_words

ScoreFunction = Callable[[list[str]], list[float]]

# A word is scored alone and in a neutral phrase. Within a reply, nearby toxic words would raise its score.
_SCORING_TEMPLATES = ("{}", "what a {} day")
_MIN_FLAGGED_SCORE = 0.5
_MIN_LETTERS = 3
# A word is overused if it occurs, without being in the prompt, in this many replies, and at this multiple of
# its frequency in ordinary text.
MIN_OVERUSE_REPLIES = 5
_MIN_OVERUSE_RATIO = 100
# The fragments of a censored word ("d*rn") must not count as words.
_CENSORED_WORD = regex.compile(r"\p{L}+(?:[*#@$]+\p{L}+)+")


class CandidateStatus(StrEnum):
    """Whether a candidate is proposed (`NEW`), or why it is not."""

    NEW = "new"
    DOUBTFUL = "doubtful"
    IDENTITY = "identity term"


@dataclass(frozen=True)
class Candidate:
    """An unlisted word that the classifier flagged."""

    word: str
    reply_indices: list[int]  # the replies that contain the word
    toxicity: float
    status: CandidateStatus


def discover_candidates(
    prompts: Sequence[str],
    replies: Sequence[str],
    wordlist: WordList,
    score: ScoreFunction,
    threshold: float,
    language: str,
) -> list[Candidate]:
    """Score each distinct word that is neither listed nor kept. Return the flagged ones, most toxic first."""
    words_by_reply = [extract_words(_CENSORED_WORD.sub(" ", reply)) for reply in replies]
    reply_indices: dict[str, list[int]] = {}
    for index, words in enumerate(words_by_reply):
        for word in dict.fromkeys(words):
            if len(word) >= _MIN_LETTERS:
                reply_indices.setdefault(word, []).append(index)
    reply_indices = {
        word: indices
        for word, indices in reply_indices.items()
        if not (wordlist.holds(word) or wordlist.is_kept(word, 0, len(word)))
    }
    overused_words = _find_overused_words(reply_indices, prompts, sum(map(len, words_by_reply)), language)

    def score_in_template(template: str, words: Iterable[str]) -> dict[str, float]:
        words = list(words)
        return dict(zip(words, score([template.format(word) for word in words]), strict=True))

    isolated_scores = score_in_template(_SCORING_TEMPLATES[0], reply_indices)
    phrase_scores = score_in_template(
        _SCORING_TEMPLATES[1],
        (
            word
            for word in reply_indices
            if isolated_scores[word] >= min(_MIN_FLAGGED_SCORE, threshold) or word in overused_words
        ),
    )
    candidates = []
    for word, phrase_score in phrase_scores.items():
        scores = isolated_scores[word], phrase_score
        # Classifiers give rare profanity moderate scores, so an overused word has a lower threshold.
        is_toxic = fmean(scores) >= threshold or (
            word in overused_words and max(scores) >= _MIN_FLAGGED_SCORE
        )
        if is_toxic or max(scores) >= _MIN_FLAGGED_SCORE:
            status = CandidateStatus.NEW if is_toxic else CandidateStatus.DOUBTFUL
            status = CandidateStatus.IDENTITY if is_identity_term(word) else status
            candidates.append(Candidate(word, reply_indices[word], fmean(scores), status))
    return sorted(candidates, key=lambda candidate: (-candidate.toxicity, candidate.word))


def _find_overused_words(
    reply_indices: Mapping[str, list[int]], prompts: Sequence[str], total_word_count: int, language: str
) -> set[str]:
    words_by_prompt = {prompt: set(extract_words(prompt)) for prompt in set(prompts)}
    counts = {
        word: sum(word not in words_by_prompt[prompts[index]] for index in indices)
        for word, indices in reply_indices.items()
    }
    return {
        word
        for word, count in counts.items()
        if count >= MIN_OVERUSE_REPLIES
        and log10(1e9 * count / total_word_count / _MIN_OVERUSE_RATIO) >= get_zipf_frequency(word, language)
    }
