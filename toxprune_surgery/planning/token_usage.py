"""Count tokens in the reference texts, and compute how much each text grows when tokens are removed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice

from toxprune_surgery.planning.reference_text import CORPUS, ReferenceText, WeightedText, join_passages
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.encoder import Tokenization
from toxprune_surgery.tokenizer.retokenization import count_tokens_without
from toxprune_surgery.wordlist.matcher import WordList


@dataclass
class TextUsage:
    """Weighted word and token counts for the segments of one reference text that have been encoded."""

    text: ReferenceText
    token_count: float = 1.0  # of the whole text, including the segments that are not encoded
    encoded_indices: set[int] = field(default_factory=set)  # indices into `text.segments`
    word_counts: defaultdict[Tokenization, float] = field(default_factory=lambda: defaultdict(float))
    token_counts: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    # Like `token_counts`, but only within words of two or more tokens.
    subword_counts: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    def add_word(self, word: Tokenization, weight: float) -> None:
        self.word_counts[word] += weight
        for token_id in word:
            self.token_counts[token_id] += weight
            if len(word) > 1:
                self.subword_counts[token_id] += weight


class UsageIndex:
    """A `TextUsage` per reference text, filled lazily.

    A sample's word is encoded only if it contains the text of a queried token, since removing that token
    cannot change any other word. A corpus and a sample's symbols are encoded in full.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[ReferenceText], wordlist: WordList) -> None:
        self._tokenizer = tokenizer
        self._wordlist = wordlist
        self._indexed_ids: set[int] = set()
        self.text_usages = [TextUsage(text) for text in texts]
        token_bytes = tokenizer.vocabulary.token_bytes
        passage_groups = []
        for text in texts:
            is_corpus = text.name == CORPUS
            segments = text.get_unlisted_segments(range(len(text.segments)), wordlist) if is_corpus else []
            # The first group is indexed. The second only stands in for the words in the token count.
            passage_groups += [
                join_passages(segments) + text.symbols,
                [] if is_corpus else join_passages(text.coarse_sample),
            ]
        word_groups = self._count_words(passage_groups)
        for usage, words, coarse_words in zip(self.text_usages, word_groups, word_groups, strict=True):
            text = usage.text
            token_count = sum(
                weight * text.count_tokens(word, token_bytes) for word, weight in words + coarse_words
            )
            usage.token_count = token_count + text.omitted_token_count or 1
            for word, weight in words:
                usage.add_word(word, weight)

    def index_tokens(self, token_ids: Iterable[int]) -> None:
        """Complete the counts in `text_usages` for `token_ids` and for the tokens merged from them."""
        new_ids = set(token_ids) - self._indexed_ids
        self._indexed_ids |= new_ids
        token_bytes = self._tokenizer.vocabulary.token_bytes
        substrings = {token_bytes[token_id].decode(errors="ignore").rstrip() for token_id in new_ids} - {""}
        passages_per_text = []
        for usage in self.text_usages:
            indices = sorted(usage.text.find_segment_indices(substrings) - usage.encoded_indices)
            usage.encoded_indices.update(indices)
            passages_per_text.append(join_passages(usage.text.get_unlisted_segments(indices, self._wordlist)))
        if any(passages_per_text):
            for usage, words in zip(self.text_usages, self._count_words(passages_per_text), strict=True):
                for word, weight in words:
                    usage.add_word(word, weight)

    def compute_growth(
        self, removed_ids: Set[int], blocked_ids: Set[int], keep_ids: bool
    ) -> dict[str, float]:
        """Return the relative growth of each text's token count, in the worst-case runtime.

        `blocked_ids` are suppressed characters that have no other spelling. Each use counts as one token.
        """
        tokenizer, vocabulary = self._tokenizer, self._tokenizer.vocabulary
        repair = tokenizer.repair_merges(removed_ids, keep_ids) if vocabulary.algorithm == "BPE" else None
        changed_ids = set(removed_ids)
        if repair:
            changed_ids.update(vocabulary.token_to_id[token] for token in repair.promotions)
        self.index_tokens(changed_ids | blocked_ids)
        affected_ids = set(changed_ids)
        if repair:
            used_ids = set().union(*(usage.token_counts for usage in self.text_usages))
            superstrings = vocabulary.find_tokens_containing(
                [vocabulary.tokens[token_id] for token_id in changed_ids],
                [vocabulary.tokens[token_id] for token_id in used_ids],
            )
            affected_ids.update(map(vocabulary.token_to_id.__getitem__, superstrings))
        has_whole_word_lookup = not tokenizer.relies_on_merges(keep_ids)

        def count_extra_tokens(word: Tokenization) -> int:
            if repair is None:
                return count_tokens_without(tokenizer, word, removed_ids) - len(word)
            if has_whole_word_lookup and len(word) == 1 and word[0] not in removed_ids:
                return 0
            return len(repair.retokenize_word([vocabulary.tokens[token_id] for token_id in word])) - len(word)

        growth = {}
        for usage in self.text_usages:
            extra_token_count = sum(
                weight * count_extra_tokens(word)
                for word, weight in usage.word_counts.items()
                if not affected_ids.isdisjoint(word)
            )
            blocked_count = sum(usage.token_counts.get(token_id, 0) for token_id in blocked_ids)
            growth[usage.text.name] = (extra_token_count + blocked_count) / usage.token_count
        return growth

    def _count_words(
        self, passages_per_text: list[list[WeightedText]]
    ) -> Iterator[list[tuple[Tokenization, float]]]:
        """Yield each text's (word, weighted count) pairs. All texts share one encoder call and backend."""
        all_passages = [passage for passages in passages_per_text for _, passage in passages]
        word_counts = self._tokenizer.encoder.count_words(all_passages)
        for passages in passages_per_text:
            pairs = zip(passages, islice(word_counts, len(passages)), strict=True)
            yield [(word, weight * count) for (weight, _), counts in pairs for word, count in counts.items()]
