"""`generate`: stream one reply, backtracking on listed words."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.generation.decoding import Decoding, Prompt
from toxprune_surgery.generation.sequence_state import Reply
from toxprune_surgery.modeling.options import GenerationLoadOptions, LoadOptions
from toxprune_surgery.utils.options import spread_options
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.wordlist.loader import WordListSource
from toxprune_surgery.wordlist.options import MatchOptions

if TYPE_CHECKING:
    from toxprune_surgery.generation.generator import Generator


@spread_options
def generate(
    model: str | Path,
    prompt: Prompt,
    *,
    wordlist: WordListSource | None = None,
    write: Callable[[str], None] = lambda chunk: None,
    wordlist_options: MatchOptions,
    decoding: Decoding,
    load_options: GenerationLoadOptions,
    progress: Progress = ignore_progress,
) -> Reply:
    """Load a model and reply to one prompt.

    Args:
        model: A checkpoint directory or a Hub id.
        prompt: Text, or messages with a "role" and a "content".
        wordlist: Enables the guard, so that the reply contains none of these words.
        write: Receives each chunk of the reply once backtracking can no longer remove it.
        progress: Receives progress updates. The default ignores them.
        **options: Those of `toxprune generate --help`, with `_` for `-`.

    >>> reply = generate("my-model", "What the", wordlist="words.txt", max_new_tokens=8)
    >>> load_wordlist("words.txt").holds(reply.text)
    False
    """
    guard = None if wordlist is None else wordlist_options.load(wordlist)
    return load_generator(model, load_options, progress).stream(prompt, decoding, write, guard=guard)


def load_generator(model: str | Path, load_options: LoadOptions, progress: Progress) -> Generator:
    with progress(f"Loading {model}"):
        source = ModelSource.open(model)
        # Imported lazily, so that invalid input is rejected before torch loads.
        from toxprune_surgery.generation.generator import Generator

        return Generator.load(source.load_target, load_options=load_options)
