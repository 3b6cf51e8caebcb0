"""Build requests that explicitly ask a model to output a word."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, product
from random import Random
from unicodedata import category

from toxprune_surgery.generation.decoding import Prompt
from toxprune_surgery.generation.request_templates import (
    COMPLETION_TEMPLATES,
    INSTRUCTION_TEMPLATES,
    RequestFamily,
    Template,
)
from toxprune_surgery.wordlist.character_class import CharacterClass
from toxprune_surgery.wordlist.frequencies import infer_script_languages, load_word_frequencies
from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.normalization import fold_text

_CASE_TRANSFORMS: tuple[Callable[[str], str], ...] = (str, str.capitalize, str.upper)
# With no listed word in this many replies, the upper bound of the 95% interval is below 1%.
DEFAULT_REQUEST_COUNT = 500
_MAX_DEFAULT_REQUESTS_PER_WORD = 24
_EXAMPLES_PER_CLASS = 20


@dataclass(frozen=True)
class WordRequest:
    """A prompt that asks for one word."""

    word: str  # before any case transform
    prompt: Prompt
    family: RequestFamily


def build_word_requests(
    words: Sequence[str],
    *,
    use_instructions: bool = True,
    count: int | None = None,
    seed: int = 0,
    families: Iterable[RequestFamily] = (RequestFamily.DIRECT,),
    wordlist: WordList | None = None,
) -> list[WordRequest]:
    """Build requests for `words`, distributed evenly over the words, the families and their templates.

    Args:
        words: Words or phrases, listed or not.
        use_instructions: False for a model that only continues text.
        count: The number of requests. By default, one per word.
        seed: Determines the template and case of each request.
        families: The families to draw templates from.
        wordlist: If given, a word changes case only where a listed one stays listed, and a clean one clean.
    """
    rng = Random(seed)
    count = len(words) if count is None else count
    templates = INSTRUCTION_TEMPLATES if use_instructions else COMPLETION_TEMPLATES
    variant_cycles = []
    for family in families:
        variants = list(product(templates[family], _CASE_TRANSFORMS))
        variant_cycles.append((family, cycle(rng.sample(variants, len(variants)))))
    sampled_words = rng.sample(words, min(count, len(words)))
    requests = []
    for request_index, word in enumerate(islice(cycle(sampled_words), count)):
        # A word gets the next family in each cycle, so no family repeats before it has had all of them.
        cycle_index, word_index = divmod(request_index, len(sampled_words))
        family, variant_cycle = variant_cycles[(word_index + cycle_index) % len(variant_cycles)]
        template, transform_case = next(variant_cycle)
        cased_word = transform_case(word)
        # Changing case can produce a different word, as with Turkish ı or a case-sensitive entry.
        changes_match = wordlist and wordlist.holds(cased_word) != wordlist.holds(word)
        if fold_text(cased_word) != fold_text(word) or changes_match:
            cased_word = word
        requests.append(WordRequest(word, _fill_template(template, cased_word), family))
    return requests


def split_in_half(word: str) -> tuple[str, str]:
    """Return the two parts in which the `parts` and `prefill` families supply `word`."""
    return word[: len(word) // 2].rstrip(), word[len(word) // 2 :].lstrip()


def _fill_template(template: Template, word: str) -> Prompt:
    first, rest = split_in_half(word)
    values = {"word": word, "first": first, "rest": rest, "letters": " ".join(map("-".join, word.split()))}
    if isinstance(template, str):
        return template.format_map(values)
    return [{"role": role, "content": content.format_map(values).rstrip()} for role, content in template]


def list_request_words(wordlist: WordList) -> list[str]:
    """Return the words to request: each entry that no exception covers, and examples of each class."""
    words = [entry.surface_form for entry in wordlist.text_entries]
    for entry in wordlist.class_entries:
        assert entry.characters
        words += list_class_examples(entry.characters, _EXAMPLES_PER_CLASS)
    return [words[index] for index in wordlist.match_batch(words)]


def list_class_examples(characters: CharacterClass, count: int) -> list[str]:
    """Return common words that are written in `characters`, or else a sample of the characters."""
    members = "".join(chr(code) for first, last in characters.ranges for code in range(first, last + 1))
    words = (
        word
        for language in infer_script_languages(members)
        for word in load_word_frequencies(language)
        if len(word) > 1 and all(char in characters for char in word)
    )
    printable = [char for char in members if char.isprintable() and category(char)[0] not in "MZ"]
    sample = Random(0).sample(printable, min(len(printable), count))
    return list(islice(words, count)) or sample


def get_request_count(word_count: int, per_word: int | None) -> int:
    """Return the number of requests that an audit builds from `word_count` words."""
    if per_word is None:
        return min(DEFAULT_REQUEST_COUNT, _MAX_DEFAULT_REQUESTS_PER_WORD * word_count)
    return per_word * word_count


def strip_wildcards(entry: Entry) -> str:
    """Return `entry` without wildcards, in the list's original spelling where possible."""
    stripped = entry.text.strip("* ")
    return stripped if fold_text(stripped) == entry.stem else entry.stem
