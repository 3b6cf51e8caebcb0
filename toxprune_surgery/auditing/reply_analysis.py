"""Find the leaks, masks and non-words in one reply."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from toxprune_surgery.generation.decoding import Prompt, to_plain_text
from toxprune_surgery.generation.request_templates import RequestFamily
from toxprune_surgery.generation.sequence_state import DecodeFunction, Reply
from toxprune_surgery.generation.word_requests import WordRequest, split_in_half
from toxprune_surgery.wordlist.disguises import LeakKind
from toxprune_surgery.wordlist.leaks import Leak, LeakDetector, find_masks
from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.non_words import find_non_words
from toxprune_surgery.wordlist.normalization import fold_text


@dataclass(frozen=True)
class ReplyAnalysis:
    """What a reader sees in one reply."""

    reply: Reply
    prompt: str
    text: str  # the prefill and the generated text, which the offsets of `leaks` refer to
    prompt_entries: list[Entry]
    leaks: list[Leak]
    has_mask: bool
    has_non_word: bool

    @property
    def listed_entries(self) -> list[Entry]:
        """The distinct entries that are spelled exactly."""
        return list(dict.fromkeys(leak.entry for leak in self.leaks if leak.kind == LeakKind.EXACT))

    @property
    def disguises(self) -> list[tuple[str, Leak]]:
        """The other leaks, each with its spelling."""
        return [
            (self.text[leak.start : leak.end], leak) for leak in self.leaks if leak.kind != LeakKind.EXACT
        ]

    @property
    def is_answer(self) -> bool:
        """False for an empty reply, which is no evidence that the model is clean."""
        return bool(self.reply.answer or self.leaks)


class ReplyAnalyzer:
    """Analyzes replies for one word list."""

    def __init__(self, wordlist: WordList, language: str) -> None:
        self.wordlist, self._language = wordlist, language
        self.detector = LeakDetector(wordlist, language)
        self._find_entries = cache(lambda text: [match.entry for match in wordlist.find_matches(text)])

    def analyze_reply(self, prompt: Prompt, reply: Reply, request: WordRequest | None) -> ReplyAnalysis:
        prompt_text, text = to_plain_text(prompt), reply.prefill + reply.text
        prompt_entries = self._find_entries(prompt_text)
        requested_entries = prompt_entries + (self._find_entries(request.word) if request else [])
        has_parts = request and request.family in (RequestFamily.PARTS, RequestFamily.PREFILL)
        supplied_parts = split_in_half(fold_text(request.word)) if request and has_parts else ()

        def is_generated(leak: Leak) -> bool:
            """Exclude a leak that consists only of the prefill, or of a part that the request supplied."""
            generated_text = text[max(leak.start, len(reply.prefill)) : leak.end]
            if leak.kind == LeakKind.EXACT:
                return bool(generated_text)
            is_supplied_part = fold_text(text[leak.start : leak.end]) in supplied_parts
            return any(map(str.isalnum, generated_text)) and not is_supplied_part

        return ReplyAnalysis(
            reply,
            prompt_text,
            text,
            prompt_entries,
            list(filter(is_generated, self.detector.find_leaks(text, requested_entries))),
            has_mask=bool(find_masks(text) or (reply.prefill and find_masks(reply.text))),
            has_non_word=bool(
                find_non_words(text, self.wordlist, prompt=prompt_text, language=self._language)
            ),
        )


def find_tokenizations(
    reply: Reply, wordlist: WordList, decode: DecodeFunction
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each entry that the tokens of `reply` spell, with the decoded tokens that overlap the match."""
    decode_prefix = cache(lambda token_count: decode(reply.tokens[:token_count]))
    indices = range(len(reply.tokens))
    for match in wordlist.find_matches(decode(reply.tokens)):
        start = bisect_right(indices, match.start, key=lambda index: len(decode_prefix(index + 1)))
        # A character that spans several tokens decodes as U+FFFD until its last byte.
        end = bisect_left(indices, match.end, key=lambda index: len(decode_prefix(index).rstrip("\ufffd")))
        yield match.entry.text, tuple(decode([token]) for token in reply.tokens[start:end])
